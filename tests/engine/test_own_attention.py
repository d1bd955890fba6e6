"""An attention function of the user's own, with a state for each request."""

import dataclasses
import runpy
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import mirjax
from mirjax.kv_cache.specs import OwnSpec
from mirjax.runtime import kv_transfer
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint, make_t5_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand
from support.families import make_family
from support.judge import needs_torch
from support.oracle import assert_same_answer, sequence_logprobs
from support.snapshots import finish, in_mid_flight, results, totals

pytestmark = pytest.mark.slow
HeavyHitters = runpy.run_path(str(Path(__file__).parents[2] / "experiments/studies/heavy_hitters.py"))["HeavyHitters"]
SIZES = {"max_num_seqs": 2, "max_model_len": 96, "scan_layers": True}
POISONED = 90


@dataclasses.dataclass(frozen=True)
class Plain:
    """The model's own attention. It counts its tokens itself, so a stale state or a token run twice would show.

    A layer with a window keeps only that many keys. At position `POISONED`, the state turns to NaN.
    """

    def init(self, spec):
        empty = jnp.zeros((spec.window or spec.max_model_len, spec.kv_heads, spec.head_dim), spec.dtype)
        return {"keys": empty, "values": empty, "count": 0}

    def attend(self, state, q, k, v, context):
        count, size = state["count"], len(state["keys"])
        keys, values = state["keys"].at[count % size].set(k), state["values"].at[count % size].set(v)
        values = jnp.where(context.position == POISONED, jnp.nan, values)
        group = len(q) // len(k)
        scores = jnp.einsum("hd,khd->hk", q, keys.repeat(group, 1)) * context.scale
        scores = scores if context.soft_cap is None else context.soft_cap * jnp.tanh(scores / context.soft_cap)
        scores = jnp.where(jnp.arange(size) <= count, scores, -jnp.inf)
        scores = scores if context.sinks is None else jnp.concatenate([scores, context.sinks[:, None]], 1)
        out = jnp.einsum("hk,khd->hd", jax.nn.softmax(scores)[:, :size], values.repeat(group, 1))
        return out, {"keys": keys, "values": values, "count": count + 1}


@dataclasses.dataclass(frozen=True)
class Made:
    init: Callable = lambda spec: jnp.zeros(3)
    attend: Callable = lambda state, q, k, v, context: (q, state)


def test_its_states_go_into_a_snapshot_and_a_fork(tiny, tmp_path):
    llm = engine(tiny, **SIZES, attention=Plain())
    in_mid_flight(llm)
    llm.save(tmp_path / "snapshot")
    with pytest.raises(mirjax.InvalidArgumentError, match="the attention Plain"):
        mirjax.LLM.restore(tmp_path / "snapshot")
    copies = llm.fork(), mirjax.LLM.restore(tmp_path / "snapshot", attention=Plain())
    with llm.record() as run:
        expected = results(finish(llm))
    assert all(results(finish(copy)) == expected and totals(copy) == totals(llm) for copy in copies)
    run.save(tmp_path / "run")
    assert [*mirjax.replay(tmp_path / "run")][-1].state.counters == llm.state.counters


def test_plain_attention_chunked_batched_and_in_used_slots(tiny):
    llm = engine(tiny, **SIZES, attention=Plain())
    completions, plans = run_by_hand(llm, random_prompts(5, 75, 1, 11, 1), greedy(10))
    assert any(span.start and span.length > 16 for plan in plans for span in plan.spans)
    assert any(len({span.state.decoding for span in plan.spans}) == 2 for plan in plans)
    assert_same_answer(tiny, completions)
    assert_idle(llm)


def test_a_preempted_request_starts_again(tiny):
    llm, prompts = engine(tiny, **SIZES, attention=Plain(), policy="priority", starvation_limit=4), [[1], [2, 3], [4]]
    ranked = [mirjax.Prompt(token_ids=own, priority=rank) for own, rank in zip(prompts, (1, 0, 0), strict=True)]
    completions, plans = run_by_hand(llm, ranked, greedy(30))
    again = [span for plan in plans for span in plan.spans if span.state.history.preemptions]
    assert llm.stats().preemptions and again[0].start == 0 and again[0].length > 4
    assert_same_answer(tiny, completions)
    assert_idle(llm)


