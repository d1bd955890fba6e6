"""Every form of an image reads as a viewer shows it, and a bad one is refused with its cause."""

import base64
import io
import socket
import struct
import zlib

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from mirjax.frontend.pictures import ImageError, Picture
from support.images import file_of, picture

RGB = picture(12, 20)
GREY = RGB[..., 0]
PNG = file_of(RGB)


def shown(image):
    return np.asarray(Picture.read(image, 1000).decode())


def test_every_form_of_one_picture_has_one_digest(tmp_path):
    (path := tmp_path / "a picture.jpg").write_bytes(PNG)
    files = [file_of(RGB, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF", "PPM")]
    arrays = [RGB, RGB / 255, RGB.astype(int), RGB.astype(np.uint16) * 257, jnp.asarray(RGB), np.asfortranarray(RGB)]
    url = "data:image/png;base64," + base64.encodebytes(PNG).decode()
    forms = [path, str(path), bytearray(PNG), url, Image.open(io.BytesIO(PNG)), *files, *arrays]
    assert {Picture.read(form, 240).digest for form in forms} == {Picture.read(PNG, 240).digest}
    nudged = RGB.copy()
    nudged[-1, -1, -1] ^= 1
    assert len({Picture.read(other, 240).digest for other in (RGB, RGB.reshape(20, 12, 3), nudged)}) == 3


def test_grey_of_any_depth_keeps_its_shades():
    deep = GREY.astype(np.uint16) * 257
    files = [
        file_of(GREY),
        *(file_of(deep, kind) for kind in ("PNG", "TIFF", "PPM")),
        file_of(deep.astype(">u2"), "TIFF"),
    ]
    for form in [*files, GREY, GREY[..., None], Image.fromarray(GREY / np.float32(255))]:
        np.testing.assert_array_equal(shown(form), np.dstack([GREY] * 3))
    mask = GREY > 128
    for form in (mask, file_of(mask), jnp.asarray(mask, jnp.bfloat16)):
        np.testing.assert_array_equal(shown(form), np.dstack([mask * 255] * 3))


def test_transparency_shows_white():
    alpha = picture(12, 20, seed=1)[..., :1]
    for colours in (RGB, GREY[..., None]):
        expected = np.broadcast_to(colours * (alpha / 255) + (255 - alpha), RGB.shape)
        np.testing.assert_allclose(shown(file_of(np.dstack([colours, alpha]))), expected, atol=0.51)
    np.testing.assert_array_equal(shown(np.dstack([RGB, alpha])), shown(file_of(np.dstack([RGB, alpha]))))
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([200, 0, 0, 0, 0, 200])
    assert shown(file_of(palette)).tolist() == [[[200, 0, 0], [0, 0, 200]]]
    for kind in ("PNG", "GIF"):
        assert shown(file_of(palette, kind, transparency=1)).tolist() == [[[200, 0, 0], [255] * 3]]
    assert shown(file_of(np.uint16([[2570, 514]]), transparency=514)).tolist() == [[[10] * 3, [255] * 3]]


def test_cmyk_is_not_inverted():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    for kind in ("JPEG", "TIFF"):
        assert shown(file_of(cyan, kind))[0, 0].tolist() == [0, 255, 255]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied_once(kind):
    stored = shown(file_of(RGB, kind))
    across = stored.swapaxes(0, 1)
    upright = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    upright += [across, across[:, ::-1], across[::-1, ::-1], across[::-1]]
    for orientation, expected in enumerate(upright, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = file_of(RGB, kind, exif=exif)
        opened = Image.open(io.BytesIO(file))
        for form in (file, opened, opened):
            np.testing.assert_array_equal(shown(form), expected)


def test_later_changes_to_the_source_have_no_effect(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    array, image, buffer = RGB.copy(), Image.fromarray(RGB), bytearray(PNG)
    pictures = [Picture.read(form, 1000) for form in (path, array, image, buffer)]
    path.unlink()
    array[:], buffer[:] = 0, b""
    image.paste("black", (0, 0, 20, 12))
    for each in pictures:
        np.testing.assert_array_equal(each.decode(), RGB)


def claiming(side):
    """A small PNG whose header says otherwise, so that decoding it would call it damaged."""
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BAD = {
    "empty": (b"", "is damaged, or is none of PNG"),
    "postscript": (file_of(RGB, "EPS"), "none of PNG"),
    "cut png": (PNG[:-100], "damaged or cut off"),
    "cut jpeg": (file_of(RGB, "JPEG")[:-30], "damaged or cut off"),
    "cut and unread": (Image.open(io.BytesIO(PNG[:-100])), "damaged or cut off"),
    "checksum": (PNG[:-13] + bytes([PNG[-13] ^ 1]) + PNG[-12:], "damaged or cut off"),
    "large file": (claiming(5000), "5000 by 5000 pixels, past the limit of 1,000.*max_image_pixels"),
    "huge file": (claiming(50000), "more pixels than Pillow opens"),
    "large array": (np.zeros((7, 143)), "143 by 7 pixels, past the limit"),
    "large image": (Image.new("L", (143, 7)), "143 by 7 pixels, past the limit"),
    "no pixels": (np.zeros((0, 4)), "at least a pixel"),
    "missing": ("no such file.png", "does not exist"),
    "long name": ("a" * 5000, "cannot be read|does not exist"),
    "null": ("a\0b", "does not exist"),
    "folder": (".", "is not a file"),
    "base64": ("data:image/png;base64,?!", "not a valid data URL"),
    "channels first": (RGB.transpose(2, 0, 1), r"shape \(3, 12, 20\)"),
    "floats to 255": (RGB.astype(float), "outside 0 to 1"),
    "nan": (np.full((2, 2), np.nan), "values from nan"),
    "negative": (np.array([[-1, 5]]), "outside 0 to 255"),
    "strings": (np.array([["a"]]), "holds <U1"),
    "number": (7, "of type int"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_refused_with_its_cause(name):
    with pytest.raises(ImageError, match=BAD[name][1]):
        Picture.read(BAD[name][0], 1000)


def test_a_url_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for scheme in ("http", "HTTPS"):
            with pytest.raises(ImageError, match="never fetches"):
                Picture.read(f"{scheme}://127.0.0.1:{server.getsockname()[1]}/a.png", 1000)
        with pytest.raises(BlockingIOError):
            server.accept()
