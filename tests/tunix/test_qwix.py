"""qwix cannot wrap mirjax's own models, and the error says what to use."""

import jax.numpy as jnp
import pytest
import qwix
from flax import nnx

import mirjax
from support.tunix_models import make_actor, rollout_of


@pytest.fixture
def model():
    with rollout_of(make_actor()) as rollout:
        return mirjax.load_model(rollout._folder.name, weights=rollout.llm.weights(), progress=False)


@pytest.mark.parametrize("module_path", [".*", ".*q_proj"])
@pytest.mark.parametrize("method", ["__call__", "logprobs"])
def test_wrapping_a_model_points_to_load_model(model, module_path, method):
    provider, tokens = qwix.LoraProvider(module_path=module_path, rank=4, alpha=8.0), jnp.ones((1, 4), jnp.int32)
    with pytest.raises(mirjax.InvalidArgumentError, match=r"qwix .* use mirjax.load_model\(id, lora="):
        qwix.apply_lora_to_model(model, provider, tokens, methods=(method,), rngs=nnx.Rngs(0))
    assert jnp.isfinite(model.logprobs(tokens)).all()
