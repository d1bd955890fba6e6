"""The hooks of a step, on the device. A step includes them only if one of its requests has work for them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mirjax.models.hooks.functions import Call
from mirjax.models.hooks.sites import Hook
from mirjax.models.hooks.values import Additions, Captures, Patches, SiteIds, site_ids
from mirjax.runtime.mesh import Grid
from mirjax.types.hooks import HookCall, Shape, with_keys
from mirjax_kernels import RaggedBatch


class CallKind(NamedTuple):
    """A `HookCall` with only the names, shapes and dtypes of its arguments. Calls of one kind run together."""

    key: str
    name: str
    layers: tuple[int, ...]
    shape: Shape
    code: str
    edits: bool
    args: tuple[tuple[str, Shape, str], ...]

    @staticmethod
    def of(call: HookCall) -> "CallKind":
        return CallKind(*call[:-1], tuple((name, array.shape, array.dtype) for name, array in call.args.items()))


class SteeringInputs(NamedTuple):
    sites: SiteIds
    vectors: Float[Array | np.ndarray, "sites rows width"]


class PatchInputs(NamedTuple):
    """Each entry replaces one site's value at one position of one row."""

    sites: SiteIds
    rows: Int[Array | np.ndarray, " sites"]
    positions: Int[Array | np.ndarray, " sites"]
    values: Float[Array | np.ndarray, "sites *shape"]
    mask: Bool[Array | np.ndarray, "sites first_axis"]


class CallInputs(NamedTuple):
    """The rows that make a call, their arguments, and the sites whose reports are kept."""

    wanted: Bool[Array | np.ndarray, " rows"]
    args: tuple[Any, ...]
    sites: SiteIds | None


class HookInputs(NamedTuple):
    """The arrays of a `HookLayout`. `picked` has the packed tokens to capture, and `patterns` the rows with one."""

    steering: SteeringInputs | None
    patches: tuple[PatchInputs, ...]
    calls: tuple[CallInputs, ...]
    captures: tuple[SiteIds, ...]
    picked: Int[Array | np.ndarray, " picked"] | None
    patterns: Bool[Array | np.ndarray, " rows"] | None


class HookLayout(NamedTuple):
    """The sizes of a step's hooks, which are compiled in. Which sites they are at is an input.

    Attributes:
        steered: The number of steered sites.
        patches: For each shape of site, the number of patched values.
        calls: Each kind of call, with the number of sites at which its reports are kept.
        captures: For each shape of site, the number of captured sites.
        picked: The number of tokens that are captured, or 0 for all.
        keys: The columns of an attention pattern, or 0 if none is computed.
    """

    steered: int
    patches: tuple[tuple[Shape, int], ...]
    calls: tuple[tuple[CallKind, int], ...]
    captures: tuple[tuple[Shape, int], ...]
    picked: int
    keys: int

    @property
    def keeps(self) -> bool:
        """Whether the step returns any activations."""
        return bool(self.captures) or any(count for _, count in self.calls)

    def padding(self, rows: int, width: int) -> HookInputs:
        """Inputs with which the hooks do nothing."""

        def patches(shape: Shape, count: int) -> PatchInputs:
            indices, values = (
                np.zeros((2, count), np.int32),
                np.zeros((count, *with_keys(shape, self.keys)), np.float32),
            )
            return PatchInputs(
                site_ids((), count), indices[0], indices[1], values, np.zeros(values.shape[:2], np.bool_)
            )

        def calls(kind: CallKind, count: int) -> CallInputs:
            args = tuple(np.zeros((rows, *shape), dtype) for _, shape, dtype in kind.args)
            return CallInputs(np.zeros(rows, np.bool_), args, site_ids((), count) if count else None)

        steering = SteeringInputs(site_ids((), self.steered), np.zeros((self.steered, rows, width), np.float32))
        return HookInputs(
            steering if self.steered else None,
            tuple(patches(*group) for group in self.patches),
            tuple(calls(*group) for group in self.calls),
            tuple(site_ids((), count) for _, count in self.captures),
            np.zeros(self.picked, np.int32) if self.picked else None,
            np.zeros(rows, np.bool_) if self.keys else None,
        )


