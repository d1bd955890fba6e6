"""`auto` checks a Pallas kernel before it trusts it. A CPU stands in for the accelerator, through the interpreter."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from mirjax_kernels import AttentionShape, choose_implementation, selection
from mirjax_kernels.attention.selection import ATTENTION
from mirjax_kernels.grouped.selection import GROUPED_MATMUL
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.recurrent.layout import DeltaShape
from mirjax_kernels.recurrent.selection import GATED_DELTA

SHAPE = AttentionShape(2, 1, 64, 128, jnp.dtype("float32"), 4, 4)


def auto(shape=SHAPE):
    return choose_implementation("auto", shape, device=jax.devices("cpu")[0], interpret=True)


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    selection._automatic.cache_clear()
    monkeypatch.setitem(selection.PALLAS_FOR_PLATFORM, "cpu", "pallas_tpu")
    yield ATTENTION.backend("pallas_tpu")
    selection._automatic.cache_clear()


def test_a_cpu_gets_the_native_kernel_or_else_xla_with_no_warning(recwarn):
    assert auto(dataclasses.replace(SHAPE, requests=5)).name == "native"
    biased = auto(dataclasses.replace(SHAPE, relative_bias=True))
    assert biased.name == "xla" and "relative position bias" in biased.reason and not recwarn


def test_a_kernel_that_agrees_with_the_reference_is_chosen(kernel):
    assert auto().name == "pallas_tpu"


@pytest.mark.parametrize("head_dim", [80, 96])
@pytest.mark.parametrize("name", ["pallas_tpu", "pallas_gpu"])
def test_a_shape_that_it_cannot_run_falls_back_with_the_reason(kernel, monkeypatch, name, head_dim):
    monkeypatch.setitem(selection.PALLAS_FOR_PLATFORM, "cpu", name)
    with pytest.warns(RuntimeWarning, match=f"from {name} to xla: .*head size.* {head_dim}"):
        assert auto(dataclasses.replace(SHAPE, head_dim=head_dim, dtype=jnp.dtype("bfloat16"))).name == "xla"


@pytest.mark.parametrize(
    ("tanh", "chosen"),
    [
        pytest.param(jnp.tanh, "pallas_tpu", id="right", marks=pytest.mark.redundant),
        pytest.param(lambda x: x, "xla", id="left out"),
        pytest.param(lambda x: jnp.round(lax.tanh(x) * 2**15) / 2**15, "xla", id="coarse", marks=pytest.mark.redundant),
    ],
)
@pytest.mark.filterwarnings("ignore:attention falls back")
def test_the_check_covers_the_soft_cap(kernel, monkeypatch, tanh, chosen):
    monkeypatch.setattr(kernel, "attend", ATTENTION.backend("xla").attend)
    monkeypatch.setattr(jnp, "tanh", tanh)
    choice = auto(dataclasses.replace(SHAPE, soft_cap=True))
    assert choice.name == chosen and ("differs from the reference" in choice.reason) == (chosen == "xla")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda out, pages: (out + 0.01, pages), "differs from the reference"),
        (lambda out, pages: (out, pages * 2), "writes other K and V"),
        (lambda out, pages: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_kernel_that_fails_its_check_falls_back_with_the_reason(kernel, monkeypatch, damage, reason):
    monkeypatch.setattr(kernel, "attend", lambda *args, **kw: damage(*ATTENTION.backend("xla").attend(*args, **kw)))
    with pytest.warns(RuntimeWarning, match=reason):
        choice = auto()
    assert choice.name == "xla" and reason in choice.reason


def test_a_named_kernel_raises_where_auto_would_fall_back():
    with pytest.raises(ValueError, match="pallas_tpu cannot run here: head size 72"):
        choose_implementation("pallas_tpu", dataclasses.replace(SHAPE, head_dim=72))


def test_a_grouped_matmul_that_is_wrong_only_in_large_batches_is_caught(kernel, monkeypatch):
    def multiply(x, *rest, **options):
        return GROUPED_MATMUL.backend("xla").multiply(x, *rest, **options) + (len(x) > 256)

    monkeypatch.setattr(GROUPED_MATMUL.backend("pallas_tpu"), "multiply", multiply)
    shape = GroupedShape(8, 128, 128, jnp.dtype("float32"))
    with pytest.warns(RuntimeWarning, match=r"grouped_matmul falls back .* groups of \(257"):
        assert GROUPED_MATMUL.choose("auto", shape, device=jax.devices("cpu")[0], interpret=True).name == "xla"


def test_a_delta_rule_that_leaves_a_wrong_state_is_caught(kernel, monkeypatch):
    def run(*arguments, **options):
        out, state = GATED_DELTA.backend("xla").run(*arguments, **options)
        return out, state._replace(recurrent=state.recurrent * 1.01)

    monkeypatch.setattr(GATED_DELTA.backend("pallas_tpu"), "run", run)
    with pytest.warns(RuntimeWarning, match="gated_delta falls back .* recurrent state differs"):
        choice = GATED_DELTA.choose("auto", DeltaShape(1, 2, 128, 128, 4), device=jax.devices("cpu")[0], interpret=True)
    assert choice.name == "xla"
