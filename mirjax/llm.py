"""`LLM`: the engine as its users meet it. It joins the core to snapshots and to disaggregated prefill."""

import collections
import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mirjax import snapshots
from mirjax.checkpoints import WeightSource
from mirjax.config import EngineConfig, ResolvedConfig, config_of
from mirjax.disagg import Pairs
from mirjax.engine import live_engines, training
from mirjax.engine.handle import Handle, Submission
from mirjax.engine.load import load
from mirjax.engine.results import embedding_of, score_of
from mirjax.engine.shell import Shell
from mirjax.engine.stats import Stats
from mirjax.engine.summary import engine_html
from mirjax.frontend import (
    Conversation,
    Input,
    PromptLike,
    conversations_of,
    is_conversation,
    pairs_of,
    prompt_of,
    prompts_of,
    read_embedding,
    read_pooling,
    read_score,
)
from mirjax.jax_scope import engine_scope, is_forked
from mirjax.runtime.output import Readout
from mirjax.scheduler.commands import ClearCache, OffloadCache, ReleaseConversation
from mirjax.timeline import Recorder, Timeline
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.outputs import Completion, Completions, Piece, Score
from mirjax.types.params import SamplingParams
from mirjax.types.values import as_float, is_integer, plain

logger = logging.getLogger("mirjax")
Prompts = PromptLike | Iterable[PromptLike]
Params = SamplingParams | Sequence[SamplingParams | None] | None


