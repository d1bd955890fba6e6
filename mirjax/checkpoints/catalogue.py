"""The list of tensors in a source of weights, and its validation against a model."""

import abc
import functools
import math
import re
from collections.abc import Container, Set
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mirjax.checkpoints.names import classifier_names, model_name
from mirjax.models import Model, Weight, weights_of
from mirjax.models.quantization import published_packing
from mirjax.models.weight import Scheme
from mirjax.types.errors import CheckpointError

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
FLOATS = {"F32": np.float32, "BF16": jnp.bfloat16, "F16": np.float16, "F64": np.float64}
FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACK = re.compile(r".*?\.(?=\d+\.)")
_PARAMETER = re.compile(r"(\.(weight|bias|sinks|A_log|dt_bias)|_proj(_bias|_blocks|_scales)?)$")


class Entry(NamedTuple):
    """A stored tensor, or one expert's matrix in it, where `part` is (expert, first row).

    `dtype` is safetensors' code. With a `scheme`, `name` holds codes, and the rest describes what they stand for.
    """

    name: str
    path: Path | str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int, int] | None = None
    scheme: Scheme | None = None


def dtype_code(dtype: np.dtype) -> str:
    """safetensors' code for a dtype. A float with no code here, such as an 8-bit one, is read as float32."""
    codes = {np.dtype(known): code for code, known in (FLOATS | {"U8": np.uint8}).items()}
    return codes.get(dtype, "F32" if jnp.issubdtype(dtype, jnp.floating) else dtype.name)


def largest_first(model: Model) -> list[Weight]:
    """The weights in loading order. The largest goes first, while the most memory is free."""
    return sorted(weights_of(model), key=lambda weight: -math.prod(weight.shape))


