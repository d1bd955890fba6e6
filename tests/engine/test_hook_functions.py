"""A user's JAX functions edit and reduce activations inside the step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mirjax
from support.engines import assert_idle, engine, greedy, random_prompts, tokens_of
from support.hook_oracle import assert_as_hooked, assert_close, hooked_pass, ran
from support.marks import redundant
from support.oracle import assert_same_answer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("introspection")]
NORTH, SOUTH = np.random.default_rng(0).normal(size=(2, 48))
ENCODER = np.random.default_rng(1).normal(size=(48, 500))
EDITED, LENS, FEATURES = "layers.0.mlp_out", "layers.*.resid_post", "layers.1.attn_out"


def push(x, context, direction, start=0):
    return x + jnp.where(context.position >= start, direction, 0)


def lens(x, context):
    return x, jax.nn.log_softmax(context.logits(x))


def top_features(encoder, x, context):
    values, indices = jax.lax.top_k(jax.nn.relu(x @ encoder), 3)
    return x, {"values": values, "indices": indices}


HOOKS = {EDITED: push, LENS: lens, FEATURES: jax.tree_util.Partial(top_features, ENCODER)}


def pushed(completion, direction, start=0):
    return {EDITED: (np.arange(len(ran(completion))) >= start)[:, None] * direction}


@pytest.mark.parametrize(
    "fields", [{}, redundant({"scan_layers": False, "tensor_parallel_size": 2, "data_parallel_size": 2})], ids=str
)
def test_requests_with_their_own_arguments_and_reports_share_a_batch(tiny, on_cpus, fields):
    llm, (prompt,) = engine(tiny, hooks=HOOKS, **fields), random_prompts(7)
    params = [
        greedy(4, hook_args={EDITED: {"direction": NORTH}}, capture=[LENS, FEATURES]),
        greedy(4, hook_args={EDITED: {"direction": SOUTH, "start": 8}}),
        greedy(4, hook_args={LENS: None}, capture="layers.1.resid_post"),
        greedy(4),
    ]
    reporting, late, raw, plain = llm.generate([prompt] * 4, params)
    assert reporting.shared_steps or fields
    assert_as_hooked(tiny, late, add=pushed(late, SOUTH, 8))
    assert_as_hooked(tiny, raw)
    assert_same_answer(tiny, [plain])

    values, logprobs = hooked_pass(tiny, ran(reporting), add=pushed(reporting, NORTH))
    assert_close(reporting.activations["layers.1.resid_post"], logprobs)
    assert np.abs(reporting.activations["layers.0.resid_post"] - logprobs).max() > 0.1
    features = np.maximum(values[FEATURES] @ ENCODER, 0)
    assert reporting.activations[FEATURES]["indices"].tolist() == np.argsort(-features)[:, :3].tolist()
    assert_close(reporting.activations[FEATURES]["values"], -np.sort(-features)[:, :3])
    assert_idle(llm)


def test_only_equal_edits_share_pages_and_a_hook_that_only_reads_costs_nothing(tiny):
    llm, (prompt,) = engine(tiny, hooks=HOOKS), random_prompts(13)
    llm.generate(prompt, greedy(1))
    assert not any(getattr(name, "hooks", None) for name in llm._core.runner.programs._compiled)
    hits = [
        llm.generate(prompt, greedy(1, hook_args={EDITED: {"direction": direction}}))[0].cached_tokens
        for direction in (NORTH, SOUTH, NORTH)
    ]
    assert hits == [0, 0, 12]


@pytest.mark.redundant
def test_a_hook_with_no_arguments_also_applies_to_scores_and_can_change_a_pattern(tiny):
    def knock_out(pattern, context):
        return pattern.at[:, 2].set(0), pattern[:, 0]

    site, (prompt,) = "layers.1.attn_pattern", random_prompts(9)
    llm = engine(tiny, hooks={site: knock_out})
    (completion,) = llm.generate(prompt, greedy(5, capture=site))
    clean = hooked_pass(tiny, ran(completion))[0][site]
    _, logprobs = hooked_pass(tiny, ran(completion), add={site: -(clean * (np.arange(13) == 2)).swapaxes(0, 1)})
    wanted = logprobs[range(8, 13), completion.token_ids]
    assert_close(completion.logprobs, wanted)
    assert_close(completion.activations[site], clean[:, :, 0].T)
    assert_close(llm.score([prompt], [completion.token_ids])[0].token_logprobs, wanted)


@pytest.mark.redundant
def test_a_snapshot_carries_patches_arguments_and_reports_and_other_hooks_are_not_mixed_in(tiny, tmp_path):
    llm, (prompt,) = engine(tiny, hooks=HOOKS), random_prompts(7)
    args, patch = {EDITED: {"direction": NORTH}}, {"layers.1.resid_pre": {3: SOUTH, 12: NORTH}}
    params = [greedy(12, hook_args=args, patch=patch, capture=FEATURES), greedy(12, hook_args=args)]
    handles = [llm.submit(prompt, one) for one in params]
    for _ in range(3):
        llm.step()
    llm.save(tmp_path / "snapshot")
    wanted = [handle.result() for handle in handles]
    with pytest.raises(mirjax.InvalidArgumentError, match=r"give hooks=\.\.\."):
        mirjax.LLM.restore(tmp_path / "snapshot")
    for fields in ({}, {"page_size": 8}):
        found = [
            handle.result() for handle in mirjax.LLM.restore(tmp_path / "snapshot", hooks=HOOKS, **fields).handles()
        ]
        assert tokens_of(found) == tokens_of(wanted)
        jax.tree.map(assert_close, found[0].activations, wanted[0].activations)

    changed = HOOKS | {EDITED: lambda x, context, direction: x - direction}
    capturing, other = (
        handle.result() for handle in mirjax.LLM.restore(tmp_path / "snapshot", hooks=changed).handles()
    )
    assert "the hooks have changed" in capturing.error
    _, logprobs = hooked_pass(tiny, ran(other), add=pushed(other, -NORTH))
    assert other.logprobs[-1] == pytest.approx(logprobs[-1, other.token_ids[-1]], abs=1e-4)


@pytest.mark.redundant
def test_a_prefill_engine_applies_them_too_and_needs_the_same(tiny):
    llm, (prompt,) = engine(tiny, hooks=HOOKS), random_prompts(40)
    with pytest.raises(mirjax.PeerError, match="different hooks"):
        llm.pair(engine(tiny))
    llm.pair(prefill := engine(tiny, hooks=HOOKS))
    patch = {"layers.1.resid_pre": {3: SOUTH}}
    params = greedy(3, hook_args={EDITED: {"direction": NORTH}}, patch=patch, capture="layers.1.attn_pattern")
    (completion,) = llm.generate(prompt, params)
    assert prefill.stats().computed_tokens == 40
    assert_as_hooked(tiny, completion, patch, pushed(completion, NORTH))
    llm.close()
    prefill.close()


def test_a_mistake_in_a_hook_is_named_when_the_engine_is_built(tiny):
    for message, fields in {
        "no site 'layers.5.mlp_out'": {"hooks": {"layers.5.mlp_out": lens}},
        "both at layers.1.resid_post": {"hooks": {LENS: lens, "layers.-1.resid_post": lens}},
        r"\(x, context\) that JAX can trace": {"hooks": {EDITED: lambda x: x}},
        "return the activation, or a tuple": {"hooks": {EDITED: lambda x, context: x.sum()}},
        "grows with the number of keys": {"hooks": {"layers.0.attn_pattern": lambda x, context: (x, x[0])}},
        "takes vectors of the model's width, 48": {"hooks": {"layers.0.mlp_act": lens}},
        "vmap": {"hooks": {EDITED: lambda x, context: jax.pure_callback(np.sin, x, x)}},
        "cannot be deterministic": {"hooks": HOOKS, "deterministic": True},
        "a dict from sites": {"hooks": [lens]},
    }.items():
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            engine(tiny, **fields)


def test_wrong_arguments_fail_their_request_alone(tiny):
    args = [{"direction": NORTH[:5]}, {"speed": 1}, {"direction": NORTH * np.nan}, {"direction": NORTH}]
    params = [greedy(1, hook_args={EDITED: one}) for one in args]
    narrow, unknown, nan, good = engine(tiny, hooks=HOOKS).generate(random_prompts(*[5] * 4), params)
    assert "(x, context, direction)" in narrow.error and "speed" in unknown.error
    assert "what the hooks return" in nan.error
    assert_as_hooked(tiny, good, add=pushed(good, NORTH))