class LLM:
    """A model on its devices, with its caches and its queue. Every method is safe to call from any thread.

    Args:
        model: A Hugging Face hub id, or a folder.
        config: The engine's settings, which may also be a dict or a `ConfigDict`.
        revision: A branch, tag or commit on the hub.
        weights: In place of the checkpoint's own, from any source that `update_weights` takes.
        mesh: The devices to run on, such as a trainer's. `docs/guides/distributed.md` says how its axes are read.
        **fields: Override fields of `config`.
    """

    @engine_scope()
    def __init__(
        self,
        model: str | os.PathLike[str],
        config: EngineConfig | Mapping[str, Any] | None = None,
        *,
        revision: str | None = None,
        weights: WeightSource | None = None,
        mesh: Mesh | None = None,
        **fields: Any,
    ) -> None:
        with live_engines.naming_other_engines():
            self._inhabit(Shell(load(model, config_of(config).replace(**fields), revision, mesh, weights)))

    @classmethod
    @engine_scope()
    def restore(
        cls,
        folder: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        weights: WeightSource | None = None,
        mesh: Mesh | None = None,
        **fields: Any,
    ) -> Self:
        """The engine that `save` wrote there. `handles()` gives its requests in flight.

        Args:
            model: Where the checkpoint is now, if it has moved.
            weights: Those that the engine had, if they were not its checkpoint's.
            mesh: The devices to run on.
            **fields: Change the config as in `fork`, and give again any policy or function of your own.
        """
        with live_engines.naming_other_engines():
            return cls.__new__(cls)._inhabit(snapshots.restore(folder, model, weights, mesh, fields))

    @property
    def config(self) -> ResolvedConfig:
        """The settings, with every default filled in."""
        return self._core.config

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer, or None if it has none."""
        return self._frontend.tokenizer

    @property
    def vocab_size(self) -> int:
        """Token ids run from 0 to one less than this."""
        return self._frontend.vocab_size

    @property
    def default_params(self) -> SamplingParams:
        """What the checkpoint's generation config asks for. It applies when a call gives no `params`."""
        return self._frontend.default_params

    @property
    def state(self) -> Any:
        """The immutable `SchedulerState`, or a tuple with each replica's. Later steps leave this one as it is."""
        return _one_or_each(self._core.replicas.states)

    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """`n` completions for each prompt, in input order. `params` is one for all, or one for each prompt.

        A prompt that cannot run gives a completion with `finish_reason="error"`, and the others go on.
        """
        each = prompts_of(prompts)
        pairs = zip(each, self._params_for(len(each), params), strict=True)
        return self._complete([self._frontend.read(*pair, self.config.max_length) for pair in pairs])

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **queueing: Any,
    ) -> list[Completion]:
        """`generate` for one conversation or many, through the checkpoint's chat template.

        Args:
            tools: JSON schemas or Python functions, for templates that show them to the model.
            chat_template_kwargs: More variables for the template, such as `enable_thinking`.
            continue_final_message: Goes on inside the last message, in place of starting a new one.
            **queueing: `context_key`, `priority` and `timeout_s`, as in `Prompt`.
        """
        options: dict[str, Any] = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message,
            **queueing,
        }
        each = conversations_of(messages)
        pairs = zip(each, self._params_for(len(each), params), strict=True)
        return self._complete([self._frontend.read_chat(*pair, self.config.max_length, **options) for pair in pairs])

    def stream(
        self, prompt: PromptLike | Conversation, params: SamplingParams | None = None, **chat: Any
    ) -> Iterator[Piece]:
        """Pieces as they come. Closing or dropping the iterator cancels the rest. Messages take `chat`'s keywords."""
        source = self._read_one(prompt, params, **chat)

        def pieces() -> Iterator[Piece]:
            handle = self._handle(source)
            with self._submitted([handle]):
                yield from handle

        return pieces()

    def submit(self, prompt: PromptLike | Conversation, params: SamplingParams | None = None, **chat: Any) -> Handle:
        """Queues one prompt and returns at once. It runs when someone waits, calls `step`, or has called `start`."""
        handle = self._handle(self._read_one(prompt, params, **chat))
        self._submit([handle])
        return handle

    def handles(self) -> list[Handle]:
        """Those of the requests in flight, in order of submission.

        After a restore or a fork, the first call has all that came with the engine, even any that have ended since.
        """
        return self._shell.handles()

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling: str | Sequence[str] | None = None,
        normalize: bool | None = None,
        truncate: bool | int | None = None,
        prefix: str | None = None,
        details: bool = False,
    ) -> Any:
        """An array `[n, width]`. An option left at None follows the checkpoint's sentence-transformers files.

        A prompt that cannot run gives a row of NaN and a logged warning, and the others go on.

        Args:
            pooling: `mean`, `first`, `last`, `max`, `mean_sqrt_len_tokens` or `weightedmean`, of the tokens' last
                hidden states. A list joins the vectors of several.
            normalize: Scales each vector to length 1.
            truncate: Cuts texts to so many tokens, or with True to the model's limit. With False, longer ones fail.
            prefix: Comes before each text, as some models expect.
            details: Gives an `Embedding` for each prompt instead, which says what was cut and what failed.
        """
        frontend = self._frontend
        frontend.require_ability("embed")
        how = self._pooling().with_options(pooling, normalize, truncate, prefix)
        width = how.output_width(frontend.width)
        sources = [read_embedding(frontend, each, how, self.config.max_length) for each in prompts_of(prompts)]
        if cut := [index for index, source in enumerate(sources) if source.truncated]:
            length = len(sources[cut[0]].token_ids)
            logger.warning("%d texts were cut to %d tokens, first of them text %d", len(cut), length, cut[0])
        results = [embedding_of(*read, how, width) for read in self._read(sources, "Embedding")]
        return results if details else np.array([result.vector for result in results], np.float32).reshape(-1, width)

    def score(self, contexts: Prompts, continuations: Prompts, temperature: float = 1.0) -> list[Score]:
        """How likely each continuation is after its context. One of either kind pairs with each of the other."""
        self._frontend.require_ability("score")
        if not 0 < as_float(temperature) < math.inf:
            raise InvalidArgumentError(f"temperature must be a finite number above 0, but is {temperature!r:.80}")
        pairs, limit = pairs_of(contexts, continuations), self.config.max_length
        sources = [read_score(self._frontend, *pair, as_float(temperature), limit) for pair in pairs]
        return [score_of(*own) for own in self._read(sources, "Scoring")]

    def step(self, *, ahead: bool = False) -> Any:
        """Runs one step by hand, and returns its `Plan`, or a tuple with each replica's. An idle one's is empty.

        With `ahead`, it may return while that step runs, for the next step to commit. The device then never waits.
        """
        return _one_or_each(self._core.step(ahead=ahead))

    def start(self) -> None:
        """From now on, a background loop runs whatever is submitted, whether or not anyone waits."""
        self._core.require_open()
        self._started = True
        self._loop.run_in_background()

    def listen(self, host: str = "127.0.0.1", port: int = 0) -> str:
        """Prefills for engines in other processes, which `pair` with the address that it returns.

        That is `host:port/secret`: keep it as you would a password. The link is not encrypted.
        """
        return self._pairs.listen(host, port)

    def pair(self, prefill: "LLM | str") -> None:
        """From now on, prompts are prefilled by that engine, or by the one at that address, and decoded here."""
        self._pairs.connect(prefill._pairs if isinstance(prefill, LLM) else prefill)

    def cancel_all(self) -> None:
        self._core.cancel()

    def stats(self, replica: int | None = None) -> Stats:
        """Those of the whole engine, or of one replica."""
        core = self._core
        compilations = sum(part.programs.count for part in core.runner.parts)
        each = [Stats.of(self.config, state, compilations, core.last_step_s) for state in core.replicas.states]
        if replica is not None and not (is_integer(replica) and 0 <= replica < len(each)):
            raise InvalidArgumentError(f"replica must be from 0 to {len(each) - 1}, but is {replica!r:.80}")
        return Stats.total(each) if replica is None else each[int(replica)]

    @engine_scope()
    def warmup(self, *params: SamplingParams) -> None:
        """Compiles every program that the engine can ever need, but for steering, hidden states and sequence bans.

        Those have steps of their own, which it compiles for the `params` that it is given.
        """
        self._core.require_awake()
        parts = self._core.runner.parts
        for part in parts:
            part.programs.prepare()
        if self._frontend.generation.has_rules:
            params += (SamplingParams(),)  # Every request takes the checkpoint's bans.
        for own in params:
            (sample, *_) = self._handle(self._read_one([0], own), seed=0).samples
            if sample.refusal is not None:
                raise InvalidArgumentError(sample.refusal.message)
            parts[0].compile_for(sample.request(0.0))
        self.wake()

    def weights(self) -> dict[str, jax.Array]:
        """A copy of the weights on the device, under the checkpoint's own names and in its layout."""
        return training.weights(self._core)

    @engine_scope()
    def update_weights(self, source: WeightSource, in_flight: str = "finish") -> None:
        """Copies in new weights of the same shapes. No step is compiled again, and all that was cached is forgotten.

        If a tensor is missing, unknown or misshapen, it raises and the old weights stay. A draft model keeps its own.

        Args:
            source: A model from `load_model`, a dict of arrays by checkpoint name, a folder or a hub id.
            in_flight: `finish` first runs the requests in the engine to their end, on the old weights. With
                `recompute`, and in an engine that sleeps, they keep their tokens and go on from those on the new ones.
        """
        training.update_weights(self._shell, source, in_flight)

    def sleep(self, in_flight: str = "finish") -> None:
        """Frees the caches' device memory, as for a trainer's step. The weights stay, and cached prefixes are lost.

        Args:
            in_flight: `finish` first runs the requests in the engine to their end. With `recompute` they keep their
                tokens, and go on after `wake`. Other threads that wait for them go on waiting.
        """
        training.sleep(self._loop, in_flight)

    def wake(self) -> None:
        """Takes the caches' memory back. If that is not free, it raises `OutOfMemoryError` and the engine sleeps on."""
        training.wake(self._core)
        self._loop.resume()

    @engine_scope()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the config, the caches and the requests in flight, but no weights. The engine then goes on.

        An earlier snapshot in the folder stays whole until this one is.
        """
        snapshots.save(self._shell, folder)

    @engine_scope()
    def fork(self, **fields: Any) -> Self:
        """An independent engine that shares the weights, and starts from a copy of the caches and the requests.

        If the `fields` change what pages or the scheduler's state mean, requests keep their tokens and are recomputed.
        """
        return type(self).__new__(type(self))._inhabit(snapshots.fork(self._shell, fields))

    def record(self) -> contextlib.AbstractContextManager[snapshots.Run]:
        """Notes all that reaches the scheduler within the block, for `mirjax.replay`."""
        return snapshots.record(self._core)

    @contextlib.contextmanager
    def timeline(self) -> Iterator[Timeline]:
        """Notes each request's phases and each pool's pages within the block, for a plot or a trace after it."""
        core = self._core
        device = core.runner.parts[0].placement.device.device_kind
        timeline = Timeline(f"{self._source.name} on {device}", simulated=False)
        with core.locks.edit():
            recorder = Recorder(timeline, core.config, core.replicas, core.clock.now)
            core.subscribe(recorder.observe)
        try:
            yield timeline
        finally:
            with core.locks.edit():
                core.unsubscribe(recorder.observe)
                recorder.close(core.clock.now())

    def offload_cache(self) -> None:
        """Moves cached pages to the host tier. Those that do not fit there are dropped."""
        self._core.change_cache(OffloadCache())

    def clear_cache(self) -> None:
        """Forgets every cached prefix and conversation. Requests in flight keep their pages."""
        self._core.change_cache(ClearCache())

    def release_conversation(self, context_key: str | None = None) -> None:
        """Stops keeping one conversation's pages, or those of all."""
        if not isinstance(context_key, str | None):
            raise InvalidArgumentError(f"context_key must be a string, but is {context_key!r:.80}")
        self._core.change_cache(ReleaseConversation(context_key))

    def close(self) -> None:
        """Cancels every request, ends the loop, and frees the device's memory."""
        if is_forked():
            return  # The engine is the parent's.
        self._loop.close()
        self._pairs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self.config, name)!r}" for name in ("dtype", "attention", "num_pages"))
        return f"LLM({self._source.name!r}, {', '.join(shown)})"

    def _repr_html_(self) -> str:
        return engine_html(self._source.name, self._core, self.stats())

    def _inhabit(self, shell: Shell) -> Self:
        self._shell, self._core, self._loop = shell, shell.core, shell.loop
        self._source, self._frontend = shell.parts.source, shell.parts.frontend
        self._pairs, self._started = Pairs(shell.loop), False
        self._pooling = functools.cache(functools.partial(read_pooling, self._source, causal=self._frontend.causal))
        live_engines.register(self)
        return self

    def _params_for(self, count: int, params: Params) -> list[SamplingParams]:
        params = plain(params)
        each: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * count
        if len(each) != count:
            raise InvalidArgumentError(f"there are {count} prompts but {len(each)} params; give one, or one for each")
        for own in each:
            if not isinstance(own, SamplingParams | None):
                raise InvalidArgumentError(f"params must be a SamplingParams, but is {own!r:.80}")
        return [own or self.default_params for own in each]

    def _read_one(self, prompt: Any, params: SamplingParams | None, **chat: Any) -> Input:
        self._core.require_open()
        (own,) = self._params_for(1, params)
        if is_conversation(prompt):
            return self._frontend.read_chat(conversations_of(prompt)[0], own, self.config.max_length, **chat)
        if chat:
            raise InvalidArgumentError(
                f"{', '.join(chat)} goes with messages; for other prompts, use a Prompt's fields"
            )
        return self._frontend.read(prompt_of(prompt), own, self.config.max_length)

    def _handle(self, source: Input, index: int = 0, *, keep_pieces: bool = True, seed: int | None = None) -> Handle:
        seed = next((each for each in (source.params.seed, seed) if each is not None), None)
        seed = self._shell.seeds.getrandbits(128) if seed is None else seed
        return Handle(self._loop, self._frontend, Submission(source, seed, index), keep_pieces=keep_pieces)

    def _submit(self, handles: Sequence[Handle]) -> None:
        samples = [sample for handle in handles for sample in handle.samples]
        for sample in samples:
            sample.role = self._pairs.role
        self._core.submit(samples)
        if self._started:
            self._loop.run_in_background()

    @contextlib.contextmanager
    def _submitted(self, handles: Sequence[Handle]) -> Iterator[None]:
        """The requests live as long as the block: Ctrl-C, an error or a closed stream cancels what is left."""
        try:
            self._submit(handles)
            yield
        finally:
            self._core.cancel([request_id for handle in handles if not handle.done() for request_id in handle.ids])

    def _complete(self, sources: list[Input]) -> list[Completion]:
        return Completions(each for handle in self._run(sources, "Generating") for each in handle.completions())

    def _run(self, sources: list[Input], doing: str) -> list[Handle]:
        """Returns once all have ended."""
        handles = [self._handle(source, index, keep_pieces=False) for index, source in enumerate(sources)]
        shown = self.config.progress and len(handles) > 1
        waiting, bar = collections.deque(handles), tqdm(handles, doing, unit="prompt", delay=2, disable=not shown)

        def done() -> bool:
            while waiting and waiting[0].done():
                waiting.popleft()
                bar.update()
            return not waiting

        with self._submitted(handles), bar:
            self._loop.run_until(done)  # One wait for all, since the device runs dry at the end of each.
        return handles

    def _read(self, sources: list[Input], doing: str) -> Iterator[tuple[Input, Completion, Readout]]:
        for source, handle in zip(sources, self._run(sources, doing), strict=True):
            yield source, handle.result(), handle.samples[0].readout


def _one_or_each(replicas: tuple[Any, ...]) -> Any:
    return replicas if replicas[1:] else replicas[0]
