"""On a CPU the KV cache takes memory as it fills, and the rest of it is not offered to anything else."""

import sys
import types

import psutil
import pytest

from mirjax.runtime import host_memory
from support.engines import assert_idle, engine, greedy, random_prompts, tokens_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps the KV cache on first use")
POOL = 2**27


@pytest.fixture
def promised(monkeypatch):
    """What is subtracted from the free memory that the system reports, for the engines that a test builds."""
    total = psutil.virtual_memory().total
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=total, available=total // 2))
    monkeypatch.setattr(host_memory, "_container_limit", lambda: sys.maxsize)
    monkeypatch.setattr(host_memory, "_promises", type(host_memory._promises)())
    return lambda: total // 2 - host_memory.free_host_bytes()


def test_a_short_call_maps_little_of_the_kv_cache_and_the_rest_is_not_free(tiny, promised, tmp_path):
    with engine(tiny, num_pages=None, cache_bytes=POOL) as llm:
        llm.generate(random_prompts(20), greedy())
        llm.save(tmp_path)
        assert 0.75 * POOL < promised() < POOL
        llm.sleep()
        assert promised() == 0


def test_waking_maps_all_of_it_and_keeps_what_is_cached(tiny, promised):
    prompts = random_prompts(70)
    with engine(tiny, num_pages=None, cache_bytes=POOL) as llm:
        cold = llm.generate(prompts, greedy())
        before = psutil.Process().memory_info().rss
        llm.wake()
        assert promised() == 0 and psutil.Process().memory_info().rss - before > 0.75 * POOL
        (warm,) = llm.generate(prompts, greedy())
        assert warm.cached_tokens > 0 and tokens_of([warm]) == tokens_of(cold)
        assert_idle(llm)
