"""Hidden states, steering and a logits processor, all from a user's own script."""

import jax.numpy as jnp
import numpy as np
import pytest

import mirjax
from mirjax import ErrorCode
from support.checkpoints import WINDOW_FAMILIES, make_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand, tokens_of
from support.oracle import assert_same_answer, dense_logprobs, steered_pass

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("introspection")]
SIZES = {"num_pages": 20, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
NORTH, SOUTH = np.random.default_rng(0).normal(size=(2, 48))


def ran(completion):
    return completion.prompt_token_ids + completion.token_ids[:-1]


def assert_states(model, completion, layers):
    wanted, _ = steered_pass(model, ran(completion), {})
    assert list(completion.hidden_states) == layers
    for layer, states in completion.hidden_states.items():
        np.testing.assert_allclose(states, wanted[layer], atol=1e-4, rtol=0)


def assert_steered(model, completion, steering):
    _, logprobs = steered_pass(model, ran(completion), steering)
    picked = logprobs[len(completion.prompt_token_ids) - 1 :][range(len(completion.token_ids)), completion.token_ids]
    np.testing.assert_allclose(completion.logprobs, picked, atol=1e-4, rtol=0)


def test_hidden_states_are_transformers_for_every_token_though_cached_chunked_and_preempted(tiny):
    llm, prompts = engine(tiny, **SIZES), random_prompts(5, 41)
    llm.generate(prompts[1], greedy(1))
    first, second = llm.generate(prompts, [greedy(30, hidden_states=True), greedy(30, hidden_states=[-1, 1])])
    assert second.preemptions and not second.cached_tokens
    assert_states(tiny, first, [0, 1, 2])
    assert_states(tiny, second, [-1, 1])
    assert_idle(llm)


@pytest.mark.redundant
def test_layers_are_counted_through_a_scanned_stack_with_windows_on_split_devices(tmp_path, on_cpus):
    name, settings = WINDOW_FAMILIES["gpt-oss"]
    model = make_checkpoint(tmp_path, name, tokenizer=False, **settings, num_hidden_layers=4)
    llm = engine(model, max_num_seqs=1, scan_layers=True, tensor_parallel_size=2, data_parallel_size=2)
    params = [greedy(3, hidden_states=[3, 4]), greedy(3, steering={3: np.ones(64)})]
    recorded, steered = llm.generate(random_prompts(20, 20), params)
    assert_states(model, recorded, [3, 4])
    assert_steered(model, steered, {3: np.ones(64)})


def test_each_request_has_its_own_steering_and_shares_pages_only_with_its_like(tiny):
    llm, (prompt,) = engine(tiny, **SIZES), random_prompts(13)
    choices = [{1: NORTH}, {}, {1: SOUTH}, {0: NORTH, 2: SOUTH}, {1: NORTH}]
    completions = llm.generate([prompt] * 5, [greedy(6, steering=each) for each in choices])
    assert [each.cached_tokens for each in completions] == [0, 0, 0, 0, 12]
    assert len({tuple(tokens) for tokens in tokens_of(completions)}) == 4
    for completion, steering in zip(completions, choices, strict=True):
        assert_steered(tiny, completion, steering)


def test_they_are_free_when_off_and_new_layers_or_vectors_compile_nothing(tiny):
    llm, prompts = engine(tiny, **SIZES), random_prompts(9, 13)
    _, plans = run_by_hand(llm, prompts, greedy())
    assert not any(any(getattr(name, "probes", ())) for name in llm._core.runner.programs._compiled)
    assert plans[1].trips == 4
    llm.warmup(greedy(steering={1: NORTH}))
    before = llm.stats().compilations
    llm.generate(prompts, [greedy(steering={2: SOUTH}), greedy()])
    assert llm.stats().compilations == before


def test_a_layer_or_vector_that_the_model_lacks_fails_its_request_alone(tiny, llm):
    params = [greedy(hidden_states=[3]), greedy(steering={1: [1.0]}), greedy()]
    deep, narrow, good = llm.generate(random_prompts(5, 5, 5), params)
    assert "no layer 3" in deep.error and "width, 48" in narrow.error
    assert deep.error_code == narrow.error_code == ErrorCode.INVALID_PARAMS
    assert_same_answer(tiny, [good])
    for fields in (
        {"steering": NORTH},
        {"steering": {1: [np.nan]}},
        {"hidden_states": "all"},
        {"processor_args": [1] * 5},
    ):
        with pytest.raises(mirjax.InvalidArgumentError, match=next(iter(fields))):
            greedy(**fields)


def never_repeat(logits, context):
    """Bans all that the request has seen, divides by its first argument, and so gives NaN for 0."""
    seen = jnp.where(jnp.arange(len(context.tokens)) < context.length, context.tokens, len(logits))
    return logits.at[seen].set(-jnp.inf, mode="drop") * (context.args[0] / context.args[0])


def test_a_logits_processor_sees_each_requests_history_and_arguments(tiny):
    llm, prompts = engine(tiny, **SIZES, logits_processor=never_repeat), random_prompts(5, 41, 9)
    params = [greedy(30, processor_args=1), greedy(30, processor_args=[2], min_tokens=1), greedy()]
    *completions, broken = llm.generate(prompts, params)
    assert completions[1].preemptions and "logits_processor" in broken.error
    for completion in completions:
        logprobs, seen = dense_logprobs(tiny, completion), list(completion.prompt_token_ids)
        assert completion.token_ids != logprobs.argmax(-1).tolist()
        for row, token in zip(logprobs, completion.token_ids, strict=True):
            assert token == np.where(np.isin(np.arange(len(row)), seen), -np.inf, row).argmax()
            seen.append(token)
    assert_same_answer(tiny, completions, greedy=False)


def test_a_processor_that_cannot_be_traced_is_refused_when_the_engine_is_built(tiny):
    for processor, message in ((lambda logits, _: logits[:1], "300 logits"), (lambda logits: logits, "JAX can trace")):
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            engine(tiny, logits_processor=processor)
