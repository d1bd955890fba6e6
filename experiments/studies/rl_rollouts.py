"""Reinforcement learning in one process: the engine samples, a trainer learns, and the engine takes its weights.

Each sample is judged against the others of its prompt, as in GRPO (arXiv 2402.03300). With one update for each batch
of samples, nothing needs clipping. Replace `reward` and `PROMPTS` with your own task.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
STEPS = flags.DEFINE_integer("steps", 10, "Updates.", lower_bound=1)
GROUP = flags.DEFINE_integer("group", 8, "Samples for each prompt.", lower_bound=2)
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 16, "Tokens in a sample.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-5, "Adam's.")
OUTPUT = flags.DEFINE_string("output", None, "A new folder for the trained model.")
PROMPTS = ("The answer is", "It happened in")


def reward(completion: mirjax.Completion) -> float:
    """The share of digits in its text."""
    return sum(map(str.isdigit, completion.text)) / max(len(completion.text), 1)


def batch_of(completions: Sequence[mirjax.Completion], max_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, padded to one length for every step, and which of them were sampled."""
    length = max(len(completion.prompt_token_ids) for completion in completions) + max_tokens
    tokens, sampled = np.zeros((len(completions), length), np.int32), np.zeros((len(completions), length), bool)
    for row, completion in enumerate(completions):
        whole = completion.prompt_token_ids + completion.token_ids
        tokens[row, : len(whole)] = whole
        sampled[row, len(completion.prompt_token_ids) : len(whole)] = True
    return tokens, sampled


def token_logprobs(model: nnx.Module, tokens: jax.Array) -> jax.Array:
    """The log-probability of each token but the first. Attention is causal, so padding has no effect."""
    return -optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])


@nnx.jit(donate_argnames=("model", "optimizer"))
def update(
    model: nnx.Module, optimizer: nnx.Optimizer, tokens: jax.Array, sampled: jax.Array, advantages: jax.Array
) -> None:
    def loss(model: nnx.Module) -> jax.Array:
        return -jnp.mean(advantages[:, None] * token_logprobs(model, tokens), where=sampled[:, 1:])

    optimizer.update(model, nnx.grad(loss)(model))


def train(
    llm: mirjax.LLM, model: nnx.Module, *, steps: int, group: int, max_tokens: int, learning_rate: float
) -> Iterator[float]:
    """Yields each step's mean reward."""
    optimizer = nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.Param)
    for _ in range(steps):
        completions = llm.generate(list(PROMPTS), mirjax.SamplingParams(n=group, max_tokens=max_tokens, temperature=1))
        rewards = np.reshape([reward(completion) for completion in completions], (len(PROMPTS), group))
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
        llm.sleep()
        update(model, optimizer, *batch_of(completions, max_tokens), advantages.ravel())
        llm.update_weights(model)
        llm.wake()
        yield float(rewards.mean())


def main(_: list[str]) -> None:
    model = mirjax.load_model(MODEL.value)
    # By default the caches would take the memory that the optimizer needs.
    with mirjax.LLM(MODEL.value, seed=0, max_model_len=512, cache_bytes=2**29) as llm:
        sizes = {"steps": STEPS.value, "group": GROUP.value, "max_tokens": MAX_TOKENS.value}
        for step, mean in enumerate(train(llm, model, learning_rate=LEARNING_RATE.value, **sizes)):
            print(f"step {step:3}  reward {mean:.3f}", flush=True)
    if OUTPUT.value:
        mirjax.convert(MODEL.value, OUTPUT.value, weights=model)


if __name__ == "__main__":
    app.run(main)
