"""transformers as the judge of answers about images: its own pixels, its own tower, and one dense pass."""

import functools
import io
import json

import numpy as np
import transformers
from PIL import Image

from support.judge import needs_torch

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.lru_cache(maxsize=3)
def reference(model):
    return transformers.AutoModelForImageTextToText.from_pretrained(model, dtype="float32").eval()


def image_processor(model, image_options=None):
    """As in the engine, an option may give one edge of `size` alone."""
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    options = dict(image_options or {})
    size = {edge: value for edge, value in dict(processor.size).items() if value} | dict(options.pop("size", {}))
    return type(processor).from_pretrained(model, size=size, **options)


def rgb(image):
    """A path, bytes, a PIL image or an array of uint8, with no alpha and no rotation."""
    if isinstance(image, bytes):
        image = io.BytesIO(image)
    if not isinstance(image, Image.Image):
        image = Image.fromarray(np.asarray(image)) if hasattr(image, "shape") else Image.open(image)
    return image.convert("RGB")


@functools.lru_cache(maxsize=32)
def tower_outputs(model, options, size, pixels):
    """One image's embeddings, and its grid if the model has a use for that."""
    inputs = image_processor(model, json.loads(options))([Image.frombytes("RGB", size, pixels)], return_tensors="pt")
    outputs = reference(model).model.get_image_features(**inputs, return_dict=True).pooler_output[0]
    return outputs.flatten(0, -2), inputs.get("image_grid_thw")


@needs_torch
def dense_logprobs_with_images(model, completion, images, image_options=None):
    """The distribution from which each generated token was to be picked."""
    import torch

    whole, options = reference(model), json.dumps(image_options, default=dict, sort_keys=True)
    tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    # A placeholder that the model generated is an ordinary token, so the embeddings are merged here.
    is_image = (tokens == whole.config.image_token_id) & (
        torch.arange(tokens.shape[1]) < len(completion.prompt_token_ids)
    )
    with torch.no_grad():
        seen = [tower_outputs(model, options, image.size, image.tobytes()) for image in map(rgb, images)]
        assert is_image.sum() == sum(len(outputs) for outputs, _ in seen)
        embeddings, positions = whole.get_input_embeddings()(tokens), None
        if seen:
            outputs, grids = zip(*seen, strict=True)
            embeddings[is_image] = torch.cat(outputs)
            if grids[0] is not None:
                positions, _ = whole.model.get_rope_index(
                    tokens, mm_token_type_ids=is_image.int(), image_grid_thw=torch.cat(grids)
                )
        logits = whole(
            inputs_embeds=embeddings, position_ids=positions, use_cache=False, logits_to_keep=len(completion.token_ids)
        ).logits
    return logits[0].log_softmax(-1).numpy()


@needs_torch
def assert_same_answer_with_images(model, completions, images_for_each, *, image_options=None, greedy=True):
    """As `assert_same_answer`. Each completion has a list of images, which may be empty, or one image alone."""
    tolerance = 1e-3 if model == REAL_VISION_MODEL else 1e-4
    assert completions
    for completion, images in zip(completions, images_for_each, strict=True):
        assert completion.error is None
        images = () if images is None else images if isinstance(images, list | tuple) else [images]
        expected = dense_logprobs_with_images(model, completion, images, image_options)
        picked = expected[np.arange(len(expected)), completion.token_ids]
        np.testing.assert_allclose(completion.logprobs, picked, atol=tolerance, rtol=0)
        if greedy:
            assert (expected.max(-1) - picked).max() <= tolerance
