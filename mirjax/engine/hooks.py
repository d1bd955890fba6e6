"""Gives a request what its params ask of the model's hook sites, or refuses it."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.engine.patches import patches_of, position_in
from mirjax.fingerprint import fingerprint_code
from mirjax.frontend import Input
from mirjax.jax_scope import engine_scope
from mirjax.models import Settings, empty_model
from mirjax.models.hooks.catalogue import SiteCatalogue, SiteGroup
from mirjax.models.hooks.functions import Effect, effect_of
from mirjax.models.hooks.sites import ATTN_PATTERN
from mirjax.models.layers.hooked_pass import catalogue_of
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets, max_positions
from mirjax.runtime.device import GIB
from mirjax.runtime.hooks import CallKind
from mirjax.runtime.host_memory import total_host_bytes
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.hook_params import OUTPUT_POSITIONS
from mirjax.types.hooks import KEYS, Capture, FrozenArray, HookCall, Site, with_keys
from mirjax.types.request import Request, Steering

_FEATURES = "capture, patch, hooks, hidden_states and steering"
# A completion's activations are put together from each step's, so for a moment there are two copies.
_HOST_SHARE = 0.5
# The arrays of a pattern's size that a layer holds at once: the scores, the weights and their edited copy.
_PATTERN_COPIES = 3


class Hooks:
    """An engine's hook sites and hook functions. Making one checks the functions, as far as no request is needed.

    Args:
        model: The engine's model, of which only the sizes are read.
    """

    def __init__(self, config: ResolvedConfig, settings: Settings, model: Any, placement: Placement) -> None:
        self._config, self._settings, self._shape = config, settings, model.config
        self._functions = config.hooks or {}
        self._host_bytes = int(_HOST_SHARE * total_host_bytes())
        self._device_bytes = placement.jax_bytes() - model.weight_bytes - config.pool_bytes
        self._effects: dict[CallKind, Effect] = {}
        self._problem = None
        if config.deterministic:
            self._problem = (
                f"{_FEATURES} cannot be deterministic, as they compile a step of their own, which may round its whole "
                "batch otherwise; leave them out, or set deterministic=False"
            )
        elif not model.abilities.hidden_states or model.abilities.encoder_only:
            self._problem = f"{_FEATURES} need a decoder-only model"
        if self._functions:
            self.require_sites()
            list(self._calls({}))

    def require_sites(self) -> None:
        """Raises if this engine takes no hooks."""
        if self._problem is not None:
            raise InvalidArgumentError(self._problem)

    def attach(self, source: Input) -> Input:
        """The input with its captures, patches, steering and calls of hook functions, or else refused."""
        params = source.params
        asks = params.capture or params.patch or params.hook_args or params.hidden_states or params.steering
        if source.refusal or not (asks or self._functions):
            return source
        try:
            self.require_sites()
            return source._replace(request=self._with_hooks(source.request, len(source.sequence)))
        except InvalidArgumentError as error:
            return source.refuse(ErrorCode.INVALID_PARAMS, str(error))

    def calls_for(self, request: Request) -> tuple[HookCall, ...]:
        """The calls that a request of another engine makes in this one. Raises if its arguments do not fit."""
        return self._captures_and_calls(request)[1]

    @functools.cached_property
    @engine_scope()
    def _catalogue(self) -> SiteCatalogue:
        catalogue = catalogue_of(empty_model(self._settings))
        # A custom attention has no weights that the engine could compute.
        return catalogue if isinstance(self._config.attention, str) else catalogue.without(ATTN_PATTERN)

    @functools.cached_property
    def _groups(self) -> dict[str, tuple[str, list[SiteGroup]]]:
        """Each hook function's fingerprint and sites."""
        groups = self._catalogue.groups(self._functions) if self._functions else {}
        return {key: (fingerprint_code(self._functions[key]).hash, groups[key]) for key in sorted(groups)}

    def _with_hooks(self, request: Request, prompt_length: int) -> Request:
        params, config = request.params, self._config
        # The positions that the model runs: all but the last token's.
        length = prompt_length + (params.max_tokens or config.max_model_len) - 1 if request.samples else prompt_length
        length = max(min(length, max_positions(config)), prompt_length)
        positions: Any = params.capture_positions
        if positions is None or positions == OUTPUT_POSITIONS:
            positions = 0 if positions is None else prompt_length - 1
        else:
            positions = tuple(sorted({position_in("capture_positions", at, prompt_length, length) for at in positions}))
        captures, calls = self._captures_and_calls(request)
        patches = (
            patches_of(params.patch, self._catalogue, prompt_length, length, self._host_bytes) if params.patch else ()
        )
        request = request._replace(
            steering=self._steering(params.steering or {}),
            recorded=self._recorded(params.hidden_states),
            captures=captures,
            patches=patches,
            calls=calls,
            capture_positions=positions,
        )
        self._require_room(request, prompt_length, length)
        return request

    def _layer(self, layer: int) -> int:
        """The number of a hidden state. A negative one counts from the end."""
        depth = len(self._shape.layers)
        if not -depth - 1 <= layer <= depth:
            raise InvalidArgumentError(
                f"the model has no layer {layer}; use 0 for the embeddings, or 1 to {depth} for a block's output"
            )
        return layer % (depth + 1)

    def _recorded(self, layers: Any) -> tuple[int, ...]:
        return tuple(range(len(self._shape.layers) + 1) if layers is True else map(self._layer, layers or ()))

    def _steering(self, vectors: Mapping[int, Any]) -> Steering | None:
        sums: dict[int, np.ndarray] = {}
        for layer, vector in vectors.items():
            number = self._layer(layer)
            if len(vector) != (width := self._shape.width):
                raise InvalidArgumentError(
                    f"the steering vector of layer {layer} has {len(vector)} values; give the model's width, {width}"
                )
            sums[number] = sums.get(number, 0) + np.array(vector, np.float32)
        if not sums:
            return None
        stacked = np.stack([sums[layer] for layer in sorted(sums)])
        stacked.setflags(write=False)
        return Steering(tuple(sorted(sums)), stacked)

    def _captures_and_calls(self, request: Request) -> tuple[tuple[Capture, ...], tuple[HookCall, ...]]:
        """A call that edits nothing is made only if its report is captured."""
        sites = {label: site for name in request.params.capture for label, site in self._catalogue.find(name).items()}
        calls: list[HookCall] = []
        reporter: dict[Site, int] = {}
        for call, effect in self._calls(request.params.hook_args or {}):
            here = [site for site in sites.values() if site.name == call.name and site.layer in call.layers]
            if reported := here if effect.report is not None else []:
                reporter |= dict.fromkeys(reported, len(calls))
            if reported or call.edits:
                calls.append(call)
        captures = (
            Capture(label, site, self._catalogue.shapes[site], reporter.get(site)) for label, site in sites.items()
        )
        return tuple(captures), tuple(calls)

    def _calls(self, given: Mapping[str, Mapping[str, FrozenArray] | None]) -> Iterator[tuple[HookCall, Effect]]:
        if unknown := [key for key in given if key not in self._functions]:
            known = f"use {', '.join(self._functions)}" if self._functions else "give LLM(hooks={site: function})"
            raise InvalidArgumentError(f"hook_args has {unknown[0]!r:.80}, where the engine has no hook; {known}")
        for key, (code, groups) in self._groups.items():
            function = self._functions[key]
            if (args := given.get(key, None if _needs_arguments(function) else {})) is None:
                continue
            for group in groups:
                call = HookCall(key, *group, code, False, args)
                if (kind := CallKind.of(call)) not in self._effects:
                    with engine_scope():
                        self._effects[kind] = effect_of(key, function, group.shape, args, self._shape)
                yield call._replace(edits=self._effects[kind].edits), self._effects[kind]

    def _require_room(self, request: Request, prompt_length: int, length: int) -> None:
        """Refuses what cannot fit even in an engine that is otherwise idle."""
        count = len(request.captured(0, length))
        token_bytes = sum(self._capture_bytes(request, capture, length) for capture in request.captures)
        # Hidden states are counted only for the prompt, since a request for them may have no `max_tokens`.
        states = 4 * len(request.captured(0, prompt_length)) * len(request.recorded) * self._shape.width
        total = (count * token_bytes + states) * request.params.n
        if total > self._host_bytes:
            raise InvalidArgumentError(
                f"the activations of up to {count} positions would take {total / GIB:.1f} GiB, but the limit on this "
                f"host is {self._host_bytes / GIB:.1f}; capture fewer sites, set capture_positions or lower max_tokens"
            )
        # It may share the largest step. What it keeps is padded to a power of two, and so are a pattern's keys.
        tokens = buckets(self._config)[-1].tokens
        at_sites: list[Any] = [*request.captures, *request.patches, *request.calls]
        heads = max((item.shape[0] for item in at_sites if KEYS in item.shape), default=0)
        step = min(2 * count, tokens) * token_bytes + sum(patch.values[:tokens].nbytes for patch in request.patches)
        step += tokens * sum(len(array.data) for call in request.calls for array in call.args.values())
        step += tokens * _PATTERN_COPIES * 4 * heads * (1 << (length - 1).bit_length())
        if step > max(self._device_bytes, 0):
            raise InvalidArgumentError(
                f"the hooks of a step of {tokens} tokens would take {step / GIB:.1f} GiB, but the device has "
                f"{max(self._device_bytes, 0) / GIB:.1f} beside the weights and the KV cache; capture fewer sites, or "
                "lower max_num_batched_tokens or cache_bytes"
            )

    def _capture_bytes(self, request: Request, capture: Capture, keys: int) -> int:
        """At one position."""
        if capture.call is None:
            return 4 * math.prod(with_keys(capture.shape, keys))
        report = self._effects[CallKind.of(request.calls[capture.call]._replace(edits=False))].report
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(report))


def _needs_arguments(function: Callable[..., Any]) -> bool:
    """Whether it has parameters with no default beyond the activation and the context."""
    try:
        inspect.signature(function).bind_partial(None, None)
    except (TypeError, ValueError):
        return False  # Tracing it will say what is wrong.
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return True
    return False
