"""Tiny models of tunix's, with random weights, and rollouts on them. Only tests/tunix/ may import this."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common
from tunix.rl.rollout.base_rollout import RolloutConfig

import mirjax
from support.checkpoints import END, VOCAB, byte_tokenizer
from support.engines import SMALL

PAD = VOCAB - 1
PROJECTIONS = ".*_proj|.*_einsum"
_SIZES = {"num_layers": 2, "embed_dim": 48, "hidden_dim": 80, "num_heads": 4, "head_dim": 16, "num_kv_heads": 2}
_LLAMA = _SIZES | {"vocab_size": VOCAB, "rope_theta": 500, "norm_eps": 1e-3}
_GEMMA = _SIZES | {
    "num_embed": VOCAB,
    "sliding_window_size": 8,
    "local_base_frequency": 50,
    "global_base_frequency": 500,
    "global_scale_factor": 2.0,
    "param_dtype": jnp.float32,
}
_BY_WIDTH = gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
FAMILIES = {
    "llama": (llama3.Llama3, llama3.ModelConfig(**_LLAMA)),
    "llama-tied": (llama3.Llama3, llama3.ModelConfig(**_LLAMA, weight_tying=True)),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig(**_LLAMA, use_tied_embedding=True)),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**_LLAMA)),
    "qwen3-moe": (qwen3.Qwen3, qwen3.ModelConfig(**_LLAMA, num_experts=4, num_experts_per_tok=2)),
    # Its sixth layer is the first with full attention.
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig(**_GEMMA | {"num_layers": 6})),
    "gemma3-fused-qkv": (
        gemma3.Gemma3,
        gemma3.ModelConfig(**_GEMMA | {"num_kv_heads": 4}, query_pre_attn_norm=_BY_WIDTH),
    ),
}


def make_actor(family="llama", seed=0):
    model_class, config = FAMILIES[family]
    return randomize(nnx.eval_shape(lambda: model_class(config, rngs=nnx.Rngs(0))), nnx.Param, seed)


def with_lora(actor, *rules, **rule):
    """The actor with qwix's adapters, which start by changing nothing."""
    rules = rules or [qwix.LoraRule(**{"module_path": PROJECTIONS, "rank": 4, "alpha": 6.0} | rule)]
    tokens = jnp.ones((1, 2), jnp.int32)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        inputs = (tokens, tokens, None, jnp.ones((1, 2, 2), bool))
        return qwix.apply_lora_to_model(actor, qwix.LoraProvider(list(rules)), *inputs, rngs=nnx.Rngs(0))


def randomize(actor, kind, seed):
    """Gives every variable of that kind new values, in place."""
    generator = np.random.default_rng(seed)
    for path, variable in nnx.to_flat_state(nnx.state(actor, kind)):
        values = generator.normal(size=variable.shape) * 0.15 + ("norm" in str(path) and path[-1] == "w")
        variable.set_value(jnp.asarray(values.astype(np.float32)))
    return actor


def make_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(PAD)
    return tokenizer


def rollout_config(**fields):
    return RolloutConfig(**{"max_tokens_to_generate": 12, "max_prompt_length": 16, "kv_cache_size": 64} | fields)


@contextlib.contextmanager
def rollout_of(actor, config=None, *, tokenizer=None, mesh=None, **fields):
    rollout = mirjax.tunix.Rollout(
        rollout_actor=actor,
        tokenizer=tokenizer or make_tokenizer(),
        mesh=mesh,
        rollout_config=config or rollout_config(),
        **SMALL | fields,
    )
    with rollout.llm:
        yield rollout


def right_padded(rows, length=12, value=PAD):
    return np.array([np.pad(row, (0, length - len(row)), constant_values=value) for row in rows])


def trainer_logps(actor, prompts, completions, temperature, pad=PAD):
    """What tunix's loss computes, and 0 for padding."""
    graph, state = nnx.split(actor)
    state = jax.tree.map(np.asarray, state)  # Wherever the actor is sharded or offloaded.
    logps = common.compute_per_token_logps(graph, state, prompts, completions, pad, END, temperature=temperature)
    return np.where(completions == pad, 0, logps)


def assert_on_policy(rollout, actor, config):
    """The log-probabilities of fresh samples, as sampled and as scored, are the trainer's."""
    output = rollout.generate(["One, two", "Hi", "A longer prompt"], config)
    prompts, completions = output.left_padded_prompt_tokens, right_padded(output.tokens, value=rollout.pad_id())
    wanted = trainer_logps(actor, prompts, completions, config.temperature, rollout.pad_id())
    np.testing.assert_allclose(rollout.get_per_token_logps(prompts, completions), wanted, atol=1e-4, rtol=0)
    compared = completions != rollout.pad_id()
    assert compared.sum() > 12
    np.testing.assert_allclose(right_padded(output.logprobs, value=0)[compared], wanted[compared], atol=1e-4, rtol=0)
