"""Image encoders, and the decoders that read their outputs, give transformers' answer."""

import functools
import shutil

import einops
import jax
import numpy as np
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.checkpoints import Source, Tensors, load_weights
from mirjax.kv_cache.specs import FeatureSpec
from mirjax.runtime import Placement
from support.checkpoints import edit_json, make_vision_checkpoint
from support.engines import random_prompts
from support.judge import needs_torch

# In patches. Qwen's table has 5 on a side, so it is both stretched and shrunk.
GRIDS = {"qwen3.5": [(4, 10), (8, 6), (2, 2)], "smolvlm": [(4, 4)] * 3}
ROWS = 96


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: make_vision_checkpoint(tmp_path_factory.mktemp(name), name))


def in_squares(grid):
    return einops.rearrange(grid, "(h a) (w b) ... -> (h w a b) ...", a=2, b=2)


def encode(model, images):
    """Each image is `[height, width, *patch_shape]`."""
    patches = np.concatenate([in_squares(image) for image in images])
    grids = [image.shape[:2] for image in images]
    where = np.concatenate([in_squares(np.dstack([*np.indices(grid), np.full((*grid, 2), grid)])) for grid in grids])
    inputs = tuple(np.zeros(each.shape, each.dtype) for each in model.encoder.input_shapes(ROWS))
    inputs[0][: len(patches)], inputs[1][: len(patches)] = patches.reshape(len(patches), -1), where
    lens = np.array([*map(np.prod, grids), 0])
    graph, weights = nnx.split(model.encoder)
    out = jax.jit(lambda weights, *args: nnx.merge(graph, weights)(*args))(weights, inputs, lens.cumsum() - lens, lens)
    assert out.shape == (ROWS // 4, 48) and out.dtype == np.float32 and np.isfinite(out).all()
    return np.asarray(out[: len(patches) // 4])


@needs_torch
def judge(folder, tokens, images, dtype="float32"):
    """transformers' features, positions and log-probabilities."""
    import torch

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    ids, positions = torch.tensor([tokens]), None
    if model.config.model_type == "idefics3":
        pixels, grids, kinds = einops.rearrange(images, "n h w c y x -> 1 n c (h y) (w x)"), {}, {}
    else:
        pixels = np.concatenate([in_squares(image) for image in images])
        grids = {"image_grid_thw": torch.tensor([(1, *image.shape[:2]) for image in images])}
        kinds = {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
        pixels, positions = pixels.reshape(len(pixels), -1), model.model.get_rope_index(ids, **grids, **kinds)[0][:, 0]
    pixels = torch.tensor(pixels)
    with torch.no_grad():
        features = torch.cat(list(model.get_image_features(pixels, **grids).pooler_output))
        logits = model(ids, pixel_values=pixels, **grids, **kinds).logits[0]
    return (
        features.float().numpy(),
        positions if positions is None else positions.numpy(),
        logits.float().log_softmax(-1).numpy(),
    )


def prompt(name, vision):
    generator, (tokens,) = np.random.default_rng(0), random_prompts(5)
    images = [generator.normal(size=(*grid, *vision.patch_shape)).astype(np.float32) for grid in GRIDS[name]]
    for height, width in GRIDS[name]:
        tokens += [vision.image_token] * (height * width // 4) + tokens[:2]
    return tokens[: len(tokens) // 2 * 2], images


@pytest.mark.parametrize("name", GRIDS)
def test_packed_images_and_the_text_around_them(folders, load, logprobs, name):
    model = load(folders(name), scan_layers=True)
    tokens, images = prompt(name, vision := model.config.vision)
    expected_features, positions, expected = judge(folders(name), tokens, images)
    assert model.cache_specs[-1] == FeatureSpec(48)
    assert (vision.rotates_by_grid, vision.fixed_rows) == ((False, 16) if positions is None else (True, None))

    found = encode(model, images)
    np.testing.assert_allclose(found, expected_features, atol=1e-4, rtol=0)
    seen, features = np.equal(tokens, vision.image_token), np.full((len(tokens), 48), np.nan, np.float32)
    features[seen] = found
    found = logprobs(model, np.where(seen, -1, tokens), positions, features=features)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_an_encoder_in_bfloat16_is_as_close_to_float32_as_transformers(folders, load):
    model = load(folder := folders("qwen3.5"), dtype="bfloat16")
    tokens, images = prompt("qwen3.5", model.config.vision)
    exact, theirs = (judge(folder, tokens, images, dtype)[0] for dtype in ("float32", "bfloat16"))
    assert 0 < np.std(encode(model, images) - exact) <= 1.5 * np.std(theirs - exact)


def test_an_encoders_weights_enter_the_fingerprint(folders, load, tmp_path):
    model, changed = load(folders("smolvlm")), shutil.copytree(folders("smolvlm"), tmp_path / "changed")
    tensors = load_file(changed / "model.safetensors")
    tensors["model.vision_model.encoder.layers.1.mlp.fc2.bias"][0] += 1
    save_file(tensors, changed / "model.safetensors")
    first, second = (
        load_weights(model, Tensors(Source.find(folder)), Placement.default().sharding.mesh, progress=False)
        for folder in (folders("smolvlm"), changed)
    )
    assert first != second


def test_an_encoders_layer_that_the_config_leaves_out_is_named(folders, load, tmp_path):
    folder = shutil.copytree(folders("qwen3.5"), tmp_path / "shallow")
    edit_json(
        folder / "config.json",
        vision_config=Source.find(folder).read_json("config.json")["vision_config"] | {"depth": 1},
    )
    with pytest.raises(mirjax.CheckpointError, match=r"model\.visual\.blocks\.1\..*no place"):
        load(folder)
