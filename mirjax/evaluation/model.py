"""The engine as an lm-evaluation-harness model. It truncates and tokenizes as the harness's transformers model does."""

import functools
import hashlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jinja2
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, handle_arg_string, make_disjoint_window, simple_parse_args_string

import mirjax
from mirjax.evaluation.generation import answer_of, read_generation
from mirjax.evaluation.responses import claim
from mirjax.kv_cache.specs import CrossSpec
from mirjax.llm import LLM
from mirjax.tools.loras import engine_with_loras
from mirjax.types.checks import suggestion
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.lora import Lora
from mirjax.types.outputs import Completion, Score

logger = logging.getLogger("mirjax")
Pair = tuple[list[int], list[int]]
Result = TypeVar("Result", Completion, Score)
_CALLS = ("loglikelihood", "loglikelihood_rolling", "generate_until")
# The harness gives these to every model. The engine picks its own batches and devices, and runs no checkpoint's code.
_UNUSED = ("batch_size", "max_batch_size", "device", "trust_remote_code")


class EvaluationError(MirjaxError, RuntimeError):
    """A request has no result, so any score would be wrong."""


@register_model("mirjax")
class MirjaxLM(TemplateLM):
    """The harness's `mirjax` model. Arguments that its transformers model also has mean the same here.

    Args:
        pretrained: A hub id, a folder, or a live `LLM`, which stays as it is and open.
        lora: An adapter's folder or hub id. With a live `LLM`, it is a name that `add_lora` was given.
        max_length: Longer inputs are truncated from the left. By default it is the engine's `max_model_len`.
        add_bos_token: Whether texts get a start token. By default the tokenizer decides.
        prefix_token_id: Stands for an empty context. By default it is the start token, or else the end token.
        think_end_token: A text or a token id. The answer is what follows its last use.
        enable_thinking, chat_template_args: Variables for the chat template.
        **fields: For a new `LLM`: `revision` and the fields of `EngineConfig`.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | LLM,
        *,
        lora: str | os.PathLike[str] | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise InvalidArgumentError("enable_thinking needs think_end_token, to find the answer; give it")
        if "peft" in fields:
            raise InvalidArgumentError("peft is an argument of the hf model; give the adapter as lora")
        self.lora = None if lora is None else str(lora)  # The harness reads a name of digits alone as a number.
        fields = {name: value for name, value in fields.items() if name not in _UNUSED}
        self.llm = _engine(pretrained, self.lora, fields)
        self.tokenizer = _tokenizer(self.llm, add_bos_token)
        self.backend = "seq2seq" if self.llm.config.pools_of(CrossSpec) else "causal"
        self.max_length = self.llm.config.max_model_len if max_length is None else max_length
        if not isinstance(self.max_length, int) or not 0 < self.max_length <= self.llm.config.max_length:
            raise InvalidArgumentError(
                f"max_length must be from 1 to the engine's {self.llm.config.max_length}, but is {max_length!r:.80}"
            )
        self._add_bos, self._prefix, self._think_end = add_bos_token, prefix_token_id, think_end_token
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """Strings in a dict of `model_args` are read as those on the command line are."""
        typed = {
            name: handle_arg_string(value) if isinstance(value, str) else value for name, value in arg_dict.items()
        }
        return cls(**(additional_config or {}) | typed)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls(**(additional_config or {}) | simple_parse_args_string(arg_string))

    def __getattribute__(self, name: str) -> Any:
        # The harness's cache fetches the method before it looks for responses, and on a hit never calls it.
        if name in _CALLS and (responses := self.cache_hook.dbdict) is not None:
            maker = self._fingerprint, self.max_length, self._add_bos, self._prefix, self._think_end
            adapter = self._adapter()
            claim(responses, maker if adapter is None else (*maker, adapter.digest.hex()))
        return super().__getattribute__(name)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id if self._prefix is None else self._prefix
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        """The harness caches rendered prompts under this name, so it hashes everything that a chat template reads."""
        tokenizer = self.llm.tokenizer
        facts = tokenizer.chat_template, tokenizer.special_tokens_map, self._template_args
        return f"mirjax-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        """Entries for the `config` of the harness's results."""
        info = {
            "mirjax_version": mirjax.__version__,
            "model_dtype": self.llm.config.dtype,
            "weights_version": self.llm.stats().weights_version,
            "weights_fingerprint": self._fingerprint,
        }
        if (adapter := self._adapter()) is not None:
            info |= {"lora": self.lora, "lora_fingerprint": adapter.digest.hex()}
        return info

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        tokenizer = self.llm.tokenizer
        if not tokenizer.chat_template:
            raise InvalidArgumentError("the checkpoint has no chat template; leave out apply_chat_template")
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._template_args)
        except jinja2.TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if others == chat_history:
                raise
            logger.warning("the chat template failed (%s), so the system message is left out", error)
            return self.apply_chat_template(others, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            return self._encode(string, self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._template_args.get("enable_thinking"):
            raise InvalidArgumentError("a scored answer has no thinking before it; turn enable_thinking off")
        return super().loglikelihood(requests, disable_tqdm or not self.llm.config.progress)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        scores = iter(self._score([make_disjoint_window(window) for windows in documents for window in windows]))
        return [math.fsum(score.total for score in itertools.islice(scores, len(windows))) for windows in documents]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        causal = self.backend == "causal"
        prompts = [self._encode(r.args[0], self.tokenizer.bos_token) or [self.prefix_token_id] for r in requests]
        generations = [
            read_generation(self.llm, prompt, request.args[1], self.max_length, causal=causal, lora=self.lora)
            for prompt, request in zip(prompts, requests, strict=True)
        ]
        self._report_cuts(
            sum(len(generation.prompt) < len(prompt) for generation, prompt in zip(generations, prompts, strict=True))
        )
        return [
            answer_of(self.tokenizer, completion.token_ids, generation.params, self._think_end)
            for generation, completion in zip(generations, self._run(self.llm.generate, generations), strict=True)
        ]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        for texts, _context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise EvaluationError(
                    f"the continuation {texts[1]!r:.80} has {len(continuation)} tokens of its own, "
                    f"but needs from 1 to max_length ({self.max_length}); change the task"
                )
        return [(score.total, score.is_greedy) for score in self._score([request[1:] for request in requests])]

    @property
    def _fingerprint(self) -> str:
        state = self.llm.state
        return hashlib.sha256((state if hasattr(state, "cache") else state[0]).cache.fingerprint).hexdigest()

    def _adapter(self) -> Lora | None:
        """The adapter that `lora` stands for now. Each `add_lora` makes a new object, even of the same contents."""
        if self.lora is None:
            return None
        if (adapter := self.llm._shell.loras.by_name.get(self.lora)) is None:
            raise EvaluationError(f"the adapter {self.lora!r} was removed; call remove_lora after the evaluation")
        return adapter

    def _encode(self, text: str, start: str | None) -> list[int]:
        """Tokenizes a text. If a chat template already began it with the `start` token, it gets no second one."""
        started = start is not None and text.startswith(start)
        return self.tok_encode(text, add_special_tokens=not started and self._add_bos is not False)

    def _score(self, pairs: Sequence[Pair]) -> list[Score]:
        def fitted(context: list[int], continuation: list[int]) -> Pair:
            room = self.max_length - (len(continuation) - 1 if self.backend == "causal" else 0)
            return context[-room:] or [self.prefix_token_id], continuation

        asked = [fitted(*pair) for pair in pairs]
        self._report_cuts(sum(len(new[0]) < len(old[0]) for new, old in zip(asked, pairs, strict=True)))
        return self._run(functools.partial(self.llm.score, lora=self.lora), asked)

    def _run(self, call: Callable[..., list[Result]], asked: Sequence[tuple[list[int], Any]]) -> list[Result]:
        """Runs the requests in batches as large as the queue takes.

        They are sorted, so that a shared prefix is reused before a small pool evicts it.
        """
        order = sorted(range(len(asked)), key=lambda index: asked[index][0])
        weights, adapter = self.llm.stats().weights_version, self._adapter()
        size, results = self.llm.config.max_waiting or len(order) or 1, dict[int, Result]()
        for part in (order[start : start + size] for start in range(0, len(order), size)):
            results.update(zip(part, call([asked[i][0] for i in part], [asked[i][1] for i in part]), strict=True))
        if self._adapter() is not adapter:
            raise EvaluationError(
                f"the adapter {self.lora!r} was replaced while requests ran; call add_lora between evaluations"
            )
        if failed := sorted(index for index, result in results.items() if result.error is not None):
            text = self.tokenizer.decode(asked[failed[0]][0])[-60:]
            raise EvaluationError(
                f"{len(failed)} of {len(asked)} requests failed. The first, whose context ends in {text!r}: "
                f"{results[failed[0]].error}"
            )
        if self.llm.stats().weights_version != weights:
            raise EvaluationError("the weights changed while requests ran; call update_weights between evaluations")
        return [results[index] for index in range(len(asked))]

    def _report_cuts(self, count: int) -> None:
        if count:
            logger.warning("%d contexts lost their start, to fit max_length (%d)", count, self.max_length)


def _engine(pretrained: str | os.PathLike[str] | LLM, lora: str | None, fields: dict[str, Any]) -> LLM:
    if isinstance(pretrained, LLM):
        if fields:
            raise InvalidArgumentError(f"a live LLM keeps its settings, so leave out {', '.join(fields)}")
        if lora is not None and lora not in (known := pretrained.loras):
            fix = suggestion(lora, known) if known else "call its add_lora first, and give that name"
            raise InvalidArgumentError(f"the live LLM has no adapter {lora!r:.80}; {fix}")
        return pretrained
    revision = fields.pop("revision", None)  # The harness reads one of digits alone as a number.
    loras = {} if lora is None else {lora: lora}
    return engine_with_loras(pretrained, None if revision is None else str(revision), loras, **fields)


def _tokenizer(llm: LLM, add_bos_token: bool | None) -> Any:
    """Asking for a start token changes a tokenizer, so that is done to a new one."""
    if llm.tokenizer is None:
        raise InvalidArgumentError("the harness gives text, but the checkpoint has no tokenizer; add tokenizer.json")
    if not add_bos_token:
        return llm.tokenizer
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(llm.tokenizer.name_or_path, add_bos_token=True, trust_remote_code=False)
