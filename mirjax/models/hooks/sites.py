"""Hook sites: named points in a block, where an activation can be read or replaced.

A layer passes a value through `place.sites`, and goes on with what comes back. The hooks travel in the memory's
attribute `hooks`. Hidden states, steering, captures, patches, the user's functions and routed experts are all hooks.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config.parallel import TENSOR_AXIS
from mirjax.types.hooks import KEYS, Shape

RESID_PRE, ATTN_PATTERN, HEAD_OUT, ATTN_OUT = "resid_pre", "attn_pattern", "head_out", "attn_out"
MLP_ACT, MLP_OUT, RESID_POST = "mlp_act", "mlp_out", "resid_post"
# A request reaches these two only through `return_routed_experts` and `hidden_states`.
ROUTED_EXPERTS, FINAL_NORM = "routed_experts", "final_norm"


class Point(NamedTuple):
    """A site, as a forward pass reaches it.

    Attributes:
        layer: Under `lax.scan` it is traced, and is one of `layers`.
        shape: That of one token's value, over all devices. None unless it is in floats.
        repeated: The block has passed a value through this name before.
    """

    name: str
    layer: int | Int[Array, ""]
    layers: range
    shape: Shape | None
    repeated: bool = False


class Hook(Protocol):
    """A pytree that reads or changes the values at some sites. `edits` says whether it may change any."""

    @property
    def edits(self) -> bool: ...

    def may_act(self, point: Point) -> bool:
        """Whether the program needs its code at this site."""

    def acts(self, point: Point) -> Bool[Array, ""] | bool:
        """Whether it has work there in this step."""

    def visit(self, point: Point, value: Array) -> tuple[Array, Self]:
        """The value to go on with, and the hook's next state. It has no effect where it does not act."""


class Pattern(Protocol):
    """A layer's attention weights, which the kernels never write out."""

    def weights(self) -> Float[Array, "tokens heads keys"]: ...

    def mix(self, weights: Float[Array, "tokens heads keys"]) -> Float[Array, "tokens heads dim"]:
        """The sum of V under these weights. A key that a token cannot see adds nothing."""


class Sites:
    """The sites of one call of a block. It holds the hooks' state while the block runs."""

    def __init__(self, hooks: Sequence[Hook] = (), layer: int | Array = 0, layers: range = range(1)) -> None:
        self._hooks, self._layer, self._layers = list(hooks), layer, layers
        self._passed: set[str] = set()
        self._hidden: tuple[str, ...] = ()

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(self._hooks)

    def __call__(self, name: str, value: Array, *, size: int | None = None) -> Array:
        """Passes a `[tokens, ...]` value through a site.

        If tensor parallelism shards the value's second axis, `size` is that axis's whole length.
        """
        if not self._hooks or name in self._hidden:
            return value
        shape = (size or value.shape[1], *value.shape[2:]) if jnp.issubdtype(value.dtype, jnp.floating) else None
        value, self._hooks[:] = _visit(self._hooks, self._point(name, shape), value)
        return value

    def attention(self, attended: Array, heads: int, pattern: Callable[[], Pattern]) -> Array:
        """The site of the attention pattern, which is computed only in a layer where a hook asks for it.

        Returns the kernel's output `attended`, corrected for any change to the pattern.
        """
        if not self._hooks:
            return attended
        point = self._point(ATTN_PATTERN, (heads, KEYS))
        if not (asking := [hook for hook in self._hooks if hook.may_act(point)]):
            return attended

        def visit(attended: Array, hooks: list[Hook]) -> tuple[Array, list[Hook]]:
            source = pattern()
            changed, hooks = _visit(hooks, point, weights := source.weights())
            if any(hook.edits for hook in asking):
                attended = (attended + source.mix(changed - weights)).astype(attended.dtype)
            return attended, hooks

        wanted = functools.reduce(jnp.logical_or, (hook.acts(point) for hook in asking))
        attended, self._hooks[:] = lax.cond(wanted, visit, lambda *same: same, attended, self._hooks)
        return attended

    def without(self, *names: str) -> "Sites":
        """The same sites for a layer inside another, whose values under these names are not the block's."""
        inner = copy.copy(self)
        inner._hidden = (*self._hidden, *names)
        return inner

    def _point(self, name: str, shape: Shape | None) -> Point:
        repeated = name in self._passed
        self._passed.add(name)
        return Point(name, self._layer, self._layers, shape, repeated)


def _visit(hooks: list[Hook], point: Point, local: Array) -> tuple[Array, list[Hook]]:
    """Runs the hooks in order on the value, which they see whole and, unless it is integers, in float32."""
    if not (asking := [index for index, hook in enumerate(hooks) if hook.may_act(point)]):
        return local, hooks
    hooks, value, shard = list(hooks), local, local.shape[1]
    size = shard if point.shape is None else point.shape[0]
    if size != shard:
        value = lax.all_gather(value, TENSOR_AXIS, axis=1, tiled=True)[:, :size]
    if point.shape is not None:
        value = value.astype(jnp.float32)
    for index in asking:
        value, hooks[index] = hooks[index].visit(point, value)
    if not any(hooks[index].edits for index in asking):
        return local, hooks
    if size != shard:
        padding = [(0, 0), (0, shard * lax.axis_size(TENSOR_AXIS) - size), *[(0, 0)] * (value.ndim - 2)]
        value = lax.dynamic_slice_in_dim(jnp.pad(value, padding), lax.axis_index(TENSOR_AXIS) * shard, shard, 1)
    return value.astype(local.dtype), hooks
