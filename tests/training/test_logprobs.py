"""`model.logprobs` is the log-softmax of the model's logits, without ever holding those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mirjax
from support.checkpoints import make_checkpoint


@pytest.mark.slow
def test_the_values_and_the_gradient_are_those_of_the_logits(tiny):
    model, generator = mirjax.load_model(tiny, progress=False), np.random.default_rng(0)
    tokens, temperature = generator.integers(256, size=(2, 35)), np.array([[0.5], [2.0]], np.float32)
    weights = generator.normal(size=tokens.shape).astype(np.float32)

    def by_logits(model):
        logprobs = jax.nn.log_softmax(model(tokens)[:, :-1] / temperature[..., None])
        return jnp.pad(jnp.take_along_axis(logprobs, tokens[:, 1:, None], 2)[..., 0], ((0, 0), (1, 0)))

    def with_gradient(function):
        return nnx.jit(nnx.grad(lambda model: (((found := function(model)) * weights).sum(), found), has_aux=True))(
            model
        )

    ours, expected = (
        with_gradient(lambda model: model.logprobs(tokens, temperature=temperature)),
        with_gradient(by_logits),
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5 * abs(b).max()), ours, expected)


@pytest.mark.slow
def test_neither_pass_holds_tokens_by_vocabulary(tmp_path):
    vocab, shape = 30_000, (8, 256)
    model = mirjax.load_model(make_checkpoint(tmp_path, vocab_size=vocab, tokenizer=False), progress=False)
    graph, state = nnx.split(model)
    gradient = jax.jit(jax.grad(lambda state, tokens: nnx.merge(graph, state).logprobs(tokens).sum()))
    memory = gradient.lower(state, np.zeros(shape, np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * np.prod(shape) * vocab / 3


def test_negative_tokens_are_padding(tiny):
    model, rows = mirjax.load_model(tiny, progress=False), np.array([[5, 6, 7, -100, -1], [-1, -100, 5, 6, 7]])
    logprobs = jax.jit(lambda tokens: model.logprobs(tokens))
    expected = logprobs(np.array([[5, 6, 7, 8, 9]] * 2))[0, :3]
    np.testing.assert_allclose(logprobs(rows), [np.pad(expected, (0, 2)), np.pad(expected, (2, 0))], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, -1.0, np.inf, "hot", [1.0, 1.0]])
def test_a_bad_temperature_is_refused(tiny, temperature):
    with pytest.raises(mirjax.InvalidArgumentError, match="temperature must be"):
        mirjax.load_model(tiny, progress=False).logprobs([1, 2, 3], temperature=temperature)
