"""The tensors that `convert` writes: the model's own, and those of the parts that mirjax does not run."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mirjax.checkpoints.arrays import Arrays
from mirjax.checkpoints.catalogue import EMBEDDING, FLOATS, HEAD, Catalogue
from mirjax.checkpoints.forms import layers_of
from mirjax.checkpoints.names import unnested
from mirjax.checkpoints.placing import default_mesh
from mirjax.checkpoints.tensors import Stored
from mirjax.checkpoints.writers import checksum_of
from mirjax.models import Bert, Decoder, Model, Settings, weights_of
from mirjax.types.errors import CheckpointError, InvalidArgumentError

# Buffers that transformers computes anew, and a bias that old T5 checkpoints have.
_NEVER_READ = re.compile(r"^unused\.decoder\.|\.inv_freq$|\.position_ids$|\.(attn|attention)\.(masked_)?bias$")
# When a decoder is loaded without a head, any stored head is listed under this name.
_UNUSED_HEAD = "unused.weight"
_VISION = re.compile(r"(^|\.)(vision_tower|vision_model|visual)\.")
_TEXT_MODEL = re.compile(r"^model\.(?=layers\.|embed_tokens|per_layer_|norm\.)")
_BERT_BODY = ("embeddings.", "encoder.", "pooler.")
_BERT_TIES = {
    "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
    "lm_head.decoder.bias": "lm_head.bias",
}


class Group(NamedTuple):
    """Tensors of one catalogue that are read together, and the dtype that they are written in."""

    catalogue: Catalogue
    names: list[str]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Contents:
    """The tensors to write. `stored_names` has the name that each gets in the files."""

    groups: list[Group]
    stored_names: dict[str, str]

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each tensor with its stored name, reading it lazily."""
        for catalogue, names, dtype in self.groups:
            for name, tensor in zip(names, _read(catalogue, names), strict=True):
                yield self.stored_names[name], _cast(name, tensor, dtype)

    def main_dtype(self, *, vision: bool = False) -> str | None:
        """The float dtype that most values have, in the vision tower or outside it. None if there are none."""
        counts: dict[str, int] = collections.defaultdict(int)
        for catalogue, names, dtype in self.groups:
            if dtype != np.uint8 and bool(_VISION.search(names[0])) == vision:
                counts[dtype.name] += sum(math.prod(catalogue.entries[name].shape) for name in names)
        return max(counts, key=counts.__getitem__, default=None)


def list_contents(
    model: Model,
    weights: Catalogue,
    original: Catalogue | None,
    settings: Settings,
    dtype: np.dtype | None,
    *,
    for_transformers: bool,
) -> Contents:
    """Lists the tensors to write, from `weights` that have been checked against the model.

    Args:
        original: The checkpoint that `weights` replace. It supplies the parts that mirjax does not run, if they lack
            those.
        dtype: The dtype of every float tensor. With None, each keeps its own.
        for_transformers: Names the tensors as transformers does for the config, and requires every part of its model.
    """
    groups = []
    for weight in weights_of(model):
        stored = {weights.dtype(name) for name in weight.layout.tensors()}
        # The tensors of one weight share a dtype, and a device holds none that is wider than float32.
        keeps = dtype is None and len(stored) == 1 and np.dtype(np.float64) not in stored
        written = stored.pop() if keeps else weight.dtype
        for _, parts in layers_of(weight.layout):
            groups.append(Group(weights, [name for part in parts for name in part], written))

    loaded = {name for group in groups for name in group.names}
    others = dict.fromkeys(_other_tensors(weights, loaded, settings), weights)
    if original is not None:
        original.split_experts(loaded)
        given = {unnested(name) for name in others}
        for name in _other_tensors(original, loaded, settings):
            if unnested(name) not in given:
                others[name] = original
    part = _part_that_is_not_run(model, settings)
    if for_transformers and part and all(name.startswith(_BERT_BODY) for name in others):
        raise CheckpointError(
            f"{_architecture(settings)} has a {part}, but no safetensors hold it; "
            "give the original checkpoint as the model, and these weights as `weights`"
        )
    for name, holder in others.items():
        kept = np.dtype(np.float32) if holder.dtype(name) == np.float64 else holder.dtype(name)
        groups.append(Group(holder, [name], kept if dtype is None else dtype))

    names = {name: model.public_name(name) for name in loaded}
    names |= {name: name.replace("unused.", "lm_head.") for name in others}
    return Contents(groups, _as_transformers_nests(names, model, settings) if for_transformers else names)


def _other_tensors(catalogue: Catalogue, loaded: set[str], settings: Settings) -> list[str]:
    """The tensors that the model does not load. Copies of a tied tensor are left out: training makes them stale."""
    names = catalogue.entries.keys() - loaded - {HEAD}
    ties = dict(_BERT_TIES) if settings.flag("tie_word_embeddings", True) else {}
    if settings.flag("tie_word_embeddings"):
        ties[_UNUSED_HEAD] = EMBEDDING
    for copy, tied_to in ties.items():
        if catalogue.entries.keys() >= {copy, tied_to}:
            first, second = _read(catalogue, [copy, tied_to])
            if np.array_equal(first, second):
                names.remove(copy)
    return sorted(name for name in names if catalogue.entries[name].dtype in FLOATS and not _NEVER_READ.search(name))


def _part_that_is_not_run(model: Model, settings: Settings) -> str | None:
    """The name of a part that transformers needs for this architecture and mirjax does not load, if any."""
    architecture = _architecture(settings)
    if settings.get("vision_config") and model.config.vision is None and not architecture.endswith("ForCausalLM"):
        return "vision tower"
    if isinstance(model, Bert) and "For" in architecture:
        return "head"
    return None


def _as_transformers_nests(names: dict[str, str], model: Model, settings: Settings) -> dict[str, str]:
    """Puts the names under the prefix that transformers gives the part that mirjax runs."""
    if isinstance(model, Bert) and not all(name.startswith(_BERT_BODY) for name in names):
        return {name: model.body_prefix + name if name.startswith(_BERT_BODY) else name for name in names}
    if isinstance(model, Decoder):
        # The Auto classes go by `model_type`, so they nest the text model whatever `architectures` says.
        if settings.text_model is not settings:
            names = {name: _TEXT_MODEL.sub("model.language_model.", public) for name, public in names.items()}
        if _architecture(settings).endswith("Model") and HEAD not in names.values():
            names = {name: public.removeprefix("model.") for name, public in names.items()}
    return names


def _architecture(settings: Settings) -> str:
    return str((settings.get("architectures") or [settings.get("model_type")])[0])


def _read(catalogue: Catalogue, names: list[str]) -> Iterator[np.ndarray]:
    if isinstance(catalogue, Arrays):
        yield from map(np.asarray, catalogue.take(names, default_mesh()))
        return
    assert isinstance(catalogue, Stored)
    for name in names:
        tensor = catalogue.read_whole(name)
        if catalogue.recorded:
            catalogue.verify({name: checksum_of(tensor)})
        yield tensor


def _cast(name: str, tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        # safetensors writes an array's raw memory, and ignores its strides.
        cast = tensor.astype(dtype, order="C", copy=False)
    if dtype == np.float16 and tensor.dtype != dtype and (np.isinf(cast) & np.isfinite(tensor)).any():
        raise InvalidArgumentError(f"{name} has values that are too large for float16; use bfloat16 or float32")
    return cast
