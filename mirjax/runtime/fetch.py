"""Brings a step's results from the devices to the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.profiler import TraceAnnotation

from mirjax.config import ResolvedConfig
from mirjax.runtime.output import Activations, Output, Outputs, tops
from mirjax.runtime.prompt_logprobs import read
from mirjax.runtime.resident import Resident
from mirjax.runtime.routes import Found
from mirjax.runtime.step import AuxOutputs, StepOutputs, unpack_words
from mirjax.scheduler import Spans
from mirjax.types.request import Tokens


class Sent(NamedTuple):
    """What a step was asked: each replica's `spans`, and those of their rows that return details.

    `experts` waits for the routed experts of the rows that return them, if any does. `activations` hands out what the
    hooks have kept, by replica and row.
    """

    spans: Sequence[Spans]
    detailed: Sequence[Sequence[int]]
    activations: Callable[[Any], dict[tuple[int, int], Activations]] | None
    checks: bool
    experts: Callable[[], Found] | None


def fetch_outputs(
    config: ResolvedConfig,
    runner: Resident,
    sent: Sent,
    sampled: StepOutputs,
    aux: AuxOutputs,
    ids: Callable[[Tokens], Tokens],
) -> list[Outputs]:
    """Waits for the step. The large arrays are fetched only if a request asks for them."""
    fetch = runner.placement.fetch
    with TraceAnnotation("device"):
        words = fetch(sampled.words)
    asked = [spans.rows.records[row].request.params for spans, rows in zip(*sent[:2], strict=True) for row in rows]
    top = fetch((sampled.top_tokens, sampled.top_logprobs)) if any(params.top_logprobs for params in asked) else ()
    logits = fetch(aux.logits) if any(params.return_logits for params in asked) else ()
    states = sent.activations(fetch(aux.activations)) if sent.activations else {}
    experts = sent.experts and sent.experts()
    readouts = read(config, runner, sent.spans, aux.hidden, ids)

    def with_details(output: Output, replica: int, row: int) -> Output:
        spans, count = sent.spans[replica], len(output.tokens)
        request = spans.rows.records[row].request
        if request.params.top_logprobs:
            top_tokens, top_logprobs = (field[replica, :count, row] for field in top)
            output = output._replace(top=tops(top_tokens, top_logprobs, request.params.top_logprobs))
        if request.params.return_logits and count:
            output = output._replace(logits=logits[replica][row].copy())
        if (replica, row) in states and output.finite:
            output = output._replace(states=states[replica, row])
        if experts and row in experts[replica]:
            output = output._replace(experts=experts[replica][row])
        if (readout := readouts[replica].get(row)) is not None and output.finite:
            # The step saw only the hidden states, and the head may yet overflow.
            output = output._replace(readout=readout) if readout.valid else Output(finite=False)
        return output

    outputs = []
    for replica, spans in enumerate(sent.spans):
        rows, details = len(spans), dict[int, Output]()
        drafted = spans.lengths - 1 if sent.checks else np.zeros(rows, np.int64)
        columns = (field.T[:rows] for field in unpack_words(words[replica]))
        outputs.append(Outputs(*columns, drafted, details))  # type: ignore[call-arg]
        for row in {*sent.detailed[replica], *readouts[replica]}:
            details[row] = with_details(outputs[-1].output(row), replica, row)
    return outputs
