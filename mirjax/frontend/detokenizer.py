"""Incremental detokenizing, with stop-string detection."""

import bisect
import collections
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mirjax.frontend.tokenizer import Saved, cleans_up_spaces

BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# How a U+FFFD that the model really generated is spelt: as itself, in byte-level BPE, and in byte fallback.
_LITERAL_REPLACEMENTS = (_REPLACEMENT, _REPLACEMENT.encode().decode("latin-1"), "<0xEF><0xBF><0xBD>")
_PROMPT_CONTEXT = 4
# Whether a space is cleaned up depends on this many characters after it, as in " n't".
_CLEAN_UP_REACH = 3
# No decoded text has a lone surrogate, so each can stand for a hidden special token.
_FIRST_SURROGATE = 0xD800


class _Search(NamedTuple):
    """A stop string and the tail of the text to search. `positions` has each character's index in the whole text.

    `given` is the stop string as the request has it.
    """

    stop: str
    tail: str
    positions: Sequence[int]
    given: str


# Where a stop string starts in the text, and that string.
_Match = tuple[int, str]


class Detokenizer:
    """Decodes one request's tokens incrementally. `text` is the decoded prompt and output, minus the prompt's text.

    A token's text can depend on earlier tokens, as with SentencePiece's leading spaces. So each new token is decoded
    together with the preceding ones, whose text is then removed. Trailing bytes of an incomplete character are left
    out. The end of `text` can still change, since one invalid byte makes byte fallback replace its whole run.

    Args:
        hidden: Gives the spelling of a token that `decode` leaves out, and None for any other.
        piece_of: Gives a token's entry in the vocabulary.
        clean_up: Removes spaces before punctuation, as some tokenizers do. A stop string matches with or without it.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        hidden: Callable[[int], str | None] = lambda token: None,
        piece_of: Callable[[int], str | None] = lambda token: None,
        clean_up: Callable[[str], str] | None = None,
    ) -> None:
        self._clean_up = clean_up
        self.text = self._decoded = ""
        self._decode, self._stops, self._hidden, self._piece_of = decode, stops, hidden, piece_of
        # Offsets in `text`: the start of the pending tokens, the end of the stable part, and the end of the part
        # searched for stop strings.
        self._settled = self._stable = self._searched = 0
        self.taken = 0  # Characters of `output` that were already returned.
        self.stopped_by: str | None = None  # The stop string that the text was cut at.
        # The latest skipped special tokens that occur in a stop string, each with its offset in `text`.
        self._specials: collections.deque[tuple[int, str]] = collections.deque(maxlen=sum(map(len, stops)))
        self._start_after(self._end_of(prompt))

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        prompt: Sequence[int],
        stops: Sequence[str],
        *,
        skip_special_tokens: bool,
        exact: bool = False,
    ) -> "Detokenizer":
        """Builds a detokenizer for a transformers tokenizer or a `Saved` one.

        `exact` turns off the clean-up of spaces.
        """
        decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        shown = functools.partial(decode, skip_special_tokens=skip_special_tokens)
        piece_of = tokenizer.backend.id_to_token if isinstance(tokenizer, Saved) else tokenizer.convert_ids_to_tokens

        def hidden(token: int) -> str | None:
            if piece_of(token) is None:  # The model's vocabulary is padded beyond the tokenizer's.
                return ""
            spelling = decode([token], skip_special_tokens=False)
            return spelling if spelling and not shown([token]) else None

        clean_up = tokenizer.clean_up_tokenization if cleans_up_spaces(tokenizer) and not exact else None
        return cls(shown, prompt, stops, hidden, piece_of, clean_up)

    @property
    def output(self) -> str:
        """The text that the user sees, after any clean-up of spaces."""
        return self._clean_up(self.text) if self._clean_up else self.text

    def add(self, token: int, *, may_stop: bool = True) -> bool:
        """Returns whether the token completes a stop string, and if so cuts the text before that string."""
        decoded, before = self._text_with([token]), self.output
        if decoded == self._decoded and (spelling := self._hidden(token)) is not None:
            matches = self._add_hidden(spelling)
        else:
            matches = self._add_shown(token, decoded)
        if may_stop and matches:
            self._cut(self.text, matches)
            return True
        return may_stop and self._clean_up is not None and self._cut_cleaned(before)

    def add_end(self, token: int) -> None:
        """Adds an EOS or stop token. It contributes no text, but may complete a stop string."""
        before = self.text
        if not self.add(token):
            self.text = before

    def add_last(self, tokens: Sequence[int]) -> None:
        """Adds all remaining tokens without checking for stop strings.

        One decode is enough, unless the text ends in an incomplete character.
        """
        if not (decoded := self._text_with(tokens)).endswith(_REPLACEMENT):
            self.text = decoded
            return
        for token in tokens:
            self.add(token, may_stop=False)

    def take(self) -> str:
        """Returns the output since the last call. Holds back text that could still change or become a stop string."""
        end = self._stable
        for stop, tail, positions, _ in self._searches(self._stable, self._stable):
            index = tail.find(stop[0])
            while index >= 0 and not stop.startswith(tail[index:]):
                index = tail.find(stop[0], index + 1)
            end = end if index < 0 else min(end, positions[index])
        if self._clean_up is None:
            piece = self.text[self.taken : end]
        else:
            while (space := self.text.find(" ", max(end - _CLEAN_UP_REACH, 0), end)) >= 0:
                end = space
            piece = self._clean_up(self.text[:end])[self.taken :]
            held = (at for at in range(len(piece)) if any(stop.startswith(piece[at:]) for stop in self._stops))
            piece = piece[: next(held, None)]
        self.taken += len(piece)
        return piece

    def _cut_cleaned(self, before: str) -> bool:
        """Truncates at a stop string that the clean-up has created since the output was `before`."""
        output = self.output
        seen = len(os.path.commonprefix([before, output]))  # noqa: RUF071
        matches = [(at, stop) for stop in self._stops if (at := output.find(stop, max(seen - len(stop) + 1, 0))) >= 0]
        if matches:
            self._cut(output, matches)
            self._clean_up = None
        return bool(matches)

    def _cut(self, text: str, matches: list[_Match]) -> None:
        start, self.stopped_by = min(matches)
        self.text = text[:start]

    def _add_hidden(self, spelling: str) -> list[_Match]:
        """Returns each stop string that ends with this special token."""
        if not spelling or not any(spelling in stop for stop in self._stops):
            return []
        end = len(self.text)
        self._specials.append((end, spelling))
        return [
            (positions[-len(stop)], given)
            for stop, tail, positions, given in self._searches(end, end)
            if stop.endswith(self._stand_ins()[spelling]) and tail.endswith(stop)
        ]

    def _add_shown(self, token: int, decoded: str) -> list[_Match]:
        """Returns each stop string that ends in the new text."""
        self._decoded = decoded
        self._pending.append(token)
        is_whole = not decoded.endswith(_REPLACEMENT) or self._last_pieces().endswith(_LITERAL_REPLACEMENTS)
        self.text = decoded if is_whole else max(self.text, decoded.rstrip(_REPLACEMENT), key=len)
        seen, end = self._searched, len(self.text)
        self._searched = end
        if not self._is_byte(token):
            self._stable = end
            if is_whole and end > self._settled:
                self._settled = end
                self._start_after(self._pending)
        if end <= seen:
            return []
        matches = []
        for stop, tail, positions, given in self._searches(seen, end):
            # A special token at `seen` came before the new text, which so starts at the last of these positions.
            first_new = bisect.bisect_right(positions, seen) - 1
            if (index := tail.find(stop, max(first_new - len(stop) + 1, 0))) >= 0:
                matches.append((positions[index], given))
        return matches

    def _searches(self, start: int, end: int) -> Iterator[_Search]:
        """For each stop string, the text that a match touching `text[start:end]` could cover.

        A stop string that contains skipped special tokens is yielded a second time, with each such token as one
        character in both it and the text. So a part of a special token's spelling never matches.
        """
        for stop in self._stops:
            first = max(start - len(stop), 0)
            yield _Search(stop, self.text[first:end], range(first, end), stop)
            specials = [(at, spelling) for at, spelling in self._specials if first <= at <= end and spelling in stop]
            if specials:
                stand_ins = self._stand_ins()
                merged = [(at, stand_ins[spelling]) for at, spelling in specials]
                merged = sorted([*merged, *enumerate(self.text[first:end], first)], key=lambda item: item[0])
                pattern = "|".join(map(re.escape, stand_ins))
                marked = re.sub(pattern, lambda match: self._stand_ins()[match[0]], stop)
                yield _Search(marked, "".join(character for _, character in merged), [at for at, _ in merged], stop)

    def _stand_ins(self) -> dict[str, str]:
        spellings = sorted({spelling for _, spelling in self._specials}, key=lambda text: (-len(text), text))
        return {spelling: chr(_FIRST_SURROGATE + index) for index, spelling in enumerate(spellings)}

    def _text_with(self, tokens: Sequence[int]) -> str:
        window, known = self._decode([*self._context, *self._pending, *tokens]), self._context_text
        if known.endswith(_REPLACEMENT):  # A character that the prompt begins and the output ends is the output's.
            known = os.path.commonprefix([known, window])  # noqa: RUF071
        return self.text[: self._settled] + window[len(known) :]

    def _end_of(self, prompt: Sequence[int]) -> list[int]:
        """A suffix of the prompt with a whole character before any run of byte tokens that the output may extend."""
        count = _PROMPT_CONTEXT
        while count < len(prompt):
            if self._decode([token for token in prompt[-count:] if not self._is_byte(token)]).strip(_REPLACEMENT):
                break
            count *= 2
        return list(prompt[-count:])

    def _last_pieces(self) -> str:
        return "".join(self._piece_of(token) or "" for token in self._pending[-len(_REPLACEMENT.encode()) :])

    def _is_byte(self, token: int) -> bool:
        return BYTE_PIECE.fullmatch(self._piece_of(token) or "") is not None

    def _start_after(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._decode(tokens)
        self._pending: list[int] = []
