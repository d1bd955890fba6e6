"""Structured output: compiles grammars, and computes the bitmask of the tokens allowed next."""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirjax.frontend.detokenizer import Detokenizer
from mirjax.frontend.grammar_tokens import Vocabulary
from mirjax.types.constraints import KINDS, brief, grammar_of, on_large_stack, refusal
from mirjax.types.params import SamplingParams

_DEAD_END = "no token can go on, as the tokenizer lacks a character, a stop token is needed as text, or nothing matches"
# Whether the output opens a text, and the special tokens that read as text. Each view has its own vocabulary.
_View = tuple[bool, frozenset[int]]


class Grammars:
    """Compiles an engine's grammars, with an LRU cache of `capacity` entries. Thread-safe."""

    def __init__(self, tokenizer: Any, vocab_size: int, capacity: int = 64) -> None:
        self.compilations = 0
        self._tokenizer, self._vocab_size, self._capacity = tokenizer, vocab_size, capacity
        self._vocabularies: dict[_View, Vocabulary] = {}
        self._compiled: OrderedDict[tuple[str, _View], Any] = OrderedDict()
        self._lock = threading.Lock()

    def compile(
        self,
        params: SamplingParams,
        stop_tokens: tuple[int, ...],
        context: Sequence[int] | None = None,
        shown: frozenset[int] = frozenset(),
    ) -> "Constraint":
        """Compiles a request's constraint. `context` has the tokens before the output; None stands for any text.

        With no text before it, SentencePiece drops the first token's space, so that `▁yes` spells `yes`. The grammar
        may use the special tokens in `shown`, as their text.
        """
        kind = next(kind for kind in KINDS if getattr(params, kind) is not None)
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise refusal(kind, "the checkpoint has no tokenizer.json; add it")
        # Before the lock, so that no other request waits for a refusal.
        grammar = grammar_of(kind, getattr(params, kind))
        with self._lock:
            opening = context is not None and self._drops_space(context, params.skip_special_tokens)
            if (view := (opening, shown)) not in self._vocabularies:
                self._vocabularies[view] = Vocabulary(self._tokenizer, self._vocab_size, opening=opening, shown=shown)
            vocabulary = self._vocabularies[view]
            parser = self._parser(grammar, view)
        constraint = Constraint(kind, vocabulary, parser, frozenset(stop_tokens), vocabulary.row(stop_tokens))
        trial = constraint.start()
        trial.masks()
        if trial.reason is not None:
            raise refusal(kind, trial.reason)
        return constraint

    def _parser(self, grammar: str, view: _View) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        if (key := (grammar, view)) not in self._compiled:
            self.compilations += 1
            limits = LLParserLimits(verbose_errors=False)
            inner = self._vocabularies[view].inner
            self._compiled[key] = on_large_stack(lambda: LLMatcher(inner, grammar, log_level=0, limits=limits))
        self._compiled.move_to_end(key)
        if len(self._compiled) > self._capacity:
            self._compiled.popitem(last=False)
        return self._compiled[key]

    def _drops_space(self, context: Sequence[int], skip_special_tokens: bool) -> bool:
        probe = self._tokenizer.encode(" a", add_special_tokens=False)
        texts = [
            Detokenizer.of(self._tokenizer, before, (), skip_special_tokens=skip_special_tokens)
            for before in (context, probe)
        ]
        for text in texts:
            text.add_last(probe)
        return texts[0].text != texts[1].text


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """A compiled grammar, with one request's stop tokens. `parser` is only ever copied."""

    kind: str
    vocabulary: Vocabulary
    parser: Any
    stop_tokens: frozenset[int]
    stop_row: np.ndarray

    def start(self) -> "Matcher":
        return Matcher(self)


class Matcher:
    """One request's state in a grammar. In a mask, bit `t % 32` of word `t // 32` allows token `t`.

    Attributes:
        reason: Why the output cannot go on. From then on, masks allow any text and the output is never complete.
    """

    def __init__(self, constraint: Constraint) -> None:
        self.reason: str | None = None
        self._constraint, self._vocabulary = constraint, constraint.vocabulary
        self._parser = constraint.parser.deep_copy()
        self._not_stops = ~constraint.stop_row
        self._tokens: list[int] = []
        self._next: np.ndarray | None = None

    @property
    def error(self) -> str | None:
        return self.reason and f"{self._constraint.kind} cannot be met: {self.reason}"

    def masks(self, drafts: Sequence[int] = ()) -> np.ndarray:
        """Row i is the mask after `drafts[:i]`, up to the first draft that is not allowed or that ends the output."""
        if self.reason is not None or not (self._text_row().any() or self._may_stop()):
            if not self._parser.is_accepting() or not self._tokens:
                self._fail(_DEAD_END)
            return (self._vocabulary.text_row & self._not_stops)[None]
        text, count = self._text_row(), len(self._tokens)
        rows = [self._with_stops(text)]
        for draft in drafts:
            if not self._allows(text, draft) or not self._consume(draft) or not (text := self._compute()).any():
                break
            rows.append(self._with_stops(text))
        self._rewind(count)
        return np.stack(rows)

    def add(self, token: int) -> bool:
        """Advances by one token. Returns whether the output is complete and nothing can follow."""
        if self.reason is not None:
            return False
        if token in self._constraint.stop_tokens:
            if self._may_stop():
                return True
        elif self._allows(self._vocabulary.text_row, token) and self._consume(token):
            self._next = None
            return self._parser.is_accepting() and not self._text_row().any() and self.reason is None
        self._fail(f"token {token} is not allowed here")
        return False

    def _text_row(self) -> np.ndarray:
        if self._next is None:
            self._next = self._compute()
            if self._parser.is_error():
                self._fail(_DEAD_END)
        return self._next

    def _compute(self) -> np.ndarray:
        """The bitmask of the text tokens allowed next. It excludes stop tokens, since they end the request."""
        vocabulary, first = self._vocabulary, not self._tokens
        bits = np.frombuffer(self._parser.compute_bitmask(), np.uint32)
        start = vocabulary.first_offset // 32 if first else 0
        row = bits[start : start + vocabulary.words]
        if first and bits[: vocabulary.words].any():
            row = row | vocabulary.silent_row
        return row & self._not_stops

    def _may_stop(self) -> bool:
        return bool(self._constraint.stop_tokens) and self._parser.is_accepting()

    def _with_stops(self, text: np.ndarray) -> np.ndarray:
        return text | self._constraint.stop_row if self._may_stop() else text

    def _allows(self, row: np.ndarray, token: int) -> bool:
        return 0 <= token < self._vocabulary.size and bool(int(row[token // 32]) >> int(token % 32) & 1)

    def _consume(self, token: int) -> bool:
        self._tokens.append(int(token))
        if len(self._tokens) > 1:
            return self._parser.consume_token(int(token))
        return token in self._vocabulary.silent or self._parser.consume_token(self._vocabulary.first_offset + token)

    def _rewind(self, count: int) -> None:
        kept, extra = self._tokens[:count], len(self._tokens) - count
        if not extra or (count and self._parser.rollback(extra)):
            self._tokens = kept
            return
        # A parser that a draft drove past a limit stays broken, and some grammars cannot be rolled back.
        self._parser, self._tokens = self._constraint.parser.deep_copy(), []
        for token in kept:
            self._consume(token)

    def _fail(self, reason: str) -> None:
        if self.reason is None:
            parser_error = brief(self._parser.get_error())
            self.reason = reason if not parser_error or parser_error.startswith("NoExtension") else parser_error
