"""A part of a prompt that an encoder reads whole: an image, a tile of one, or an encoder-decoder's source."""

import hashlib
import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int


class Content(Protocol):
    """What an encoder reads. It is made on demand, since pixels in patches take far more room than their file.

    An implementation is immutable, and is registered as a static pytree node.
    """

    def inputs(self) -> tuple[np.ndarray, ...]:
        """The encoder's arguments, each with a row for every patch or token."""


class Encoding(NamedTuple):
    """One piece of an encoder's work.

    Attributes:
        digest: The SHA-256 of all that decides its outputs, apart from the weights.
        rows: The patches or tokens that the encoder reads. They count against a step's budget.
        length: The encoder's outputs.
        start: The first of the `length` placeholders that they stand in for. None if every position attends to them.
        grid: Their rows and columns, in a model that rotates an image's tokens by those.
    """

    content: Content
    digest: bytes
    rows: int
    length: int
    start: int | None = None
    grid: tuple[int, int] | None = None

    @property
    def readers(self) -> range:
        """The positions that need its outputs."""
        return range(sys.maxsize) if self.start is None else range(self.start, self.start + self.length)

    def is_read(self, start: int, stop: int) -> bool:
        """Whether any position from `start` to `stop` needs its outputs."""
        return max(start, self.readers.start) < min(stop, self.readers.stop)


def with_names(token_ids: Sequence[int], encodings: Sequence[Encoding]) -> Int[np.ndarray, " tokens"]:
    """The tokens, read-only, with a negative name in place of each placeholder.

    A name is 63 bits of a hash of its image and its place there. So an image's content enters the keys of just the
    pages that it overlaps, and a match is still exact to the token.
    """
    tokens = np.array(token_ids, np.int64 if encodings else np.int32)
    for each in encodings:
        if each.start is not None:
            bits = np.frombuffer(hashlib.shake_256(each.digest).digest(8 * each.length), "<i8")
            tokens[each.start : each.start + each.length] = bits | np.int64(-(2**63))
    tokens.setflags(write=False)
    return tokens
