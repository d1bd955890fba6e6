"""The engine as the routes use it: its model names, its tokenizer and its health."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mirjax.engine.handle import Handle
from mirjax.engine.shell import Shell
from mirjax.engine.stats import Stats
from mirjax.frontend import Conversation, Input
from mirjax.frontend.inputs import outside_vocabulary
from mirjax.server.errors import ApiError, invalid, raise_failure
from mirjax.server.logprobs import TokenTable
from mirjax.types.checks import suggestion
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt

# `/tokenize` counts texts that are too long for the model, up to about this many tokens.
_MOST_TOKENIZED = 2**17


class Engine(Protocol):
    """The public methods of `LLM` that a server calls."""

    @property
    def loras(self) -> dict[str, str]: ...

    def submit(self, prompt: Any, params: SamplingParams | None = None, **chat: Any) -> Handle: ...

    def embed(self, prompts: Any, *, details: bool = False, lora: str | None = None) -> Any: ...

    def stats(self) -> Stats: ...


class Backend:
    """An engine under a model name. Methods that tokenize are for worker threads."""

    def __init__(self, engine: Engine, shell: Shell, name: str | None) -> None:
        self.engine, self.name = engine, name or shell.parts.source.name
        self.config, self._core, self._frontend = shell.core.config, shell.core, shell.parts.frontend
        # Loading it takes seconds, under a lock that the event loop would wait for.
        self.tokenizer = self._frontend.tokenizer
        self._created = int(time.time())

    @property
    def asleep(self) -> bool:
        """Raises if the engine is closed."""
        self._core.require_open()
        return self._core.asleep

    @functools.cached_property
    def tokens(self) -> TokenTable:
        return TokenTable(self.tokenizer, self._frontend.vocab_size)

    def release(self) -> None:
        """Lets go of the engine. FastAPI keeps a closed server's routes in its caches, and they hold this object."""
        del self.engine, self._core, self._frontend

    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.engine.loras]))

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model."""
        if model is None or model == self.name:
            return None
        if model not in self.engine.loras:
            message = f"there is no model {model!r:.80}; {suggestion(model[:200], self.model_names())}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return model

    def describe(self, model: str) -> dict[str, Any]:
        return {
            "id": model,
            "object": "model",
            "created": self._created,
            "owned_by": "mirjax",
            "parent": None if self.adapter(model) is None else self.name,
            "max_model_len": self.config.max_model_len,
        }

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        frontend, params = self._frontend, SamplingParams()
        if text and add_special_tokens and frontend.abilities.generate:
            return _token_ids(frontend.read(Prompt(text), params, self._tokenize_limit))
        if refused := frontend.refuse_text(Prompt(""), params, text, self._tokenize_limit):
            return _token_ids(refused)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def tokenize_chat(self, messages: Conversation, options: Mapping[str, Any]) -> list[int]:
        return _token_ids(self._frontend.read_chat(messages, SamplingParams(), self._tokenize_limit, **options))

    def detokenize(self, tokens: Sequence[int]) -> str:
        if problem := outside_vocabulary("tokens", tokens, self._frontend.vocab_size):
            raise invalid("tokens", problem)
        tokenizer = self._frontend.require_tokenizer("detokenizing")
        return tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @property
    def _tokenize_limit(self) -> int:
        return max(self.config.max_model_len, _MOST_TOKENIZED)


def _token_ids(source: Input) -> list[int]:
    if source.refusal is not None:
        raise_failure(source.refusal.message, source.refusal.code)
    return source.token_ids
