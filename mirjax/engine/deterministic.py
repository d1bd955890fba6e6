"""Deterministic mode: the settings that it rejects, its part of the fingerprint, and its start-up self-check."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import jax
import numpy as np

from mirjax import scheduler
from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.frontend.inputs import SourceTokens
from mirjax.kv_cache.specs import CrossSpec
from mirjax.runtime import Placement, Runner
from mirjax.runtime.batch import max_positions
from mirjax.runtime.batch_invariant import tile_rows
from mirjax.scheduler import Results
from mirjax.types.encoding import Encoding
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.params import MAX_PROCESSOR_ARGS, SamplingParams
from mirjax.types.request import Reading, Request, frozen_ints
from mirjax_kernels.selection import PALLAS_FOR_PLATFORM

# Raise it with any change to a deterministic engine's arithmetic.
_VERSION = 3
_OTHER_BACKENDS = "moe_backend", "recurrent_backend"
_OFF = "or set deterministic=False"
# For each sequence, the log-probabilities that its last token was given.
Findings = dict[tuple[int, ...], set[float]]


def restrict(config: EngineConfig, placement: Placement, *, recurrent: bool, published: bool = False) -> EngineConfig:
    """Returns the config with kernels that can process a span token by token. Raises for nondeterministic settings."""
    split = placement.split
    if config.attention not in ("auto", "xla", "native"):
        raise InvalidArgumentError(
            f"{config.attention} cannot be deterministic, as it tiles a prompt otherwise than a decode; "
            f"use attention='auto', {_OFF}"
        )
    for field in _OTHER_BACKENDS:
        if (name := getattr(config, field)) in PALLAS_FOR_PLATFORM.values():
            raise InvalidArgumentError(f"{name} is not known to repeat exactly; use {field}='auto', {_OFF}")
    in_integers = config.activation_dtype == "int8"
    if config.quantization and not in_integers:
        raise InvalidArgumentError(f"quantised weights are not known to repeat exactly; leave out quantization, {_OFF}")
    if published and not in_integers:
        raise InvalidArgumentError(
            f"quantised weights are not known to repeat exactly; dequantise them with `mirjax convert`, {_OFF}"
        )
    if recurrent and config.speculation:
        raise InvalidArgumentError(
            "a model with recurrent layers cannot check drafts deterministically, as it would take them in one chunk; "
            f"leave out speculation, {_OFF}"
        )
    # A sum of two is the same in either order. The CPU devices of one process add their parts in a fixed one.
    if (parts := split.peers * split.devices) > 2 and (placement.platform != "cpu" or placement.processes[1:]):
        raise InvalidArgumentError(
            f"a sum over {parts} devices is not deterministic, as its order may follow a token's place in the batch; "
            f"cut the model at most two ways and use data_parallel_size for the rest, {_OFF}"
        )
    if placement.platform == "cpu":
        return config
    return config.replace(
        **{field: "xla" for field in ("attention", *_OTHER_BACKENDS) if getattr(config, field) == "auto"}
    )


def arithmetic(config: ResolvedConfig, placement: Placement, most_rows: int) -> bytes:
    """Everything but the weights that affects the KV cache's exact bits. It is appended to the fingerprint."""
    split = placement.split
    machine = jax.__version__, placement.devices[0].device_kind, split.devices, split.tensor, split.experts
    code: tuple[object, ...] = (
        tile_rows(config, placement),
        config.page_size,
        config.scan_layers,
        most_rows,
        config.attention,
        config.moe_backend,
    )
    if config.max_loras is not None and not placement.native:
        code += (config.max_loras, config.max_lora_rank, config.lora_experts)  # XLA's sums follow the slots' shapes.
    return f"deterministic {_VERSION} {machine} {placement.native} {code}".encode()


def require_exact_repeats(runner: Runner) -> None:
    """Checks that a token's log-probability is bitwise equal in different batches, and raises if it is not.

    Tiles fix the shapes, but a compiler could still treat two rows, or two programs, differently. So one request first
    decodes alone. Then it resumes from many points at once, with drafts if the engine speculates, and is scored. That
    covers every step program and every row of a tile. The KV cache is dropped afterwards.
    """
    config, rows = runner.config, tile_rows(runner.config, runner.placement)
    assert rows is not None
    length = min(rows + 4, max_positions(config))
    findings: Findings = collections.defaultdict(set)
    (sequence,) = run_alone(runner, [probe_request(config, 0, [0], length)], (), findings)
    if len(sequence) < length:
        raise InvalidArgumentError(
            "the check of exact repeats could not run, as its request met NaN or infinity; check the weights, and that "
            f"any logits_processor is finite when its args are all 1, {_OFF}"
        )
    # The first outlasts the others, since a full batch gets no drafts.
    requests = [probe_request(config, n, sequence[:n], n + 2 if n > 1 else length) for n in range(1, len(sequence) - 1)]
    scored = probe_request(config, length, sequence, length)._replace(
        reading=Reading(0, len(sequence) - 1), samples=False
    )
    run_alone(runner, [*requests, scored], sequence, findings)
    runner.drop_caches()
    for tokens, found in findings.items():
        if len(found) > 1:
            raise InvalidArgumentError(
                f"{runner.placement.devices[0].device_kind} with jax {jax.__version__} is not deterministic for this "
                f"model in {config.dtype}: in two batches, position {len(tokens) - 1} of one request had the "
                f"log-probabilities {min(found)!r} and {max(found)!r}; try another dtype or device, {_OFF}"
            )


def probe_request(config: ResolvedConfig, number: int, prompt: Sequence[int], length: int) -> Request:
    source = SourceTokens(np.arange(2, dtype="<i4").tobytes())
    encodings = (Encoding(source, hashlib.sha256(source.data).digest(), 2, 2),) if config.pools_of(CrossSpec) else ()
    params = SamplingParams(max_tokens=max(length - len(prompt), 1), processor_args=(1,) * MAX_PROCESSOR_ARGS)
    return Request(number, frozen_ints(prompt), params, encodings=encodings)


def run_alone(
    runner: Runner, requests: Sequence[Request], answer: Sequence[int], findings: Findings
) -> list[list[int]]:
    """Runs the requests on every replica under a temporary scheduler, and returns each request's final tokens."""
    plain = {"policy": "balanced", "preemption": "whole", "enable_chunked_prefill": True, "max_waiting": None}
    config = dataclasses.replace(runner.config, enable_prefix_caching=False, **plain)  # type: ignore[arg-type]
    state, events = scheduler.initial_state(config), list[scheduler.Event]()
    for request in requests:
        state, refused = scheduler.submit(config, state, request)
        events += refused
    while state.requests:
        state, plan = scheduler.schedule(config, state, 0.0)
        drafts = {span.state.id: answer[len(span.state.tokens) :][: span.drafts] for span in plan.spans}
        replicas = runner.run([plan] * config.data_parallel_size, {}, drafts)
        for outputs in replicas:
            for span, output in zip(plan.spans, outputs, strict=True):
                tokens = span.state.tokens.tolist()
                for count, logprob in enumerate(output.logprobs, 1):
                    findings[(*tokens, *output.tokens[:count])].add(logprob)
                if output.readout is not None:
                    for position, logprob in enumerate(output.readout.logprobs, output.readout.first):
                        findings[tuple(tokens[: position + 2])].add(logprob)
        first = replicas[0]
        finite = np.array([output.finite for output in first], np.bool_)
        results = Results(first.tokens, first.counts, finite, first.drafted, {})
        state, ended = scheduler.commit(config, state, plan, results)
        events += plan.events + ended
    return [event.state.tokens.tolist() for event in events if event.state.outcome is not None]
