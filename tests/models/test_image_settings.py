"""The image processor's file is read as transformers reads it, or is refused by name."""

import copy

import pytest
import transformers

import mirjax
from mirjax.frontend.image_settings import cutter_of
from mirjax.models import Settings, model_config

QWEN = model_config(Settings({"model_type": "qwen3_5", "text_config": {}, "vision_config": {"out_hidden_size": 4096}}))


@pytest.mark.parametrize("key", ["image_processor_type", "feature_extractor_type"])
def test_another_class_of_image_processor_is_refused(key):
    with pytest.raises(mirjax.CheckpointError, match=f"{key}='CLIPImageProcessor', but mirjax has only Qwen2VL"):
        cutter_of(QWEN.vision, {key: "CLIPImageProcessor"}, {})


def test_pixel_limits_that_an_older_release_repeated_in_size_are_read():
    limits = {"min_pixels": 4096, "max_pixels": 65536}
    stored = limits | {"size": dict(limits), "image_processor_type": "Qwen2VLImageProcessorFast"}
    ours, theirs = cutter_of(QWEN.vision, stored, {}), transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(stored))
    assert (ours.least_pixels, ours.most_pixels) == (theirs.size.shortest_edge, theirs.size.longest_edge)
