"""The engine's settings. `docs/configuration.md` explains each, and the defaults that depend on the device."""

import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mirjax.kv_cache.pools import MOST_POSITIONS, Kind, PoolSpec, group_layers
from mirjax.kv_cache.sizing import Load, Sizes, size_pools
from mirjax.kv_cache.specs import AttentionSpec, CacheSpec
from mirjax.types.attention import is_attention
from mirjax.types.checks import Checks, NamedFields
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import plain

DTYPES = ("float32", "bfloat16", "float16")
POLICIES = ("balanced", "latency", "throughput", "prefill_first", "priority", "cache_aware")
EVICTIONS = ("lru", "lfu")
ROUTINGS = ("affinity", "least_loaded", "round_robin")
BACKENDS = ("auto", "xla", "native", "pallas_tpu", "pallas_gpu")
_POLICY_MEMBERS = ("overtakes", "rank", "order_admission", "order_victims", "split_budget")

# Page size, running requests and tokens a step. A TPU's pages are large so that its tables fit in scalar memory.
_PLATFORM_DEFAULTS = {"cpu": (16, 64, 512), "gpu": (64, 256, 2048), "tpu": (128, 128, 2048)}
_FEWEST_CHECK_TOKENS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig(NamedFields):
    """Fields left at None or `auto` are chosen for the device and the model; `llm.config` has the results."""

    FIELD = "config field"

    dtype: str = "auto"
    quantization: str | None = None
    seed: int | None = None
    max_model_len: int | None = None
    context_overflow: str = "error"
    keep_tokens: int = 4

    page_size: int | None = None
    num_pages: int | None = None
    window_pages: int | None = None
    state_slots: int | None = None
    encoder_pages: int | None = None
    cache_bytes: int | None = None
    gpu_memory_utilization: float | None = None

    enable_prefix_caching: bool = True
    max_cached_pages: int | None = None
    max_checkpoints: int | None = None
    eviction: Any = "lru"
    host_pages: int = 0
    enable_conversations: bool = True
    max_conversations: int = 64

    policy: Any = "balanced"
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_waiting: int | None = None
    enable_chunked_prefill: bool = True
    preemption: str = "whole"
    admission_reserve: float = 0.05
    decode_headroom: int = 16
    starvation_limit: int = 64
    decode_steps: int = 8
    overlap: bool = True

    speculation: str | None = None
    draft_tokens: int | None = None

    tensor_parallel_size: int | None = None
    expert_parallel_size: int | None = None
    data_parallel_size: int | None = None
    routing: str = "affinity"
    peer_timeout_s: float = 300.0

    max_image_pixels: int = 64_000_000
    image_options: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)

    logits_processor: Any = None
    deterministic: bool = False
    attention: Any = "auto"
    moe_backend: str = "auto"
    recurrent_backend: str = "auto"
    interpret: bool = False
    scan_layers: bool | None = None
    compilation_cache: bool | str = True
    progress: bool = True

    def __post_init__(self) -> None:
        check = Checks(self)
        if isinstance(self.dtype, np.dtype | type):
            check.store("dtype", np.dtype(self.dtype).name)
        check.choice("dtype", ("auto", *DTYPES))
        check.choice("context_overflow", ("error", "slide"))
        check.require("quantization", self.quantization in (None, "int8"), "'int8' or None")
        check.choice("routing", ROUTINGS)
        check.choice("preemption", ("whole", "partial", "off"))
        if isinstance(self.attention, str):
            check.choice("attention", BACKENDS)
        else:
            wanted = "a name, or a hashable instance with the methods init and attend, such as a frozen dataclass"
            check.require("attention", is_attention(self.attention), wanted)
        check.choice("moe_backend", BACKENDS)
        check.choice("recurrent_backend", tuple(name for name in BACKENDS if name != "native"))
        if isinstance(self.policy, str):
            check.choice("policy", POLICIES)
        else:
            whole = not isinstance(self.policy, type) and all(hasattr(self.policy, m) for m in _POLICY_MEMBERS)
            check.require("policy", whole, "a name, or an instance of a subclass of mirjax.Policy")
        ordered = self.eviction in EVICTIONS if isinstance(self.eviction, str) else callable(self.eviction)
        check.require("eviction", ordered, f"{', '.join(EVICTIONS)} or a function from mirjax.PageFacts to a number")
        processor = self.logits_processor
        valid = processor is None or (callable(processor) and isinstance(processor, Hashable))
        check.require(
            "logits_processor", valid, "a function of logits and a mirjax.LogitsContext, or a hashable callable"
        )
        check.integer("seed", optional=True)
        check.integer("max_model_len", 2, optional=True)
        for name in (
            "page_size",
            "num_pages",
            "window_pages",
            "state_slots",
            "encoder_pages",
            "cache_bytes",
            "max_num_seqs",
            "max_num_batched_tokens",
            "max_waiting",
            "draft_tokens",
            "tensor_parallel_size",
            "expert_parallel_size",
            "data_parallel_size",
        ):
            check.integer(name, 1, optional=True)
        for name in ("max_cached_pages", "max_checkpoints"):
            check.integer(name, 0, optional=True)
        for name in ("host_pages", "decode_headroom", "keep_tokens"):
            check.integer(name, 0)
        for name in ("max_conversations", "starvation_limit", "decode_steps", "max_image_pixels"):
            check.integer(name, 1)
        check.number("admission_reserve", 0, 1)
        check.number("gpu_memory_utilization", 0, 1, above=True, optional=True)
        check.number("peer_timeout_s", 0, above=True)
        for name in (
            "enable_prefix_caching",
            "enable_conversations",
            "enable_chunked_prefill",
            "overlap",
            "deterministic",
            "interpret",
            "progress",
        ):
            check.flag(name)
        check.flag("scan_layers", optional=True)
        if isinstance(self.speculation, os.PathLike):
            check.store("speculation", os.fspath(self.speculation))
        named = self.speculation is None or (isinstance(self.speculation, str) and bool(self.speculation))
        check.require("speculation", named, "'ngram', a draft model's hub id or folder, or None")
        check.require("image_options", isinstance(self.image_options, Mapping | None), "a dict of settings")
        given = plain(self.compilation_cache)
        check.store("compilation_cache", os.fspath(given) if isinstance(given, os.PathLike) else given)
        check.require("compilation_cache", isinstance(self.compilation_cache, bool | str), "True, False or a folder")
        if self.num_pages is not None and self.cache_bytes is not None:
            raise InvalidArgumentError("num_pages and cache_bytes both size the pool; give only one")

    _OLD_POOL = frozenset({"num_pages", "cache_bytes"})

    def replace(self, **fields: Any) -> "EngineConfig":
        """A copy with these fields changed. A new size of pool replaces the old one, however that was given."""
        pool: dict[str, Any] = dict.fromkeys(self._OLD_POOL if fields.keys() & EngineConfig._OLD_POOL else ())
        return EngineConfig(**self.to_dict() | pool | fields)

    def to_dict(self) -> dict[str, Any]:
        """The fields that a user can set."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(EngineConfig)}

    def resolve(
        self,
        platform: str,
        *,
        context: int,
        token_bytes: int,
        spare_bytes: int,
        specs: Sequence[CacheSpec] = (),
        draft_bytes: int = 0,
        whole_spans: bool = False,
    ) -> "ResolvedConfig":
        """Fills in every size.

        Args:
            platform: `cpu`, `gpu` or `tpu`.
            context: The most positions that the model knows.
            token_bytes: What one token takes in all attention layers.
            spare_bytes: The memory for pools whose size is not given.
            specs: The model's layers; by default all are full.
            draft_bytes: What one token takes in a draft model, whose pages are numbered as the first pool's.
            whole_spans: The model is an encoder, so no prompt can be cut over steps.
        """
        page_size, max_num_seqs, budget = _PLATFORM_DEFAULTS.get(platform, _PLATFORM_DEFAULTS["cpu"])
        page_size, max_num_seqs = self.page_size or page_size, self.max_num_seqs or max_num_seqs
        max_model_len, slides = self.max_model_len or context, self.context_overflow == "slide"
        if max_model_len > context:
            raise InvalidArgumentError(
                f"max_model_len is {max_model_len}, but the model knows {context} positions; lower it"
            )
        if slides and self.keep_tokens >= max_model_len:
            raise InvalidArgumentError(
                f"keep_tokens is {self.keep_tokens}, which leaves no window in a context of {max_model_len}; lower it"
            )
        # A step ends at the first text that does not fit, which in a small one wastes much.
        budget = max(budget, 2 * max_model_len) if whole_spans else budget
        budget = self.max_num_batched_tokens or (budget if self.enable_chunked_prefill else max_model_len)
        specs, keep = specs or [AttentionSpec(1, 1, 1, 1)], self.keep_tokens if slides else None
        first, *others = group_layers(specs, page_size, token_bytes, max_model_len, keep)
        pools = size_pools(
            [dataclasses.replace(first, page_bytes=first.page_bytes + page_size * draft_bytes), *others],
            Load(max_num_seqs, MOST_POSITIONS if slides else max_model_len, budget),
            Sizes(spare_bytes=spare_bytes, **{n: getattr(self, n) for n in Sizes._fields if n != "spare_bytes"}),
        )
        pages = {pool.kind: pool.pages for pool in pools if pool is not pools[0] or pool.kind is Kind.RECURRENT}
        if not self.enable_chunked_prefill and self.max_num_batched_tokens is None:
            budget = min(budget, *(pool.max_tokens for pool in pools))
        sizes: dict[str, Any] = {
            "max_model_len": max_model_len,
            "page_size": page_size,
            "num_pages": pools[0].pages,
            "window_pages": pages.get(Kind.WINDOW),
            "state_slots": pages.get(Kind.RECURRENT),
            "encoder_pages": pages.get(Kind.FEATURES, pages.get(Kind.CROSS)),
            "cache_bytes": None,
            "max_num_seqs": max_num_seqs,
            "max_num_batched_tokens": budget,
            "pools": pools,
            "platform": platform,
            "tensor_parallel_size": self.tensor_parallel_size or 1,
            "expert_parallel_size": self.expert_parallel_size or 1,
            "data_parallel_size": self.data_parallel_size or 1,
        }
        return ResolvedConfig(**vars(self) | sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedConfig(EngineConfig):
    """An `EngineConfig` whose sizes are all known, as the scheduler and the runtime need it."""

    max_model_len: int
    page_size: int
    num_pages: int
    max_num_seqs: int
    max_num_batched_tokens: int
    tensor_parallel_size: int
    expert_parallel_size: int
    data_parallel_size: int
    pools: tuple[PoolSpec, ...] = dataclasses.field(repr=False)
    platform: str = dataclasses.field(default="cpu", repr=False, compare=False)

    # Here these may have followed from the others.
    _OLD_POOL = EngineConfig._OLD_POOL | {"window_pages", "state_slots", "encoder_pages"}

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its output."""
        return MOST_POSITIONS if self.context_overflow == "slide" else self.max_model_len

    @property
    def can_slide(self) -> bool:
        return not self.pools_of(Kind.RECURRENT, Kind.CROSS)

    @property
    def most_drafts(self) -> int:
        """A lookup's drafts cost nothing to make, so by default it makes more."""
        return 0 if self.speculation is None else self.draft_tokens or (7 if self.speculation == "ngram" else 3)

    @property
    def check_tokens(self) -> int:
        """The most tokens in a step that checks drafts."""
        return min(max(self.max_num_seqs, _FEWEST_CHECK_TOKENS, self.most_drafts + 1), self.max_num_batched_tokens)

    @property
    def lookahead(self) -> int:
        """The most positions that a decode writes in one step."""
        return max(self.decode_steps, self.most_drafts + 1)

    @property
    def pool_bytes(self) -> int:
        """Those of all the pools, on one device."""
        return sum(pool.pages * pool.page_bytes for pool in self.pools)

    def pools_of(self, *kinds: Kind) -> tuple[PoolSpec, ...]:
        return tuple(pool for pool in self.pools if pool.kind in kinds)

    def width(self, pool: PoolSpec) -> int:
        """The most pages that one request holds in a pool."""
        if pool.kind is Kind.RECURRENT:
            return 1
        chunk = max(self.max_num_batched_tokens, self.lookahead)
        return min(pool.pages, pool.pages_for(self.max_length), pool.peak(chunk))


def config_of(config: Any) -> EngineConfig:
    """From an `EngineConfig`, a dict of its fields, an ml_collections `ConfigDict` of them, or None."""
    if isinstance(config, EngineConfig):
        return config
    fields = config.to_dict() if hasattr(config, "to_dict") else {} if config is None else config
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(f"a config is an EngineConfig, a dict or a ConfigDict, not {config!r:.80}")
    return EngineConfig().replace(**{str(name): value for name, value in fields.items()})
