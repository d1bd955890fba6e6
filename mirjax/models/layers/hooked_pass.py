"""Captures, patches and hook functions on the differentiable forward pass over whole sequences."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool

from mirjax.models.hooks.catalogue import SiteCatalogue
from mirjax.models.hooks.functions import Call, effect_of
from mirjax.models.hooks.sites import Hook, Point
from mirjax.models.hooks.values import Captures, site_ids
from mirjax.models.layers.training import Sequences, in_rows, run_blocks
from mirjax.types import hook_params
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.hooks import KEYS, Shape, Site, with_keys


def catalogue_of(model: Any) -> SiteCatalogue:
    """The sites of an unsharded decoder, whose weights need not be loaded."""
    graph, state = nnx.split(model)

    def forward(hooks: tuple[Hook, ...]) -> None:
        def run(state: nnx.State) -> None:
            run_blocks(nnx.merge(graph, state), Sequences(jnp.zeros((1, 2), jnp.int32), None, None, None), hooks)

        jax.eval_shape(run, jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), state))

    return SiteCatalogue.traced(forward, len(model.config.layers))


def hooked_pass(
    model: Any, given: Sequences, capture: Any, patch: Any, perturb: Any, functions: Any
) -> tuple[Array, dict[str, Any]]:
    """The body of `Decoder.run_with_hooks`."""
    catalogue, tokens = catalogue_of(model), given.tokens.shape
    captured = {
        label: site for name in hook_params.sites("capture", capture) for label, site in catalogue.find(name).items()
    }
    edits = [
        _Edit(site, change(site, catalogue.shapes[site], values, tokens))
        for name, by_site, change in (("perturb", perturb, _adding), ("patch", patch, _replacing))
        for key, values in hook_params.by_site(name, by_site or {}, "value").items()
        for site in catalogue.find(key).values()
    ]

    def run(model: Any, rows: Sequences) -> tuple[Array, dict[str, Any]]:
        sites = sorted(set(captured.values()))
        calls, reported = _calls(
            model, rows, catalogue, hook_params.by_site("hooks", functions or {}, "function"), sites
        )
        captures, plain = _captures(
            rows, catalogue, [site for site in sites if not any(site in its for its in reported)]
        )
        states, after = run_blocks(model, rows, (*edits, *calls, *captures))

        values = {}
        for hook, its_sites in zip(after[len(edits) :], reported + plain, strict=False):
            for index, site in enumerate(its_sites):
                kept = getattr(hook, "reports", hook).kept
                value = jax.tree.map(lambda leaf, at=index: leaf[at].reshape(*rows.tokens.shape, *leaf.shape[2:]), kept)
                values[site] = value.swapaxes(1, 2) if isinstance(hook, Captures) and KEYS in hook.shape else value
        logits = model.logits(states.reshape(rows.tokens.size, -1)).reshape(*rows.tokens.shape, -1)
        return logits, {label: values[site] for label, site in captured.items()}

    logits, activations = in_rows(run, model, given)
    return logits, {label: activations[label] for label in captured}


def _calls(
    model: Any, rows: Sequences, catalogue: SiteCatalogue, functions: Mapping[str, Any], captured: list[Site]
) -> tuple[list[Call], list[list[Site]]]:
    """The hooks that run the functions, and for each the captured sites whose reports it keeps."""

    def logits(states: Array) -> Array:
        return model.logits(states.reshape(-1, states.shape[-1])).reshape(*states.shape[:-1], -1)

    calls, reported, live = [], [], rows.live.ravel()
    for key, groups in catalogue.groups(functions).items():
        for name, layers, shape in groups:
            # Its own function, since the user's may be an object that cannot be hashed or compared.
            function = functools.partial(functions[key])
            edits, report = effect_of(key, function, shape, {}, model.config)
            call = Call(
                function, name, layers, edits, logits, rows.rotary.ravel(), live, jnp.zeros(len(live), jnp.int32)
            )
            sites = [site for site in captured if report is not None and site.name == name and site.layer in layers]
            calls.append(call.reporting(site_ids(sites), shape, rows.tokens.shape[1], None) if sites else call)
            reported.append(sites)
    return calls, reported


def _captures(rows: Sequences, catalogue: SiteCatalogue, sites: list[Site]) -> tuple[list[Captures], list[list[Site]]]:
    by_shape: dict[Shape, list[Site]] = {}
    for site in sites:
        by_shape.setdefault(catalogue.shapes[site], []).append(site)

    def like(shape: Shape) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows.tokens.size, *with_keys(shape, rows.tokens.shape[1])), jnp.float32)

    captures = [Captures.empty(site_ids(its_sites), shape, None, like(shape)) for shape, its_sites in by_shape.items()]
    return captures, list(by_shape.values())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Edit:
    """A hook that applies `change` to the value of one site."""

    site: Site
    change: Callable[[Array], Array]
    edits = True

    def may_act(self, point: Point) -> bool:
        return point.name == self.site.name and self.site.layer in point.layers

    def acts(self, point: Point) -> Bool[Array, ""] | bool:
        return point.layer == self.site.layer

    def visit(self, point: Point, value: Array) -> tuple[Array, "_Edit"]:
        return jnp.where(self.acts(point), self.change(value), value), self


def _adding(site: Site, shape: Shape, values: Any, tokens: tuple[int, ...]) -> Callable[[Array], Array]:
    added = _by_token(site, shape, values, tokens)
    return lambda value: value + added


def _replacing(site: Site, shape: Shape, values: Any, tokens: tuple[int, ...]) -> Callable[[Array], Array]:
    if not isinstance(values, Mapping):
        whole = _by_token(site, shape, values, tokens)
        return lambda value: whole
    shape, entries = with_keys(shape, tokens[-1]), []
    for key, item in values.items():
        index = (key,) if isinstance(key := hook_params.patch_key(str(site), key), int) else key
        if not all(-size <= at < size for at, size in zip(index, (tokens[-1], shape[0]), strict=False)):
            raise InvalidArgumentError(
                f"the patch of {site} has the key {key}, but there are {tokens[-1]} positions, each of shape {shape}"
            )
        entries.append((index, _broadcast(site, item, (*tokens[:-1], *shape[len(index) - 1 :]))))

    def replace(value: Array) -> Array:
        rows = value.reshape(-1, tokens[-1], *shape)
        for index, new in sorted(entries, key=lambda entry: len(entry[0])):  # A head's value beats its position's.
            rows = rows.at[:, *index].set(new)
        return rows.reshape(value.shape)

    return replace


def _by_token(site: Site, shape: Shape, values: Any, tokens: tuple[int, ...]) -> Array:
    """Values that are shaped as a capture of the site, with one row for each of the flattened tokens."""
    if KEYS not in shape:
        return _broadcast(site, values, (*tokens, *shape)).reshape(-1, *shape)
    heads, length = shape[0], tokens[-1]
    return _broadcast(site, values, (*tokens[:-1], heads, length, length)).swapaxes(-3, -2).reshape(-1, heads, length)


def _broadcast(site: Site, values: Any, shape: Shape) -> Array:
    try:
        return jnp.broadcast_to(jnp.asarray(values, jnp.float32), shape)
    except (TypeError, ValueError) as error:
        found = f"the shape {values.shape}" if hasattr(values, "shape") else f"{values!r:.80}"
        raise InvalidArgumentError(f"the values for {site} must broadcast to {shape}, but have {found}") from error
