"""`auto` checks a Pallas kernel before it trusts it. A CPU stands in for the accelerator, through the interpreter."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from mirjax_kernels import AttentionShape, choose_implementation
from mirjax_kernels.attention import selection

SHAPE = AttentionShape(2, 1, 64, 128, jnp.dtype("float32"), 4, 4)


def auto(shape=SHAPE):
    return choose_implementation("auto", shape, device=jax.devices("cpu")[0], interpret=True)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setitem(selection._PALLAS_FOR_PLATFORM, "cpu", "pallas_tpu")
    yield selection.backend("pallas_tpu")
    selection._automatic.cache_clear()
    selection._disagreement.cache_clear()


def test_a_cpu_gets_the_native_kernel_or_else_xla_with_no_warning(recwarn):
    assert auto(dataclasses.replace(SHAPE, requests=5)).name == "native"
    biased = auto(dataclasses.replace(SHAPE, relative_bias=True))
    assert biased.name == "xla" and "relative position bias" in biased.reason and not recwarn


def test_a_kernel_that_agrees_with_xla_is_chosen(kernel):
    assert auto().name == "pallas_tpu"


def test_a_shape_that_it_cannot_run_falls_back_with_the_reason(kernel):
    with pytest.warns(RuntimeWarning, match="head size 72"):
        assert auto(dataclasses.replace(SHAPE, head_dim=72)).name == "xla"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda out, pages: (out + 0.01, pages), "differs from xla's"),
        (lambda out, pages: (out, pages * 2), "writes other K and V"),
        (lambda out, pages: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_kernel_that_fails_its_check_falls_back_with_the_reason(kernel, monkeypatch, damage, reason):
    monkeypatch.setattr(kernel, "attend", lambda *args, **kw: damage(*selection.backend("xla").attend(*args, **kw)))
    with pytest.warns(RuntimeWarning, match=reason):
        choice = auto()
    assert choice.name == "xla" and reason in choice.reason


def test_a_named_kernel_raises_where_auto_would_fall_back():
    with pytest.raises(ValueError, match="pallas_tpu cannot run here: head size 72"):
        choose_implementation("pallas_tpu", dataclasses.replace(SHAPE, head_dim=72))