def test_nothing_is_reused_and_only_the_states_take_memory(tiny):
    llm, (tokens,) = engine(tiny, **SIZES, attention=Plain(), host_pages=8), random_prompts(21)
    config, prompt = llm.config, mirjax.Prompt(token_ids=tokens, context_key="a")
    first, handle = llm.generate(prompt, greedy())[0], llm.submit(prompt, greedy())
    llm.step()
    state_bytes = 2 * (2 * 96 * 2 * 12 * 4 + 4)
    assert (llm.stats().state_slots_in_use, llm.stats().bytes_in_use) == (1, state_bytes)
    assert sum(each.nbytes for each in jax.tree.leaves(llm._core.runner.allocate().pages)) == 2 * state_bytes
    assert handle.result().token_ids == first.token_ids and llm.stats().cached_tokens == 0
    assert (config.enable_prefix_caching, config.enable_conversations, config.host_pages) == (False, False, 0)
    assert config.attention == Plain() and config.state_slots == 2 and "Plain()" in repr(llm)


def test_a_state_of_nan_fails_its_request_alone_and_its_slot_serves_again(tiny):
    llm, (bad, good, *later) = engine(tiny, **SIZES, attention=Plain()), random_prompts(POISONED - 2, 9, 1, 7)
    beside, failed = llm.generate([good, bad], [greedy(30), greedy(6)])
    assert failed.error_code == mirjax.ErrorCode.NOT_FINITE
    assert np.isnan(llm._core.runner.allocate().pages[0][0][2]).any()
    assert_same_answer(tiny, [beside, *llm.generate(later, greedy())])


@pytest.mark.usefixtures("on_cpus")
@pytest.mark.redundant
def test_windows_and_sinks_with_the_heads_split_over_two_replicas(tmp_path):
    family, settings = WINDOW_FAMILIES["gpt-oss"]
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    split = {"max_num_seqs": 1, "tensor_parallel_size": 2, "data_parallel_size": 2}
    llm = engine(model, **SIZES | split, attention=Plain())
    assert_same_answer(model, llm.generate(random_prompts(43, 5, 18), greedy(10)))
    assert all(llm.stats(replica).computed_tokens for replica in range(2))


@pytest.mark.redundant
@pytest.mark.parametrize("name", ["gemma2", "gemma4-moe"])
def test_it_is_given_a_soft_cap_and_each_layers_shape_of_heads(tmp_path, name):
    model = make_family(tmp_path, name)
    assert_same_answer(model, engine(model, **SIZES, attention=Plain()).generate(random_prompts(43, 5), greedy(10)))


@needs_torch
def evicting_logprobs(model, tokens, recent, heavy):
    """transformers, with an attention that keeps a dict for each key head, from positions to their total weights."""
    import torch

    def attention(module, query, key, value, mask, scaling, **_):
        out, group = torch.zeros_like(query), query.shape[1] // key.shape[1]
        for head in range(key.shape[1]):
            kept, own = {}, slice(head * group, (head + 1) * group)
            for now in range(len(tokens)):
                if len(kept) == recent + heavy:
                    del kept[min((old for old in kept if now - old >= recent), key=kept.get)]
                kept[now] = 0
                weights = (query[0, own, now] @ key[0, head, list(kept)].T * scaling).softmax(-1)
                out[0, own, now] = weights @ value[0, head, list(kept)]
                kept = {old: kept[old] + more for old, more in zip(kept, weights.sum(0).tolist(), strict=True)}
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("evicting", attention)
    judge = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="evicting")
    with torch.no_grad():
        return judge(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def test_the_study_evicts_by_its_rule_and_is_full_attention_within_its_budget(tiny):
    llm, (tokens,) = engine(tiny, **SIZES, attention=HeavyHitters(recent=8, heavy=8)), random_prompts(80)
    (score,), picked = llm.score([tokens[:1]], [tokens[1:]]), (np.arange(79), tokens[1:])
    full, window = sequence_logprobs(tiny, tokens)[picked], evicting_logprobs(tiny, tokens, 16, 0)[picked]
    np.testing.assert_allclose(score.token_logprobs, evicting_logprobs(tiny, tokens, 8, 8)[picked], atol=1e-4, rtol=0)
    np.testing.assert_allclose(score.token_logprobs[:16], full[:16], atol=1e-4, rtol=0)
    assert min(abs(score.token_logprobs - other).max() for other in (full, window)) > 0.1


def test_each_layer_is_told_its_place_in_the_model_and_keeps_bfloat16_as_it_is(tmp_path):
    family, settings = WINDOW_FAMILIES["gemma3"]
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings)

    def attend(state, q, k, v, context):
        return q, state + (context.layer + 0.5 * (context.window is None)).astype(q.dtype)

    own = Made(lambda spec: jnp.ones((), spec.dtype), attend)
    llm = engine(model, **SIZES, attention=own, dtype="bfloat16", state_slots=1)
    llm.generate(random_prompts(40), greedy(1))
    (full,), (windows,) = llm._core.runner.allocate().pages[0]
    assert windows.view(jnp.bfloat16).tolist() == [[1, 41]] and full.view(jnp.bfloat16).tolist() == [[101]]


