"""Takes the adapter out of a trainer's model: by module, or merged into the base's tensors."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mirjax.checkpoints.catalogue import FUSED
from mirjax.checkpoints.placing import on_host
from mirjax.models import Model, weights_of
from mirjax.models.layers.lora import ModuleLora, lora_pairs, refuse_foreign_lora
from mirjax.types.errors import CheckpointError


def adapter_of(model: Model) -> dict[str, ModuleLora]:
    """Each module's adapter, on the host. It is empty for a model with none."""
    refuse_foreign_lora(model)
    modules: dict[str, ModuleLora] = {}
    for pair in lora_pairs(model):
        modules.update(pair.by_layer([on_host(f"the adapter of {pair.names[0]}", value) for value in pair.values]))
    return modules


def has_trained_adapter(source: object) -> bool:
    """Whether it is a model whose adapter changes something. A new adapter does not, since its B is zero."""
    return isinstance(source, Model) and any(lora.b.any() for lora in adapter_of(source).values())


class Merger:
    """Adds a model's adapter to the tensors of its base, which go by their names in the checkpoint."""

    def __init__(self, model: Model) -> None:
        # For each tensor, the two matrices whose product is its change.
        self._factors: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        if not (modules := adapter_of(model)):
            return
        layouts = {name: weight.layout for weight in weights_of(model) for name in weight.layout.tensors()}
        for module, (a, unscaled, scale) in modules.items():
            b, (experts, _, last) = unscaled * scale, module.rpartition(".")
            # A tensor that has all the experts has no `.weight` in its name.
            if name := next((name for name in (f"{module}.weight", module) if name in layouts), None):
                self._factors[name] = (a.swapaxes(-1, -2), b.swapaxes(-1, -2)) if layouts[name].input_major else (b, a)
            elif f"{experts}.0.down_proj.weight" in layouts:
                for part, rows in zip(FUSED[last], np.split(b, len(FUSED[last]), axis=1), strict=True):
                    self._factors |= {f"{experts}.{n}.{part}.weight": (rows[n], a[n]) for n in range(len(a))}
            else:
                raise CheckpointError(
                    f"the adapter of {module} cannot be merged into experts in MXFP4; use add_lora or save_lora"
                )

    def __call__(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: _merged(tensor, *self._factors[name]) if name in self._factors else tensor
            for name, tensor in tensors.items()
        }


@jax.jit
def _merged(tensor: Array, left: Array, right: Array) -> Array:
    return (tensor + jnp.matmul(left, right, precision="highest")).astype(tensor.dtype)
