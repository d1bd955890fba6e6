"""Merges a LoRA adapter into a model's tensors, on the host and only for the slice that is read."""

import dataclasses
import logging
import math
from collections.abc import Container, Iterable, Set
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mirjax.checkpoints.adapter import Adapter, LowRank
from mirjax.checkpoints.adapter_config import MERGE_WITH_PEFT
from mirjax.checkpoints.catalogue import EMBEDDING, FUSED, HEAD, Entry
from mirjax.checkpoints.forms import checksums
from mirjax.checkpoints.matrices import Index, Scales
from mirjax.checkpoints.names import classifier_names, is_unloaded, unnested
from mirjax.checkpoints.tensors import Box, Stored, strips
from mirjax.models import Model, weights_of
from mirjax.models.weight import Scheme
from mirjax.types.errors import CheckpointError

logger = logging.getLogger("mirjax")
# This many values are held in float64 at a time.
_STRIP_VALUES = 2**20


class _Part(NamedTuple):
    """A tensor's delta. For one expert's matrix, `part` is its (expert, first row) in the stacked delta."""

    delta: LowRank
    part: tuple[int, int] | None = None


class Merged(Stored):
    """Gives the weights that peft's forward pass implies, in float32. `dtype` stays that of the stored tensor.

    `tied` says that the base model's head is its embedding. An adapter that changes just one of the two unties them.
    """

    def __init__(self, base: Stored, adapter: Adapter, *, tied: bool) -> None:
        super().__init__(f"{base.name} with {adapter.name}")
        self._base, self._adapter = base, adapter
        self._unnested = {unnested(name): name for name in base.entries if is_unloaded(name)}
        originals, self._rows = dict(adapter.originals), dict(adapter.rows)
        if tied:
            if shared := originals.get(EMBEDDING, originals.get(HEAD)):
                originals = {EMBEDDING: shared, HEAD: shared} | originals
            if EMBEDDING in self._rows:
                self._rows.setdefault(HEAD, self._rows[EMBEDDING])
        self._replaced = {self._in_base(name): entry for name, entry in (originals | adapter.copies).items()}
        self._biases = {self._in_base(name): bias for name, bias in adapter.biases.items()}
        self._deltas: dict[str, _Part] = {}
        for name, delta in adapter.deltas.items():
            if f"{name}_blocks" in base.entries:
                raise CheckpointError(
                    f"{adapter.name} changes {name}, which {base.name} stores in MXFP4; "
                    "set its base_model_name_or_path to a copy of the model in floats"
                )
            self._deltas[self._in_base(name)] = _Part(delta)
        self.entries = base.entries | self._replaced
        if EMBEDDING in self._replaced and self.entries[EMBEDDING].shape:
            self.vocab_size = self.entries[EMBEDDING].shape[0]
        self._factors: dict[LowRank, tuple[np.ndarray, np.ndarray]] = {}
        self._gains: dict[str, np.ndarray] = {}
        self._reported = self._verified = False

    @property
    def is_downloaded(self) -> bool:
        return self._base.is_downloaded and self._adapter.file.is_downloaded

    def download(self) -> None:
        self._adapter.file.download()
        self._base.download()

    def check(self, model: Model) -> None:
        super().check(model)
        self._base.require_equal_copies()
        if not self._verified:
            # The checksums that loading takes are of merged values, so they cannot show damage to the base.
            for name in self._base.recorded:
                stored = jnp.asarray(self._base.read_whole(name)[None])
                self._base.verify({name: np.asarray(checksums(stored))[0]})
            self._verified = True

    def check_names(self, model: Model) -> None:
        """Also turns the deltas of the matrices that the model says have a row for each input."""
        layouts = (weight.layout for weight in weights_of(model) if weight.layout.input_major)
        for name in self._deltas.keys() & {name for layout in layouts for name in layout.tensors()}:
            self._deltas[name] = _Part(dataclasses.replace(self._deltas[name].delta, transposed=True))
        super().check_names(model)

    def split_experts(self, wanted: Container[str]) -> None:
        super().split_experts(wanted)
        self.entries |= {name: entry for name, entry in self._replaced.items() if name in wanted}
        for name, (delta, _) in list(self._deltas.items()):
            prefix, _, last = name.rpartition(".")
            if not delta.experts or f"{prefix}.0.down_proj.weight" not in wanted:
                continue
            parts = FUSED[last]
            if delta.b.shape[0] % len(parts) or f"{prefix}.{delta.experts}.down_proj.weight" in wanted:
                raise self._misfit(delta.a, name)
            del self._deltas[name]
            for expert, index in np.ndindex(delta.experts, len(parts)):
                first_row = index * delta.b.shape[0] // len(parts)
                self._deltas[f"{prefix}.{expert}.{parts[index]}.weight"] = _Part(delta, (expert, first_row))

    def read_dtype(self, name: str) -> np.dtype:
        return np.dtype(np.float32) if self._changes(name) else super().read_dtype(name)

    def schemes(self) -> dict[str, Scheme]:
        """A quantised matrix that the adapter changes is given in floats."""
        return {name: scheme for name, scheme in super().schemes().items() if not self._changes(name)}

    def stored_codes(self, entry: Entry, index: Index) -> np.ndarray:
        return self._base.stored_codes(entry, index)

    def stored_scales(self, entry: Entry, stack: Index, outputs: np.ndarray, inputs: np.ndarray) -> Scales:
        return self._base.stored_scales(entry, stack, outputs, inputs)

    def read(self, name: str, box: Box) -> np.ndarray:
        if not self._changes(name):
            return super().read(name, box)
        self._require_fit(name)
        shape = self.entries[name].shape
        box = (*box, *(slice(0, size) for size in shape[len(box) :]))
        stored = super().read(name, box)
        merged, gains = np.empty(stored.shape, np.float32), self._dora_gains(name)
        for (rows,) in strips(stored.shape, _strip_rows(stored.shape)):
            strip = (slice(box[0].start + rows.start, box[0].start + rows.stop), *box[1:])
            values = self._summed(name, stored[rows], strip)
            merged[rows] = values if gains is None else values * gains[strip]
        return merged

    def _read(self, entry: Entry, index: tuple[int | slice, ...]) -> np.ndarray:
        in_adapter = (
            entry.name in self._adapter.file.entries and entry.path == self._adapter.file.entries[entry.name].path
        )
        return (self._adapter.file if in_adapter else self._base)._read(entry, index)

    def _summed(self, name: str, stored: np.ndarray, box: Box) -> np.ndarray:
        """A slice of the tensor with everything but DoRA's norms applied, in float64."""
        values = stored.astype(np.float64)
        if name in self._rows:
            entry, tokens = self._rows[name]
            rows = np.array(tokens, int) - box[0].start
            inside = (rows >= 0) & (rows < len(values))
            if inside.any():
                values[rows[inside]] = self._adapter.read(entry)[inside, box[1]]
        if name in self._biases:
            entry, scale = self._biases[name]
            values += scale * self._adapter.read(entry)[box]
        if name in self._deltas:
            product = self._product(name, box)
            product *= self._deltas[name].delta.scale
            values += product
        return values

    def _product(self, name: str, box: Box) -> np.ndarray:
        """A slice of `B @ A`, in the weight's layout."""
        delta, part = self._deltas[name]
        if delta not in self._factors:
            if len(self._factors) > 2:  # The tensors of one weight are read in turn, an expert at a time.
                self._factors.clear()
            b, a = self._adapter.factors(delta)
            self._factors[delta] = _on_grid(b, axis=2), _on_grid(a, axis=1)
        left, right = self._factors[delta]
        if delta.transposed:
            left, right = right.swapaxes(1, 2), left.swapaxes(1, 2)
        if delta.experts and part is None:
            return left[box[0], box[1]] @ right[box[0], :, box[2]]
        expert, first_row = part or (0, 0)
        # A convolution's inputs lie on several axes.
        columns = right[expert].reshape(-1, *self.entries[name].shape[1:])[(slice(None), *box[1:])]
        return np.tensordot(left[expert, first_row:][box[0]], columns, 1)

    def _dora_gains(self, name: str) -> np.ndarray | None:
        """The factor on each value that gives every output its trained norm. It reads the whole tensor once."""
        if name not in self._deltas or (magnitude := (delta := self._deltas[name].delta).magnitude) is None:
            return None
        if name not in self._gains:
            shape = self.entries[name].shape
            inputs = (0,) if delta.transposed else tuple(range(1, len(shape)))
            squares = []
            for (rows,) in strips(shape, _strip_rows(shape)):
                box = (rows, *(slice(0, size) for size in shape[1:]))
                values = self._summed(name, self.read_entry(self.entries[name], box), box)
                squares.append(np.square(values).sum(inputs, keepdims=True))
            norms = np.sqrt(np.sum(squares, 0) if delta.transposed else np.concatenate(squares))
            gains = self._adapter.read(magnitude).reshape(norms.shape) / norms
            self._gains[name] = np.broadcast_to(gains.astype(np.float32), shape)
        return self._gains[name]

    def _changes(self, name: str) -> bool:
        return name in self._deltas or name in self._biases or name in self._rows

    def _is_alias(self, first: str, second: str) -> bool:
        return super()._is_alias(first, second) and not self._changes(first) and not self._changes(second)

    def _in_base(self, name: str) -> str:
        return self._unnested.get(unnested(name), name)

    def _refuse_unknown(self, model: Model, wanted: Set[str]) -> None:
        """Every tensor of the adapter must fit one of the model, or be for a part that is not run."""
        unused = []
        if self._adapter.may_classify and self.has_classifier(model):
            wanted = wanted | classifier_names(model).keys()
        for name, entry in self._targets():
            if name in wanted or (name == HEAD and model.config.tied_head and HEAD in self.entries):
                if name in self.entries:
                    self._require_fit(name)
            elif is_unloaded(name):
                unused.append(entry.name)
            else:
                raise CheckpointError(
                    f"{entry.name} in {self._adapter.name} is for {name}, which {self._base.name} has no place for; "
                    f"check that it is the adapter's base model, or {MERGE_WITH_PEFT}"
                )
        if unused and not self._reported:
            self._reported = True
            message = "%s also changes %d tensors of parts that mirjax does not run, such as %s"
            logger.warning(message, self._adapter.name, len(unused), unused[0])

    def _targets(self) -> Iterable[tuple[str, Entry]]:
        """The name of each tensor that the adapter changes, with one of the adapter's tensors for it."""
        yield from self._replaced.items()
        yield from ((name, delta.a) for name, (delta, _) in self._deltas.items())
        yield from ((name, entry) for name, (entry, _) in self._biases.items())
        yield from ((name, entry) for name, (entry, _) in self._rows.items())

    def _require_fit(self, name: str) -> None:
        shape = self.entries[name].shape
        if name in self._deltas:
            delta, part = self._deltas[name]
            rows = delta.b.shape[0]
            if part is not None and not name.endswith("down_proj.weight"):
                rows //= len(FUSED["gate_up_proj"])
            implied = (*delta.a.shape[1:], rows) if delta.transposed else (rows, *delta.a.shape[1:])
            if delta.experts and part is None:
                implied = (delta.experts, *implied)
            if implied != shape:
                raise self._misfit(delta.a, name)
        if name in self._biases and (entry := self._biases[name][0]).shape != shape:
            raise self._misfit(entry, name)
        if name in self._rows:
            entry, tokens = self._rows[name]
            if entry.shape[1:] != shape[1:] or max(tokens, default=0) >= shape[0]:
                raise self._misfit(entry, name)

    def _misfit(self, entry: Entry, name: str) -> CheckpointError:
        shape = f", which has shape {self.entries[name].shape}" if name in self.entries else ""
        return CheckpointError(
            f"{entry.name} in {self._adapter.name}, of shape {entry.shape}, does not fit {name}{shape}; "
            f"check that {self._base.name} is the adapter's base model"
        )


def _strip_rows(shape: tuple[int, ...]) -> int:
    return max(1, _STRIP_VALUES // max(1, math.prod(shape[1:])))


def _on_grid(factor: np.ndarray, axis: int) -> np.ndarray:
    """Rounds each vector along the rank's `axis` to so few bits that float64 sums products of two of them exactly.

    The merged weights then have the same bits on every host, whatever its BLAS and whichever box it reads, as the
    fingerprint needs. Up to rank 512 a vector keeps 22 bits or more, which is about what float32 holds.
    """
    bits = (53 - math.ceil(math.log2(factor.shape[axis]))) // 2
    _, exponents = np.frexp(np.abs(factor).max(axis, keepdims=True))
    return np.ldexp(np.rint(np.ldexp(factor, bits - exponents)), exponents - bits)
