"""A part of a prompt that an encoder reads whole: an image, a tile of one, or an encoder-decoder's source."""

from typing import NamedTuple, Protocol

import numpy as np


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
