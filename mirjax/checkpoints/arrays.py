"""Weights that are in memory already: a dict of arrays, or another model."""

import abc
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from mirjax.checkpoints.catalogue import FLOATS, HEAD, Catalogue, Entry, dtype_code
from mirjax.checkpoints.export import layer_tensors, require_loaded
from mirjax.checkpoints.forms import Names, layers_of
from mirjax.checkpoints.names import Rename, classifier_names, is_unloaded, model_name
from mirjax.checkpoints.placing import gathered, whole_on
from mirjax.checkpoints.trained_lora import Merger
from mirjax.models import Model, Weight, weights_of
from mirjax.types.checks import suggestion
from mirjax.types.errors import CheckpointError, InvalidArgumentError
from mirjax.types.values import as_array, is_tensor


class Arrays(Catalogue):
    """Base class for weights in memory.

    `replaces` returns the catalogue of the checkpoint that they replace. They may also have any tensor that it has.
    """

    spans_processes: bool
    replaces: Callable[[], Catalogue | None] | None = None

    @abc.abstractmethod
    def take(self, names: list[str], mesh: Mesh) -> list[Array]:
        """Returns these tensors, replicated on every device. They may share the source's memory."""

    def _refuse_unknown(self, model: Model, wanted: Set[str]) -> None:
        ignored = {HEAD} if model.config.tied_head else set()
        extra = self.entries.keys() - wanted - ignored
        unknown = {name for name in extra if not is_unloaded(name) and not model.ignores(name)}
        if unknown and self.replaces and (original := self.replaces()):
            for other in sorted(unknown & original.entries.keys()):
                if original.entries[other].dtype in FLOATS:
                    self._require(self.entries[other], original.entries[other].shape, packed=False)
            unknown -= original.entries.keys()
        if self.has_classifier(model):
            unknown -= classifier_names(model).keys()
        if name := min(unknown, default=None):
            given, known = self.entries[name].name, [model.public_name(wanted_name) for wanted_name in wanted]
            nearest = suggestion(given, known)
            fix = nearest if nearest.endswith("?") else f"its names are like {known[0]}"
            raise CheckpointError(f"{self.name} has the tensor {given}, which the model has no place for; {fix}")


class NamedArrays(Arrays):
    """A dict of NumPy, JAX or torch arrays. torch tensors are copied to the host one layer at a time."""

    name = "the dict of weights"

    def __init__(self, arrays: Mapping[str, Any], rename: Rename) -> None:
        self.entries, self._arrays = {}, dict(arrays)
        for name, array in self._arrays.items():
            if not isinstance(name, str) or not (isinstance(array, np.ndarray | jax.Array) or is_tensor(array)):
                raise InvalidArgumentError(
                    f"weights must map checkpoint names to NumPy, JAX or torch arrays, but {name!r:.80} is a "
                    f"{type(array).__name__}; for the state of a model, give the model itself"
                )
            if is_tensor(array) and (array.is_meta or hasattr(array, "full_tensor")):
                raise InvalidArgumentError(
                    f"the tensor {name} is offloaded or sharded, so it does not hold all its values; "
                    "give a full state dict, or a folder from save_pretrained"
                )
        self._require_alive()
        self.spans_processes = _span_processes(self._arrays.values())
        for name, array in self._arrays.items():
            dtype = as_array(array.new_empty(0)).dtype if is_tensor(array) else array.dtype
            entry = Entry(name, self.name, tuple(array.shape), dtype_code(dtype))
            first = self.entries.setdefault(model_name(name, rename), entry).name
            if first != name and not _equal(self._arrays[first], array):
                raise CheckpointError(f"{first} and {name} are one tensor of the model, but differ; give one of them")

    def check_names(self, model: Model) -> None:
        self._require_alive()
        super().check_names(model)

    def take(self, names: list[str], mesh: Mesh) -> list[Array]:
        entries = [self.entries[name] for name in names]
        stored = dict.fromkeys(entry.name for entry in entries)
        given = {name: whole_on(mesh, _without_torch(self._arrays[name])) for name in stored}
        return [
            given[name] if part is None else given[name][part[0], part[1] : part[1] + shape[0]]
            for name, _, shape, _, part, _ in entries
        ]

    def _equal(self, first: str, second: str) -> bool:
        return _equal(*(self._arrays[self.entries[name].name] for name in (first, second)))

    def _require_alive(self) -> None:
        for name, array in self._arrays.items():
            if isinstance(array, jax.Array) and array.is_deleted():
                raise InvalidArgumentError(
                    f"the array for {name} has been deleted, as by a step that it was donated to; "
                    "use the one that the step returned"
                )


class OtherModel(Arrays):
    """Another mirjax model, with any adapter merged. It is unpacked one layer at a time, to avoid a whole copy."""

    name = "the given model"

    def __init__(self, model: Model, rename: Rename) -> None:
        require_loaded(model)
        self.entries, self._model, self._merge = {}, model, Merger(model)
        self._places: dict[str, tuple[Weight, tuple[int, ...], Names]] = {}
        self.spans_processes = _span_processes(weight.get_raw_value() for weight in weights_of(model))
        for weight in weights_of(model):
            code = dtype_code(weight.dtype)
            for name, shape in weight.layout.tensors().items():
                self.entries[name] = Entry(model.public_name(name), self.name, shape, code)
            for index, names in layers_of(weight.layout):
                self._places |= {name: (weight, index, names) for part in names for name in part}
        self._head = rename(HEAD)  # A family that only embeds sets the head aside.
        if HEAD in self.entries:
            self.entries[self._head] = self.entries.pop(HEAD)

    def check_names(self, model: Model) -> None:
        require_loaded(self._model)
        super().check_names(model)

    def take(self, names: list[str], mesh: Mesh) -> list[Array]:
        return [whole_on(mesh, tensor) for tensor in self._tensors(names)]

    def _equal(self, first: str, second: str) -> bool:
        return _equal(*self._tensors([first, second]))

    def _tensors(self, names: list[str]) -> list[Array]:
        names = [HEAD if name == self._head else name for name in names]
        found: dict[str, Array] = {}
        for name in names:
            if name not in found:
                found |= self._merge(layer_tensors(*self._places[name]))
        return [found[name] for name in names]


def _span_processes(arrays: Iterable[Any]) -> bool:
    return any(isinstance(array, jax.Array) and not array.is_fully_addressable for array in arrays)


def _without_torch(array: Any) -> Any:
    return as_array(array) if is_tensor(array) else array


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    first, second = _without_torch(first), _without_torch(second)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    local = (
        gathered(array).addressable_data(0) if isinstance(array, jax.Array) else array for array in (first, second)
    )
    return bool(jnp.array_equal(*jax.device_put(list(local), jax.local_devices()[0])))
