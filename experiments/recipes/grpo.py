"""GRPO (arXiv 2402.03300) on a LoRA adapter, with no KL penalty. `docs/guides/grpo.md` describes it.

python experiments/recipes/grpo.py --output=runs/0 --config.seed=0

The engine samples a group of answers to each problem, and the trainer moves the adapter towards those that beat their
group. Both read one copy of the frozen base. The same command resumes a run that was stopped.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import grpo_task
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx
from grpo_run import History, RunFolder
from grpo_task import Problem
from jaxtyping import ArrayLike, Bool, Float, Int
from ml_collections import ConfigDict, config_flags

import mirjax

# The adapter's name in the engine.
POLICY = "policy"
Params = mirjax.SamplingParams | Sequence[mirjax.SamplingParams]


class TrainState(NamedTuple):
    """All that training changes."""

    adapter: nnx.State
    optimizer: optax.OptState


class Batch(NamedTuple):
    """A row for each sample, padded to one shape so that the update compiles once."""

    tokens: Int[ArrayLike, "rows length"]
    is_sampled: Bool[ArrayLike, "rows length"]
    sampler_logprobs: Float[ArrayLike, "rows length"]
    advantages: Float[ArrayLike, "rows 1"]


def generate(llm: mirjax.LLM, problems: Sequence[Problem], params: Params) -> list[mirjax.Completion]:
    # A cache hit can change the last bits, and a resumed run starts with an empty cache.
    llm.clear_cache()
    completions = llm.generate([problem.prompt for problem in problems], params)
    if error := next((completion.error for completion in completions if completion.error), None):
        raise RuntimeError(f"a request failed: {error}")
    return completions


def evaluate(llm: mirjax.LLM, problems: Sequence[Problem], config: ConfigDict) -> dict[str, float]:
    greedy = mirjax.SamplingParams(lora=POLICY, temperature=0, max_tokens=config.max_tokens)
    return grpo_task.metrics(problems, [completion.text for completion in generate(llm, problems, greedy)])


def roll_out(
    llm: mirjax.LLM, problems: Sequence[Problem], config: ConfigDict, step: int
) -> tuple[list[list[mirjax.Completion]], Float[np.ndarray, "prompts group"]]:
    """A group of samples for each of some problems, and their rewards. All chance comes from the seed and the step."""
    random, size = np.random.default_rng([config.seed, step]), config.group_size
    chosen = [problems[index] for index in random.integers(len(problems), size=config.prompts)]
    # `processed` gives the log-probabilities at the sampling temperature, which the importance ratio needs.
    shared = {"max_tokens": config.max_tokens, "temperature": config.temperature, "logprobs_mode": "processed"}
    seeds = random.integers(2**31, size=len(chosen))
    completions = generate(llm, chosen, [mirjax.SamplingParams(lora=POLICY, n=size, seed=s, **shared) for s in seeds])
    groups = [completions[start : start + size] for start in range(0, len(completions), size)]
    rewards = [
        [grpo_task.reward(problem, completion.text) for completion in group]
        for problem, group in zip(chosen, groups, strict=True)
    ]
    return groups, np.array(rewards)


def minibatches(
    groups: Sequence[Sequence[mirjax.Completion]], rewards: Float[np.ndarray, "prompts group"], rows: int, length: int
) -> Iterator[Batch]:
    """Leaves out each group whose rewards are all equal, since it has no gradient."""
    samples: list[tuple[mirjax.Completion, float]] = []
    for group, scores in zip(groups, rewards, strict=True):
        if scores.min() < scores.max():
            samples += zip(group, (scores - scores.mean()) / scores.std(), strict=True)
    for start in range(0, len(samples), rows):
        # Attention is causal, so the padding after a sample has no effect on it.
        tokens, is_sampled = np.zeros((rows, length), np.int32), np.zeros((rows, length), bool)
        logprobs, advantages = np.zeros((rows, length), np.float32), np.zeros((rows, 1), np.float32)
        for row, (completion, advantage) in enumerate(samples[start : start + rows]):
            sequence = completion.prompt_token_ids + completion.token_ids
            answer = slice(len(completion.prompt_token_ids), len(sequence))
            tokens[row, : len(sequence)] = sequence
            is_sampled[row, answer] = True
            logprobs[row, answer] = completion.logprobs
            advantages[row] = advantage
        yield Batch(tokens, is_sampled, logprobs, advantages)


def clipped_loss(logprobs: Float[jax.Array, "rows length"], batch: Batch, clip: float) -> tuple[jax.Array, jax.Array]:
    """PPO's clipped loss, as a mean over the sampled tokens, and the largest |ratio - 1| among them."""
    ratio = jnp.exp(jnp.where(batch.is_sampled, logprobs - batch.sampler_logprobs, 0))
    objective = jnp.minimum(ratio * batch.advantages, ratio.clip(1 - clip, 1 + clip) * batch.advantages)
    return -objective.mean(where=batch.is_sampled), jnp.abs(ratio - 1).max()


