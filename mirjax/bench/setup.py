"""What is measured, and where: the device, the dtype, and the sizes that suit an accelerator or a CPU."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mirjax.config import EngineConfig
from mirjax.runtime import Placement
from mirjax.simulation.presets import MODELS, ModelSpec
from mirjax_kernels.attention.tuning import Phase


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class Spans(NamedTuple):
    """So many requests, each with so many queries, which are the last of its context."""

    requests: int
    queries: int
    context: int

    @property
    def phase(self) -> Phase:
        return "decode" if self.queries == 1 else "prefill"

    def __str__(self) -> str:
        return f"{self.phase} {self.requests} x {self.context}"


class Experts(NamedTuple):
    tokens: int
    experts: int
    chosen: int
    width: int
    mxfp4: bool = False


@dataclasses.dataclass(frozen=True)
class Sizes:
    """`calls` of a kernel go into one program, so that launching it does not count.

    `paged` and `cross` take the heads of the `model`. JAX's attention can only prefill a whole prompt, so `paged` does.
    """

    calls: int
    model: ModelSpec
    paged: tuple[Spans, ...]
    sink_heads: Heads
    window: int
    sink: tuple[Spans, ...]
    cross: tuple[Spans, ...]
    packed_heads: Heads
    packed: tuple[Spans, ...]
    delta_heads: Heads
    delta: tuple[Spans, ...]
    experts: tuple[Experts, ...]
    engine: tuple[Spans, ...]
    new_tokens: int
    tuning: tuple[Spans, ...]

    @property
    def heads(self) -> Heads:
        return Heads(self.model.heads, self.model.kv_heads, self.model.head_dim)


# The layers of Llama-3.1-8B, gpt-oss-20b, BERT and Qwen3.5-9B. A paged decode reads several times any device's cache.
ACCELERATOR = Sizes(
    calls=8,
    model=MODELS["llama-3.1-8b"],
    paged=(Spans(32, 1, 4096), Spans(1, 1, 65536), Spans(1, 2048, 2048), Spans(1, 8192, 8192)),
    sink_heads=Heads(64, 8, 64),
    window=128,
    sink=(Spans(32, 1, 4096), Spans(1, 2048, 2048)),
    cross=(Spans(32, 1, 2048),),
    packed_heads=Heads(12, 12, 64),
    packed=(Spans(16, 512, 512),),
    delta_heads=Heads(32, 16, 128),
    delta=(Spans(64, 1, 4096), Spans(4, 512, 512)),
    experts=(Experts(32, 32, 4, 2880), Experts(32, 32, 4, 2880, mxfp4=True), Experts(2048, 32, 4, 2880)),
    engine=(Spans(1, 2048, 2048), Spans(1, 1, 2048), Spans(32, 1, 256)),
    new_tokens=128,
    tuning=(Spans(64, 1, 1024), Spans(4, 1, 16384), Spans(8, 256, 256), Spans(1, 2048, 4096)),
)
CPU = Sizes(
    calls=1,
    model=dataclasses.replace(MODELS["smollm2-135m"], name="smollm2-135m cut to 4 layers", layers=4),
    paged=(Spans(8, 1, 4096), Spans(1, 512, 512)),
    sink_heads=Heads(16, 2, 64),
    window=128,
    sink=(Spans(8, 1, 1024), Spans(1, 256, 256)),
    cross=(Spans(8, 1, 512),),
    packed_heads=Heads(12, 12, 32),
    packed=(Spans(4, 128, 128),),
    delta_heads=Heads(8, 4, 64),
    delta=(Spans(8, 1, 512), Spans(2, 128, 128)),
    experts=(Experts(8, 8, 2, 512), Experts(8, 8, 2, 512, mxfp4=True), Experts(128, 8, 2, 512)),
    engine=(Spans(1, 128, 128), Spans(1, 1, 128), Spans(8, 1, 128)),
    new_tokens=16,
    tuning=(Spans(32, 1, 256), Spans(2, 1, 4096), Spans(4, 128, 128), Spans(1, 512, 2048)),
)


@dataclasses.dataclass(frozen=True)
class Setup:
    """Each time is the median of so many `samples`. The `config` has its dtype and page size filled in."""

    device: Any
    config: EngineConfig
    sizes: Sizes
    samples: int

    @staticmethod
    def here(config: EngineConfig, samples: int) -> "Setup":
        placement = Placement.default()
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
