"""Encoder inputs: an image, a tile of one, or an encoder-decoder's source."""

import hashlib
import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int


class Content(Protocol):
    """An encoder's input. Its arrays are made on demand, since pixel patches take far more memory than their file.

    An implementation is immutable, and is registered as a static pytree node.
    """

    def inputs(self) -> tuple[np.ndarray, ...]:
        """The encoder's arguments, each with a row for every patch or token."""


class Encoding(NamedTuple):
    """One encoder input, and where its outputs go in the prompt.

    Attributes:
        digest: The SHA-256 of everything that decides its outputs, apart from the weights.
        rows: The patches or tokens that the encoder reads. They count against a step's budget.
        length: The number of the encoder's outputs.
        start: The first of the `length` placeholders that the outputs replace. None if every position attends to them.
        grid: The outputs' rows and columns, in a model with multimodal RoPE.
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
    """The token ids, read-only, with each image placeholder replaced by a negative content hash.

    The hash has 63 bits, and depends on the image and on the offset in it. So an image's content enters the
    prefix-cache keys of just the pages that it overlaps, and a match is still exact to the token.
    """
    tokens = np.array(token_ids, np.int64 if encodings else np.int32)
    for encoding in encodings:
        if encoding.start is not None:
            bits = np.frombuffer(hashlib.shake_256(encoding.digest).digest(8 * encoding.length), "<i8")
            tokens[encoding.start : encoding.start + encoding.length] = bits | np.int64(-(2**63))
    tokens.setflags(write=False)
    return tokens
