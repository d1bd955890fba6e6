"""Reads a checkpoint's image processor settings, and applies the user's `image_options`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from mirjax.frontend.patches import Colours, Tiled, Whole
from mirjax.models import VisionConfig
from mirjax.types.checks import suggestion
from mirjax.types.errors import CheckpointError, InvalidArgumentError, MirjaxError
from mirjax.types.values import as_float, is_integer

# transformers' defaults, for what a checkpoint leaves out. Each is also an option.
_COMMON = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_WHOLE: dict[str, Any] = _COMMON | {
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "min_pixels": None,
    "max_pixels": None,
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_TILED: dict[str, Any] = _COMMON | {
    "size": {"longest_edge": 4 * 364},
    "do_image_splitting": True,
    "resample": 1,
    "image_mean": 0.5,
    "image_std": 0.5,
}
# transformers' processor classes for each of the two ways to preprocess.
_WHOLE_CLASSES = ("Qwen2VLImageProcessor",)
_TILED_CLASSES = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")


def _count(value: Any) -> bool:
    return is_integer(value) and 0 < value < 2**31


def _channels(value: Any) -> tuple[float, ...]:
    return tuple(map(as_float, value if isinstance(value, list | tuple) else [value] * 3))


def _channels_above(least: float) -> Callable[[Any], bool]:
    return lambda value: [least < channel < math.inf for channel in _channels(value)] == [True] * 3


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("do_rescale", "do_normalize", "do_image_splitting"), _FLAG),
    **dict.fromkeys(("min_pixels", "max_pixels"), (_count, "a positive integer")),
    "resample": (lambda value: is_integer(value) and 0 <= value <= 5, "one of Pillow's filters, from 0 to 5"),
    "rescale_factor": (lambda value: 0 < as_float(value) < math.inf, "a positive number"),
    "image_mean": (_channels_above(-math.inf), "a number, or one for each of 3 channels"),
    "image_std": (_channels_above(0), "a positive number, or one for each of 3 channels"),
}


def cutter_of(vision: VisionConfig, stored: Mapping[str, Any], options: Mapping[str, Any]) -> Whole | Tiled:
    """Builds the image preprocessor.

    Raises `InvalidArgumentError` for bad `options`, and `CheckpointError` for bad `stored` settings.
    """
    defaults = _WHOLE if vision.fixed_rows is None else _TILED
    for name in options:
        if name not in defaults:
            raise InvalidArgumentError(f"this model has no image option {name!r}; {suggestion(name, defaults)}")
    given = _checked(options, defaults, InvalidArgumentError, "image_options")
    if not stored:
        raise CheckpointError("the checkpoint has no preprocessor_config.json; add it to give images")
    stored = {name: value for name, value in stored.items() if value is not None}
    _require_class(stored, _WHOLE_CLASSES if vision.fixed_rows is None else _TILED_CLASSES)
    if isinstance(size := stored.get("size"), Mapping):
        # Older releases of transformers repeated these two in `size`, where it now drops them.
        repeated = stored.keys() & {"min_pixels", "max_pixels"}
        stored["size"] = {edge: value for edge, value in size.items() if edge not in repeated and value is not None}
    values = {
        **defaults,
        **defaults["size"],
        **_checked(stored, defaults, CheckpointError, "the checkpoint's"),
        **given,
    }
    colours = Colours(
        int(values["resample"]),
        values["do_rescale"],
        float(values["rescale_factor"]),
        values["do_normalize"],
        _channels(values["image_mean"]),
        _channels(values["image_std"]),
    )
    patch, merge, longest = vision.patch_shape[-1], vision.merge, int(values["longest_edge"])
    if vision.fixed_rows is not None:
        tile = patch * vision.side
        _require(stored, do_resize=True, max_image_size={"longest_edge": tile})
        return Tiled(colours, patch, merge, tile, longest, values["do_image_splitting"])
    frames, shortest = vision.patch_shape[1], int(values["shortest_edge"])
    _require(stored, do_resize=True, merge_size=merge, patch_size=patch, temporal_patch_size=frames)
    if shortest > longest:
        raise (InvalidArgumentError if given.keys() & defaults["size"] else CheckpointError)(
            f"images are resized to at least {shortest:,} pixels, which is more than the most, {longest:,}; "
            "give both min_pixels and max_pixels in image_options"
        )
    return Whole(colours, patch, merge, frames, shortest, longest)


def _checked(values: Mapping[str, Any], defaults: Mapping[str, Any], error: type[MirjaxError], whose: str) -> Any:
    """Validates the known settings. `size` is flattened into its edges, so that one can be overridden alone."""
    known, edges = {name: value for name, value in values.items() if name in defaults}, defaults["size"].keys()
    size = known.pop("size", {})
    if not isinstance(size, Mapping) or size.keys() - edges or not all(map(_count, size.values())):
        raise error(f"{whose} size must map {' or '.join(edges)} to a positive integer, but is {size!r:.80}")
    for name, value in known.items():
        holds, wanted = _RULES[name]
        if not holds(value):
            raise error(f"{whose} {name} must be {wanted}, but is {value!r:.80}")
    older = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    return {**size, **{older.get(name, name): value for name, value in known.items()}}


def _require_class(stored: Mapping[str, Any], classes: tuple[str, ...]) -> None:
    """Checks the processor class, since transformers runs the one that the file names, whatever the model is."""
    key = "image_processor_type" if "image_processor_type" in stored else "feature_extractor_type"
    name = str(stored.get(key, classes[0])).replace("FeatureExtractor", "ImageProcessor")
    if name.removesuffix("Fast").removesuffix("Pil") not in classes:
        raise CheckpointError(
            f"the checkpoint's image processor has {key}={stored[key]!r:.80}, but mirjax has only "
            f"{' and '.join(classes)} for this model; use the preprocessor_config.json that it was published with"
        )


def _require(stored: Mapping[str, Any], **needed: Any) -> None:
    for name, value in needed.items():
        if stored.get(name, value) != value:
            raise CheckpointError(
                f"the checkpoint's image processor has {name}={stored[name]!r:.80}, but its model needs {value}; "
                "repair preprocessor_config.json"
            )
