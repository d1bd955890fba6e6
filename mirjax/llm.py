"""`LLM`, the public API of the engine. It connects the core to snapshots and to disaggregated prefill."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mirjax import snapshots
from mirjax.checkpoints import WeightSource
from mirjax.checkpoints.lora import LoraSource
from mirjax.config import EngineConfig, ResolvedConfig, config_of
from mirjax.disagg import Pairs
from mirjax.engine import live_engines, training
from mirjax.engine.beam_search import beam_search, search_params
from mirjax.engine.handle import Handle, Submission
from mirjax.engine.load import load
from mirjax.engine.results import classification_of, embedding_of, score_of
from mirjax.engine.shell import Shell
from mirjax.engine.stats import Stats
from mirjax.engine.summary import engine_html
from mirjax.frontend import (
    Conversation,
    Input,
    PromptLike,
    classified_of,
    conversations_of,
    is_conversation,
    pairs_of,
    prompt_of,
    prompts_of,
    read_embedding,
    read_pooling,
    read_score,
)
from mirjax.frontend.classification import (
    Classifying,
    label_names,
    read_classification,
    read_pad_token,
    truncation_limit,
)
from mirjax.frontend.readings import with_lora
from mirjax.frontend.replies import ToolChoice
from mirjax.jax_scope import engine_scope, is_forked
from mirjax.runtime.output import Readout
from mirjax.scheduler.commands import ClearCache, OffloadCache, ReleaseConversation
from mirjax.server import Server, ServerOptions
from mirjax.timeline import Recorder, Timeline
from mirjax.types.checks import Number, boolean, integer
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.hook_params import positions_named
from mirjax.types.outputs import Completion, Completions, Piece, Score
from mirjax.types.params import SamplingParams
from mirjax.types.values import as_float, is_integer, plain, plain_tree
from mirjax.types.vllm_names import refuse_attribute, refuses_vllm_arguments

logger = logging.getLogger("mirjax")
Prompts = PromptLike | Iterable[PromptLike]
Params = SamplingParams | Sequence[SamplingParams | None] | None


class LLM:
    """An inference engine: a model, its KV cache and its request queue. Every method is thread-safe.

    Args:
        model: A Hugging Face hub id, or a folder.
        config: The engine's settings, which may also be a dict or a `ConfigDict`.
        revision: A branch, tag or commit on the hub.
        weights: Weights to load instead of the checkpoint's, from any source that `update_weights` takes.
        share_weights: Reads the frozen base of `weights`, a model from `load_model(lora=...)`, where it lies, and makes
            no copy. The model's adapter is left out: give it to `add_lora`.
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
        share_weights: bool = False,
        mesh: Mesh | None = None,
        **fields: Any,
    ) -> None:
        config, shares = config_of(config).replace(**fields), boolean("share_weights", share_weights)
        with live_engines.naming_other_engines():
            self._attach(Shell(load(model, config, revision, mesh, weights, share_weights=shares)))

    @classmethod
    @engine_scope()
    def restore(
        cls,
        folder: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        weights: WeightSource | None = None,
        share_weights: bool = False,
        mesh: Mesh | None = None,
        **fields: Any,
    ) -> Self:
        """Rebuilds the engine that `save` wrote to `folder`. `handles()` returns its requests in flight.

        Args:
            model: Where the checkpoint is now, if it has moved.
            weights: The saved engine's weights, if they were not its checkpoint's.
            share_weights: As in `LLM`.
            mesh: The devices to run on.
            **fields: Change the config as in `fork`, and give again any policy or function of your own.
        """
        shares = boolean("share_weights", share_weights)
        with live_engines.naming_other_engines():
            shell = snapshots.restore(folder, model, weights, mesh, fields, share_weights=shares)
            return cls.__new__(cls)._attach(shell)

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
        """The sampling parameters from the checkpoint's generation config, used when a call gives no `params`."""
        return self._frontend.default_params

    @property
    def loras(self) -> dict[str, str]:
        """The names of the adapters that were added, each with a hash of its contents."""
        return {name: lora.digest.hex() for name, lora in self._shell.loras.by_name.items()}

    @property
    def state(self) -> Any:
        """The immutable `SchedulerState`, or a tuple with one per replica. Later steps do not change it."""
        return _unwrap_single(self._core.replicas.states)

    @refuses_vllm_arguments
    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """Generates `n` completions per prompt, in input order. `params` is one for all prompts, or one per prompt.

        A prompt that cannot run gives a completion with `finish_reason="error"`, and the others go on.
        """
        prompt_list = prompts_of(prompts)
        pairs = zip(prompt_list, self._params_for(len(prompt_list), params), strict=True)
        return self._complete([self._frontend.read(*pair, self.config.max_length) for pair in pairs])

    @refuses_vllm_arguments
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **queueing: Any,
    ) -> list[Completion]:
        """`generate` for one conversation or many, through the checkpoint's chat template.

        Each completion's `message` has the reply, with its reasoning and its tool calls parsed.

        Args:
            tools: JSON schemas or Python functions, for templates that show them to the model.
            tool_choice: `auto` leaves calls to the model, and `none` hides the tools. A grammar enforces `required`,
                and `{"type": "function", "function": {"name": ...}}`.
            parallel_tool_calls: Whether a reply may have several calls.
            chat_template_kwargs: More variables for the template, such as `enable_thinking`.
            continue_final_message: Continues the last message instead of starting a new one.
            **queueing: `context_key`, `priority` and `timeout_s`, as in `Prompt`.
        """
        options: dict[str, Any] = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message,
            **queueing,
        }
        conversations = conversations_of(messages)
        pairs = zip(conversations, self._params_for(len(conversations), params), strict=True)
        return self._complete([self._frontend.read_chat(*pair, self.config.max_length, **options) for pair in pairs])

    @refuses_vllm_arguments
    def stream(
        self, prompt: PromptLike | Conversation, params: SamplingParams | None = None, **chat: Any
    ) -> Iterator[Piece]:
        """Yields the output as it is generated.

        Closing or dropping the iterator cancels the request. A list of messages takes the keyword arguments of `chat`.
        """
        source = self._read_one(prompt, params, **chat)

        def pieces() -> Iterator[Piece]:
            handle = self._handle(source)
            with self._shell.submitted([handle]):
                yield from handle

        return pieces()

    @refuses_vllm_arguments
    def submit(self, prompt: PromptLike | Conversation, params: SamplingParams | None = None, **chat: Any) -> Handle:
        """Queues one prompt and returns at once. It runs when someone waits, calls `step`, or has called `start`."""
        handle = self._handle(self._read_one(prompt, params, **chat))
        self._shell.submit([handle])
        return handle

    @refuses_vllm_arguments
    def beam_search(
        self,
        prompts: Prompts,
        beam_width: int,
        max_tokens: int,
        length_penalty: float = 1.0,
        *,
        params: SamplingParams | None = None,
    ) -> list[Completion]:
        """The `beam_width` best outputs of each prompt, the best first, as transformers' beam search finds them.

        Args:
            length_penalty: Outputs are ranked by their `beam_score`: the log-probability, over the length to this
                power. So a higher value favours longer ones.
            params: Stops, bans, a constraint, an adapter or hooks for every beam. Its length and sampling are unused.
        """
        width, penalty = integer("beam_width", beam_width, 1), Number(-100, 100)("length_penalty", length_penalty)
        (asked,) = self._params_for(1, SamplingParams() if params is None else params)
        of_beams = search_params(asked, width, integer("max_tokens", max_tokens, 1))
        sources = [self._frontend.read(prompt, of_beams, self.config.max_length) for prompt in prompts_of(prompts)]
        return Completions(beam_search(self._shell, sources, width, penalty, asked.top_logprobs))

    def handles(self) -> list[Handle]:
        """The handles of the requests in flight, in order of submission.

        After a restore or a fork, the first call includes every inherited request, even one that has since finished.
        """
        return self._shell.handles()

    @refuses_vllm_arguments
    def embed(
        self,
        prompts: Prompts,
        *,
        pooling: str | Sequence[str] | None = None,
        normalize: bool | None = None,
        truncate: bool | int | None = None,
        prefix: str | None = None,
        details: bool = False,
        lora: str | None = None,
    ) -> Any:
        """Embeds the prompts as an array `[n, width]`.

        An option left at None follows the checkpoint's sentence-transformers files.

        A prompt that cannot run gives a row of NaN and a logged warning, and the others go on.

        Args:
            pooling: `mean`, `first`, `last`, `max`, `mean_sqrt_len_tokens` or `weightedmean`, of the tokens' last
                hidden states. A list joins the vectors of several.
            normalize: Scales each vector to length 1.
            truncate: Cuts texts to so many tokens, or with True to the model's limit. With False, longer ones fail.
            prefix: Text to put before each prompt, as some models expect.
            details: Returns an `Embedding` per prompt instead, which reports truncation and errors.
            lora: The name of an adapter to embed with.
        """
        frontend = self._frontend
        frontend.require_ability("embed")
        how = self._pooling().with_options(pooling, normalize, truncate, prefix)
        width = how.output_width(frontend.width)
        sources = [read_embedding(frontend, prompt, how, self.config.max_length) for prompt in prompts_of(prompts)]
        results = [embedding_of(*read, how, width) for read in self._read(sources, "Embedding", lora)]
        return results if details else np.array([result.vector for result in results], np.float32).reshape(-1, width)

    @refuses_vllm_arguments
    def classify(
        self,
        prompts: Prompts | Conversation | Iterable[PromptLike | Sequence[str] | Conversation],
        *,
        truncate: bool | int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        details: bool = False,
        lora: str | None = None,
    ) -> Any:
        """The logits `[n, labels]` of a sequence classifier, such as a reward model or a reranker.

        Each of the prompts may also be a pair of texts, or a list of messages. A prompt that cannot run gives a row of
        NaN and a logged warning, and the others go on.

        Args:
            truncate: Cuts prompts to so many tokens, or with True to the model's limit. Otherwise longer ones fail.
            chat_template_kwargs: More variables for the chat template, such as `tools`.
            details: Returns a `Classification` per prompt instead, which reports its label, truncation and errors.
            lora: The name of an adapter to classify with. A head that was saved with it replaces the model's.
        """
        (head, adapter), settings = self._shell.classifier(lora), self._shell.parts.checkpoints[0].settings
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise InvalidArgumentError(f"chat_template_kwargs must be a dict, but is {chat_template_kwargs!r:.80}")
        how = Classifying(
            context=self.config.max_length,
            limit=truncation_limit(truncate, self.config.max_length),
            first_token=head.spec.first_token,
            pad_token=None if head.spec.first_token else self._pad_token(),
            template_options=plain_tree(chat_template_kwargs or {}),
        )
        sources = [read_classification(self._frontend, prompt, how) for prompt in classified_of(prompts)]
        # The adapter is bound now, since one that replaced it meanwhile could have other labels.
        sources = [source if source.refusal else source.with_request(lora=adapter) for source in sources]
        labels = label_names(None if adapter and adapter.classifier else settings, head.num_labels)
        results = [classification_of(*read, labels) for read in self._read(sources, "Classifying", lora)]
        if details:
            return results
        return np.array([result.logits for result in results], np.float32).reshape(-1, head.num_labels)

    @refuses_vllm_arguments
    def score(
        self, contexts: Prompts, continuations: Prompts, temperature: float = 1.0, *, lora: str | None = None
    ) -> list[Score]:
        """The log-probability of each continuation, given its context, and under the adapter that `lora` names.

        A single context is paired with every continuation, and a single continuation with every context.
        """
        self._frontend.require_ability("score")
        if not 0 < as_float(temperature) < math.inf:
            raise InvalidArgumentError(f"temperature must be a finite number above 0, but is {temperature!r:.80}")
        pairs, limit = pairs_of(contexts, continuations), self.config.max_length
        sources = [read_score(self._frontend, *pair, as_float(temperature), limit) for pair in pairs]
        return [score_of(*result) for result in self._read(sources, "Scoring", lora)]

    def step(self, *, ahead: bool = False) -> Any:
        """Runs one step and returns its `Plan`, or a tuple with one per replica. An idle replica's plan is empty.

        With `ahead`, it may return while the step is still running, and the next call commits it. That keeps the device
        busy.
        """
        return _unwrap_single(self._core.step(ahead=ahead))

    def start(self) -> None:
        """Starts a background loop that runs submitted requests, whether or not anyone waits for them."""
        self._core.require_open()
        self._shell.started = True
        self._loop.run_in_background()

    def serve(self, host: str = "127.0.0.1", port: int = 0, **options: Any) -> Server:
        """Serves this engine over the OpenAI protocol, in the background, until the server or the engine is closed.

        Clients take `server.url` as their base URL, and `server.model` as the model. The engine stays usable.

        Args:
            host: Any but a loopback address needs an `api_key`.
            port: 0 takes a free one.
            **options: `api_key`, `name`, `max_body_bytes`, `max_requests`, `client_timeout_s` and `shutdown_timeout_s`.
                `docs/guides/serving.md` describes them.
        """
        server = Server(self, self._shell, ServerOptions(host=host, port=port, **options))
        self._servers.append(server)
        return server

    def listen(self, host: str = "127.0.0.1", port: int = 0) -> str:
        """Serves disaggregated prefill to engines in other processes. Returns the address that they pass to `pair`.

        The address is `host:port/secret`: keep it as you would a password. The link is not encrypted.
        """
        return self._pairs.listen(host, port)

    def pair(self, prefill: "LLM | str") -> None:
        """Turns on disaggregated prefill: `prefill`, an engine or its address, prefills, and this engine decodes."""
        self._pairs.connect(prefill._pairs if isinstance(prefill, LLM) else prefill)

    def cancel_all(self) -> None:
        self._core.cancel()

    def stats(self, replica: int | None = None) -> Stats:
        """The counters of the whole engine, or of one replica."""
        core = self._core
        compilations = sum(part.programs.count for part in core.runner.parts)
        by_replica = [Stats.of(self.config, state, compilations, core.last_step_s) for state in core.replicas.states]
        if replica is not None and not (is_integer(replica) and 0 <= replica < len(by_replica)):
            raise InvalidArgumentError(f"replica must be from 0 to {len(by_replica) - 1}, but is {replica!r:.80}")
        return Stats.total(by_replica) if replica is None else by_replica[int(replica)]

    @engine_scope()
    def warmup(self, *params: SamplingParams) -> None:
        """Compiles every program that the engine can need, except those for hooks, steering and sequence bans.

        Those features use separate step programs, which are compiled only for the given `params`. So do adapters, whose
        programs are compiled if `max_loras` is set or an adapter has been added.
        """
        self._core.require_awake()
        parts = self._core.runner.parts
        for part in parts:
            part.programs.prepare()
        if self._frontend.generation.has_rules or self.config.hooks:
            params += (SamplingParams(),)  # Every request takes the checkpoint's bans and the engine's hooks.
        for request_params in params:
            (request_params,) = self._params_for(1, request_params)
            length = min(
                positions_named(request_params.patch, request_params.capture_positions), self.config.max_length - 1
            )
            source = self._shell.bind(self._read_one([0] * max(length, 1), request_params))
            (sample, *_) = Handle(self._shell, Submission(source, 0, 0)).samples
            if sample.refusal is not None:
                raise InvalidArgumentError(sample.refusal.message)
            parts[0].compile_for(sample.request(0.0))
        self.wake()

    def weights(self) -> dict[str, jax.Array]:
        """A copy of the weights on the device, under the checkpoint's own names and in its layout."""
        return training.weights(self._core)

    @engine_scope()
    def update_weights(self, source: WeightSource, in_flight: str = "finish") -> None:
        """Loads new weights of the same shapes. No step is recompiled, and the prefix cache is cleared.

        If a tensor is missing, unknown or misshapen, it raises and the old weights stay. A draft model keeps its own.

        Args:
            source: A model from `load_model`, a dict of arrays by checkpoint name, a folder or a hub id.
            in_flight: `finish` first completes the requests in flight on the old weights. With `recompute`, or if the
                engine is asleep, they keep their tokens and are computed again on the new weights. With `keep`, those
                that are running also keep their KV cache, and just go on.
        """
        training.update_weights(self._shell, source, in_flight)

    @engine_scope()
    def add_lora(self, name: str, source: LoraSource, *, alpha: float | None = None) -> None:
        """Adds a LoRA adapter for requests with `SamplingParams(lora=name)`, or replaces the one of that name.

        Requests in flight keep the adapter that they were submitted with. If this raises, nothing has changed.

        Args:
            source: A PEFT folder, a hub id, a model from `load_model(lora=...)`, or a dict of arrays under PEFT's
                names. It is copied.
            alpha: For a dict, PEFT's `lora_alpha`. By default it is the rank, so the scale is 1.
        """
        self._shell.loras.add(name, source, alpha)

    def remove_lora(self, name: str) -> None:
        """Forgets an adapter. Requests in flight keep it until they end."""
        self._shell.loras.remove(name)

    @refuses_vllm_arguments
    def sleep(self, in_flight: str = "finish") -> None:
        """Frees the KV cache's device memory, as for a training step. The weights stay, and cached prefixes are lost.

        Args:
            in_flight: `finish` first completes the requests in flight. With `recompute` they keep their tokens and
                continue after `wake`. Other threads that wait for them keep waiting.
        """
        training.sleep(self._loop, in_flight)

    def wake(self) -> None:
        """Allocates the KV cache again.

        If memory is short, it raises `OutOfMemoryError` and the engine stays asleep.
        """
        training.wake(self._core)
        self._loop.resume()

    @engine_scope()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Saves a snapshot: the config, the KV cache and the requests in flight, but no weights.

        The engine keeps running. An earlier snapshot in the folder stays intact until this one is complete.
        """
        snapshots.save(self._shell, folder)

    @engine_scope()
    def fork(self, **fields: Any) -> Self:
        """An independent engine that shares the weights, and starts from a copy of the caches and the requests.

        If the `fields` change what pages or the scheduler's state mean, requests keep their tokens and are recomputed.
        """
        return type(self).__new__(type(self))._attach(snapshots.fork(self._shell, fields))

    def record(self) -> contextlib.AbstractContextManager[snapshots.Run]:
        """Records every input to the scheduler within the block, for `mirjax.replay`."""
        return snapshots.record(self._core)

    @contextlib.contextmanager
    def timeline(self) -> Iterator[Timeline]:
        """Records request phases and page usage within the block, to plot or export as a trace afterwards."""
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
            return  # The engine belongs to the parent process.
        while self._servers:
            self._servers.pop().close(timeout_s=0)
        self._loop.close()
        self._pairs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # A type checker would take every name as valid.

        def __getattr__(self, name: str) -> NoReturn:
            refuse_attribute("attribute of LLM", name)

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self.config, name)!r}" for name in ("dtype", "attention", "num_pages"))
        return f"LLM({self._source.name!r}, {', '.join(shown)})"

    def _repr_html_(self) -> str:
        return engine_html(self._source.name, self._core, self.stats())

    def _attach(self, shell: Shell) -> Self:
        self._shell, self._core, self._loop = shell, shell.core, shell.loop
        self._source, self._frontend = shell.parts.source, shell.parts.frontend
        self._pairs = pairs = Pairs(shell.loop, shell.loras)
        shell.role = lambda: pairs.role
        self._pooling = functools.cache(functools.partial(read_pooling, self._source, causal=self._frontend.causal))
        self._pad_token = functools.cache(functools.partial(read_pad_token, shell.parts.checkpoints[0].settings))
        self._servers: list[Server] = []
        live_engines.register(self)
        return self

    def _params_for(self, count: int, params: Params) -> list[SamplingParams]:
        params = plain(params)
        per_prompt: list[Any] = list(params) if isinstance(params, list | tuple) else [params] * count
        if len(per_prompt) != count:
            raise InvalidArgumentError(
                f"there are {count} prompts but {len(per_prompt)} params; give one, or one for each"
            )
        for given in per_prompt:
            if not isinstance(given, SamplingParams | None):
                raise InvalidArgumentError(f"params must be a SamplingParams, but is {given!r:.80}")
        return [given or self.default_params for given in per_prompt]

    def _read_one(self, prompt: Any, params: SamplingParams | None, **chat: Any) -> Input:
        self._core.require_open()
        (request_params,) = self._params_for(1, params)
        if is_conversation(prompt):
            return self._frontend.read_chat(conversations_of(prompt)[0], request_params, self.config.max_length, **chat)
        if chat:
            raise InvalidArgumentError(
                f"{', '.join(chat)} goes with messages; for other prompts, use a Prompt's fields"
            )
        return self._frontend.read(prompt_of(prompt), request_params, self.config.max_length)

    def _handle(self, source: Input, index: int = 0, *, keep_pieces: bool = True) -> Handle:
        return self._shell.handle(self._shell.bind(source), index, keep_pieces=keep_pieces)

    def _complete(self, sources: list[Input]) -> list[Completion]:
        return Completions(
            completion for handle in self._run(sources, "Generating") for completion in handle.completions()
        )

    def _run(self, sources: list[Input], label: str) -> list[Handle]:
        """Submits the inputs and blocks until all have finished. `label` labels the progress bar."""
        handles = [self._handle(source, index, keep_pieces=False) for index, source in enumerate(sources)]
        shown = self.config.progress and len(handles) > 1
        with tqdm(handles, label, unit="prompt", delay=2, disable=not shown) as bar:
            self._shell.run(handles, bar.update)
        return handles

    def _read(self, sources: list[Input], label: str, lora: str | None) -> Iterator[tuple[Input, Completion, Readout]]:
        if cut := [index for index, source in enumerate(sources) if source.truncated]:
            length = len(sources[cut[0]].token_ids)
            logger.warning("%d texts were cut to %d tokens, first of them text %d", len(cut), length, cut[0])
        sources = [with_lora(source, lora) for source in sources]
        for source, handle in zip(sources, self._run(sources, label), strict=True):
            yield source, handle.result(), handle.samples[0].readout


def _unwrap_single(replicas: tuple[Any, ...]) -> Any:
    return replicas if replicas[1:] else replicas[0]
