"""Runs plans on an encoder-only model, which has no KV cache and samples nothing."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jaxtyping import Array, Float, Int

from mirjax.config import ResolvedConfig
from mirjax.models.layers.core import MoeBackend
from mirjax.runtime.batch import ladder
from mirjax.runtime.batch_invariant import one_at_a_time
from mirjax.runtime.device import Placement
from mirjax.runtime.output import Output, Outputs, Readout, Started
from mirjax.runtime.pooling import span_totals
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.resident import Resident, Weights, model_signature, with_weights
from mirjax.scheduler import Plan, Span


class EncoderOnlyRunner(Resident):
    """Packs the texts of a step end to end, and pads only the total."""

    movers = ()

    def __init__(self, config: ResolvedConfig, weights: Weights, placement: Placement) -> None:
        self._alone = config.deterministic
        self._segments = 1 if self._alone else config.max_num_seqs
        self._buckets = ladder(1, config.max_model_len if self._alone else config.max_num_batched_tokens)

        def arguments(tokens: int) -> tuple[Any, ...]:
            shapes = [jax.ShapeDtypeStruct(shape, np.int32) for shape in ((3, tokens), (2, self._segments))]
            moe_backend = MoeBackend(config.moe_backend, config.interpret)
            return moe_backend, *model_signature(self.weights.model, placement, config), *placement.spread(shapes)

        program_specs: dict[Hashable, ProgramSpec] = {
            size: ProgramSpec(_encode, functools.partial(arguments, size), static=2) for size in self._buckets
        }
        super().__init__(weights, placement, program_specs, config)

    def start(self, plans: Sequence[Plan], guides: Mapping[int, Any] = {}) -> Started:
        spans = [plan.spans for plan in plans]
        rounds = [
            (batch, self._send(batch)) for batch in (one_at_a_time(spans) if self._alone else [spans]) if any(batch)
        ]

        def outputs() -> list[Outputs]:
            done = [self._outputs(*sent) for sent in rounds]
            by_replica = ([output for part in done for output in part[replica]] for replica in range(len(plans)))
            return list(map(Outputs.unsampled, by_replica))

        return Started(outputs, leads=True)

    def _send(self, spans: Sequence[Sequence[Span]]) -> Array:
        most = max(sum(span.length for span in replica_spans) for replica_spans in spans)
        size = next(bucket for bucket in self._buckets if bucket >= most)
        with TraceAnnotation("pack"):
            inputs = self.placement.join([self._pack(replica_spans, size) for replica_spans in spans])
            return self.programs.run(size, self.weights.arrays, *inputs)

    def _outputs(self, spans: Sequence[Sequence[Span]], sent: Array) -> list[list[Output]]:
        with TraceAnnotation("device"):
            states, outputs = self.placement.fetch(sent), []
        for packed, hidden in zip(spans, states, strict=True):
            starts = itertools.accumulate((span.length for span in packed), initial=0)
            outputs.append([self._pooled(span, hidden[start:]) for span, start in zip(packed, starts, strict=False)])
        return outputs

    def _pack(self, spans: Sequence[Span], size: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, segments, start = np.zeros((3, size), np.int32), np.zeros((2, self._segments), np.int32), 0
        for row, span in enumerate(spans):
            tokens[:2, start : start + span.length] = span.state.tokens, np.arange(span.length)
            tokens[2, start : start + span.length] = span.state.request.token_types or 0
            segments[:, row] = start, span.length
            start += span.length
        segments[0, len(spans) :] = start
        return tokens, segments

    def _pooled(self, span: Span, states: np.ndarray) -> Output:
        """Pools one text's hidden states. The text is a single span, so no exact sums across spans are needed."""
        request, positions = span.state.request, span.state.unscored
        total = span_totals(self.weights, request, positions, states[positions.start : positions.stop], exact=False)
        readout = Readout(total=total)
        return Output(finite=readout.valid, readout=readout)


@jax.named_scope("encoder")
def _encode(
    moe_backend: MoeBackend,
    model: Any,
    weights: tuple[Array, ...],
    tokens: Int[Array, "3 tokens"],
    segments: Int[Array, "2 segments"],
) -> Float[Array, "tokens width"]:
    """The encoder's forward pass. `tokens` has the ids, positions and types, and `segments` the starts and lengths."""
    encoder, (ids, positions, types) = with_weights(model, weights), tokens
    options = {"types": types} if encoder.abilities.token_types else {}
    return encoder.encode(ids, positions, *segments, moe_backend, **options)
