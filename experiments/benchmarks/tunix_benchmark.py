"""Times groups of rollouts on `mirjax.tunix.Rollout` against tunix's own sampler, with the same actor in float32.

It needs the environment that `make test-tunix` builds:

PYTHONPATH=.:kernels ~/.cache/mirjax/tunix-venv/bin/python experiments/benchmarks/tunix_benchmark.py

Each sample ends where the model ends it. The two sides draw different samples, so they are compared by the tokens that
they generate in a second. tunix's cache and padding are no larger than the workload needs. Before each of its runs the
engine loads the weights again, as after a training step, which also empties its prefix cache. That is timed apart.
"""

import dataclasses
import functools
import time
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import transformers
from absl import app, flags
from flax import nnx
from timing import summary, take_turns, usable_cores
from tunix.models.llama3 import model as llama3
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.rollout.base_rollout import BaseRollout, CacheConfig, RolloutConfig, RolloutOutput
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama chat model: a hub id or a folder.")
GROUPS = flags.DEFINE_integer("groups", 2, "The questions in a batch.", 1, 8)
GROUP_SIZE = flags.DEFINE_integer("group_size", 8, "The samples of each question.", 1)
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 256, "The most tokens in a sample.", 1)
REPEATS = flags.DEFINE_integer("repeats", 3, "The timed rounds, after one that compiles.", 1)
SECONDS = flags.DEFINE_float("seconds", 110, "After two timed rounds, no other starts if it would end later than this.")
QUESTIONS = (
    "A crate holds 12 melons. How many melons are in 7 crates?",
    "Mina has 45 stamps and gives 18 to her brother. How many does she have left?",
    "A bus travels 150 km in 3 hours. What is its average speed?",
    "Five friends share a bill of 85 dollars equally. How much does each pay?",
    "A garden is 9 metres long and 4 metres wide. What is its area?",
    "A coat costs 80 dollars, and is reduced by a quarter. What does it cost now?",
    "Omar reads 14 pages a day. How many days does he need for 98 pages?",
    "A tank holds 60 litres and is one third full. How many more litres fill it?",
)
OURS, THEIRS = "mirjax", "tunix's sampler"


def load_actor(folder: str) -> llama3.Llama3:
    stated = transformers.AutoConfig.from_pretrained(folder)
    theta = stated.rope_parameters["rope_theta"]
    # tunix's Llama ignores the config's value, and the model would write nonsense of another length.
    llama3.apply_rope = functools.partial(llama3.apply_rope, rope_theta=theta)
    config = llama3.ModelConfig(
        num_layers=stated.num_hidden_layers,
        vocab_size=stated.vocab_size,
        embed_dim=stated.hidden_size,
        hidden_dim=stated.intermediate_size,
        num_heads=stated.num_attention_heads,
        head_dim=stated.head_dim,
        num_kv_heads=stated.num_key_value_heads,
        rope_theta=theta,
        norm_eps=stated.rms_norm_eps,
        weight_tying=stated.tie_word_embeddings,
    )
    return create_model_from_safe_tensors(folder, config, dtype=jnp.float32)


def largest_difference(engine: BaseRollout, theirs: RolloutOutput) -> float:
    """Between the log-probabilities of tunix's samples, and the engine's for the same tokens."""
    tokens = np.full((len(theirs.tokens), MAX_TOKENS.value), engine.pad_id())
    wanted = np.zeros(tokens.shape)
    for row, (sample, logprobs) in enumerate(zip(theirs.tokens, theirs.logprobs, strict=True)):
        tokens[row, : len(sample)], wanted[row, : len(sample)] = sample, logprobs
    before_padding = np.cumprod(tokens != engine.pad_id(), axis=1)
    return np.abs(
        (engine.get_per_token_logps(theirs.left_padded_prompt_tokens, tokens) - wanted) * before_padding
    ).max()


def main(_: list[str]) -> None:
    folder = MODEL.value
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(folder, allow_patterns=["model*.safetensors", "*.json", "*.jinja"])
    actor, tokenizer = load_actor(folder), transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.pad_token in (None, tokenizer.eos_token):
        tokenizer.pad_token = tokenizer.unk_token  # tunix would hide the end of each turn in the prompts.
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS[: GROUPS.value]]
    questions = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    prompts = [question for question in questions for _ in range(GROUP_SIZE.value)]
    prompt_length = 1 + max(len(tokenizer.encode(question)) for question in questions)  # tunix may add a BOS token.
    length, shape = prompt_length + MAX_TOKENS.value, actor.config
    config = RolloutConfig(
        max_tokens_to_generate=MAX_TOKENS.value,
        max_prompt_length=prompt_length,
        kv_cache_size=length,
        return_logprobs=True,
    )
    engine = mirjax.tunix.Rollout(rollout_actor=actor, tokenizer=tokenizer, mesh=None, rollout_config=config)
    cache = CacheConfig(length, shape.num_layers, shape.num_kv_heads, shape.head_dim)
    sides = {OURS: engine, THEIRS: VanillaRollout(actor, tokenizer, cache)}
    outputs: dict[str, list[RolloutOutput]] = {name: [] for name in sides}
    sync_s = []

    def run(name: str) -> None:
        outputs[name].append(sides[name].generate(prompts, dataclasses.replace(config, seed=len(outputs[name]))))

    def sync(name: str) -> None:
        if name == OURS:
            started = time.perf_counter()
            engine.update_params(nnx.state(actor, nnx.Param), (nnx.Param,))
            sync_s.append(time.perf_counter() - started)

    runs = {name: functools.partial(run, name) for name in sides}
    take_turns(runs, 1)
    for power in range(len(prompts).bit_length()):  # The batch shrinks as samples end, in a way that varies by run.
        engine.generate(prompts[: 2**power], dataclasses.replace(config, max_tokens_to_generate=3))
    compiled = engine.llm.stats().compilations
    seconds = take_turns(runs, REPEATS.value, sync, SECONDS.value)
    if engine.llm.stats().compilations != compiled:
        print("Warning: the engine compiled in a timed run, which counts against it")

    print(f"Measured on {usable_cores()} cores: {GROUPS.value} groups of {GROUP_SIZE.value}, {len(sync_s)} rounds")
    tokens, rates, ends = {}, {}, [engine.eos_id(), engine.pad_id()]
    for name in sides:
        # The end token is not counted, as tunix's sampler drops it.
        lengths = np.array([[np.isin(row, ends, invert=True).sum() for row in run.tokens] for run in outputs[name][1:]])
        tokens[name], rates[name] = lengths.sum(axis=1), lengths.sum(axis=1) / seconds[name]
        print(
            f"{name:16} {summary(rates[name], 1)} tokens/s, {summary(seconds[name], 1)} s a batch, "
            f"{summary(lengths.ravel(), 0)} tokens a sample, {lengths.mean():.0f} on average"
        )
    with_sync = tokens[OURS] / np.add(seconds[OURS], sync_s)
    print(f"mirjax is {summary(rates[OURS] / rates[THEIRS], 2)} times as fast; the target is 3")
    print(f"With a sync of all weights, {summary(sync_s, 1)} s: {summary(with_sync / rates[THEIRS], 2)} times as fast")
    print(f"Their log-probabilities differ by at most {largest_difference(engine, outputs[THEIRS][-1]):.1e}")


if __name__ == "__main__":
    app.run(main)
