"""`EngineConfig`, the engine's settings, and `ResolvedConfig`, the same with every size filled in.

Each field is declared once, with `setting`. Its validation, its entry in `help`, its `--config.FIELD` flag and its
treatment by snapshots, forks and sweeps follow from that.
"""

import dataclasses
import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mirjax.config.declaration import OnChange, SettingDeclaration, Trait, setting
from mirjax.kv_cache.pool_spec import MOST_POSITIONS, PoolSpec, group_layers, size_fields
from mirjax.kv_cache.sizing import Load, Sizes, size_pools
from mirjax.kv_cache.specs import AttentionSpec, CacheSpec, Kind, RoutesSpec, TokenSpec, stored_in
from mirjax.types.attention import is_attention
from mirjax.types.checks import Choice, Integer, Number, Satisfies, boolean, require
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.fields import NamedFields, check_fields, declarations, document_fields
from mirjax.types.values import plain

DTYPES = ("float32", "bfloat16", "float16")
POLICIES = ("balanced", "latency", "throughput", "prefill_first", "priority", "cache_aware")
EVICTIONS = ("lru", "lfu")
ROUTINGS = ("affinity", "least_loaded", "round_robin")
BACKENDS = ("auto", "xla", "native", "pallas_tpu", "pallas_gpu")
_POLICY_MEMBERS = ("overtakes", "rank", "order_admission", "order_victims", "split_budget")

# The default `page_size`, `max_num_seqs` and `max_num_batched_tokens`. A TPU's pages are large so that its block tables
# fit in scalar memory.
_PLATFORM_DEFAULTS = {"cpu": (16, 64, 512), "gpu": (64, 256, 2048), "tpu": (128, 128, 2048)}
_FEWEST_CHECK_TOKENS = 32
_DEFAULT_LORAS = 4

# What the default size of a pool depends on, and what the default sharding does. `mesh` is an argument of `LLM`.
_POOL_INPUTS = (
    *("num_pages", "cache_bytes", "gpu_memory_utilization"),
    *("kv_cache_dtype", "page_size", "context_overflow", "max_model_len", "max_num_seqs"),
)
_MESH_INPUTS = ("mesh", "tensor_parallel_size", "expert_parallel_size", "data_parallel_size")


def _dtype_name(name: str, value: Any) -> str:
    """A NumPy or JAX dtype stands for its name."""
    return Choice(("auto", *DTYPES))(name, np.dtype(value).name if isinstance(value, np.dtype | type) else value)


def _is_policy(value: Any) -> bool:
    return not isinstance(value, type) and all(hasattr(value, member) for member in _POLICY_MEMBERS)


def _is_eviction(value: Any) -> bool:
    return value in EVICTIONS if isinstance(value, str) else callable(value)


def _is_processor(value: Any) -> bool:
    return callable(value) and isinstance(value, Hashable)


def _hooks(name: str, value: Any) -> dict[str, Any] | None:
    valid = isinstance(value, Mapping) and all(isinstance(key, str) and callable(value[key]) for key in value)
    require(name, value, valid, "a dict from sites, such as 'layers.0.resid_post', to functions")
    return dict(value) or None


