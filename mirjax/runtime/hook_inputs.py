"""The hooks of a step, on the host: what its requests ask for, the arrays that say so, and what comes back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mirjax.models.hooks.sites import FINAL_NORM, RESID_POST, RESID_PRE
from mirjax.models.hooks.values import site_ids
from mirjax.runtime.hooks import CallKind, HookInputs, HookLayout
from mirjax.runtime.output import Activations
from mirjax.scheduler import Spans
from mirjax.types.hooks import KEYS, Patch, Shape, Site, with_keys
from mirjax.types.request import Request

# Captures are kept together if they are values of one shape, or reports of one kind of call.
Source = Shape | CallKind
_FEWEST_KEYS = 64
# Counts of sites are rounded up to a power of two, and past this to a multiple of it.
_SITES_STEP = 8
# Up to this size, a step that captures whole prompts keeps all of its tokens, so that it needs fewer programs.
_SMALL_BYTES = 2**28


class Work(NamedTuple):
    """What one request does in a step, in its `row` of one `replica`.

    Attributes:
        positions: Those that the step may compute. The first is the packed token `offset`.
        captured: The positions whose activations it returns.
    """

    request: Request
    positions: range
    captured: Sequence[int]
    replica: int = 0
    row: int = 0
    offset: int = 0

    @staticmethod
    def of(request: Request, positions: range) -> "Work":
        """For a request that is alone in a step."""
        return Work(request, positions, request.captured(positions.start, positions.stop))

    def patched(self) -> Iterator[tuple[Patch, slice]]:
        """Its patches, with their entries that lie in this step."""
        for patch in self.request.patches:
            start, stop = patch.positions.searchsorted([self.positions.start, self.positions.stop]).tolist()
            if start < stop:
                yield patch, slice(start, stop)


def work_in(spans: Sequence[Spans], rows: Sequence[Sequence[int]]) -> Iterator[Work]:
    """That of these `rows` of each replica's spans. A position that is computed again is not captured again."""
    for replica, (its_spans, its_rows) in enumerate(zip(spans, rows, strict=True)):
        offsets = its_spans.lengths.cumsum() - its_spans.lengths if its_rows else ()
        for row in its_rows:
            record, start = its_spans.rows.records[row], its_spans.starts.item(row)
            stop = start + its_spans.lengths.item(row)
            positions = range(start, stop + max(its_spans.samples.item(row) - 1, 0))
            captured = record.request.captured(max(start, record.scored), stop)
            yield Work(record.request, positions, captured, replica, row, int(offsets[row]))


