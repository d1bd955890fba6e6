"""What every runner keeps on the devices: a model's weights, and the programs that use them."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models import Model, partition_specs
from mirjax.models.classifier import Classifier
from mirjax.models.matmul_backend import use_backend
from mirjax.models.weight import MatmulBackend
from mirjax.runtime.device import Placement, delete
from mirjax.runtime.mesh import Grid
from mirjax.runtime.programs import Programs, ProgramSpec
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.lora import Lora
from mirjax_kernels.native.library import cores


class Weights:
    """A loaded model that engines may share. The last `release` frees its arrays, even if references to them remain.

    Arrays that are `borrowed` from a trainer are never freed here. `classifier` is the head that came with them.
    """

    def __init__(self, model: Model, *, borrowed: bool = False, classifier: Classifier | None = None) -> None:
        self.borrowed, self.classifier = borrowed, classifier
        self.model, self.arrays = model, tuple(jax.tree.leaves(nnx.state(model)))
        self._holders, self._lock = 0, threading.RLock()  # The garbage collector may release them at any point.

    def classifier_under(self, lora: Lora | None) -> Classifier | None:
        """The adapter's classifier head if it has one, and otherwise the model's."""
        if lora is None or lora.classifier is None:
            return self.classifier
        return Classifier.from_bytes(self.model.classifier_spec, lora.classifier.data)

    def require_alive(self) -> None:
        """Raises if a trainer has donated the arrays that it lent. A step donates all of its model, or none."""
        if self.borrowed and self.arrays[0].is_deleted():
            raise InvalidArgumentError(
                "the shared base has been deleted, as by a training step that it was donated to; donate only the "
                "adapter and the optimiser's state, and give add_lora the model that the step returned"
            )

    def hold(self) -> "Weights":
        with self._lock:
            self._holders += 1
        return self

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders and not self.borrowed:
                delete(self.arrays)


def _compiler_options(config: ResolvedConfig, placement: Placement) -> dict[str, Any]:
    options: dict[str, Any] = {}
    # A deterministic engine keeps XLA's usual code, with which a trainer repeats its bits.
    if placement.native and not config.deterministic:
        options["xla_cpu_prefer_vector_width"] = 512  # Where the processor has it, as in the C++ kernels.
        # A CPU's older code generator takes half the time, and beside the C++ kernels its code is as fast.
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = False
        # Waking a second thread for a norm or a sum takes longer than the half of it that it saves.
        if cores() <= 2 and _leaves_xla_only_small_ops(config):
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    # YNNPACK, and XLA's code for wide vectors, would sum the norms of large batches in an order of their own. A last
    # bit can move a value to the next integer, and every later layer would then round differently.
    if config.activation_dtype == "int8":
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
        options.pop("xla_cpu_prefer_vector_width", None)
    return options


def _leaves_xla_only_small_ops(config: ResolvedConfig) -> bool:
    recurrent = any(isinstance(spec, RecurrentSpec) for pool in config.pools for spec in pool.specs)
    return config.attention == "native" and config.moe_backend in ("auto", "native") and not recurrent


class Resident:
    """The base class of the runners. They are not thread-safe: the engine runs one step at a time."""

    def __init__(
        self,
        weights: Weights,
        placement: Placement,
        program_specs: Mapping[Hashable, ProgramSpec],
        config: ResolvedConfig,
    ) -> None:
        self.weights, self.placement, self._closed = weights.hold(), placement, False
        options = _compiler_options(config, placement)
        self.programs = Programs(program_specs, placement, progress=config.progress, compiler_options=options)

    @property
    def parts(self) -> tuple[Any, ...]:
        """The runner of each model."""
        return (self,)

    def swap(self, weights: Weights) -> None:
        """Replaces the weights with others of the same shapes, so nothing is recompiled."""
        old, self.weights = self.weights, weights.hold()
        old.release()

    def allocate(self) -> Any:
        """Allocates the KV cache, if the model has one."""

    def drop_caches(self) -> None:
        """Frees the KV cache."""

    def close(self) -> None:
        self.drop_caches()
        self.programs.close()
        if not self._closed:
            self._closed = True
            self.weights.release()


def model_signature(model: Model, grid: Grid, config: ResolvedConfig | None = None) -> tuple[Any, tuple[Any, ...]]:
    """The model as a static argument, and the shapes of its weights, which need not be loaded.

    Its quantised `Linear`s take the back end that `config` names, and otherwise `xla`.
    """
    backend = MatmulBackend() if config is None else MatmulBackend(config.matmul_backend, config.interpret)
    graph, variables = nnx.split(model)
    weights, structure = jax.tree.flatten(variables)
    shardings = (NamedSharding(grid.mesh, spec) for spec in partition_specs(model))
    shapes = (
        jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=sharding)
        for w, sharding in zip(weights, shardings, strict=True)
    )
    return (graph, structure, backend), tuple(shapes)


def with_weights(definition: Any, weights: tuple[Array, ...]) -> Any:
    """Rebuilds the model from the static half of `model_signature` and its weights."""
    graph, structure, backend = definition
    model = nnx.merge(graph, structure.unflatten(weights))
    use_backend(model, backend)
    return model
