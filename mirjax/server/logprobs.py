"""Log-probabilities in the protocol's two forms, which name tokens by their text."""

import codecs
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mirjax.frontend.grammar_tokens import token_bytes

Top = Mapping[int, float]
# JSON has no infinity. This is the protocol's value for a token that cannot be sampled.
_IMPOSSIBLE = -9999.0


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


class TokenTable:
    """The bytes and the name of each token. Building it takes about a second for a large vocabulary."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.bytes, self.special = [b""] * size, frozenset[int]()
        if hasattr(tokenizer, "backend_tokenizer"):
            self.bytes = token_bytes(tokenizer, size, range(size))
            self.special = frozenset(token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special)

    def name(self, token: int) -> str:
        """Its text. A part of a character is named by its bytes, and a token with no text by its id."""
        try:
            return self.bytes[token].decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes[token])

    def for_chat(self, tokens: Sequence[int], logprobs: Sequence[float], top: Sequence[Top] | None) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self.name(token), "logprob": finite(logprob), "bytes": list(self.bytes[token]) or None}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in likeliest.items()]}
            for token, logprob, likeliest in zip(tokens, logprobs, top or [{}] * len(tokens), strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_text(
        self, tokens: Sequence[int], logprobs: Sequence[float | None], top: Sequence[Top | None] | None
    ) -> dict[str, list[Any]]:
        """Each position's `top_logprobs` include its own token, as the protocol has it."""
        by_name = [
            None if logprob is None else self._by_name({**(likeliest or {}), token: logprob})
            for token, logprob, likeliest in zip(tokens, logprobs, top or [None] * len(tokens), strict=True)
        ]
        return {
            "tokens": list(map(self.name, tokens)),
            "token_logprobs": [None if logprob is None else finite(logprob) for logprob in logprobs],
            "top_logprobs": by_name,
        }

    def _by_name(self, top: Top) -> dict[str, float]:
        """Of two tokens with the same text, the likelier counts."""
        named: dict[str, float] = {}
        for token, logprob in sorted(top.items(), key=lambda pair: -pair[1]):
            named.setdefault(self.name(token), finite(logprob))
        return named


class TextOffsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self, table: TokenTable, *, skip_special_tokens: bool) -> None:
        self._table, self._hidden = table, table.special if skip_special_tokens else frozenset()
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def in_prompt(self, tokens: Sequence[int], text: str) -> list[int]:
        """The text may lack a token that the tokenizer added, or the space that SentencePiece puts first."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            piece = self._decoder.decode(self._table.bytes[token])
            self._offset += next(len(form) for form in (piece, piece[1:], "") if text.startswith(form, self._offset))
        self._offset = len(text)
        return offsets

    def in_output(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if token not in self._hidden:
                self._offset += len(self._decoder.decode(self._table.bytes[token]))
        return offsets
