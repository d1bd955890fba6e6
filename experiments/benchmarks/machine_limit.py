"""The least time that a call can take on this machine, from its measured bandwidth and arithmetic."""

import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from timing import usable_cores


class Peaks(NamedTuple):
    """What all cores do in a second: `bytes` read, and operations in `float32` and `int8`. A multiply-add is two."""

    bytes: float
    float32: float
    int8: float

    def __str__(self) -> str:
        arithmetic = f"{self.float32 / 1e9:.0f} GFLOP/s in float32 and {self.int8 / 1e9:.0f} GOP/s in int8"
        return f"{self.bytes / 1e9:.1f} GB/s, {arithmetic}"


class Costs(NamedTuple):
    """A Llama's work. The operations are those of one token, and `attention` is for each position that it sees.

    Attributes:
        weight_bytes: What every forward pass reads.
        token_bytes: The K and V of one position.
        integer: Matmuls use integer dot products. Attention is always in float32.
    """

    weight_bytes: float
    token_bytes: float
    layers: int
    head: int
    attention: int
    integer: bool


def costs_of(config: Any, weight_bytes: int, token_bytes: float, *, integer: bool) -> Costs:
    """`config` is transformers'. `weight_bytes` is of the whole model, as the engine holds it."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    layers = config.num_hidden_layers * config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    head = config.vocab_size * config.hidden_size
    # A step reads only a few rows of an embedding that is not also the head.
    read = 1 if config.tie_word_embeddings else (layers + head) / (layers + 2 * head)
    attention = 4 * config.num_hidden_layers * queries
    return Costs(read * weight_bytes, token_bytes, 2 * layers, 2 * head, attention, integer)


def measure_peaks(buffer_bytes: int) -> Peaks:
    """Builds `machine_probe.cc` for this processor and runs it. The bandwidth is that of a buffer of this size."""
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    compiler, source = shlex.split(os.environ.get("CXX") or "c++"), Path(__file__).with_name("machine_probe.cc")
    with tempfile.TemporaryDirectory() as folder:
        probe, options = Path(folder, "probe"), ["-std=c++17", "-O2", "-ffp-contract=fast", "-pthread", native]
        subprocess.run([*compiler, *options, source, "-o", probe], check=True)
        printed = subprocess.check_output([probe, str(usable_cores()), str(buffer_bytes)])
    return Peaks(*map(float, printed.split()))


def least_seconds(costs: Costs, peaks: Peaks, batch: int, prompt_tokens: int, new_tokens: int) -> float:
    """The sum over one prefill and the decode steps of the time to move their bytes or to compute, whichever is longer.

    No real call takes so little: nothing but matmuls and attention counts, and memory and arithmetic overlap fully.
    """

    def step(tokens: int, context: int, attended: int) -> float:
        moved = costs.weight_bytes + batch * context * costs.token_bytes
        matmuls = batch * (tokens * costs.layers + costs.head) / (peaks.int8 if costs.integer else peaks.float32)
        return max(moved / peaks.bytes, matmuls + batch * attended * costs.attention / peaks.float32)

    prefill = step(prompt_tokens, prompt_tokens, prompt_tokens * (prompt_tokens + 1) // 2)
    return prefill + sum(step(1, context, context) for context in range(prompt_tokens + 1, prompt_tokens + new_tokens))
