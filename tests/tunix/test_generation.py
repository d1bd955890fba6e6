"""`generate` keeps the contract of tunix's own sampler, but for its seeds and its end token."""

from concurrent import futures

import jax
import numpy as np
import pytest
from tunix.rl.rollout.base_rollout import CacheConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import mirjax
from support.checkpoints import END, byte_tokenizer
from support.tunix_models import (
    PAD,
    assert_on_policy,
    make_actor,
    make_tokenizer,
    rollout_config,
    rollout_of,
    trainer_logps,
)

PROMPTS = ["One, two", "<s>Hi", "A longer prompt"]


@pytest.fixture(scope="module")
def actor():
    return make_actor()


@pytest.fixture
def rollout(actor):
    with rollout_of(actor) as rollout:
        yield rollout


def vanilla(actor, tokenizer):
    return VanillaRollout(actor, tokenizer, CacheConfig(64, 2, 2, 16))


def distinct(output):
    return {tuple(tokens) for tokens in output.tokens}


@pytest.mark.parametrize("prompts", [PROMPTS, ["Over sixteen tokens long"]], ids=["short", "too long"])
def test_with_no_top_p_it_gives_the_greedy_output_of_tunixs_sampler(actor, rollout, prompts):
    config = rollout_config(top_p=None, temperature=1.0, return_logprobs=True)
    ours, theirs = rollout.generate(prompts, config), vanilla(actor, make_tokenizer()).generate(prompts, config)
    assert ours.text == theirs.text
    np.testing.assert_array_equal(ours.left_padded_prompt_tokens, theirs.left_padded_prompt_tokens)
    for row, tokens in enumerate(ours.tokens):
        np.testing.assert_array_equal(tokens[tokens != END], theirs.tokens[row])
        np.testing.assert_allclose(ours.logprobs[row][tokens != END], theirs.logprobs[row], atol=1e-4)


def test_an_end_token_stays_in_the_tokens_and_not_in_the_text(actor, rollout):
    (whole,) = rollout.generate(PROMPTS[:1], rollout_config(temperature=0)).tokens
    config = rollout_config(top_p=None, eos_tokens=[END, int(whole[3])])
    ours, theirs = rollout.generate(PROMPTS[:1], config), vanilla(actor, make_tokenizer()).generate(PROMPTS[:1], config)
    assert ours.text == theirs.text
    assert ours.tokens[0].tolist() == [*theirs.tokens[0], whole[3]]


@pytest.mark.parametrize("role", ["eos_token_id", "pad_token_id"])
def test_the_tokenizers_end_token_and_pad_token_end_a_sample(actor, role):
    tokenizer, config = make_tokenizer(), rollout_config(temperature=0)
    with rollout_of(actor, tokenizer=tokenizer) as rollout:
        first = int(rollout.generate("Hi", config).tokens[0][0])
        setattr(tokenizer, role, first)
        output = rollout.generate("Hi", config)
    assert (output.text, output.tokens[0].tolist()) == ([""], [first])


@pytest.mark.parametrize(
    "sampling", [{}, {"top_k": 5}, {"top_p": 0.5}, {"top_k": 5, "temperature": 1.0}, {"top_k": -1}]
)
def test_logprobs_are_after_the_temperature_and_before_any_cut(actor, sampling):
    config = rollout_config(**{"temperature": 0.7, "return_logprobs": True, "seed": 0} | sampling)
    with rollout_of(actor, config) as rollout:
        assert_on_policy(rollout, actor, config)


@pytest.mark.parametrize("sampling", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-4}])
def test_each_sampling_option_reaches_the_engine(rollout, sampling):
    greedy = rollout.generate(PROMPTS, rollout_config(temperature=0)).text
    assert rollout.generate(PROMPTS, rollout_config(**sampling)).text == greedy
    assert rollout.generate(PROMPTS, rollout_config()).text != greedy


def test_scores_take_another_temperature_and_an_empty_completion(actor):
    prompts, completions = np.array([[PAD, 5, 6], [7, 8, 9]]), np.array([[PAD, PAD, PAD], [1, 2, PAD]])
    with rollout_of(actor, rollout_config(temperature=0.5), logps_temperature=1) as rollout:
        logps = rollout.get_per_token_logps(prompts, completions)
    np.testing.assert_allclose(logps, trainer_logps(actor, prompts, completions, 1.0), atol=1e-4)


@pytest.mark.parametrize("make_seed", [int, jax.random.key, jax.random.PRNGKey])
def test_one_seed_repeats_a_run_but_no_sample_within_it(actor, make_seed):
    def run(seed):
        with rollout_of(actor) as rollout:
            return [distinct(rollout.generate(["Hi"] * 8, rollout_config(seed=make_seed(seed)))) for _ in range(2)]

    (first, second), other = run(1), run(2)
    assert len(first | second | other[0]) == 24
    assert run(1) == [first, second]


def test_threads_that_each_send_one_string_get_different_samples(rollout):
    """As tunix's agentic learners do."""
    with futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: rollout.generate("Hi", rollout_config(seed=0)), range(8)))
    assert [len(output.tokens) for output in outputs] == [1] * 8
    assert len(set().union(*map(distinct, outputs))) == 8


def test_a_pad_token_in_a_prompt_is_hidden_as_tunix_hides_it(actor, caplog):
    """A tokenizer with no pad token pads with its end token, which chat prompts have."""
    prompts, config = ["a</s>b</s>c"], rollout_config(top_p=None, temperature=1.0, return_logprobs=True)
    with rollout_of(actor, tokenizer=byte_tokenizer()) as rollout:
        ours = rollout.generate(prompts, config)
    assert f"a prompt has the pad token {END}" in caplog.text
    wanted = trainer_logps(actor, ours.left_padded_prompt_tokens, np.array(ours.tokens), 1.0, pad=END)
    np.testing.assert_allclose(ours.logprobs, wanted, atol=1e-4)


def test_a_rollout_that_cannot_run_raises_and_the_next_works(rollout):
    with pytest.raises(mirjax.InvalidArgumentError, match=r"need 73 tokens, but the engine holds 64; raise kv_cache"):
        rollout.generate(["x" * 60], rollout_config())
    with pytest.raises(mirjax.MirjaxError, match=r"rollout 0 of 1 failed: .*vocabulary"):
        rollout.generate(["Hi"], rollout_config(eos_tokens=[10_000]))
    assert rollout.generate(["Hi"], rollout_config()).tokens[0].size
