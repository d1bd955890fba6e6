"""The back ends of `gated_delta`, and the cases on which `auto` checks one before it trusts it."""

import functools
from typing import Protocol, cast

import jax
import numpy as np
from jaxtyping import Array, Float32, Int

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent.cases import random_case
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Outputs
from mirjax_kernels.recurrent.reference import delta_reference
from mirjax_kernels.selection import Op

# The rows' lengths in a decode and in a mixed step. Each has fresh slots, resumed ones and empty rows.
_CHECKED_LENS = (0, 1, 1, 1, 0, 1, 1), (1, 1, 2, 70, 0, 5, 0, 1)
_TOLERANCE = 1e-4


class Backend(Protocol):
    """What the module of each implementation defines, beside what `Op` asks for."""

    def run(
        self,
        inputs: Inputs,
        conv_weight: Float32[Array, "taps channels"],
        state: DeltaState,
        batch: RaggedBatch,
        slots: Int[Array, " requests"],
        *,
        max_query_len: int,
        write: bool,
        in_turn: bool,
        interpret: bool,
    ) -> tuple[Outputs, DeltaState]:
        """`gated_delta` with its arguments checked, and with each row's slot in the whole pool."""


def backend(name: str) -> Backend:
    return cast(Backend, GATED_DELTA.backend(name))


def _disagreement(name: str, shape: DeltaShape, device: jax.Device, interpret: bool) -> str | None:
    """A few rows with the real heads, against the reference. Slots of no row must keep their NaN."""
    for lens in _CHECKED_LENS:
        case = random_case(shape, lens)
        options = {"max_query_len": max(lens), "write": True, "in_turn": False, "interpret": interpret}
        run = jax.jit(functools.partial(backend(name).run, **options), donate_argnums=2)
        expected_out, expected_state = delta_reference(*case)
        arguments = Inputs._make(case[:3]), *case[3:], case.batch.block_tables[:, 0]
        out, state = run(*jax.device_put(arguments, device))
        parts = "output", "convolution state", "recurrent state"
        for part, found, expected in zip(parts, (out, *state), (expected_out, *expected_state), strict=True):
            if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE, equal_nan=True):
                return f"its {part} differs from the reference on rows of {lens} tokens"
    return None


GATED_DELTA = Op("gated_delta", "mirjax_kernels.recurrent", ("xla", "pallas_tpu", "pallas_gpu"), _disagreement)
