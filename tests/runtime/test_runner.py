import types

import numpy as np
import pytest

from mirjax import scheduler
from mirjax.kv_cache.page_pool import Move
from mirjax.runtime import Placement
from mirjax.scheduler import Plan, Spans
from mirjax.types.request import Request, frozen_ints
from support.engines import engine, greedy, random_prompts


@pytest.mark.parametrize("page", [128, -1])
def test_a_table_entry_past_the_pool_is_an_error_on_the_host(llm, page):
    state, _ = scheduler.submit(llm.config, llm.state, Request(0, frozen_ints([1, 2]), greedy()))
    (span,) = scheduler.schedule(llm.config, state, 0)[1].spans
    bad = span._replace(state=span.state._replace(table=span.state.table._replace(pages=frozen_ints([page]))))
    for plan in (Plan(Spans.of([bad])), Plan(moves=(Move(0, page),))):
        with pytest.raises(IndexError, match="outside the pool"):
            llm._core.runner.run([plan])


def test_moves_read_every_source_before_they_write(tiny):
    llm = engine(tiny, num_pages=20, host_pages=20)
    llm.generate(random_prompts(80), greedy(1))
    runner = llm._core.runner
    (host,) = runner.movers[0]._host[0, 0]

    def contents():
        pages = np.array(runner.allocate().pages[0])
        return np.concatenate([pages.reshape(2, 20, *pages.shape[1:]).swapaxes(0, 1), host])

    runner.run([Plan(moves=tuple(Move(page, 20 + page) for page in range(20)))])
    host += 1
    before, order = contents(), np.random.default_rng(0).permutation(40)
    assert len({page.tobytes() for page in before}) == 40
    runner.run([Plan(moves=tuple(Move(source, target) for target, source in enumerate(order.tolist())))])
    np.testing.assert_array_equal(contents(), before[order])


@pytest.mark.parametrize(
    ("platform", "capability", "stored", "float32_bytes", "dtype"),
    [
        ("cpu", None, "bfloat16", 10, "float32"),
        ("cpu", None, "bfloat16", 1600, "bfloat16"),
        ("tpu", None, "float16", 10, "bfloat16"),
        ("gpu", "7.5", "bfloat16", 10, "float16"),
        ("gpu", "9.0", "float32", 10, "bfloat16"),
        ("gpu", "10.0", "bfloat16", 10, "bfloat16"),
        ("gpu", "9.0", "float16", 10, "float16"),
    ],
)
def test_the_default_dtype_suits_the_device_and_the_model(platform, capability, stored, float32_bytes, dtype):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert Placement((device,)).default_dtype(stored, float32_bytes, 1000) == dtype


@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float32"), ("9.0", "bfloat16")])
def test_a_model_that_overflows_float16_never_gets_it_by_default(capability, dtype):
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    assert Placement((device,)).default_dtype("float16", 10, 1000, overflows_float16=True) == dtype


def test_a_cpus_default_pool_is_modest_and_does_not_follow_small_changes_in_free_memory():
    cpu, gib = Placement((types.SimpleNamespace(platform="cpu"),)), 2**30
    assert [cpu.pool_bytes(spare, 9 * gib) for spare in (5 * gib, 5 * gib + 10**7, 99 * gib)] == [
        2 * gib,
        2 * gib,
        4 * gib,
    ]
    assert cpu.pool_bytes(99 * gib, 1000) == gib
