"""Matches a prompt's images with its placeholders, and expands those to the tokens that the model expects."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mirjax.frontend.image_settings import cutter_of
from mirjax.frontend.patches import Tiled, Whole
from mirjax.frontend.pictures import ImageError, Picture, unwrapped
from mirjax.models import VisionConfig
from mirjax.types.encoding import Encoding
from mirjax.types.errors import CheckpointError

PLACEHOLDERS = _SMOLVLM, _QWEN = "<image>", "<|image_pad|>"
_AROUND = "<fake_token_around_image>"


class ImageReader:
    """Preprocesses a prompt's images.

    If the processor settings are missing or broken, text still works, and an image is refused with the reason.

    Args:
        processor: The checkpoint's image processor settings.
        options: The user's overrides of those.
        most_pixels: A larger image is refused before it is decoded.
    """

    def __init__(
        self, vision: VisionConfig, processor: Mapping[str, Any], options: Mapping[str, Any], most_pixels: int
    ) -> None:
        self.token, self.tiled, self._most_pixels = vision.image_token, vision.fixed_rows is not None, most_pixels
        self._cutter: Whole | Tiled | None = None
        try:
            self._cutter = cutter_of(vision, processor, options)
        except CheckpointError as error:
            self._settings_error = str(error)
        self.most_rows = self._cutter.most_rows if self._cutter else 0

    def expand(self, ids: list[int], images: Sequence[Any], tokenizer: Any) -> tuple[list[int], tuple[Encoding, ...]]:
        """Returns the ids with each placeholder expanded, and the images' encodings.

        Each image has either one placeholder in `ids`, or all of its tokens already.
        """
        count = ids.count(self.token)
        if count < len(images) or (count and not images):
            raise self._mismatch(count, len(images), tokenizer)
        expanded: list[int] = []
        encodings: list[Encoding] = []
        read = 0
        for number, image in enumerate(images, 1):
            tokens, pieces = self._read(image, number, tokenizer)
            if self.token not in ids[read:]:
                raise self._mismatch(count, len(images), tokenizer)
            at = ids.index(self.token, read)
            first = at - tokens.index(self.token)
            # With a placeholder for each image, a run of them is several images.
            whole = count > len(images) or tokens.count(self.token) == 1
            if whole and first >= read and ids[first : first + len(tokens)] == tokens:
                expanded, read = expanded + ids[read:first], first + len(tokens)
            elif count == len(images) or self.token not in ids[at - 1 : at] + ids[at + 1 : at + 2]:
                expanded, read = expanded + ids[read:at], at + 1
            else:
                raise self._mismatch(count, len(images), tokenizer)
            end = 0
            for piece in pieces:
                start = tokens.index(self.token, end)
                encodings.append(piece._replace(start=len(expanded) + start))
                end = start + piece.length
            expanded += tokens
        if self.token in ids[read:]:
            raise self._mismatch(count, len(images), tokenizer)
        return expanded + ids[read:], tuple(encodings)

    def placeholder(self, tokenizer: Any) -> str:
        return (tokenizer is not None and tokenizer.convert_ids_to_tokens(self.token)) or f"token {self.token}"

    def _read(self, image: Any, number: int, tokenizer: Any) -> tuple[list[int], list[Encoding]]:
        """The tokens that replace the image's placeholder, and its encodings."""
        if self._cutter is None:
            raise ImageError(f"{name_of(image, number)} cannot be used: {self._settings_error}")
        try:
            picture = Picture.read(image, self._most_pixels)
            pieces = self._cutter.encodings(picture)
            marked = self._marked_tiles(*self._cutter.grid(picture), tokenizer) if self.tiled else [self.token]
        except ImageError as error:
            raise ImageError(f"{name_of(image, number)} {error}") from error
        tokens = []
        for token in marked:
            tokens += [token] * (pieces[0].length if token == self.token else 1)
        return tokens, pieces

    def _marked_tiles(self, rows: int, columns: int, tokenizer: Any) -> list[int]:
        """One placeholder for each tile. Both ends are special tokens, so the text around them has no effect."""
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{_SMOLVLM}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        grid = "".join(lines) + "\n" if rows else ""
        text = f"{grid}{_AROUND}<global-img>{_SMOLVLM}{_AROUND}"
        tokens = [] if tokenizer is None else tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if tokens.count(self.token) != rows * columns + 1:
            raise ImageError(f"needs a tokenizer with {_SMOLVLM} as token {self.token}; add the model's tokenizer.json")
        return tokens

    def _mismatch(self, placeholders: int, images: int, tokenizer: Any) -> ImageError:
        fix = "give one placeholder for each image"
        if images and placeholders > images:
            fix += ", or the tokens that these same images were expanded to"
        return ImageError(
            f"the prompt has {counted(images, 'image')} but {counted(placeholders, 'placeholder')} "
            f"({self.placeholder(tokenizer)}); {fix}"
        )


def name_of(image: Any, number: int) -> str:
    image = unwrapped(image)
    if not isinstance(image, str | os.PathLike) or str(image)[:5].lower() == "data:":
        return f"image {number}"
    return f"image {number} ({str(image)!r:.200})"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
