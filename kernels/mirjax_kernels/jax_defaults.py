"""The JAX settings that mirjax is written for, in place of whatever its caller has set."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# Each of these changes what is computed, or makes sound code raise. Logging and the default device stay the caller's.
_DEFAULTS: tuple[tuple[Any, Any], ...] = (
    (jax.enable_x64, False),
    (jax.default_matmul_precision, None),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.numpy_rank_promotion, "allow"),
    (jax.allow_f16_reductions, True),
    (jax.default_prng_impl, "threefry2x32"),
    (jax.threefry_partitionable, True),
    (jax.legacy_prng_key, "allow"),
    (jax.debug_key_reuse, False),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.check_tracer_leaks, False),
    (jax.disable_jit, False),
    (jax.no_tracing, False),
    (jax.no_execution, False),
    (jax.transfer_guard, "allow"),
    (jax.array_garbage_collection_guard, "allow"),
    (jax.remove_size_one_mesh_axis_from_type, False),
    (jax.auto_pcast, True),
)


@contextlib.contextmanager
def jax_defaults() -> Iterator[None]:
    """On this thread, the block has no mesh, is outside any trace, and has JAX's default settings."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(jax.set_mesh(None))
        for setting, value in _DEFAULTS:
            stack.enter_context(setting(value))
        yield
