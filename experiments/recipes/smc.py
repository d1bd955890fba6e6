"""Sequential Monte Carlo on forks: samples texts from `p(text) * exp(reward(text))` (arXiv 2306.03081).

Each particle grows by a few tokens, and is weighted by what that added to its reward. The particles are then resampled:
each is forked as many times as it was drawn. The forks share their parents' KV cache, so no text is computed twice.
"""

from collections.abc import Callable

import numpy as np
from absl import app, flags

import mirjax


def smc(
    llm: mirjax.LLM,
    prompt: str | list[int],
    reward: Callable[[mirjax.Completion], float],
    *,
    particles: int,
    max_tokens: int,
    every: int,
    seed: int = 0,
) -> tuple[list[mirjax.Completion], np.ndarray]:
    """The last particles and their weights, which sum to 1. It resamples after `every` so many tokens."""
    generator = np.random.default_rng(seed)

    def until(length: int) -> mirjax.SamplingParams:
        return mirjax.SamplingParams(max_tokens=min(length, max_tokens), seed=generator.integers(2**63))

    handles, rewards = [llm.submit(prompt, until(every)) for _ in range(particles)], np.zeros(particles)
    for length in range(every, max_tokens + every, every):
        completions = [handle.result() for handle in handles]
        if error := next((completion.error for completion in completions if completion.error), None):
            raise RuntimeError(error)
        earlier, rewards = rewards, np.array([reward(completion) for completion in completions])
        weights = np.exp((gains := rewards - earlier) - gains.max())
        weights /= weights.sum()
        if length < max_tokens:
            counts = generator.multinomial(particles, weights)
            drawn = [(handle, count) for handle, count in zip(handles, counts, strict=True) if count]
            # A particle that has ended gives forks that end at once.
            handles = [child for handle, count in drawn for child in handle.fork(count, params=until(length + every))]
            rewards = rewards.repeat(counts)
    return completions, weights


def main(_: list[str]) -> None:
    def reward(completion: mirjax.Completion) -> float:
        return -FLAGS.strength * completion.text.lower().count(FLAGS.avoid)

    with mirjax.LLM(FLAGS.model) as llm:
        options = {"particles": FLAGS.particles, "max_tokens": FLAGS.max_tokens, "seed": FLAGS.seed}
        for name, every in (("With no resampling", FLAGS.max_tokens), ("With resampling", FLAGS.every)):
            completions, weights = smc(llm, FLAGS.prompt, reward, every=every, **options)
            best = completions[weights.argmax()]
            print(f"{name}, the mean reward is {weights @ list(map(reward, completions)):.1f}: {best.text!r}")


if __name__ == "__main__":
    FLAGS = flags.FLAGS
    flags.DEFINE_string("model", "openai-community/gpt2", "A hub id or a folder.")
    flags.DEFINE_string("prompt", "It was a dark and stormy night, and", "The text to continue.")
    flags.DEFINE_string("avoid", "e", "The reward falls each time that the text has this.")
    flags.DEFINE_float("strength", 3.0, "By how much.")
    flags.DEFINE_integer("particles", 32, "The texts that grow side by side.")
    flags.DEFINE_integer("max_tokens", 24, "The length of each.")
    flags.DEFINE_integer("every", 2, "The tokens between two resamplings.")
    flags.DEFINE_integer("seed", 0, "Makes the run repeatable.")
    app.run(main)
