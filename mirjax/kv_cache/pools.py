"""An engine's pools of pages: which layers share each, and what a request holds in it."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from mirjax.kv_cache.specs import AttentionSpec, CacheSpec, CrossSpec, FeatureSpec, OwnSpec, RecurrentSpec
from mirjax.types.errors import InvalidArgumentError

# Positions are 32-bit integers on the device.
MOST_POSITIONS = 2**30


class Kind(enum.StrEnum):
    """What a pool's pages hold. Pools come in this order, and a recurrent page is a request's whole state."""

    FULL = "full"
    WINDOW = "window"
    RECURRENT = "recurrent"
    FEATURES = "features"
    CROSS = "cross"


_KINDS = {RecurrentSpec: Kind.RECURRENT, OwnSpec: Kind.RECURRENT, FeatureSpec: Kind.FEATURES, CrossSpec: Kind.CROSS}
_SIZE_FIELDS = {
    Kind.FULL: "num_pages",
    Kind.WINDOW: "window_pages",
    Kind.RECURRENT: "state_slots",
    Kind.FEATURES: "encoder_pages",
    Kind.CROSS: "encoder_pages",
}


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """The layers of `specs` share a pool. With a `window`, a request gives back the pages that leave it."""

    specs: tuple[Any, ...]
    page_size: int
    page_bytes: int
    window: int | None = None
    keep_tokens: int = 0
    pages: int = 0
    host_pages: int = 0

    @property
    def kind(self) -> Kind:
        return _KINDS.get(type(self.specs[0]), Kind.FULL if self.window is None else Kind.WINDOW)

    @property
    def layers(self) -> int:
        return sum(spec.layers for spec in self.specs)

    @property
    def has_table(self) -> bool:
        """Whether a step needs each request's pages here. Image features have no table, as tokens name their rows."""
        return self.kind is not Kind.FEATURES

    @property
    def kept_pages(self) -> int:
        return self.pages_for(self.keep_tokens)

    @property
    def past_pages(self) -> int:
        """The pages before a page boundary that the query there can see."""
        return self.pages_for((self.window or MOST_POSITIONS) - 1)

    @property
    def checkpoint_pages(self) -> int:
        return self.kept_pages + self.past_pages

    @property
    def max_tokens(self) -> int:
        """The longest that one request can grow, alone."""
        grows = self.kind in (Kind.FULL, Kind.WINDOW) and self.pages <= self.checkpoint_pages
        return self.pages * self.page_size if grows else MOST_POSITIONS

    def for_scheduler(self) -> "PoolSpec":
        """The pool without what its state holds, which may be the business of a user's attention."""
        return dataclasses.replace(self, specs=(RecurrentSpec(*[1] * 6),)) if self.kind is Kind.RECURRENT else self

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def peak(self, chunk: int) -> int:
        """The most pages that a request needs to run `chunk` tokens."""
        return self.checkpoint_pages + self.pages_for(chunk) + 1

    def dropped(self, written: Any) -> Any:
        """How many pages after the kept ones a request has given back. `written` may be an array."""
        behind = written // self.page_size - self.checkpoint_pages
        return behind * (behind > 0)


def size_fields(pools: Sequence[PoolSpec]) -> list[str]:
    """The field of `EngineConfig` that sizes each pool. The first pool of attention layers has `num_pages`."""
    fields = [_SIZE_FIELDS[pool.kind] for pool in pools]
    return ["num_pages" if pools[0].kind is Kind.WINDOW else fields[0], *fields[1:]]


def group_layers(
    specs: Sequence[CacheSpec], page_size: int, token_bytes: int, max_model_len: int, keep_tokens: int | None
) -> list[PoolSpec]:
    """Pools with no size yet. `token_bytes` is attention's, and `keep_tokens` is None unless the context slides."""
    attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]

    def pool(own: Sequence[Any], window: int | None = None, keep: int = 0) -> PoolSpec:
        share = sum(spec.values_per_token for spec in own) / sum(spec.values_per_token for spec in attention)
        return PoolSpec(tuple(own), page_size, max(round(page_size * token_bytes * share), 1), window, keep)

    # A window that no request can outgrow is no window.
    reach = max_model_len if keep_tokens is None else MOST_POSITIONS
    full = [spec for spec in attention if spec.window is None or spec.window >= reach]
    sliding = () if keep_tokens is None else (max_model_len - keep_tokens, keep_tokens)
    pools = [pool(full, *sliding)] if full else []
    pools += [pool([spec], spec.window) for spec in attention if spec not in full]
    for spec in specs:
        if keep_tokens is not None and isinstance(spec, RecurrentSpec | CrossSpec):
            raise InvalidArgumentError(
                f"the context of a model with {_KINDS[type(spec)]} layers cannot slide; set context_overflow='error'"
            )
        if isinstance(spec, RecurrentSpec | OwnSpec):
            pools.append(PoolSpec((spec,), page_size, spec.state_bytes))
        elif isinstance(spec, FeatureSpec):
            pools.append(PoolSpec((spec,), page_size, page_size * spec.token_bytes))
        elif isinstance(spec, CrossSpec):
            pools.append(pool([spec]))
    return pools
