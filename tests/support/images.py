"""Small pictures for tests."""

import io

import numpy as np
from PIL import Image


def picture(height=24, width=32, seed=0):
    """RGB noise over coarse blocks of colour, so that two seeds still differ after any resizing."""
    generator = np.random.default_rng([seed, height, width])
    blocks = generator.integers(192, size=(4, 4, 3))[np.arange(height) * 4 // height][:, np.arange(width) * 4 // width]
    return (blocks + generator.integers(64, size=(height, width, 3))).astype(np.uint8)


def file_of(image, kind="PNG", **options):
    """The bytes of an array or a PIL image, saved in a format."""
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def asking(text, *images):
    """A conversation of one turn."""
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
