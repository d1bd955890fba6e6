"""The protocol for a custom attention function. `docs/guides/introspection.md` shows how to write one."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, Int


class LayerSpec(NamedTuple):
    """The argument of `Attention.init`. Head counts are per device, and `dtype` is that of Q, K and V."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype
    max_model_len: int
    window: int | None


class AttentionContext(NamedTuple):
    """The last argument of `Attention.attend`. `scale`, `window` and `soft_cap` are plain Python values.

    Attributes:
        position: The token's position in its request, from 0.
        layer: The layer's index in the model, from 0.
        scale: The model multiplies its scores by this before the softmax.
        window: The sliding window: a query attends to this many of the latest keys, its own included. None means all.
        sinks: If the model has them, a logit for each head, which takes its share of the softmax and has no value.
        soft_cap: If the model has one, it turns each scaled score `s` into `soft_cap * tanh(s / soft_cap)`.
    """

    position: Int[Array, ""]
    layer: Int[Array, ""]
    scale: float
    window: int | None
    sinks: Float[Array, " heads"] | None
    soft_cap: float | None = None


class Attention(Protocol):
    """Two pure functions for one request in one layer. The object is compiled into the step, so it must be hashable."""

    def init(self, spec: LayerSpec, /) -> Any:
        """The state before a request's first token: any pytree of arrays."""

    def attend(
        self,
        state: Any,
        q: Float[Array, "heads dim"],
        k: Float[Array, "kv_heads dim"],
        v: Float[Array, "kv_heads dim"],
        context: AttentionContext,
        /,
    ) -> tuple[Float[Array, "heads dim"], Any]:
        """One token's output, and the next state, which has the same structure, shapes and dtypes.

        `q` and `k` are already rotated. Query head `h` belongs to key head `h // (heads // kv_heads)`.
        """


def is_attention(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in ("init", "attend"))