class Catalogue(abc.ABC):
    """The tensors of a source of weights.

    `entries` is keyed by the model's names, and errors call the source `name`.
    """

    name: str
    entries: dict[str, Entry]
    # Set where an adapter has resized the embedding, which its base model's config does not know.
    vocab_size: int | None = None

    @property
    def is_downloaded(self) -> bool:
        return True

    def check(self, model: Model) -> None:
        """`check_names`, and then the checks that read values."""
        self.check_names(model)
        if model.config.tied_head and self.has_own_head():
            raise CheckpointError(
                f"{self.name} has a {HEAD} that differs from its embedding, but the model ties the two; "
                "leave it out, or start from a checkpoint whose head is not tied"
            )

    def check_names(self, model: Model) -> None:
        """Raises if a tensor is missing, unexpected, or of the wrong shape or dtype. It reads no values."""
        if name := min((name for name in self.entries if ".lora_" in name), default=None):
            raise CheckpointError(
                f"{self.name} has {self.entries[name].name}, a LoRA tensor, among the model's own; "
                "call peft's merge_and_unload() first, or save the adapter alone with save_pretrained"
            )
        if model.config.tied_head and HEAD in self.entries:
            self.entries.setdefault(EMBEDDING, self.entries[HEAD])
        wanted = {
            name: (shape, weight.dtype == np.uint8)
            for weight in largest_first(model)
            for name, shape in weight.layout.tensors().items()
        }
        self.split_experts(wanted)
        self._refuse_unknown(model, wanted.keys())
        for name, (shape, packed) in wanted.items():
            if name not in self.entries:
                raise CheckpointError(
                    f"{self.name} lacks the tensor {model.public_name(name)}; "
                    "check that config.json belongs to these weights"
                )
            self._require(self.entries[name], shape, packed=packed)
        self._refuse_misplaced(model, wanted.keys())
        self._require_packings(model)

    def schemes(self) -> dict[str, Scheme]:
        """The scheme of each tensor that can be read as its stored codes."""
        return {name: entry.scheme for name, entry in self.entries.items() if entry.scheme is not None}

    def split_experts(self, wanted: Container[str]) -> None:
        """Splits fused expert tensors into an entry for each expert, where the model wants them separately."""
        for name, entry in list(self.entries.items()):
            prefix, _, last = name.rpartition(".")
            if last not in FUSED or f"{prefix}.0.down_proj.weight" not in wanted:
                continue
            parts = FUSED[last]
            if len(entry.shape) != 3 or entry.shape[1] % len(parts):
                raise CheckpointError(
                    f"the tensor {entry.name} in {entry.path} has shape {entry.shape}, which does not split into "
                    f"each expert's {' and '.join(parts)}; repair it"
                )
            del self.entries[name]
            experts, rows, columns = entry.shape[0], entry.shape[1] // len(parts), entry.shape[2]
            for expert, index in np.ndindex(experts, len(parts)):
                expert_entry = entry._replace(shape=(rows, columns), part=(expert, index * rows))
                self.entries[f"{prefix}.{expert}.{parts[index]}.weight"] = expert_entry

    def has_own_head(self) -> bool:
        """Whether the stored head differs from the embedding. If so it is used, even if the config ties the two."""
        return self._head_differs

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(FLOATS.get(self.entries[name].dtype, np.uint8))

    @functools.cached_property
    def _head_differs(self) -> bool:
        if not self.entries.keys() >= {HEAD, EMBEDDING}:
            return False
        shape = self.entries[HEAD].shape
        return not shape or shape != self.entries[EMBEDDING].shape or not self._equal(HEAD, EMBEDDING)

    @abc.abstractmethod
    def _equal(self, first: str, second: str) -> bool:
        """Whether two tensors of the same shape have equal values."""

    def has_classifier(self, model: Model) -> bool:
        """Whether it holds the family's classifier head in floats, and no other tensor in that head's last layer."""
        names, spec = classifier_names(model), model.classifier_spec
        last_layer = model_name(spec.output, model.stored_name).removesuffix("weight")
        head = {name: entry for name, entry in self.entries.items() if name in names or name.startswith(last_layer)}
        shapes = {names.get(name, name): entry.shape for name, entry in head.items()}
        in_floats = all(entry.dtype in FLOATS for entry in head.values())
        return model.abilities.embed and in_floats and spec.fits(shapes, model.config.width)

    def _refuse_unknown(self, model: Model, wanted: Set[str]) -> None:  # noqa: B027
        """Does nothing by default: files may hold more than the model loads, such as other towers and RoPE's tables."""

    def _refuse_misplaced(self, model: Model, wanted: Set[str]) -> None:
        """Raises if a loaded stack of layers has a stored parameter that the model does not use."""
        stacks = tuple({match[0] for name in wanted if (match := _STACK.match(name))})
        extra = (name for name in self.entries.keys() - wanted if name.startswith(stacks) and _PARAMETER.search(name))
        if name := min((name for name in extra if not model.ignores(name)), default=None):
            raise CheckpointError(
                f"{self.name} has the tensor {model.public_name(name)}, which config.json gives no place; "
                "check that they belong together"
            )

    def _require_packings(self, model: Model) -> None:
        """A weight that is laid out for a checkpoint's codes takes no other values, as rounding would change them."""
        schemes = self.schemes()
        for layout in (weight.layout for weight in weights_of(model) if weight.layout.published):
            if published_packing(layout, schemes) != layout.packing:
                assert layout.packing is not None
                name = model.public_name(next(iter(layout.tensors())))
                raise CheckpointError(
                    f"the engine holds {name} as its checkpoint's {layout.packing.format} codes, but {self.name} has "
                    "it in floats or in another scheme; build a new engine with these as `weights`, or serve an "
                    "adapter with add_lora"
                )

    def _require(self, entry: Entry, shape: tuple[int, ...], *, packed: bool) -> None:
        if entry.shape != shape:
            what = "the tensor" if entry.part is None else "an expert's matrix in the tensor"
            raise CheckpointError(
                f"{what} {entry.name} in {entry.path} has shape {entry.shape}, but config.json implies {shape}; "
                "check that they belong together"
            )
        if entry.dtype not in (dtypes := ("U8",) if packed else tuple(FLOATS)):
            raise CheckpointError(
                f"the tensor {entry.name} is {entry.dtype}, which is not supported; use weights in {', '.join(dtypes)}"
            )
