"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 4


class Detokenizer:
    """`text` only grows, until a stop string cuts it. A character enters it once all its bytes have come.

    A token's text can depend on those before it, as with SentencePiece's leading spaces. So each new token is
    decoded behind the ones before it, whose own text is then taken off.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.text = ""
        self._decode, self._stops = decode, stops
        self._settled = self._taken = 0
        # The longest end of the prompt that is whole characters.
        ends = (list(prompt[-count:]) for count in range(_PROMPT_CONTEXT, 0, -1))
        self._start_after(next((end for end in ends if not decode(end).endswith(_UNFINISHED)), []))

    def add(self, token: int, *, may_stop: bool = True) -> bool:
        """Returns whether the token completes a stop string, and if so cuts the text before that string."""
        self._pending.append(token)
        new, seen = self._decode(self._context + self._pending)[len(self._context_text) :], len(self.text)
        self.text += new.rstrip(_UNFINISHED)[seen - self._settled :]
        if new and not new.endswith(_UNFINISHED):
            self._settled = len(self.text)
            self._start_after(self._pending)
        found = [self.text.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops if may_stop]
        cut = min((start for start in found if start >= 0), default=None)
        self.text = self.text[:cut]
        return cut is not None

    def add_last(self, tokens: Sequence[int]) -> None:
        """All the tokens that are left, none of which may stop it. One decode serves, unless a character is broken."""
        new = self._decode([*self._context, *self._pending, *tokens])[len(self._context_text) :]
        if _UNFINISHED not in new:
            self.text = self.text[: self._settled] + new
            return
        # Some decoders would give up on the sound bytes around it too.
        for token in tokens:
            self.add(token, may_stop=False)

    def take(self, *, final: bool) -> str:
        """The text since the last call. Until the end, it keeps back what could still become a stop string."""
        end = len(self.text)
        if not final:
            starts = range(max(self._taken, end - max(map(len, self._stops), default=0)), end)
            end = next((at for at in starts if any(stop.startswith(self.text[at:]) for stop in self._stops)), end)
        piece, self._taken = self.text[self._taken : end], end
        return piece

    def _start_after(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._decode(tokens)
        self._pending: list[int] = []
