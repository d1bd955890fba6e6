"""An engine's mutable state, which a snapshot must copy, and the way in for every request."""

import collections
import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence

from mirjax.engine.branching import Branch, child_of
from mirjax.engine.core import Core, Intake
from mirjax.engine.handle import Handle, Submission
from mirjax.engine.hooks import Hooks
from mirjax.engine.load import Parts
from mirjax.engine.lockstep import Lockstep
from mirjax.engine.loop import Loop
from mirjax.engine.loras import Loras
from mirjax.engine.request_output import RequestOutputState
from mirjax.frontend import Input
from mirjax.models.classifier import Classifier
from mirjax.scheduler import History
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.lora import Lora
from mirjax.types.params import SamplingParams
from mirjax.types.request import Role

_NO_ROUTES = (
    "return_routed_experts needs a mixture of experts whose KV cache keeps every token, as it does not with a sliding "
    "context or a custom attention; leave it out"
)


class Shell:
    """The core, its loop, its seeds, its adapters and its hooks.

    Attributes:
        inherited: The handles from a snapshot or a parent engine, until `handles` has returned them.
        started: Submitted requests run in the background.
        role: Says whether another engine may prefill a new request.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.hosts, self.seeds = parts, parts.hosts, random.Random(parts.seed)
        intake = Lockstep(parts.hosts) if parts.hosts.many else Intake()
        self.core = Core(parts.config, parts.runner, parts.fingerprint, intake)
        self.loop, self.loras = Loop(self.core), Loras(self.core, parts.hosts)
        target = parts.runner.parts[0]
        self.frontend = parts.frontend
        self.hooks = Hooks(parts.config, parts.checkpoints[0].settings, target.weights.model, target.placement)
        self.inherited: list[Handle] = []
        self.started = False
        self.role: Callable[[], Role] = lambda: Role.WHOLE

    def bind(self, source: Input) -> Input:
        """Gives an input what it asks of this engine, or refuses it."""
        if source.params.return_routed_experts and self.core.config.routes is None and not source.refusal:
            return source.refuse(ErrorCode.INVALID_PARAMS, _NO_ROUTES)
        return self.hooks.attach(self.loras.attach(source))

    def handle(self, source: Input, index: int = 0, *, keep_pieces: bool = True) -> Handle:
        """A handle for an input that is bound. It is not yet submitted."""
        return Handle(self, Submission(source, self._seed(source.params), index), keep_pieces=keep_pieces)

    def submit(self, handles: Sequence[Handle]) -> None:
        self.core.runner.parts[0].weights.require_alive()
        samples = [sample for handle in handles for sample in handle.samples]
        for sample in samples:
            sample.role = self.role()
        self.core.submit(samples)
        if self.started:
            self.loop.run_in_background()

    @contextlib.contextmanager
    def submitted(self, handles: Sequence[Handle]) -> Iterator[None]:
        """Submits the requests, and cancels any unfinished ones on exit, as after Ctrl-C or a closed stream."""
        try:
            self.submit(handles)
            yield
        finally:
            self.core.cancel([request_id for handle in handles if not handle.done() for request_id in handle.ids])

    def run(self, handles: Sequence[Handle], on_done: Callable[[], object] = lambda: None) -> None:
        """Submits the requests and blocks until all have finished. `on_done` is called once for each."""
        waiting = collections.deque(handles)

        def done() -> bool:
            while waiting and waiting[0].done():
                waiting.popleft()
                on_done()
            return not waiting

        with self.submitted(handles):
            self.loop.run_until(done)  # One wait for all, since the device goes idle at the end of each wait.

    def fork(
        self, parent: Handle, sample: int, count: int, at: int | None, params: SamplingParams | None
    ) -> list[Handle]:
        """The body of `Handle.fork`."""
        branch = self.branch(parent, sample, at)
        source = branch.source
        if params is not None:
            source = self.bind(self.frontend.with_params(source, params))
        elif source.params.n > 1:
            source = source.with_request(params=dataclasses.replace(source.params, n=1))
        seed = self._seed(source.params)
        children = [
            self.child(branch, source.with_request(key=branch.child_key(seed, index))) for index in range(count)
        ]
        self.submit(children)
        return children

    def branch(self, parent: Handle, sample: int, at: int | None) -> Branch:
        """The point after `at` tokens of a sample's output, or after all that it has."""
        (source, _, index), output, core = parent.submission, parent.samples[sample], self.core
        if source.refusal is not None:
            raise InvalidArgumentError(f"a request that was refused cannot be forked: {source.refusal.message}")
        with core.locks.edit():
            core.output_processor.flush([output.id])
            if at is not None and at > output.output_length:
                raise InvalidArgumentError(
                    f"at is {at}, but the request has {output.output_length} output tokens; fork earlier, or wait"
                )
            history = found[1].history if (found := core.replicas.find(output.id)) else History()
            history = history._replace(weights_version=core.replicas.counters[0].weights_version)
            start = output.until(output.output_length if at is None else at, history)
            ran = source.request.reported > 0 or output.output_length > source.request.inherited
        return Branch(source, index, start, output.key, ran and bool(start.tokens))

    def child(
        self, branch: Branch, source: Input, *, max_new_tokens: int | None = None, keep_pieces: bool = True
    ) -> Handle:
        """A fork's handle, not yet submitted. If it has nothing left to generate, its sample has an `ending`."""
        if source.refusal is not None:
            return Handle(self, Submission(source, 0, branch.prompt_index))
        source, start = child_of(branch, source, self.core.config, self.frontend.vocab_size, max_new_tokens)
        handle = Handle(self, Submission(source, 0, branch.prompt_index), keep_pieces=keep_pieces)
        handle.samples[0].resume(start._replace(id=-1))
        return handle

    def classifier(self, name: str | None) -> tuple[Classifier, Lora | None]:
        """The head that classifies under the adapter of that name, and the adapter. Raises if there is no head.

        An unknown name gives the model's own head, and `bind` then refuses each input.
        """
        weights, lora = (
            self.core.runner.parts[0].weights,
            self.loras.by_name.get(name) if isinstance(name, str) else None,
        )
        if (classifier := weights.classifier_under(lora)) is not None:
            return classifier, lora
        abilities, names = self.parts.frontend.abilities, " and ".join(weights.model.classifier_spec.names)
        calls = " or ".join(call for call in abilities.calls if call != "classify")
        if not abilities.embed:
            raise InvalidArgumentError(f"this kind of model cannot classify; use {calls}")
        if name is not None and lora is None:
            raise InvalidArgumentError(self.loras.unknown(name))
        whose = "its weights have" if name is None else f"its weights and the adapter {name!r} have"
        raise InvalidArgumentError(
            f"this model cannot classify, as {whose} no classifier head of just {names}; use {calls}, or load a "
            "ForSequenceClassification checkpoint"
        )

    def in_flight(self) -> list[Handle]:
        with self.core.locks.changed:
            samples = [client for client in list(self.core.clients.values()) if isinstance(client, RequestOutputState)]
            return list(dict.fromkeys(sample.handle for sample in samples if isinstance(sample.handle, Handle)))

    def handles(self) -> list[Handle]:
        with self.core.locks.changed:
            inherited, self.inherited = self.inherited, []
            return list(dict.fromkeys([*inherited, *self.in_flight()]))

    def _seed(self, params: SamplingParams) -> int:
        return self.seeds.getrandbits(128) if params.seed is None else params.seed
