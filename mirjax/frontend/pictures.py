"""Decodes an image, in any accepted form, to the RGB pixels that a viewer would show."""

import base64
import contextlib
import dataclasses
import hashlib
import io
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from mirjax.types.values import as_array

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class ImageError(ValueError):
    """Why one request's images cannot be used, and the fix."""


@dataclasses.dataclass(frozen=True)
class Picture:
    """A validated image. It owns its `data`: a file's bytes if `packed`, and otherwise RGB pixels."""

    digest: bytes
    height: int
    width: int
    packed: bool = dataclasses.field(compare=False)
    data: bytes = dataclasses.field(compare=False, repr=False)

    @staticmethod
    def read(image: Any, most_pixels: int) -> "Picture":
        """Validates and copies an image. The message of an `ImageError` is worded to follow the image's name."""
        from PIL import Image

        image = unwrapped(image)
        file = _file_of(image, most_pixels)
        with _decoding():
            if file is not None:
                # Decoding alone skips a PNG's checksums.
                _open(io.BytesIO(file), most_pixels).verify()
                rgb = _to_rgb(_open(io.BytesIO(file)))
            elif isinstance(image, Image.Image):
                _check_size(image.height, image.width, most_pixels)
                rgb = _to_rgb(image)
            else:
                rgb = _to_rgb(_from_array(image, most_pixels))
        pixels, digest = rgb.tobytes(), hashlib.sha256(f"{rgb.height} {rgb.width} ".encode())
        digest.update(pixels)
        return Picture(digest.digest(), rgb.height, rgb.width, file is not None, file or pixels)

    def decode(self) -> "Image":
        from PIL import Image

        if self.packed:
            return _to_rgb(_open(io.BytesIO(self.data)))
        return Image.frombytes("RGB", (self.width, self.height), self.data)


def unwrapped(image: Any) -> Any:
    """Extracts the image from a dict: the `bytes` or `path` of `datasets`, or the `url` of the OpenAI protocol."""
    if not isinstance(image, Mapping):
        return image
    return next((image[key] for key in ("bytes", "path", "url") if image.get(key) is not None), image)


def _file_of(image: Any, most_pixels: int) -> bytes | None:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str) and image[:5].lower() == "data:":
        return _data_url(image)
    if isinstance(image, str) and re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+://", image):
        raise ImageError("is a URL, and mirjax never fetches one; download it, and give its path or its bytes")
    if not isinstance(image, str | os.PathLike):
        return None
    try:
        if not (path := Path(os.path.expanduser(image))).is_file():
            raise ImageError(f"{'is not a file' if path.exists() else 'does not exist'}; give an image file's path")
        with path.open("rb") as file:
            # The header first, so that a huge file of something else is never read.
            with _decoding():
                _open(file, most_pixels)
            file.seek(0)
            return file.read()
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror}); check its path and its permissions") from error


def _data_url(url: str) -> bytes:
    header, _, body = url.partition(",")
    try:
        data = urllib.parse.unquote_to_bytes(body)
        return base64.b64decode(b"".join(data.split()), validate=True) if header.lower().endswith(";base64") else data
    except ValueError as error:
        raise ImageError(f"is not a valid data URL ({error}); write it as data:image/png;base64,...") from error


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except ImageError:
        raise
    except Image.UnidentifiedImageError as error:
        raise ImageError(f"is damaged, or is none of {', '.join(_FORMATS)}; save it as one of those") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(
            "has more pixels than Pillow opens; shrink it, or raise max_image_pixels and PIL.Image.MAX_IMAGE_PIXELS"
        ) from error
    except Exception as error:  # Pillow's decoders can raise any exception.
        raise ImageError(f"is damaged or cut off ({str(error) or type(error).__name__}); give a whole copy") from error


def _open(file: IO[bytes], most_pixels: int | None = None) -> "Image":
    """Reads only the header."""
    from PIL import Image

    Image.init()
    image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    if most_pixels is not None:
        _check_size(image.height, image.width, most_pixels)
    return image


def _check_size(height: int, width: int, most_pixels: int) -> None:
    if not height * width:
        raise ImageError(f"is {width} by {height} pixels; give one with at least a pixel")
    if height * width > most_pixels:
        raise ImageError(
            f"is {width} by {height} pixels, past the limit of {most_pixels:,}; shrink it, or raise max_image_pixels"
        )


def _from_array(image: Any, most_pixels: int) -> "Image":
    from PIL import Image

    if not hasattr(image, "__array__") or not hasattr(image, "shape"):
        raise ImageError(f"is of type {type(image).__name__}; give a path, bytes, a PIL image or an array")
    shape = tuple(image.shape)
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        raise ImageError(
            f"has the shape {shape}; give [height, width] or [height, width, 1, 3 or 4], and several images as a list"
        )
    _check_size(shape[0], shape[1], most_pixels)
    array = as_array(image).reshape(shape[:2] if shape[2:] == (1,) else shape)
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.floating):
        return Image.fromarray(_eight_bits(array, 1))
    if array.dtype.kind not in "iu":
        raise ImageError(f"holds {array.dtype}; give uint8, or floats from 0 to 1")
    return Image.fromarray(_eight_bits(array, 65535 if array.dtype.name == "uint16" else 255))


def _eight_bits(values: np.ndarray, white: int) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    values = values.astype(np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise ImageError(
            f"has values from {values.min():g} to {values.max():g}, outside 0 to {white}; "
            "give uint8, or floats from 0 to 1"
        )
    return np.rint(values * (255 / white)).astype(np.uint8)


def _to_rgb(image: "Image") -> "Image":
    """Applies the EXIF orientation, and converts to 8-bit RGB on white. The argument is not modified."""
    from PIL import Image

    image.load()
    transpose = None
    # Ignore broken metadata, as a viewer does.
    with contextlib.suppress(Exception):
        transpose = _UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1))
    if image.mode[0] in "IF":
        # Pillow's own conversion would clip these at 255.
        values, clear = np.asarray(image), image.info.get("transparency")
        grey = _eight_bits(values, 1 if image.mode == "F" else 65535)
        image = Image.fromarray(grey if clear is None else np.where(values == clear, np.uint8(255), grey))
    elif image.has_transparency_data:
        above = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), above)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if transpose is None else image.transpose(Image.Transpose[transpose])