def _speculation(name: str, value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    require(name, value, isinstance(value, str) and bool(value), "'ngram', a draft model's hub id or folder, or None")
    return value


def _compilation_cache(name: str, value: Any) -> bool | str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else plain(value)
    require(name, value, isinstance(value, bool | str), "True, False or a folder")
    return value


@document_fields
@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig(NamedFields):
    """The engine's settings.

    A field left at None or `auto` is chosen for the device and the model, and `llm.config` has the result.
    """

    FIELD = "config field"

    # The model and its context.
    dtype: str = setting(
        "auto",
        Choice(("auto", *DTYPES), otherwise=_dtype_name),
        "The dtype of the weights, and by default of the KV cache.",
        OnChange.RECOMPUTE,
        Trait.WEIGHTS,
        inherit_unless=(),
    )
    quantization: str | None = setting(
        None,
        Satisfies(lambda value: value in ("int8", "int4"), "'int8', 'int4' or None"),
        "`int8` or `int4` quantises the weights as they load.",
        OnChange.RECOMPUTE,
        Trait.WEIGHTS,
    )
    activation_dtype: str = setting(
        "auto",
        Choice(("auto", "int8")),
        "`int8` rounds the inputs of quantised matmuls in blocks, for integer dot products on a CPU.",
        OnChange.RECOMPUTE,
        Trait.WEIGHTS | Trait.ADDED,
    )
    seed: int | None = setting(
        None,
        Integer(),
        "Seeds the requests that have no seed. By default it is random.",
        OnChange.CARRY,
        Trait.PER_PROCESS | Trait.BATCH_RESULTS,
    )
    max_model_len: int | None = setting(
        None,
        Integer(2),
        "The most tokens in a prompt and its output, or in view if the context slides. By default, the model's limit.",
        OnChange.RECOMPUTE,
        Trait.BATCH_RESULTS,
        inherit_unless=(),
    )
    context_overflow: str = setting(
        "error",
        Choice(("error", "slide")),
        "Whether `max_model_len` limits a request, or the context slides so that it can go on.",
        OnChange.RECOMPUTE,
        Trait.BATCH_RESULTS,
    )
    keep_tokens: int = setting(
        4,
        Integer(0),
        "The first tokens that stay in view as attention sinks when the context slides.",
        OnChange.RECOMPUTE,
    )

    # The size of the KV cache.
    kv_cache_dtype: str = setting(
        "auto",
        Choice(("auto", "int8", "fp8")),
        "`int8` or `fp8` rounds K and V to 8 bits, with a scale for each token and head. `auto` keeps them in `dtype`.",
        OnChange.RECOMPUTE,
        Trait.ADDED,
    )
    page_size: int | None = setting(
        None, Integer(1), "The tokens in one page (block) of the KV cache.", OnChange.RECOMPUTE, inherit_unless=()
    )
    num_pages: int | None = setting(
        None,
        Integer(1),
        "The size of the KV cache in pages. By default it follows the free memory.",
        OnChange.RECOMPUTE,
        Trait.CACHE_SIZE | Trait.POOL_PAGES,
        inherit_unless=_POOL_INPUTS,
    )
    window_pages: int | None = setting(
        None,
        Integer(1),
        "The pages for sliding-window layers, in a model that has full attention too.",
        OnChange.RECOMPUTE,
        Trait.POOL_PAGES,
        inherit_unless=_POOL_INPUTS,
    )
    state_slots: int | None = setting(
        None,
        Integer(1),
        "The number of recurrent states that the cache holds. It also limits the requests that run at once.",
        OnChange.RECOMPUTE,
        Trait.POOL_PAGES,
        inherit_unless=_POOL_INPUTS,
    )
    encoder_pages: int | None = setting(
        None,
        Integer(1),
        "The pages for image features, or for an encoder-decoder's cross-attention K and V.",
        OnChange.RECOMPUTE,
        Trait.POOL_PAGES,
        inherit_unless=_POOL_INPUTS,
    )
    cache_bytes: int | None = setting(
        None,
        Integer(1),
        "The size of the KV cache in bytes, in place of `num_pages`.",
        OnChange.RECOMPUTE,
        Trait.CACHE_SIZE,
    )
    gpu_memory_utilization: float | None = setting(
        None,
        Number(0, 1, above=True),
        "The share of a device's memory that the engine may use. By default 0.9 on a GPU.",
        OnChange.CARRY,
        Trait.HOST,
    )

    # Prefix caching.
    enable_prefix_caching: bool = setting(
        True, boolean, "Reuses the KV cache of a prefix that an earlier request computed.", OnChange.RECOMPUTE
    )
    max_cached_pages: int | None = setting(
        None,
        Integer(0),
        "The most pages that stay cached on the device with no request using them.",
        OnChange.RECOMPUTE,
    )
    max_checkpoints: int | None = setting(
        None,
        Integer(0),
        "The most recurrent states or sliding windows that are saved on the device for prefix caching. 0 saves none.",
        OnChange.RECOMPUTE,
    )
    eviction: Any = setting(
        "lru",
        Satisfies(_is_eviction, f"{', '.join(EVICTIONS)} or a function from mirjax.PageFacts to a number"),
        f"Which cached page is evicted first: {', '.join(EVICTIONS)} or a function from `PageFacts` to a number.",
        OnChange.RECOMPUTE,
        Trait.USER_CODE,
    )
    host_pages: int = setting(
        0, Integer(0), "The pages of host memory that evicted pages are offloaded to (CPU offload).", OnChange.RECOMPUTE
    )
    enable_conversations: bool = setting(
        True,
        boolean,
        "Keeps a conversation's pages between its requests. If off, `context_key` is ignored.",
        OnChange.RECOMPUTE,
    )
    max_conversations: int = setting(
        64, Integer(1), "The most conversations that are kept. The least recent is released first.", OnChange.RECOMPUTE
    )

    # Scheduling.
    policy: Any = setting(
        "balanced",
        Choice(POLICIES, otherwise=Satisfies(_is_policy, "a name, or an instance of a subclass of mirjax.Policy")),
        "The scheduling policy: a name, or an instance of a subclass of `Policy`.",
        OnChange.CARRY,
        Trait.USER_CODE,
    )
    max_num_seqs: int | None = setting(
        None, Integer(1), "The most requests that run at once.", OnChange.RECOMPUTE, inherit_unless=()
    )
    max_num_batched_tokens: int | None = setting(
        None,
        Integer(1),
        "The most tokens in one step.",
        OnChange.RECOMPUTE,
        inherit_unless=("enable_chunked_prefill", "max_model_len"),
    )
    max_waiting: int | None = setting(
        None, Integer(1), "The most requests that wait. One more ends with `queue_full`.", OnChange.CARRY
    )
    enable_chunked_prefill: bool = setting(
        True, boolean, "Lets a prompt's prefill be split over several steps.", OnChange.RECOMPUTE
    )
    preemption: str = setting(
        "whole",
        Choice(("whole", "partial", "off")),
        "How a running request is preempted when another needs a page and none is available.",
        OnChange.RECOMPUTE,
    )
    admission_reserve: float = setting(
        0.05,
        Number(0, 1),
        "The share of the KV cache that a new request must leave available, so that running ones can grow.",
        OnChange.CARRY,
    )
    decode_headroom: int = setting(
        16, Integer(0), "The output tokens that a request gets pages for when it is admitted.", OnChange.CARRY
    )
    starvation_limit: int = setting(
        64, Integer(1), "The steps that a request may be passed over before admission pauses for it.", OnChange.CARRY
    )
    decode_steps: int = setting(
        8,
        Integer(1),
        "The most tokens that a request decodes in one step. Fewer makes streams smoother and admission sooner.",
        OnChange.CARRY_WITHOUT_WINDOWS,
    )
    overlap: bool = setting(True, boolean, "Schedules the next step while the device runs this one.", OnChange.CARRY)

    # Speculative decoding.
    speculation: str | None = setting(
        None,
        _speculation,
        "Turns on speculative decoding: `ngram` for prompt lookup, or a draft model's hub id or folder.",
        OnChange.CARRY_WITHOUT_WINDOWS,
        Trait.PER_PROCESS,
    )
    draft_tokens: int | None = setting(
        None,
        Integer(1),
        "The most draft tokens for a request in one step. By default 7 for `ngram`, and 3 for a draft model.",
        OnChange.CARRY_WITHOUT_WINDOWS,
    )

    # LoRA adapters.
    max_loras: int | None = setting(
        None,
        Integer(1),
        "The most adapters that a replica runs at once. Setting it reserves their memory. By default it is "
        f"{_DEFAULT_LORAS}, and the first `add_lora` takes the memory.",
        OnChange.RECOMPUTE,
        Trait.ADDED,
    )
    max_lora_rank: int = setting(16, Integer(1), "The highest rank of an adapter.", OnChange.CARRY, Trait.ADDED)
    lora_experts: bool | None = setting(
        None,
        boolean,
        "Allows adapters of the routed experts. By default it does if they take at most 256 MiB.",
        OnChange.CARRY,
        Trait.ADDED,
    )

    # Several devices.
    tensor_parallel_size: int | None = setting(
        None,
        Integer(1),
        "The devices that the attention heads, the MLPs and the vocabulary are sharded over.",
        OnChange.CARRY,
        Trait.WEIGHTS,
        inherit_unless=_MESH_INPUTS,
    )
    expert_parallel_size: int | None = setting(
        None,
        Integer(1),
        "The groups of devices that the experts of a mixture are divided among.",
        OnChange.CARRY,
        Trait.WEIGHTS,
        inherit_unless=_MESH_INPUTS,
    )
    data_parallel_size: int | None = setting(
        None,
        Integer(1),
        "The number of replicas. Each has a scheduler state and a KV cache.",
        OnChange.RECOMPUTE,
        Trait.WEIGHTS,
        inherit_unless=_MESH_INPUTS,
    )
    routing: str = setting("affinity", Choice(ROUTINGS), "How a request is assigned to a replica.", OnChange.CARRY)
    peer_timeout_s: float = setting(
        300.0,
        Number(0, above=True),
        "The seconds to wait for another host, or for the other engine in disaggregated prefill.",
        OnChange.CARRY,
        Trait.HOST,
    )

    # Images.
    max_image_pixels: int = setting(
        64_000_000,
        Integer(1),
        "An image with more pixels than this is refused before it is decoded.",
        OnChange.CARRY,
        Trait.HOST | Trait.FRONTEND,
    )
    image_options: Mapping[str, Any] | None = setting(
        None,
        Satisfies(lambda value: isinstance(value, Mapping), "a dict of settings"),
        "A dict that overrides settings of the checkpoint's image processor.",
        OnChange.CARRY,
        Trait.FRONTEND | Trait.BATCH_RESULTS,
        hash=False,
    )

    # Kernels and compilation.
    logits_processor: Any = setting(
        None,
        Satisfies(_is_processor, "a function of logits and a mirjax.LogitsContext, or a hashable callable"),
        "A JAX function of one request's logits and a `LogitsContext`, which is compiled into the step.",
        OnChange.CARRY,
        Trait.USER_CODE,
    )
    hooks: Mapping[str, Any] | None = setting(
        None,
        _hooks,
        "A dict from sites to JAX functions of one token's activation and a `HookContext`, which are compiled into the "
        "step.",
        OnChange.RECOMPUTE,
        Trait.USER_CODE | Trait.ADDED,
        hash=False,
    )
    deterministic: bool = setting(
        False,
        boolean,
        "Makes results batch-invariant: the same bits under every schedule.",
        OnChange.RECOMPUTE,
    )
    attention: Any = setting(
        "auto",
        Choice(
            BACKENDS,
            otherwise=Satisfies(
                is_attention,
                "a name, or a hashable instance with the methods init and attend, such as a frozen dataclass",
            ),
        ),
        "The attention kernel, or an object with the methods `init` and `attend`.",
        OnChange.CARRY_BETWEEN_KERNELS,
        Trait.USER_CODE,
    )
    moe_backend: str = setting("auto", Choice(BACKENDS), "The kernel for the experts' grouped matmul.", OnChange.CARRY)
    matmul_backend: str = setting(
        "auto",
        Choice(tuple(name for name in BACKENDS if name != "native")),
        "The kernel for quantised dense weights.",
        OnChange.CARRY,
        Trait.ADDED,
    )
    recurrent_backend: str = setting(
        "auto",
        Choice(tuple(name for name in BACKENDS if name != "native")),
        "The kernel for the gated delta rule.",
        OnChange.CARRY,
    )
    interpret: bool = setting(
        False, boolean, "Runs Pallas kernels in their interpreter, on any device.", OnChange.CARRY
    )
    scan_layers: bool | None = setting(
        None,
        boolean,
        "Runs the layers under `lax.scan`, which compiles sooner. By default on for a TPU, and for a CPU with the C++ "
        "kernels.",
        OnChange.CARRY,
        Trait.WEIGHTS,
    )
    compilation_cache: bool | str = setting(
        True,
        _compilation_cache,
        "Keeps compiled programs on disk. A string names the folder, and False leaves caching to JAX.",
        OnChange.CARRY,
        Trait.HOST | Trait.PER_PROCESS | Trait.COSMETIC,
    )
    progress: bool = setting(
        True,
        boolean,
        "Shows progress bars on stderr for loading, compiling and long batches.",
        OnChange.CARRY,
        Trait.HOST | Trait.PER_PROCESS | Trait.COSMETIC,
    )

    def __post_init__(self) -> None:
        check_fields(self, CONFIG_FIELDS)
        if self.num_pages is not None and self.cache_bytes is not None:
            raise InvalidArgumentError("num_pages and cache_bytes both size the pool; give only one")

    # The fields that `replace` clears when it is given a new size for the KV cache.
    _CLEARED_BY_RESIZE = Trait.CACHE_SIZE

    def replace(self, **fields: Any) -> "EngineConfig":
        """A copy with these fields changed. A new `num_pages` or `cache_bytes` replaces an old value of either."""
        values = self.to_dict()
        if fields.keys() & fields_with(Trait.CACHE_SIZE):
            values |= dict.fromkeys(fields_with(self._CLEARED_BY_RESIZE))
        return EngineConfig(**values | fields)

    def to_dict(self) -> dict[str, Any]:
        """The fields that a user can set, by name."""
        return {name: getattr(self, name) for name in CONFIG_FIELDS}

    def resolve(
        self,
        platform: str,
        *,
        context: int,
        token_bytes: int,
        spare_bytes: int,
        specs: Sequence[CacheSpec] = (),
        draft_specs: Sequence[CacheSpec] = (),
        whole_spans: bool = False,
        routes: RoutesSpec | None = None,
    ) -> "ResolvedConfig":
        """Fills in every size for a platform and a model, and divides the KV cache into pools.

        Args:
            platform: `cpu`, `gpu` or `tpu`.
            context: The model's context length.
            token_bytes: The bytes of one token's K and V in all attention layers, as floats.
            spare_bytes: The memory for pools whose size is not given.
            specs: What the model's layers cache. By default all have full attention.
            draft_specs: The same for a draft model, which shares the first pool's page numbers.
            whole_spans: The model is an encoder, so its prefill cannot be chunked.
            routes: What a mixture of experts keeps of its routing, if its first pool holds every token.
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
        # An encoder's step ends at the first text that does not fit, so a small budget would go largely unused.
        budget = max(budget, 2 * max_model_len) if whole_spans else budget
        budget = self.max_num_batched_tokens or (budget if self.enable_chunked_prefill else max_model_len)
        specs, keep = specs or [AttentionSpec(1, 1, 1, 1)], self.keep_tokens if slides else None
        specs, draft_specs = stored_in(specs, self.kv_cache_dtype), stored_in(draft_specs, self.kv_cache_dtype)
        float_bytes = token_bytes / max(sum(spec.values_per_token for spec in specs if isinstance(spec, TokenSpec)), 1)
        first, *others = group_layers(specs, page_size, float_bytes, max_model_len, keep)
        routes = routes if first.kind is Kind.FULL else None
        draft_bytes = sum(
            spec.page_bytes(page_size, float_bytes) for spec in draft_specs if isinstance(spec, TokenSpec)
        )
        beside = round(draft_bytes) + (routes.page_bytes(page_size) if routes else 0)
        pools = size_pools(
            [dataclasses.replace(first, page_bytes=first.page_bytes + beside), *others],
            Load(max_num_seqs, MOST_POSITIONS if slides else max_model_len, budget),
            Sizes(spare_bytes=spare_bytes, **{n: getattr(self, n) for n in Sizes._fields if n != "spare_bytes"}),
        )
        pages = {field: pool.pages for field, pool in zip(size_fields(pools), pools, strict=True)}
        if not self.enable_chunked_prefill and self.max_num_batched_tokens is None:
            budget = min(budget, *(pool.max_tokens for pool in pools))
        sizes: dict[str, Any] = {
            "max_model_len": max_model_len,
            "page_size": page_size,
            "num_pages": pools[0].pages,
            "window_pages": pages.get("window_pages"),
            "state_slots": pages.get("state_slots"),
            "encoder_pages": pages.get("encoder_pages"),
            "cache_bytes": None,
            "max_num_seqs": max_num_seqs,
            "max_num_batched_tokens": budget,
            "pools": pools,
            "platform": platform,
            "routes": routes,
            "tensor_parallel_size": self.tensor_parallel_size or 1,
            "expert_parallel_size": self.expert_parallel_size or 1,
            "data_parallel_size": self.data_parallel_size or 1,
        }
        return ResolvedConfig(**self.to_dict() | sizes)


CONFIG_FIELDS: Mapping[str, SettingDeclaration] = declarations(EngineConfig)


@functools.cache
def fields_with(traits: Trait) -> tuple[str, ...]:
    """The names of the config fields that have any of these traits, in the order of their declaration."""
    return tuple(name for name, declaration in CONFIG_FIELDS.items() if declaration.traits & traits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedConfig(EngineConfig):
    """An `EngineConfig` whose sizes are all known, as the scheduler and the runtime need it.

    They read its derived values in every step, so each is computed once.
    """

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
    routes: RoutesSpec | None = dataclasses.field(default=None, repr=False, compare=False)

    # The other pools' sizes may have been derived from the old size.
    _CLEARED_BY_RESIZE = Trait.CACHE_SIZE | Trait.POOL_PAGES

    @functools.cached_property
    def max_length(self) -> int:
        """The most tokens in a prompt and its output."""
        return MOST_POSITIONS if self.context_overflow == "slide" else self.max_model_len

    @functools.cached_property
    def can_slide(self) -> bool:
        """Whether the model allows `context_overflow="slide"`."""
        return all(pool.can_slide for pool in self.pools)

    @functools.cached_property
    def most_drafts(self) -> int:
        """The most draft tokens for one request in a step. Prompt lookup costs nothing, so its default is higher."""
        if self.speculation is None:
            return 0
        return self.draft_tokens or (7 if self.speculation == "ngram" else 3)

    @functools.cached_property
    def check_tokens(self) -> int:
        """The most tokens in a step that verifies drafts."""
        return min(max(self.max_num_seqs, _FEWEST_CHECK_TOKENS, self.most_drafts + 1), self.max_num_batched_tokens)

    @functools.cached_property
    def lookahead(self) -> int:
        """The most positions that one decoding request writes to the KV cache in a step."""
        return max(self.decode_steps, self.most_drafts + 1)

    @functools.cached_property
    def pool_bytes(self) -> int:
        """The bytes of all the pools on one device."""
        return sum(pool.pages * pool.page_bytes for pool in self.pools)

    @functools.cached_property
    def lora_slots(self) -> int:
        """The most adapters that a replica runs at once."""
        return self.max_loras or _DEFAULT_LORAS

    @functools.cached_property
    def stores(self) -> tuple[tuple[int, PoolSpec], ...]:
        """Each paged array on the device, with the number of the pool whose pages it has.

        Those are the pools themselves, and then any routes, which have the first pool's pages and count in its bytes.
        """
        if self.routes is None:
            return tuple(enumerate(self.pools))
        routes = dataclasses.replace(
            self.pools[0], specs=(self.routes,), page_bytes=self.routes.page_bytes(self.page_size)
        )
        return *enumerate(self.pools), (0, routes)

    def pools_of(self, *spec_types: type) -> tuple[PoolSpec, ...]:
        """The pools for layers with these types of spec, in the order of `pools`."""
        return tuple(pool for pool in self.pools if isinstance(pool.specs[0], spec_types))

    def width(self, pool: PoolSpec) -> int:
        """The width of a pool's block table: the most pages that one request holds in it."""
        chunk = max(self.max_num_batched_tokens, self.lookahead)
        return min(pool.pages, pool.held(self.max_length, chunk))


def config_of(config: Any) -> EngineConfig:
    """Makes an `EngineConfig` from another, a dict of its fields, an ml_collections `ConfigDict` of them, or None."""
    if isinstance(config, EngineConfig):
        return config
    if config is None:
        return EngineConfig()
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(f"a config is an EngineConfig, a dict or a ConfigDict, not {config!r:.80}")
    return EngineConfig().replace(**{str(name): value for name, value in fields.items()})
