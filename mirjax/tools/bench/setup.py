"""The benchmark's settings: the device, the dtype, and the problem sizes for an accelerator and for a CPU."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mirjax.config import EngineConfig
from mirjax.runtime import Placement
from mirjax.tools.bench.models import PUBLISHED, SMALL, ModelCase
from mirjax_kernels.attention.tuning import Phase
from mirjax_kernels.quantized.weight import INT8, MXFP4, Packing

ENGINES = "dense", "experts", "hybrid", "mxfp4"
KERNELS = (
    "paged_attention",
    "routed_experts",
    "gated_delta",
    "grouped_matmul",
    "sink_attention",
    "cross_attention",
    "packed_attention",
)
# The kinds of work, in the order in which they run.
KINDS = "start", *ENGINES, *KERNELS


class Options(NamedTuple):
    """The command's options. Each time is the median of `samples` samples, and the run ends within `seconds`."""

    config: EngineConfig
    samples: int
    seconds: float
    kinds: tuple[str, ...] = KINDS


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class Spans(NamedTuple):
    """A batch's shape: `requests` requests, each with `queries` new tokens at the end of `context` tokens."""

    requests: int
    queries: int
    context: int

    @property
    def phase(self) -> Phase:
        return "decode" if self.queries == 1 else "prefill"

    def __str__(self) -> str:
        return f"{self.phase} {self.requests} x {self.context}"


class Experts(NamedTuple):
    """An MoE layer's shape: `tokens` each pick `chosen` of `experts` gated MLPs, of `width` and `inner` size."""

    tokens: int
    experts: int
    chosen: int
    width: int
    inner: int
    packing: Packing | None = None

    def __str__(self) -> str:
        packing = "" if self.packing is None else ", " + self.packing.format.replace("mxfp4", "MXFP4")
        return f"{self.tokens} x {self.chosen} of {self.experts}{packing}"


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The problem sizes of every row. In each kernel's list, the most informative comes first.

    Attributes:
        calls: The calls of a kernel in one program, which amortise its launch.
        row_s: An estimate of the time to verify and time one kernel.
        heads: The head shape of `paged`, `skewed` and `cross`.
        paged: Its prefills are whole prompts, since JAX's attention cannot run a chunk.
        skewed: The short requests and the long one of a single decode batch.
        models: The model of the cold start and of each engine.
        checked: The batch on which an engine is verified. It uses the same compiled programs as `engine`.
        passes: The forward passes in an engine's timed decode.
    """

    calls: int
    row_s: float
    heads: Heads
    paged: tuple[Spans, ...]
    skewed: tuple[Spans, Spans]
    sink_heads: Heads
    window: int
    sink: tuple[Spans, ...]
    cross: tuple[Spans, ...]
    packed_heads: Heads
    packed: tuple[Spans, ...]
    delta_heads: Heads
    delta: tuple[Spans, ...]
    experts: tuple[Experts, ...]
    grouped: tuple[Experts, ...]
    models: Mapping[str, ModelCase]
    checked: Spans
    engine: tuple[Spans, ...]
    passes: int
    tuning: tuple[Spans, ...]


_GPT_OSS, _QWEN3 = (32, 4, 2880, 2880), (128, 8, 2048, 768)
# The layers of Llama-3.1-8B, gpt-oss-20b, BERT, Qwen3.5-9B and Qwen3-30B-A3B. A paged decode reads several times any
# device's cache.
ACCELERATOR = Sizes(
    calls=8,
    row_s=8,
    heads=Heads(32, 8, 128),
    paged=(Spans(32, 1, 4096), Spans(1, 2048, 2048), Spans(1, 1, 65536), Spans(1, 8192, 8192)),
    skewed=(Spans(63, 1, 512), Spans(1, 1, 65536)),
    sink_heads=Heads(64, 8, 64),
    window=128,
    sink=(Spans(32, 1, 4096), Spans(1, 2048, 2048)),
    cross=(Spans(32, 1, 2048),),
    packed_heads=Heads(12, 12, 64),
    packed=(Spans(16, 512, 512),),
    delta_heads=Heads(32, 16, 128),
    delta=(Spans(64, 1, 4096), Spans(4, 512, 512)),
    experts=(
        Experts(32, *_QWEN3),
        Experts(32, *_GPT_OSS, MXFP4),
        Experts(32, *_QWEN3, INT8),
        Experts(2048, *_QWEN3),
        Experts(2048, *_GPT_OSS, MXFP4),
    ),
    grouped=(Experts(32, *_GPT_OSS), Experts(2048, *_GPT_OSS)),
    models=PUBLISHED,
    checked=Spans(12, 160, 160),
    engine=(Spans(32, 1, 256), Spans(1, 1, 2048), Spans(1, 2048, 2048)),
    passes=64,
    tuning=(Spans(64, 1, 1024), Spans(4, 1, 16384), Spans(8, 256, 256), Spans(1, 2048, 4096)),
)
_SMALL = 8, 2, 512, 512
CPU = Sizes(
    calls=1,
    row_s=5,
    heads=Heads(9, 3, 64),
    paged=(Spans(8, 1, 4096), Spans(1, 512, 512)),
    skewed=(Spans(15, 1, 128), Spans(1, 1, 8192)),
    sink_heads=Heads(16, 2, 64),
    window=128,
    sink=(Spans(8, 1, 1024), Spans(1, 256, 256)),
    cross=(Spans(8, 1, 512),),
    packed_heads=Heads(12, 12, 32),
    packed=(Spans(4, 128, 128),),
    delta_heads=Heads(8, 4, 64),
    delta=(Spans(8, 1, 512), Spans(2, 128, 128)),
    experts=(Experts(8, *_SMALL), Experts(8, *_SMALL, MXFP4), Experts(8, *_SMALL, INT8), Experts(128, *_SMALL)),
    grouped=(Experts(8, *_SMALL), Experts(128, *_SMALL)),
    models=SMALL,
    checked=Spans(3, 160, 160),
    engine=(Spans(4, 1, 128), Spans(1, 1, 512), Spans(1, 512, 512)),
    passes=16,
    tuning=(Spans(32, 1, 256), Spans(2, 1, 4096), Spans(4, 128, 128), Spans(1, 512, 2048)),
)


@dataclasses.dataclass(frozen=True)
class Setup:
    """The device and the sizes to run. `config` has its dtype and page size filled in."""

    device: Any
    config: EngineConfig
    sizes: Sizes
    samples: int

    @staticmethod
    def here(config: EngineConfig, samples: int) -> "Setup":
        """The setup for this machine. It starts JAX, with the share of a GPU's memory that an engine would claim."""
        placement = Placement.default(config.gpu_memory_utilization)
        dtype = placement.default_dtype("bfloat16", 0, 1) if config.dtype == "auto" else config.dtype
        defaults = EngineConfig().resolve(placement.platform, context=2, token_bytes=1, spare_bytes=2**20)
        config = config.replace(dtype=dtype, page_size=config.page_size or defaults.page_size)
        return Setup(placement.device, config, CPU if placement.platform == "cpu" else ACCELERATOR, samples)

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.config.dtype)

    @property
    def page_size(self) -> int:
        assert self.config.page_size is not None
        return self.config.page_size
