"""What latent attention and shared K/V cache, and what an engine can and cannot do with such a model."""

import dataclasses

import numpy as np
import pytest

import mirjax
from mirjax.engine.build import blueprint
from mirjax.models import AttentionLayer, Decoder, Settings, read_llama
from mirjax.runtime import Placement
from mirjax.runtime.step import DeviceState
from support.checkpoints import SIZES
from support.engines import assert_idle, engine, greedy, random_prompts
from support.families import make_family
from support.oracle import assert_same_answer
from support.published import MODELS


def bytes_per_token(name):
    """In each pool, by the arrays that an engine allocates for a published model."""
    config = mirjax.EngineConfig(dtype="bfloat16", num_pages=64, max_model_len=1024)
    design = blueprint(Settings(MODELS[name]), config, Placement.default(), free=2**40)
    arrays = DeviceState.shapes(design.config, design.model, "cpu").pages
    found = [
        array.size * array.dtype.itemsize / (pool.pages * pool.page_size)
        for pool, array in zip(design.config.pools, arrays, strict=False)
    ]
    assert [pool.page_bytes / pool.page_size for pool in design.config.pools[1:]] == found[1:]
    return found


def test_a_token_takes_the_size_of_its_latent():
    assert bytes_per_token("deepseek-v2-lite") == [27 * (512 + 64) * 2]


def test_layers_that_share_k_and_v_hold_none():
    """Of E2B's 35 layers, the first 15 have K and V: 3 with a head of 512, and 12 windows with one of 256."""
    assert bytes_per_token("gemma4-e2b") == [3 * 2 * 512 * 2, 12 * 2 * 256 * 2]


@pytest.mark.redundant
def test_a_window_that_no_request_outgrows_keeps_its_own_shape_of_page(tmp_path):
    model = make_family(tmp_path, "gemma4", sliding_window=300)
    llm, (prompt,) = engine(model), random_prompts(40)
    completions = llm.generate(prompt, greedy()) + llm.generate([*prompt, 3], greedy())
    assert [pool.window for pool in llm.config.pools] == [None, 300] and completions[1].cached_tokens
    assert_same_answer(model, completions)
    assert_idle(llm)


@pytest.mark.redundant
@pytest.mark.parametrize("name", ["deepseek-v2", "gemma4"])
def test_a_running_request_survives_a_snapshot_and_a_run_is_replayed(tmp_path, name):
    model, (prompt,) = make_family(tmp_path / "model", name), random_prompts(40)
    with engine(model) as llm:
        with llm.record() as run:
            llm.submit(prompt, greedy(12))
            for _ in range(3):
                llm.step()
        run.save(tmp_path / "run")
        llm.save(tmp_path / "snapshot")
    with mirjax.LLM.restore(tmp_path / "snapshot") as restored:
        assert_same_answer(model, [handle.result() for handle in restored.handles()])
    assert mirjax.Run.load(tmp_path / "run").config.pools == llm.config.pools


@pytest.mark.redundant
@pytest.mark.parametrize(("target", "draft"), [("llama", "deepseek-v2"), ("deepseek-v2", "llama"), ("gemma4", "gpt2")])
def test_a_draft_model_may_cache_otherwise_than_its_target(tmp_path, target, draft):
    model = make_family(tmp_path / "target", target)
    with engine(model, speculation=str(make_family(tmp_path / "draft", draft))) as llm:
        assert_same_answer(model, llm.generate(random_prompts(9, 30), greedy(12)))
        assert llm.stats().drafts > 0


class Uniform:
    def init(self, spec):
        return ()

    def attend(self, state, q, k, v, context):
        return q, state


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("deepseek-v2", {"context_overflow": "slide"}, "latent attention cannot slide"),
        ("deepseek-v2", {"attention": Uniform()}, "layers cache a latent"),
        ("deepseek-v2", {"attention": "native"}, "latent_attention"),
        ("gemma4", {"attention": Uniform()}, "layers share theirs"),
        ("gpt2", {"context_overflow": "slide"}, "absolute positions cannot slide"),
    ],
)
def test_what_the_cache_cannot_do_is_refused(tmp_path, name, fields, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        engine(make_family(tmp_path, name), **fields)


@pytest.mark.parametrize(
    ("target", "draft", "message"), [("llama", "gemma4", "one shape of heads"), ("mistral", "deepseek-v2", "slides")]
)
def test_a_draft_that_cannot_follow_its_targets_pages_is_refused(tmp_path, target, draft, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        engine(make_family(tmp_path / "target", target), speculation=str(make_family(tmp_path / "draft", draft)))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"head_dim": 8}, "layer 1 has other heads"),
        ({"shares_kv": True, "window": 4}, "layer 1 shares K and V, but no"),
    ],
)
def test_layers_that_could_not_find_their_cache_are_refused(second, message):
    first = AttentionLayer(None, kv_heads=2, head_dim=12)
    config = dataclasses.replace(read_llama(Settings(SIZES)), layers=(first, dataclasses.replace(first, **second)))
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        Decoder(config, np.dtype(np.float32), scan_layers=True)