def make_update(
    model: nnx.Module, optimizer: optax.GradientTransformation, config: ConfigDict
) -> Callable[[TrainState, Batch], tuple[TrainState, jax.Array]]:
    """One jitted step of the optimiser. The base is only an input: the engine reads it too, so never donate it."""
    graph, _, base = nnx.split(model, nnx.LoRAParam, ...)

    @jax.jit
    def update(base: nnx.State, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        def loss(adapter: nnx.State) -> tuple[jax.Array, jax.Array]:
            logprobs = nnx.merge(graph, adapter, base).logprobs(batch.tokens, temperature=config.temperature)
            return clipped_loss(logprobs, batch, config.clip)

        gradients, ratio_error = jax.grad(loss, has_aux=True)(state.adapter)
        changes, optimizer_state = optimizer.update(gradients, state.optimizer, state.adapter)
        return TrainState(optax.apply_updates(state.adapter, changes), optimizer_state), ratio_error

    return functools.partial(update, base)


def train(config: ConfigDict, output: str | Path) -> History:
    """Runs the steps that `output` does not have yet, and exports the result."""
    check(config)
    folder = RunFolder(output, config.to_dict())
    training, held_out = grpo_task.split(config.held_out_pairs)

    engine = mirjax.EngineConfig(
        **config.engine,
        dtype=config.dtype,
        max_loras=1,
        max_lora_rank=config.lora.rank,
        deterministic=config.deterministic,
        progress=False,
    )
    model = mirjax.load_model(
        config.model,
        dtype=config.dtype,
        lora=mirjax.LoRA(**config.lora, seed=config.seed),
        deterministic=config.deterministic,
        config=engine if config.deterministic else None,
    )
    optimizer = optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(config.learning_rate))
    update, adapter = make_update(model, optimizer, config), nnx.state(model, nnx.LoRAParam)
    state, history = folder.restore(TrainState(adapter, optimizer.init(adapter)))

    with mirjax.LLM(config.model, engine, weights=model, share_weights=True) as llm:
        prompts = llm.tokenizer([problem.prompt for problem in training]).input_ids
        rows, length = config.groups_per_update * config.group_size, max(map(len, prompts)) + config.max_tokens
        nnx.update(model, state.adapter)
        llm.add_lora(POLICY, model)

        for step in range(len(history), config.steps + 1):
            record: dict[str, float] = {"step": step}
            if step > 0:  # Step 0 only evaluates the base model.
                groups, rewards = roll_out(llm, training, config, step)
                record |= {"reward": float(rewards.mean()), "updates": 0}
                for batch in minibatches(groups, rewards, rows, length):
                    state, ratio_error = update(state, batch)
                    # Only the first minibatch meets the very weights that sampled it.
                    record.setdefault("ratio_error", float(ratio_error))
                    record["updates"] += 1
                nnx.update(model, state.adapter)
                llm.add_lora(POLICY, model)
            if step % config.evaluate_every == 0 or step == config.steps:
                record |= evaluate(llm, held_out, config)
            history.append(record)
            folder.save(state, history)
            print("  ".join(f"{name} {value:.4g}" for name, value in record.items()), flush=True)

    folder.export(model, config.steps)
    return history


def check(config: ConfigDict) -> None:
    counts = ("steps", "prompts", "max_tokens", "groups_per_update", "evaluate_every")
    for name in (*counts, "temperature", "learning_rate", "max_grad_norm", "clip"):
        if not 0 < config[name] < math.inf:
            raise app.UsageError(f"{name} must be a finite number above 0, but is {config[name]}")
    if config.group_size < 2:
        raise app.UsageError(f"group_size must be at least 2, to compare samples, but is {config.group_size}")


def main(arguments: list[str]) -> None:
    if arguments[1:]:
        raise app.UsageError(f"{arguments[1]} is not a flag; give settings as in --config.seed=1")
    logging.set_verbosity(logging.WARNING)  # orbax logs dozens of lines for each checkpoint.
    train(flags.FLAGS.config, flags.FLAGS.output)


if __name__ == "__main__":
    config_flags.DEFINE_config_file("config", str(Path(__file__).with_name("grpo_config.py")), "The settings.")
    flags.DEFINE_string("output", None, "A new or empty folder, or that of a run to resume.", required=True)
    app.run(main)
