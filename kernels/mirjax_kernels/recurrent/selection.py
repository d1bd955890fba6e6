"""The back ends of `gated_delta`, and the cases on which `auto` checks one before it trusts it."""

import functools
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from mirjax_kernels.recurrent.cases import random_case
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Outputs, Spans
from mirjax_kernels.recurrent.reference import delta_reference
from mirjax_kernels.selection import Op

# The rows' lengths, the inputs' dtype and `write`, in a decode, a mixed step and a step that verifies drafts. Each has
# fresh slots, resumed ones and empty rows. A larger batch only makes the kernels' grids longer.
_CHECKED = (
    ((0, 1, 1, 1, 0, 1, 1), jnp.bfloat16, True),
    ((1, 1, 2, 19, 70, 0, 5, 1), jnp.bfloat16, True),
    ((3, 1, 4, 0), jnp.float32, False),
)
_TOLERANCE = 1e-4


class Backend(Protocol):
    """What the module of each implementation defines, beside what `Op` asks for."""

    def run(
        self,
        inputs: Inputs,
        conv_weight: Float32[Array, "taps channels"],
        state: DeltaState,
        spans: Spans,
        *,
        max_query_len: int,
        write: bool,
        interpret: bool,
    ) -> tuple[Outputs, DeltaState]:
        """`gated_delta` with its arguments checked."""


def backend(name: str) -> Backend:
    return cast(Backend, GATED_DELTA.backend(name))


def _disagreement(name: str, shape: DeltaShape, device: jax.Device, interpret: bool) -> str | None:
    """Compares the back end with the reference, on a few rows with the real heads.

    Slots of no row must keep their NaN.
    """
    for lens, dtype, write in _CHECKED:
        case = random_case(shape, lens)
        case = case._replace(x=case.x.astype(dtype))
        expected_out, advanced = delta_reference(*case)
        run = functools.partial(backend(name).run, max_query_len=max(lens), write=write, interpret=interpret)
        arguments = Inputs._make(case[:3]), case.conv_weight, case.state, Spans.of(case.batch)
        out, state = jax.jit(run, donate_argnums=2)(*jax.device_put(arguments, device))
        expected_parts: tuple[Any, ...] = expected_out, *(advanced if write else case.state)
        parts = "output", "convolution state", "recurrent state"
        for part, found, expected in zip(parts, (out, *state), expected_parts, strict=True):
            if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE, equal_nan=True):
                return f"its {part} differs from the reference on rows of {lens} tokens"
    return None


GATED_DELTA = Op("gated_delta", "mirjax_kernels.recurrent", ("xla", "pallas_tpu", "pallas_gpu"), _disagreement)
