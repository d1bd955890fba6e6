"""Compiles ahead of time, so that the engine knows every program that it runs and can prepare them all."""

import contextlib
import functools
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import pjit
from jax._src.interpreters import pxla
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mirjax.runtime.background import in_order, run_in_thread
from mirjax.runtime.compilation_cache import caching_in, latest_folder
from mirjax.runtime.mesh import BY_REPLICA, Grid
from mirjax.types.errors import OutOfMemoryError
from mirjax_kernels.attention import tuning

_MOST_MAPS = Path("/proc/sys/vm/max_map_count")
# Shares of the process's memory maps. Past the first go the programs of closed engines, and past the second the idle
# ones of open engines. Past the third, one more program might not fit.
_CROWDED, _SHORT, _FULL = 0.5, 0.8, 0.95
# So many of the latest programs are not idle: steps take turns with a few, and would compile them again and again.
_WORKING_SET = 8
_RELEASED_AT_ONCE = 8
_MOST_AT_ONCE = 4
_BACKGROUND = "mirjax-background-compile"
# XLA counts a donated pool twice, concludes that memory is short, and then computes parts of every layer again.
_GPU_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}

_on_cpu: weakref.WeakSet["Programs"] = weakref.WeakSet()
_releasing = threading.RLock()
_jits: dict[Hashable, Any] = {}


class ProgramSpec(NamedTuple):
    """A `function` of one device's blocks. The first `static` of its `arguments` are fixed, and the rest are shapes.

    Those have shardings. `donated` counts among them, and `outputs` are the partition specs of its results.
    """

    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]
    outputs: Any = BY_REPLICA
    donated: int | None = None
    static: int = 0


class Programs:
    """Compiles each program on first use, or in the background. Any thread may prepare and run programs.

    A program is compiled again only if it was idle, and was released because the process ran short of memory maps.
    """

    def __init__(
        self,
        program_specs: Mapping[Hashable, ProgramSpec],
        grid: Grid,
        *,
        progress: bool,
        compiler_options: dict[str, Any] | None = None,
    ) -> None:
        self._program_specs, self._grid, self._progress = dict(program_specs), grid, progress
        self._options: dict[str, Any] = {"compiler_options": compiler_options} if compiler_options else {}
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        self._last_used: dict[Hashable, float] = {}
        self._cache_folder = latest_folder()
        # Whoever compiles a program holds its lock, so nothing is compiled twice.
        self._compiling = {name: threading.Lock() for name in program_specs}
        self._running = threading.Lock()
        self._background: futures.Future[None] | None = None
        self._tried: set[Hashable] = set()
        self._stopped = False
        self.count = 0
        if grid.devices[0].platform == "cpu":
            with _releasing:
                _on_cpu.add(self)

    def __getitem__(self, name: Hashable) -> jax.stages.Compiled:
        self._last_used[name] = time.monotonic()
        while (program := self._compiled.get(name)) is None:  # Another thread may release it at any moment.
            self.prepare([name])
        return program

    def add(self, name: Hashable, program_spec: ProgramSpec) -> None:
        """For one that is not compiled until a request asks for it."""
        self._compiling.setdefault(name, threading.Lock())
        self._program_specs.setdefault(name, program_spec)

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
        missing = [name for name in (self._program_specs if names is None else names) if name not in self._compiled]
        if not missing:
            return
        # XLA compiles some while Python traces the next. Processes that tune a GPU's kernels together need one order.
        most = 1 if self._grid.processes[1:] else min(len(missing), os.cpu_count() or 1, _MOST_AT_ONCE)
        if most > 1 and _share_of_maps() > _SHORT:
            most = 1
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

        self._background = run_in_thread(compile_all, _BACKGROUND)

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
                    with caching_in(self._cache_folder):
                        program = (lowered or self._lower(name)).compile(**self._options)
                    self._last_used[name], self._compiled[name] = time.monotonic(), program
                    self.count += 1

        return finish

    def _lower(self, name: Hashable) -> jax.stages.Lowered:
        if self in _on_cpu and crowded_with_code():
            with _releasing:
                _free_memory_maps()
        return lower(self._program_specs[name], self._grid.mesh)


def crowded_with_code() -> bool:
    """A CPU program takes about a thousand memory maps, and XLA crashes when Linux allows the process no more."""
    return _share_of_maps() > _CROWDED


def _share_of_maps() -> float:
    """How many of those that it may have the process has now, or 0 on a system that does not say."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n") / int(_MOST_MAPS.read_text())
    except (OSError, ValueError):
        return 0.0


def _free_memory_maps() -> None:
    """Releases programs until another can be compiled, the least needed first. It raises if that is not enough."""
    # JAX keeps the programs of engines that are gone, for the next with equal shapes.
    for jitted in list(_jits.values()):
        jitted.clear_cache()
    # In jax 0.12 the traces outlive that, and these hold their programs. A user's jitted function holds its own.
    pjit._pjit_lower.cache_clear()
    pxla._cached_compilation.cache_clear()
    gc.collect()
    while _share_of_maps() > _SHORT and (idle := _least_recently_used()[:-_WORKING_SET]):
        _release(idle[:_RELEASED_AT_ONCE])
    if _share_of_maps() > _FULL:
        jax.clear_caches()
        _release(_least_recently_used())
    if (share := _share_of_maps()) > _FULL:
        most = int(_MOST_MAPS.read_text())
        raise OutOfMemoryError(
            f"this process has {round(share * most):,} of the {most:,} memory maps that Linux allows it, and XLA would "
            "crash in compiling another program; drop compiled functions or mapped files that you hold, or raise "
            "the limit with `sysctl vm.max_map_count`"
        )


def _least_recently_used() -> list[tuple[Programs, Hashable]]:
    """The compiled programs of all open engines on the CPU."""
    held = [(programs, name) for programs in list(_on_cpu) for name in list(programs._compiled)]
    return sorted(held, key=lambda pair: pair[0]._last_used[pair[1]])


def _release(held: Iterable[tuple[Programs, Hashable]]) -> None:
    """A program that is running lives until it ends."""
    for programs, name in held:
        programs._compiled.pop(name, None)
    gc.collect()


def lower(program_spec: ProgramSpec, mesh: Mesh) -> jax.stages.Lowered:
    """The whole program is one `shard_map`. So kernels see their own heads, and the model names every collective."""
    arguments = program_spec.arguments()
    static, shapes = arguments[: program_spec.static], arguments[program_spec.static :]
    specs = jax.tree.map(lambda each: each.sharding.spec, shapes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jitted = _jitted(program_spec.function, program_spec.donated, mesh.devices.flat[0].platform)
        return jitted.lower((static, mesh, specs, program_spec.outputs), *shapes)


def _jitted(function: Callable[..., Any], donated: int | None, platform: str) -> Any:
    """One for all engines, so that those with equal shapes share their code."""
    if (key := (function, donated, platform)) in _jits:
        return _jits[key]

    def on_mesh(fixed: tuple[Any, ...], *arrays: Any) -> Any:
        static, mesh, inputs, outputs = fixed
        own = functools.partial(function, *static)
        if mesh.size > 1:
            own = jax.shard_map(own, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return own(*arrays)

    on_mesh.__name__ = function.__name__
    donate, options = () if donated is None else 1 + donated, _GPU_OPTIONS if platform == "gpu" else None
    jitted = jax.jit(on_mesh, static_argnums=0, donate_argnums=donate, keep_unused=True, compiler_options=options)
    return _jits.setdefault(key, jitted)
