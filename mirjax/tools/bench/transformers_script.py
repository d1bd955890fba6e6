"""Runs transformers on the benchmark's weights and work. It is a script for a process of its own.

Nothing imports it, since torch's CUDA libraries clash with JAX's. It imports nothing of mirjax, so any Python with
torch and transformers can run it. It speaks as `processes.py` says, in plain values; `transformers_peer.py` is the
other side.
"""

import gc
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any


class _Clock:
    """A streamer for `generate` that notes the time of the prompt, and of each token as it reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _results(task: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """`("version", text)`, then `(run, work, result, problem)` for each timing, and for a check with no `work`."""
    if task["device"] == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU")
    yield "version", f"transformers {transformers.__version__} on torch {torch.__version__}"
    for number, run in enumerate(task["runs"]):
        try:
            yield from ((number, *result) for result in _measure(run, task))
        except Exception as error:
            yield number, None, None, _logged(error)
        gc.collect()
        torch.cuda.empty_cache()


def _measure(run: dict[str, Any], task: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    model = _load(run, task["device"])
    yield None, [_logprobs(model, tokens, count) for tokens, count in run["answers"]], None
    for work, (prompts, passes) in enumerate(run["works"]):
        try:
            _time(model, prompts, min(passes, 2))  # The first call loads and tunes kernels.
            enough, seconds = time.monotonic() + task["sampling_s"], [_time(model, prompts, passes)]
            while len(seconds) < task["samples"] and time.monotonic() < enough:
                seconds.append(_time(model, prompts, passes))
        except Exception as error:
            yield work, None, _logged(error)
        else:
            yield work, seconds, None


def _load(run: dict[str, Any], device: str) -> Any:
    """Builds the model with the run's weights. MXFP4 is dequantised, or transformers would download kernels for it."""
    fields = {name: value for name, value in run["fields"].items() if name != "quantization_config"}
    config = transformers.AutoConfig.for_model(**fields, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, run["dtype"])).eval()
    cycles = [
        torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).to(device) for dtype, data in run["cycles"]
    ]
    unused = dict(run["tensors"])

    def take(name: str) -> Any:
        number, start, shape = unused.pop(name)
        cycle, end = cycles[number], start + math.prod(shape)
        return cycle.repeat(-(-end // len(cycle)))[start:end].reshape(shape)

    for name, parameter in model.named_parameters():
        if name in unused:
            parameter.copy_(take(name))
        elif f"{name}_blocks" in unused:
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            parameter.copy_(convert_moe_packed_tensors(take(f"{name}_blocks"), take(f"{name}_scales")))
        else:
            _stack_experts(name, parameter, take)
    if unused:
        raise ValueError(f"transformers' model has no place for {min(unused)}")
    return model


def _stack_experts(name: str, parameter: Any, take: Callable[[str], Any]) -> None:
    """Copies a checkpoint's per-expert tensors into the stacked parameter that transformers uses."""
    prefix, _, last = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
    for expert, matrix in enumerate(parameter):
        matrix.copy_(torch.cat([take(f"{prefix}.{expert}.{part}.weight") for part in parts]))


def _logprobs(model: Any, tokens: list[int], count: int) -> list[float]:
    """The log-probabilities of the last `count` tokens, from one forward pass."""
    ids = torch.tensor([tokens], device=model.device)
    logits = model(ids[:, :-1], use_cache=False, logits_to_keep=count).logits[0].float()
    return logits.log_softmax(-1).gather(1, ids[0, -count:, None])[:, 0].tolist()


def _time(model: Any, prompts: list[list[int]], passes: int) -> float:
    """The seconds of one decode pass, averaged over `passes`; or with no `passes`, of the prefill."""
    began, clock = time.perf_counter(), _Clock()
    ids = torch.tensor(prompts, device=model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1 + passes, do_sample=False, streamer=clock)
    _, first, *later = clock.times
    if len(later) != passes:
        raise RuntimeError(f"generate made {len(later)} passes in place of {passes}")
    return (later[-1] - first) / passes if passes else first - began


def _logged(error: Exception) -> str:
    traceback.print_exc()
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


if __name__ == "__main__":
    # Whatever the libraries print must not mix with the messages, so they are imported only after this.
    messages = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.set_threshold(100_000)  # The imports make so many objects that looking for cycles would slow them.

    import torch
    import transformers

    torch.set_grad_enabled(False)
    for message in _results(pickle.load(sys.stdin.buffer)):
        messages.write(pickle.dumps(message, protocol=4))
        messages.flush()
    os._exit(0)
