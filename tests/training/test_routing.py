"""A completion's routed experts are transformers', wherever its tokens were computed, and the trainer replays them."""

import jax
import numpy as np
import pytest
from flax import nnx

import mirjax
from mirjax.models import GatedExperts
from mirjax.models.families import qwen3_moe
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint
from support.engines import engine, greedy, random_prompts
from support.loras import transformers_routing

pytestmark = pytest.mark.slow
ROUTED = {"return_routed_experts": True}
_QWEN = WINDOW_FAMILIES["qwen3-moe"][1] | {"use_sliding_window": False, "num_hidden_layers": 3, "mlp_only_layers": [0]}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("moe"), "Qwen3Moe", **_QWEN)


def assert_transformers_routing(folder, completions):
    for each in completions:
        expected = transformers_routing(folder, each.prompt_token_ids + each.token_ids[:-1])
        np.testing.assert_array_equal(np.sort(each.routed_experts, -1), expected)


def test_cached_offloaded_and_restored_prefixes_have_their_experts(moe, tmp_path):
    (prompt,) = random_prompts(42)
    with engine(moe, host_pages=32) as llm:
        assert llm.generate([prompt[:39]], greedy())[0].routed_experts is None
        cached = llm.generate([prompt, prompt[:30]], greedy(11, n=2, **ROUTED))
        llm.offload_cache()
        offloaded = llm.generate([prompt], greedy(**ROUTED))
        llm.submit(prompt, greedy(14, **ROUTED))
        llm.step()
        llm.save(tmp_path)
    with mirjax.LLM.restore(tmp_path, progress=False, compilation_cache=False) as llm:
        restored = [llm.handles()[0].result(), *llm.generate([prompt], greedy(**ROUTED))]
    assert all(each.cached_tokens >= 29 for each in cached + offloaded + restored)
    assert offloaded[0].cache_source == "host"
    assert_transformers_routing(moe, cached + offloaded + restored)


def test_preempted_and_stopped_requests_have_one_row_for_each_token_that_ran(moe):
    with engine(moe, host_pages=32, decode_headroom=0) as llm:
        prompts = random_prompts(*[100] * 4)
        completions = llm.generate(prompts, greedy(40, **ROUTED))
        assert sum(each.preemptions for each in completions)
        stopped = llm.generate(prompts[:1], greedy(40, stop_token_ids=completions[0].token_ids[6:7], **ROUTED))
        assert stopped[0].finish_reason == "stop"
    assert_transformers_routing(moe, completions + stopped)


def test_tokens_that_are_recomputed_on_new_weights_keep_the_experts_that_sampled_them(moe, tmp_path):
    newer = make_checkpoint(tmp_path, "Qwen3Moe", seed=1, **_QWEN)
    with engine(moe, host_pages=32) as llm:
        handle = llm.submit(random_prompts(90)[0], greedy(30, **ROUTED))
        while llm.state.requests[handle.ids[0]].output_length < 9:
            llm.step()
        llm.update_weights(newer, in_flight="recompute")
        completion = handle.result()
    tokens, (old,) = completion.prompt_token_ids + completion.token_ids[:-1], completion.recomputed_at
    expected = transformers_routing(moe, tokens)[: 89 + old], transformers_routing(newer, tokens)[89 + old :]
    np.testing.assert_array_equal(np.sort(completion.routed_experts, -1), np.concatenate(expected))


@pytest.mark.redundant
@pytest.mark.usefixtures("on_cpus")
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (WINDOW_FAMILIES["gpt-oss"], {"max_checkpoints": 0, "speculation": "ngram"}),
        (HYBRID_FAMILIES["qwen3-next"], {"tensor_parallel_size": 2, "data_parallel_size": 2}),
    ],
    ids=["window replay and drafts", "recurrent and sharded"],
)
def test_layers_that_catch_up_with_a_cached_prefix_lose_no_token(tmp_path, family, fields):
    folder, (prompt,) = make_checkpoint(tmp_path, family[0], tokenizer=False, **family[1]), random_prompts(50)
    with engine(folder, max_num_seqs=2, **fields) as llm:
        completions = [llm.generate([prompt], greedy(30, **ROUTED))[0] for _ in range(2)]
    assert completions[1].cached_tokens
    assert_transformers_routing(folder, completions)


def test_a_model_with_no_experts_refuses_the_request_alone(llm, tiny):
    bad, good = llm.generate(random_prompts(5, 5), [greedy(**ROUTED), greedy()])
    assert "needs a mixture of experts" in bad.error and good.error is None
    with pytest.raises(mirjax.InvalidArgumentError, match="no routed experts"):
        mirjax.load_model(tiny, progress=False)([1, 2], routed_experts=np.zeros((2, 2, 2), int))


@pytest.mark.redundant
def test_in_bfloat16_replay_gives_every_token_the_samplers_experts(moe):
    with engine(moe, dtype="bfloat16") as llm:
        completions = llm.generate(random_prompts(*[90] * 4), greedy(20, **ROUTED))
    tokens = np.array([each.prompt_token_ids + each.token_ids for each in completions])
    sampled = np.stack([each.routed_experts for each in completions])
    model = mirjax.load_model(moe, dtype="bfloat16", progress=False)
    routing = nnx.jit(lambda model, given: model.routed_experts(tokens, routed_experts=given)[:, :-1])
    own, replayed = (np.sort(routing(model, given), -1) for given in (np.full_like(sampled, -1), sampled))
    assert (own != np.sort(sampled, -1)).any()
    np.testing.assert_array_equal(replayed, np.sort(sampled, -1))


def test_replayed_experts_decide_the_output_and_the_router_keeps_its_gradient(moe):
    model, (tokens,) = mirjax.load_model(moe, progress=False), random_prompts(12)
    theirs = transformers_routing(moe, tokens)
    run = nnx.jit(nnx.value_and_grad(lambda model, given: model.logprobs(tokens, routed_experts=given).sum()))
    own, same, other = (run(model, given) for given in (np.full_like(theirs, -1), theirs, (theirs + 1) % 6))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), own, same)
    assert abs(other[0] - own[0]) > 0.1
    assert abs(mirjax.tensors_of(nnx.merge(nnx.graphdef(model), other[1]))["model.layers.1.mlp.gate.weight"]).max() > 0
    with pytest.raises(mirjax.InvalidArgumentError, match=r"must have the shape \(12, 2, 2\)"):
        model(tokens, routed_experts=theirs[:5])


def test_a_familys_own_choice_of_experts_is_reported_and_replayed(moe, monkeypatch):
    class Contrary(GatedExperts):
        def choose(self, logits):
            return super().choose(-logits)

    (tokens,) = random_prompts(12)
    usual, logprobs = transformers_routing(moe, tokens), nnx.jit(lambda model, **given: model.logprobs(tokens, **given))
    expected = logprobs(mirjax.load_model(moe, progress=False))
    monkeypatch.setattr(qwen3_moe, "GatedExperts", Contrary)
    model = mirjax.load_model(moe, progress=False)
    own = np.asarray(nnx.jit(lambda model: model.routed_experts(tokens))(model))
    assert own.min() >= 0 and not (own[:, 0, :, None] == usual[:, 0, None, :]).any()
    np.testing.assert_allclose(logprobs(model, routed_experts=usual), expected, atol=1e-4)