def test_a_step_copies_no_pool_even_if_the_output_reads_the_old_state(tiny):
    own = Made(lambda spec: jnp.zeros((2048, spec.head_dim)), lambda s, q, k, v, c: (q + s[:4], s + k[0]))
    llm = engine(tiny, **SIZES | {"max_num_seqs": 64}, attention=own)
    runner, pool = llm._core.runner, llm.config.pools[0]
    prefill = next(bucket for bucket in runner._buckets if not bucket.decode)
    for bucket in (runner._buckets[0], prefill):
        assert runner.programs[bucket].memory_analysis().temp_size_in_bytes < pool.pages * pool.page_bytes / 8


def test_engines_with_other_settings_exchange_no_states(tiny):
    one, same, other = (engine(tiny, attention=HeavyHitters(n, 8 - n))._core.runner.parts for n in (2, 2, 4))
    assert kv_transfer.layout(one) == kv_transfer.layout(same) != kv_transfer.layout(other)


def test_cache_bytes_decides_how_many_requests_run(tiny):
    sizes = {"attention": Made(), "num_pages": None}
    assert [engine(tiny, **sizes, cache_bytes=n).config.state_slots for n in (24, 80, 10**6)] == [1, 3, 4]
    with pytest.raises(mirjax.InvalidArgumentError, match="states take 24 for each of 1 requests"):
        engine(tiny, **sizes, cache_bytes=23)


def on_the_host(state, q, k, v, context):
    return jax.pure_callback(np.copy, q, q), state


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attention": Plain}, "hashable instance"),
        ({"attention": jax.nn.softmax}, "init and attend"),
        ({"attention": HeavyHitters([], 1)}, "hashable instance"),
        ({"attention": Made(init=lambda spec: spec.width)}, r"init\(spec\).*AttributeError"),
        ({"attention": Made(init=lambda spec: "empty")}, "a pytree of arrays"),
        ({"attention": Made(init=lambda spec: jax.random.key(0))}, "key_data"),
        ({"attention": Made(attend=lambda s, q, k, v, c: (q if c.position else -q, s))}, "can trace.*Tracer"),
        ({"attention": Made(attend=on_the_host)}, "under vmap"),
        ({"attention": Made(attend=lambda s, q, k, v, c: q)}, r"return \(out, state\)"),
        ({"attention": Made(attend=lambda s, q, k, v, c: (v, s))}, r"shape \[4, 12\].*float32\[2, 12\]"),
        ({"attention": Made(attend=lambda s, q, k, v, c: (q, [s]))}, "keep the state"),
        ({"attention": Made(attend=lambda s, q, k, v, c: (q, s[1:]))}, r"float32\[3\].*float32\[2\]"),
        ({"attention": Made(attend=lambda s, q, k, v, c: (q, s > 0))}, r"float32\[3\].*bool\[3\]"),
        ({"speculation": "ngram"}, "draft is rejected"),
        ({"context_overflow": "slide"}, "cannot slide"),
        ({"deterministic": True}, "last bits"),
    ],
)
def test_mistakes_are_named_when_the_engine_is_built(tiny, fields, cause):
    with pytest.raises(mirjax.InvalidArgumentError, match=cause):
        engine(tiny, **{"attention": Made()} | fields)


def make_hybrid_checkpoint(folder):
    family, settings = HYBRID_FAMILIES["qwen3.5"]
    return make_checkpoint(folder, family, tokenizer=False, **settings)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(make_hybrid_checkpoint, "recurrent layers"), (make_t5_checkpoint, "T5 has"), (make_bert_checkpoint, "Bert has")],
)
def test_other_kinds_of_model_are_refused(tmp_path, make, cause):
    with pytest.raises(mirjax.InvalidArgumentError, match=cause):
        engine(make(tmp_path), attention=Made())


def test_attentions_that_differ_in_any_setting_have_different_names():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Decay:
        rates: object

    settings = (0.9,), (0.1,), {"a": 0.9}, np.ones(2), np.zeros(2), np.sum, np.mean, Decay(1), Decay(2)
    names = [OwnSpec(Decay(each), ()).name for each in settings]
    assert len(set(names)) == len(names) and names[0] == OwnSpec(Decay((0.9,)), ()).name
    assert names[0].startswith("Decay ")
