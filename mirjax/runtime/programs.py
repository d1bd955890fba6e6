"""Compiles ahead of time, so that the engine knows every program that it runs and can prepare them all."""

import gc
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding
from tqdm.auto import tqdm

# A jitted function, and a function that gives its arguments with shapes for arrays.
Recipe = tuple[Any, Callable[[], tuple[Any, ...]]]
_MOST_MAPS = Path("/proc/sys/vm/max_map_count")


class Programs:
    """Compiles each recipe once, on first use."""

    def __init__(self, recipes: Mapping[Hashable, Recipe], sharding: NamedSharding, *, progress: bool) -> None:
        self._recipes, self._sharding, self._progress = recipes, sharding, progress
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        self.count = 0

    def __getitem__(self, name: Hashable) -> jax.stages.Compiled:
        self.prepare([name])
        return self._compiled[name]

    def prepare(self, names: Iterable[Hashable] | None = None) -> None:
        """Compiles those of `names`, or of all, that are not yet compiled."""
        missing = [name for name in (self._recipes if names is None else names) if name not in self._compiled]
        if not missing:
            return
        for name in tqdm(missing, "Compiling", unit="program", leave=False, disable=not self._progress):
            if crowded_with_code():
                # JAX keeps the programs of engines that are gone, for the next with equal shapes.
                for function, _ in self._recipes.values():
                    function.clear_cache()
                gc.collect()
            function, arguments = self._recipes[name]
            self._compiled[name] = compile_on(self._sharding, function, arguments())
            self.count += 1

    def close(self) -> None:
        self._compiled.clear()


def crowded_with_code() -> bool:
    """A CPU program takes about a thousand memory maps, and XLA crashes when Linux allows the process no more."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n") > int(_MOST_MAPS.read_text()) // 2
    except (OSError, ValueError):
        return False


def compile_on(sharding: NamedSharding, function: Any, arguments: tuple[Any, ...]) -> jax.stages.Compiled:
    def placed(leaf: Any) -> Any:
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) if is_shape else leaf

    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return function.lower(*jax.tree.map(placed, arguments)).compile()


def use_persistent_cache(setting: bool | str) -> None:
    """JAX's cache belongs to the whole process, so `True` yields to a folder that the user gave JAX."""
    current = jax.config.values["jax_compilation_cache_dir"]
    if setting is False or (setting is True and current):
        return
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mirjax" / "compiled"
    folder = os.path.expanduser(default if setting is True else setting)
    if folder != current:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()
