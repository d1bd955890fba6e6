"""The requests in flight and their outputs, in a form that is independent of the scheduler and the KV cache.

It is all that a new engine needs to recompute them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mirjax.engine.handle import Handle, Submission
from mirjax.engine.request_output import Progress
from mirjax.engine.shell import Shell
from mirjax.frontend import Input
from mirjax.frontend.reply_parser import ReplySpec
from mirjax.scheduler.replicas import Replicas
from mirjax.types.constraints import KINDS, grammar_of
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.lora import Lora
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.request import Outcome, Request


class Sample(NamedTuple):
    """One sample's output so far. `scored` and `history` are as in `RequestState`, and unused once it has ended."""

    progress: Progress
    scored: int
    history: dict[str, Any]


class Submitted(NamedTuple):
    """A prompt with a sample that has not ended. The fields are those of `Submission`, `Prompt` and `Input`."""

    samples: list[Sample]
    seed: int
    prompt_index: int
    context_key: str | None
    priority: int
    timeout_s: float | None
    request: Request
    token_ids: list[int]
    decoder_ids: list[int] | None
    truncated: int
    text: str | None = None
    reply: ReplySpec | None = None


class Ledger(NamedTuple):
    """The unfinished prompts, the clock, the seed generator's state, each replica's counters, and the adapters."""

    submitted: list[Submitted]
    next_id: int
    now: float
    seeds: tuple[Any, ...]
    counters: list[dict[str, Any]]
    loras: Mapping[str, Lora] = {}


_OF_PROMPT = ("context_key", "priority", "timeout_s", "text")
_OF_INPUT = ("request", "token_ids", "decoder_ids", "truncated", "reply")


def stored_params(**fields: Any) -> SamplingParams:
    """Rebuilds `SamplingParams` without checking its constraint, which only an earlier release may have accepted."""
    constraints = {kind: fields.pop(kind) for kind in KINDS}
    params = SamplingParams(**fields)
    for kind, source in constraints.items():
        object.__setattr__(params, kind, source)
    return params


def ledger_of(shell: Shell, state: Replicas) -> Ledger:
    """Captures the requests in flight, sharing nothing mutable with the engine. Call it between steps, locked."""
    shell.core.output_processor.flush()
    # With several hosts, a request that another thread has just submitted is in no state yet.
    handles = [handle for handle in shell.in_flight() if any(map(state.find, handle.ids))]
    counters = [replica_counters._asdict() for replica_counters in state.counters]
    core, submitted = shell.core, [_submitted(handle, state) for handle in handles]
    return Ledger(
        submitted, core.next_id, core.clock.now(), shell.seeds.getstate(), counters, dict(shell.loras.by_name)
    )


def handle_for(shell: Shell, submitted: Submitted) -> tuple[Handle, Outcome | None]:
    """Rebuilds a handle with its output so far, and gives its failure if it cannot go on.

    The request is not yet submitted to the scheduler.
    """
    frontend, values = shell.parts.frontend, submitted._asdict()
    prompt = Prompt(
        token_ids=submitted.token_ids if submitted.text is None else None, **{name: values[name] for name in _OF_PROMPT}
    )
    source = Input(prompt, **{name: values[name] for name in _OF_INPUT})
    source, hooks_failure = _with_hooks_of(shell, source)
    if source.params.stop:
        frontend.require_tokenizer("a request with a stop string")
    failure = _constraint_failure(source.params) or _classifier_failure(shell, source.request) or hooks_failure
    if source.params.constrained and failure is None:
        stops, shown = source.request.stop_tokens, source.grammar_tokens
        source = source._replace(constraint=frontend.grammars.compile(source.params, stops, source.sequence, shown))
    handle = Handle(shell, Submission(source, submitted.seed, submitted.prompt_index))
    for output, sample in zip(handle.samples, submitted.samples, strict=True):
        output.resume(sample.progress)
    return handle, failure


def _with_hooks_of(shell: Shell, source: Input) -> tuple[Input, Outcome | None]:
    """The input with the calls that it makes of the new engine's hooks, and its failure if it cannot make them."""
    request = source.request
    if request.uses_hooks:
        try:
            shell.hooks.require_sites()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"a request in flight cannot go on: {error}") from None
    try:
        calls = shell.hooks.calls_for(request)
    except InvalidArgumentError as error:
        return source, Outcome.failure(ErrorCode.INVALID_PARAMS, str(error))
    if calls != request.calls and request.captures:
        message = "the hooks have changed, so its later captures would not match its earlier ones; submit it again"
        return source, Outcome.failure(ErrorCode.INVALID_PARAMS, message)
    return source.with_request(calls=calls), None


def _constraint_failure(params: SamplingParams) -> Outcome | None:
    """How a stored request ends, if this release cannot enforce its constraint."""
    try:
        for kind in KINDS:
            if (source := getattr(params, kind)) is not None:
                grammar_of(kind, source)
    except InvalidArgumentError as error:
        return Outcome.failure(ErrorCode.INVALID_PARAMS, str(error))
    return None


def _classifier_failure(shell: Shell, request: Request) -> Outcome | None:
    """How a stored classification ends, if the new engine's weights came without the head."""
    if request.reading is None or not request.reading.classified:
        return None
    if shell.core.runner.parts[0].weights.classifier_under(request.lora) is not None:
        return None
    return Outcome.failure(ErrorCode.INVALID_PARAMS, "the restored weights have no classifier head; give it with them")


def _submitted(handle: Handle, state: Replicas) -> Submitted:
    source, seed, index = handle.submission
    samples = []
    for output in handle.samples:
        _, found = state.find(output.id) or (0, None)
        samples.append(
            Sample(output.progress(), found.scored if found else 0, found.history._asdict() if found else {})
        )
    values = {name: getattr(source.prompt, name) for name in _OF_PROMPT}
    values |= {name: getattr(source, name) for name in _OF_INPUT}
    return Submitted(samples, seed, index, **values)
