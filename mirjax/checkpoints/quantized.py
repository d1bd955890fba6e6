"""A quantised checkpoint, listed as the matrices that its codes, scales and zero points stand for."""

import itertools
import re
from collections.abc import Mapping

import numpy as np

from mirjax.checkpoints.catalogue import FLOATS, Entry, dtype_code
from mirjax.checkpoints.matrices import Container, Index, Matrix, Scales
from mirjax.checkpoints.names import Rename
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Tensors
from mirjax.config.engine import DTYPES
from mirjax.models import Settings
from mirjax.models.schemes import QuantizationConfig, refuse_quantization
from mirjax.models.weight import Scheme
from mirjax.types.errors import CheckpointError

_SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")
_CODE_DTYPES = "F8_E4M3", "I8"
# Activations, K and V are not rounded with the checkpoint's scales.
_IGNORED = re.compile(r"[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$|\.weight_shape$")
# Tensors that change what a matrix means, so that none may be left over.
_OF_A_MATRIX = re.compile(
    r"\.(scales|qzeros|g_idx|pre_quant_scale|qscale_weight)$"
    r"|(\.weight|_proj)_(scale|scale_inv|scale_2|global_scale|zero_point|g_idx)$"
)


class QuantizedTensors(Tensors):
    """The files say which matrices are quantised. The config only tells schemes apart that have the same shapes.

    `read` dequantises in float32, and `stored_codes` does not. A matrix's `dtype` is the one that the config names.
    """

    def __init__(self, source: Source, rename: Rename, settings: Settings, config: QuantizationConfig) -> None:
        stated = settings.get("dtype", settings.get("torch_dtype"))
        self._dtype = dtype_code(np.dtype(stated)) if stated in DTYPES else "F32"
        self._config = config
        self._matrices: dict[str, Matrix] = {}
        super().__init__(source, rename)

    def stored_codes(self, entry: Entry, index: Index) -> np.ndarray:
        return self._matrices[entry.name].codes(self.read_bytes, index)

    def stored_scales(self, entry: Entry, stack: Index, outputs: np.ndarray, inputs: np.ndarray) -> Scales:
        return self._matrices[entry.name].scales(self.read_bytes, stack, outputs, inputs)

    def _read(self, entry: Entry, index: Index) -> np.ndarray:
        if entry.scheme is None:
            return super()._read(entry, index)
        return self._matrices[entry.name].dequantized(self.read_bytes, index)

    def _listed(self, stored: Mapping[str, Entry]) -> dict[str, Entry]:
        listed = {name: entry for name, entry in stored.items() if not _IGNORED.search(name)}
        for name, entry in stored.items():
            if (found := _container_of(entry)) is None:
                continue
            container, weight = found
            scales, zeros = _take_companions(listed, container, weight)
            if scales is None:
                raise self._unreadable(entry, "it has no scales")
            matrix = self._matrices[name] = self._matrix(container, entry, scales, zeros, weight)
            del listed[name]
            listed[weight] = Entry(name, entry.path, matrix.shape, self._dtype, scheme=matrix.scheme)
        if stray := min(filter(_OF_A_MATRIX.search, listed), default=None):
            if stray.endswith("g_idx"):
                refuse_quantization(f"activation order by g_idx, as {stray} shows")
            raise self._unreadable(listed[stray], "it belongs to no matrix of FP8, int8 or packed codes")
        return listed

    def _matrix(self, container: Container, codes: Entry, scales: Entry, zeros: Entry | None, weight: str) -> Matrix:
        """Finds the scheme that suits the tensors: the one that the config gives the module, or else another of its."""
        if scales.dtype not in _SCALE_DTYPES:
            raise self._unreadable(scales, f"scales in {scales.dtype} are not supported")
        stated = self._config.scheme_of([weight.removesuffix(".weight")])

        def with_scheme(scheme: Scheme) -> Matrix:
            # Some releases store zeros for a symmetric scheme. In FP8 they would keep a weight from being packed.
            used = zeros if scheme.has_zeros or scheme.format != "fp8" else None
            has_zeros = scheme.has_zeros or used is not None
            return Matrix(container, scheme._replace(has_zeros=has_zeros), codes, scales, used)

        if stated is not None and (matrix := with_scheme(stated)).is_consistent:
            return matrix
        schemes = itertools.chain(self._config.schemes, _by_half(self._config, codes))
        fitting = [matrix for matrix in map(with_scheme, schemes) if matrix.is_consistent]
        if not fitting:
            found = ", ".join(f"{part.name} is {part.dtype} {part.shape}" for part in (codes, scales, zeros) if part)
            raise self._unreadable(codes, f"no scheme in config.json suits its tensors, where {found}")
        if len({matrix.meaning for matrix in fitting}) > 1:
            raise self._unreadable(codes, "several schemes in config.json suit it, and their targets name no such one")
        return fitting[0]

    def _unreadable(self, entry: Entry, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{entry.name} in {self.name} cannot be dequantised, as {cause}; "
            "check that config.json belongs to these weights, or use another release of the model"
        )


def _container_of(entry: Entry) -> tuple[Container, str] | None:
    """If the tensor holds codes: how, and the name that the matrix would have in floats."""
    if entry.name.endswith(".qweight"):
        return Container.AWQ, entry.name.removesuffix("qweight") + "weight"
    if entry.name.endswith("_packed"):
        return Container.PACKED, entry.name.removesuffix("_packed")
    if entry.dtype in _CODE_DTYPES and entry.name.endswith((".weight", "_proj")):
        return Container.PLAIN, entry.name
    return None


def _take_companions(listed: dict[str, Entry], container: Container, weight: str) -> tuple[Entry | None, Entry | None]:
    """Removes a matrix's scales and zero points from the list, and returns them."""
    module = weight.removesuffix("weight")
    if container is Container.AWQ:
        return listed.pop(f"{module}scales", None), listed.pop(f"{module}qzeros", None)
    names = f"{weight}_scale_inv", f"{weight}_scale", f"{module}qscale_weight"
    scales = next((listed.pop(name) for name in names if name in listed), None)
    return scales, listed.pop(f"{weight}_zero_point", None)


def _by_half(config: QuantizationConfig, codes: Entry) -> list[Scheme]:
    """Experts whose gate and up were scaled by tensor, and then fused, have a scale for each half."""
    if not codes.name.endswith(".gate_up_proj") or len(codes.shape) != 3:
        return []
    by_tensor = (scheme for scheme in config.schemes if scheme.outputs is None)
    return [scheme._replace(outputs=max(codes.shape[1] // 2, 1)) for scheme in by_tensor]
