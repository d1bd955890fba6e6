"""A user's hook function: how it is checked, and the hook that maps it over the tokens.

It takes one token's activation and a `HookContext`. It returns the activation, or that and a report.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from mirjax.models.config import ModelConfig
from mirjax.models.hooks.sites import Point
from mirjax.models.hooks.values import Captures, SiteIds, per_token
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.hooks import KEYS, HookContext, Shape, with_keys

Function = Callable[..., Any]
_RETURNS = "return the activation, or a tuple of that and a report"


class Effect(NamedTuple):
    """What a function does with arguments of some shapes. `report` has the shapes of one token's, or is None."""

    edits: bool
    report: Any


def effect_of(key: str, function: Function, shape: Shape, args: Mapping[str, Any], model: ModelConfig) -> Effect:
    """Traces the function, so that a mistake in it is raised here and never in a step."""
    effects = [_trace(key, function, with_keys(shape, keys), args, model) for keys in _key_counts(shape)]
    if effects[0] != effects[-1]:
        raise InvalidArgumentError(
            f"the report of the hook at {key} grows with the number of keys, which is padded; reduce over that axis"
        )
    return effects[0]


def _key_counts(shape: Shape) -> tuple[int, ...]:
    return (64, 128) if KEYS in shape else (0,)


def _trace(key: str, function: Function, shape: Shape, args: Mapping[str, Any], model: ModelConfig) -> Effect:
    edits = []

    def logits(states: Array) -> Array:
        if states.shape[-1:] != (model.width,):
            raise ValueError(f"context.logits takes vectors of the model's width, {model.width}, not {states.shape}")
        return jnp.zeros((*states.shape[:-1], model.vocab_size)) + states[..., :1]

    def run(x: Array, number: Array, args: Mapping[str, Array]) -> tuple[Any, Any]:
        value, report = _split(function(x, HookContext(number, number, logits), **args))
        edits.append(value is not x)
        return value, report

    def two_tokens(shape: Shape, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, *shape), dtype)

    shapes = {name: two_tokens(array.shape, array.dtype) for name, array in args.items()}
    try:
        results = jax.eval_shape(jax.vmap(run), two_tokens(shape, np.float32), two_tokens((), np.int32), shapes)
    except Exception as error:  # It is the user's code.
        raise InvalidArgumentError(
            f"the hook at {key} must be a function (x, context{''.join(f', {name}' for name in args)}) that JAX can "
            f"trace, but it raised {error!r:.400}"
        ) from error
    value, report = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), results)
    if getattr(value, "shape", None) != shape:
        raise InvalidArgumentError(f"the hook at {key} takes a shape of {shape}, but returns {value!r:.80}; {_RETURNS}")
    if report is not None and not _is_plain(report):
        raise InvalidArgumentError(
            f"the hook at {key} must report an array, or a tuple, list or dict of arrays, but reports {report!r:.80}"
        )
    return Effect(edits[0], report)


def _split(result: Any) -> tuple[Any, Any]:
    return result if type(result) is tuple and len(result) == 2 else (result, None)


def _is_plain(report: Any) -> bool:
    """Whether a snapshot can store it, and a file can name its arrays."""
    if type(report) is dict:
        return bool(report) and all(isinstance(key, str) and _is_plain(item) for key, item in report.items())
    if type(report) in (tuple, list):
        return bool(report) and all(map(_is_plain, report))
    return isinstance(report, jax.ShapeDtypeStruct) and not jnp.issubdtype(report.dtype, jax.dtypes.extended)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """Runs a `function` at the site `name` of some `layers`, on the tokens that it is `wanted` for.

    Attributes:
        args: Its keyword arguments, with a row for each request. `owners` has each token's row.
        logits: As in `HookContext`.
        reports: Keeps what it reports, if a request captures that.
    """

    function: Function = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    edits: bool = dataclasses.field(metadata={"static": True})
    logits: Callable[[Array], Array] = dataclasses.field(metadata={"static": True})
    positions: Int[Array, " tokens"]
    wanted: Bool[Array, " tokens"]
    owners: Int[Array, " tokens"]
    args: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    reports: Captures | None = None

    def reporting(self, sites: SiteIds, shape: Shape, keys: int, picked: Array | None) -> "Call":
        """A copy that keeps its reports at these sites, for the `picked` tokens."""
        count = len(self.positions if picked is None else picked)
        values = jax.ShapeDtypeStruct((count, *with_keys(shape, keys)), jnp.float32)
        indices = jax.ShapeDtypeStruct((count,), jnp.int32)
        _, like = jax.eval_shape(functools.partial(self._apply, 0), values, indices, indices)
        return dataclasses.replace(self, reports=Captures.empty(sites, shape, picked, like))

    def may_act(self, point: Point) -> bool:
        return point.name == self.name and any(layer in self.layers for layer in point.layers)

    def acts(self, point: Point) -> Bool[Array, ""] | bool:
        if all(layer in self.layers for layer in point.layers):
            return True
        return jnp.equal(point.layer, np.array(self.layers)).any()

    def visit(self, point: Point, value: Array) -> tuple[Array, "Call"]:
        def report(reports: Captures) -> Captures:
            return reports.keep(point, self._apply(point.layer, *reports.pick((value, self.positions, self.owners)))[1])

        def edit(value: Array) -> Array:
            new, _ = self._apply(point.layer, value, self.positions, self.owners)
            return jnp.where(per_token(self.wanted, value), new.astype(value.dtype), value)

        reports = self.reports
        if reports is not None:
            # A hook of several layers may be captured in only some of them.
            reports = _if(reports.acts(point) if len(self.layers) > 1 else self.acts(point), report, reports)
        return _if(self.edits and self.acts(point), edit, value), dataclasses.replace(self, reports=reports)

    def _apply(self, layer: int | Array, values: Array, positions: Array, owners: Array) -> tuple[Array, Any]:
        """The compiler drops whichever of the two results is not used."""

        def of_token(x: Array, position: Array, row: Array) -> tuple[Array, Any]:
            context = HookContext(position, jnp.asarray(layer, jnp.int32), self.logits)
            return _split(self.function(x, context, **{name: rows[row] for name, rows in self.args.items()}))

        return jax.vmap(of_token)(values, positions, owners)


def _if(condition: Bool[Array, ""] | bool, change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(condition, bool):
        return change(value) if condition else value
    return lax.cond(condition, change, lambda same: same, value)
