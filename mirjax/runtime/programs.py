"""Compiles ahead of time, so that the engine knows every program that it runs and can prepare them all."""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mirjax.runtime.aside import aside, in_order
from mirjax.runtime.mesh import BY_REPLICA, Grid
from mirjax_kernels.attention import tuning
from mirjax_kernels.files import cache_home

_MOST_MAPS = Path("/proc/sys/vm/max_map_count")
_MOST_AT_ONCE = 4
_BACKGROUND = "mirjax-background-compile"
# XLA counts a donated pool twice, concludes that memory is short, and then computes parts of every layer again.
_GPU_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"


class Recipe(NamedTuple):
    """A `function` of one device's blocks. The first `static` of its `arguments` are fixed, and the rest are shapes.

    Those have shardings. `donated` counts among them, and `outputs` are the partition specs of its results.
    """

    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]
    outputs: Any = BY_REPLICA
    donated: int | None = None
    static: int = 0


class Programs:
    """Compiles each recipe once: on first use, or in the background. Any thread may prepare and run programs."""

    def __init__(self, recipes: Mapping[Hashable, Recipe], grid: Grid, *, progress: bool) -> None:
        self._recipes, self._grid, self._progress = dict(recipes), grid, progress
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        # Whoever compiles a program holds its lock, so nothing is compiled twice.
        self._compiling = {name: threading.Lock() for name in recipes}
        self._running = threading.Lock()
        self._background: futures.Future[None] | None = None
        self._tried: set[Hashable] = set()
        self._stopped = False
        self.count = 0

    def __getitem__(self, name: Hashable) -> jax.stages.Compiled:
        self.prepare([name])
        return self._compiled[name]

    def add(self, name: Hashable, recipe: Recipe) -> None:
        """For one that is not compiled until a request asks for it."""
        self._compiling.setdefault(name, threading.Lock())
        self._recipes.setdefault(name, recipe)

    def run(self, name: Hashable, *arguments: Any) -> Any:
        """An argument on the host has a block for each replica, and is the same in every process."""
        if not self._grid.processes[1:]:
            program = self[name]
            with self._running:  # All devices must get programs in one order, or their collectives never meet.
                return program(*arguments)
        sharding = self._grid.sharding.update(spec=BY_REPLICA)

        def placed(leaf: Any) -> jax.Array:
            on_host = isinstance(leaf, np.ndarray)
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__) if on_host else leaf

        # CPUs would run two programs side by side, and their collectives could then meet in different orders.
        return jax.block_until_ready(self[name](*jax.tree.map(placed, arguments)))

    def prepare(self, names: Iterable[Hashable] | None = None) -> None:
        """Compiles those of `names`, or of all, that are not yet compiled."""
        missing = [name for name in (self._recipes if names is None else names) if name not in self._compiled]
        if not missing:
            return
        # XLA compiles some while Python traces the next. Processes that tune a GPU's kernels together need one order.
        most = 1 if self._grid.processes[1:] else min(len(missing), os.cpu_count() or 1, _MOST_AT_ONCE)
        with contextlib.closing(in_order(map(self._compilation, missing), most)) as done:
            for _ in tqdm(missing, "Compiling", unit="program", leave=False, disable=not self._progress):
                next(done)

    def prepare_in_background(self, names: Iterable[Hashable]) -> None:
        """Compiles them in order on a thread, unless that is still at work or the engine has several processes.

        A program that fails there is compiled again, and raises, when it is needed.
        """
        missing = [name for name in names if name not in self._compiled and name not in self._tried]
        if not missing or self._grid.processes[1:] or not (self._background is None or self._background.done()):
            return
        tiles, self._stopped = tuning.current(), False

        def compile_all() -> None:
            for name in missing:
                # Python waits for this thread at exit, so it begins nothing once the script has ended.
                if self._stopped or not threading.main_thread().is_alive():
                    return
                self._tried.add(name)
                with tuning.using(tiles), contextlib.suppress(Exception):
                    self._compilation(name)()

        self._background = aside(compile_all, _BACKGROUND)

    def stop_background(self) -> None:
        """Waits for the compilation that is under way there, whose autotuning uses the device's memory."""
        self._stopped = True
        # The garbage collector may close an engine on any thread.
        if self._background is not None and threading.current_thread().name != _BACKGROUND:
            futures.wait([self._background])

    def close(self) -> None:
        self.stop_background()
        self._compiled.clear()

    def _compilation(self, name: Hashable) -> Callable[[], None]:
        """Traces the program on this thread, and returns the rest of the work, which any thread may do."""
        lowered = None if name in self._compiled or self._compiling[name].locked() else self._lower(name)

        def finish() -> None:
            with self._compiling[name]:
                if name not in self._compiled:
                    self._compiled[name] = (lowered or self._lower(name)).compile()
                    self.count += 1

        return finish

    def _lower(self, name: Hashable) -> jax.stages.Lowered:
        if crowded_with_code():
            # JAX keeps the programs of engines that are gone, for the next with equal shapes.
            for recipe in list(self._recipes.values()):
                _jitted(recipe.function, recipe.donated, self._grid.devices[0].platform).clear_cache()
            gc.collect()
        return lower(self._recipes[name], self._grid.mesh)


def crowded_with_code() -> bool:
    """A CPU program takes about a thousand memory maps, and XLA crashes when Linux allows the process no more."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n") > int(_MOST_MAPS.read_text()) // 2
    except (OSError, ValueError):
        return False


def lower(recipe: Recipe, mesh: Mesh) -> jax.stages.Lowered:
    """The whole program is one `shard_map`. So kernels see their own heads, and the model names every collective."""
    arguments = recipe.arguments()
    static, shapes = arguments[: recipe.static], arguments[recipe.static :]
    specs = jax.tree.map(lambda each: each.sharding.spec, shapes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jitted = _jitted(recipe.function, recipe.donated, mesh.devices.flat[0].platform)
        return jitted.lower((static, mesh, specs, recipe.outputs), *shapes)


@functools.cache
def _jitted(function: Callable[..., Any], donated: int | None, platform: str) -> Any:
    """One for all engines, so that those with equal shapes share their code."""

    def on_mesh(fixed: tuple[Any, ...], *arrays: Any) -> Any:
        static, mesh, inputs, outputs = fixed
        own = functools.partial(function, *static)
        if mesh.size > 1:
            own = jax.shard_map(own, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return own(*arrays)

    on_mesh.__name__ = function.__name__
    donate, options = () if donated is None else 1 + donated, _GPU_OPTIONS if platform == "gpu" else None
    return jax.jit(on_mesh, static_argnums=0, donate_argnums=donate, keep_unused=True, compiler_options=options)


def cache_folder(setting: bool | str) -> str:
    return os.path.expanduser(setting) if isinstance(setting, str) else str(cache_home() / "compiled")


def use_persistent_cache(setting: bool | str) -> None:
    """JAX's cache belongs to the whole process, so `True` yields to a folder that the user gave JAX."""
    current = jax.config.values["jax_compilation_cache_dir"]
    if setting is False or (setting is True and current):
        return
    if (folder := cache_folder(setting)) != current:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()
        if jax.config.values[_THRESHOLD] == 1:
            # By default JAX keeps only what took a second, but the dozen programs that load weights add up to that.
            jax.config.update(_THRESHOLD, 0.0)