class StepHooks:
    """All that the requests of one step ask of the sites of a model with `depth` layers of some `width`."""

    def __init__(self, work: Iterable[Work], depth: int, width: int) -> None:
        self._work, self._depth, self._width = list(work), depth, width
        steered: set[int] = set()
        self._patched: dict[Shape, int] = {}
        # Each source's sites, with their places in what the step keeps.
        self._sites: dict[Source, dict[Site, int]] = {}
        self._captures = [self._captures_of(one) for one in self._work]
        for one, captures in zip(self._work, self._captures, strict=True):
            steered.update(one.request.steering.layers if one.request.steering else ())
            for patch, entries in one.patched():
                self._patched[patch.shape] = self._patched.get(patch.shape, 0) + entries.stop - entries.start
            for call in one.request.calls:
                if call.edits:
                    self._sites.setdefault(CallKind.of(call), {})
            for source, site in captures:
                sites = self._sites.setdefault(source, {})
                sites.setdefault(site, len(sites))
        self._steered = sorted(steered)
        self._calls = sorted(source for source in self._sites if isinstance(source, CallKind))
        self._shapes = sorted(source for source in self._sites if not isinstance(source, CallKind))

    def __bool__(self) -> bool:
        return bool(self._steered or self._patched or self._sites)

    def layout(self, tokens: int, rows: int) -> HookLayout:
        """The sizes for a bucket of so many tokens and rows."""
        capturing = [one for one in self._work if one.captured]
        contexts = [max(len(one.request.prompt), one.positions.stop) for one in self._with_patterns()]
        keys = _power_of_two(max(*contexts, _FEWEST_KEYS)) if contexts else 0
        picked = _power_of_two(sum(len(one.captured) for one in capturing))
        shapes = {capture.site: capture.shape for one in capturing for capture in one.request.captures}
        if 4 * tokens * sum(math.prod(with_keys(shape, keys)) for shape in shapes.values()) <= _SMALL_BYTES:
            picked = tokens if any(one.request.capture_positions == 0 for one in capturing) else max(picked, rows)
        return HookLayout(
            steered=_site_count(len(self._steered)),
            patches=tuple((shape, max(_power_of_two(count), rows)) for shape, count in sorted(self._patched.items())),
            calls=tuple((kind, _site_count(len(self._sites[kind]))) for kind in self._calls),
            captures=tuple((shape, _site_count(len(self._sites[shape]))) for shape in self._shapes),
            picked=picked if capturing and picked < tokens else 0,
            keys=keys,
        )

    def pack(self, layout: HookLayout, rows: int, replica: int) -> HookInputs:
        """One replica's inputs."""
        inputs: Any = layout.padding(rows, self._width)
        work = [one for one in self._work if one.replica == replica]
        self._pack_steering(inputs.steering, work)
        self._pack_patches(dict(zip(sorted(self._patched), inputs.patches, strict=True)), work)
        self._pack_calls(dict(zip(self._calls, inputs.calls, strict=True)), work)
        for source, ids in zip(self._sources, (*(call.sites for call in inputs.calls), *inputs.captures), strict=True):
            if ids is not None:
                ids[:] = site_ids(list(self._sites[source]), len(ids))
        if layout.picked:
            tokens = [token for one in work for token in _packed_tokens(one)]
            inputs.picked[: len(tokens)] = tokens
        if layout.keys:
            inputs.patterns[[one.row for one in self._with_patterns() if one.replica == replica]] = True
        return inputs

    def read(self, layout: HookLayout, kept: Sequence[Any]) -> dict[tuple[int, int], Activations]:
        """Each request's activations, by replica and row. `kept` is from `kept_by`, with a first axis for replicas."""
        by_source, picked, found = dict(zip(self._sources, kept, strict=True)), dict[int, int](), {}
        for one, captures in zip(self._work, self._captures, strict=True):
            if not captures:
                continue
            first = picked.get(one.replica, 0)
            picked[one.replica] = first + len(one.captured)
            tokens = np.arange(first, picked[one.replica]) if layout.picked else _packed_tokens(one)
            values = []
            for source, site in captures:
                index = one.replica, self._sites[source][site], tokens
                if isinstance(source, CallKind):
                    values.append(jax.tree.map(lambda leaf, index=index: leaf[index], by_source[source]))
                else:
                    keys = one.captured[-1] + 1 if KEYS in source else None
                    values.append(by_source[source][..., :keys][index])
            found[one.replica, one.row] = one.captured[0], tuple(values)
        return found

    @property
    def _sources(self) -> list[Source]:
        return [*self._calls, *self._shapes]

    def _captures_of(self, work: Work) -> list[tuple[Source, Site]]:
        """The request's hidden states, and then its captures."""
        if not work.captured:
            return []
        request = work.request
        captures: list[tuple[Source, Site]] = [((self._width,), self._resid(n, FINAL_NORM)) for n in request.recorded]
        for _, site, shape, call in request.captures:
            captures.append((shape if call is None else CallKind.of(request.calls[call]), site))
        return captures

    def _resid(self, layer: int, last: str) -> Site:
        """The site of a hidden state, numbered as in transformers. That after the last block is named `last`."""
        return Site(layer, RESID_PRE) if layer < self._depth else Site(layer - 1, last)

    def _with_patterns(self) -> Iterator[Work]:
        for one in self._work:
            shapes = [patch.shape for patch, _ in one.patched()]
            shapes += [call.shape for call in one.request.calls if call.edits]
            shapes += [capture.shape for capture in one.request.captures if one.captured]
            if any(KEYS in shape for shape in shapes):
                yield one

    def _pack_steering(self, inputs: Any, work: Sequence[Work]) -> None:
        if inputs is None:
            return
        inputs.sites[:] = site_ids([self._resid(layer, RESID_POST) for layer in self._steered], len(inputs.sites))
        for one in work:
            if (steering := one.request.steering) is not None:
                inputs.vectors[np.searchsorted(self._steered, steering.layers), one.row] = steering.vectors

    def _pack_patches(self, by_shape: dict[Shape, Any], work: Sequence[Work]) -> None:
        filled = dict.fromkeys(by_shape, 0)
        for one in work:
            for patch, entries in one.patched():
                inputs, start = by_shape[patch.shape], filled[patch.shape]
                filled[patch.shape] += entries.stop - entries.start
                place = slice(start, filled[patch.shape])
                inputs.sites[place], inputs.rows[place] = site_ids([patch.site]), one.row
                inputs.positions[place], inputs.mask[place] = patch.positions[entries], patch.mask[entries]
                # A pattern's patch may have more keys than this step, or fewer.
                columns = min(inputs.values.shape[-1], patch.values.shape[-1])
                inputs.values[place, ..., :columns] = patch.values[entries, ..., :columns]

    def _pack_calls(self, by_kind: dict[CallKind, Any], work: Sequence[Work]) -> None:
        for one in work:
            for call in one.request.calls:
                if (inputs := by_kind.get(CallKind.of(call))) is not None:
                    inputs.wanted[one.row] = True
                    for rows, array in zip(inputs.args, call.args.values(), strict=True):
                        rows[one.row] = np.asarray(array)


def _packed_tokens(work: Work) -> np.ndarray:
    return np.asarray(work.captured, np.int64) + (work.offset - work.positions.start)


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _site_count(count: int) -> int:
    if count > _SITES_STEP:
        return -(-count // _SITES_STEP) * _SITES_STEP
    return count and _power_of_two(count)