@dataclasses.dataclass(frozen=True)
class HookCode:
    """A hook function without its arrays. One that is a pytree, such as a `Partial`, takes those as a step's inputs."""

    structure: Any = dataclasses.field(hash=False)
    leaves: tuple[Any, ...] = dataclasses.field(hash=False)

    @staticmethod
    def split(function: Callable[..., Any]) -> tuple["HookCode", tuple[Any, ...]]:
        leaves, structure = jax.tree.flatten(function)
        others = tuple(None if isinstance(leaf, np.ndarray | jax.Array) else leaf for leaf in leaves)
        return HookCode(structure, others), tuple(
            leaf for leaf, other in zip(leaves, others, strict=True) if other is None
        )

    def with_arrays(self, arrays: Sequence[Any]) -> Callable[..., Any]:
        rest = iter(arrays)
        return functools.partial(self.structure.unflatten(next(rest) if leaf is None else leaf for leaf in self.leaves))


def hook_weights(hooks: Mapping[str, Any] | None, grid: Grid) -> dict[str, tuple[jax.Array, ...]]:
    """Copies each hook function's arrays to every device."""

    def place(array: Any) -> jax.Array:
        copy = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
        return jax.make_array_from_callback(copy.shape, grid.sharding, copy.__getitem__)

    return {key: tuple(map(place, HookCode.split(function)[1])) for key, function in (hooks or {}).items()}


class PackedTokens(NamedTuple):
    """Each packed token's row and position, and whether it is `live` or padding."""

    owners: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    live: Bool[Array, " tokens"]


def hooks_of(
    layout: HookLayout,
    inputs: HookInputs,
    functions: Sequence[Callable[..., Any]],
    logits: Callable[[Array], Array],
    spans: RaggedBatch,
    tokens: PackedTokens,
) -> tuple[Hook, ...]:
    """The hooks of one forward pass, in the order in which they act. `functions` has one for each of the calls."""
    (owners, positions, live), count = tokens, len(tokens.owners)
    picked: Any = inputs.picked
    hooks: list[Hook] = []
    if inputs.steering is not None:
        sites, vectors = map(jnp.asarray, inputs.steering)
        hooks.append(Additions(sites, vectors.shape[2:], vectors, jnp.where(live, owners, vectors.shape[1])))
    for (shape, _), patch in zip(layout.patches, inputs.patches, strict=True):
        lens = spans.query_lens[patch.rows]
        offsets = patch.positions - (spans.context_lens[patch.rows] - lens)
        places = jnp.where((offsets >= 0) & (offsets < lens), spans.query_starts[patch.rows] + offsets, count)
        hooks.append(Patches(patch.sites, shape, places, jnp.asarray(patch.values), jnp.asarray(patch.mask)))
    for (kind, _), function, (wanted, arrays, reported) in zip(layout.calls, functions, inputs.calls, strict=True):
        args = {name: array for (name, _, _), array in zip(kind.args, arrays, strict=True)}
        call = Call(
            function, kind.name, kind.layers, kind.edits, logits, positions, live & wanted[owners], owners, args
        )
        hooks.append(call if reported is None else call.reporting(reported, kind.shape, layout.keys, picked))
    for (shape, _), captured in zip(layout.captures, inputs.captures, strict=True):
        like = jax.ShapeDtypeStruct((layout.picked or count, *with_keys(shape, layout.keys)), jnp.float32)
        hooks.append(Captures.empty(captured, shape, picked, like))
    return tuple(hooks)


def kept_by(hooks: Sequence[Hook]) -> tuple[Any, ...]:
    """What the hooks have kept: for each of the layout's calls its reports or None, and then its captures."""
    reports = (hook.reports and hook.reports.kept for hook in hooks if isinstance(hook, Call))
    return (*reports, *(hook.kept for hook in hooks if isinstance(hook, Captures)))


def logits_for_hooks(logits: Callable[[Any, Array], Array], weights: Any) -> Callable[[Array], Array]:
    """`HookContext.logits`. Under `vmap` all tokens share one matmul, where a kernel would run them one at a time."""

    def of_any_shape(weights: Any, states: Array) -> Array:
        return logits(weights, states.reshape(-1, states.shape[-1])).reshape(*states.shape[:-1], -1)

    batched = jax.custom_batching.custom_vmap(of_any_shape)
    batched.def_vmap(lambda size, is_batched, weights, states: (of_any_shape(weights, states), True))
    return functools.partial(batched, weights)
