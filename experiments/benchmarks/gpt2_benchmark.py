"""Measures greedy generation with GPT-2 against transformers, for one batch of prompts of equal length.

Equal lengths suit transformers best, as it then pads nothing. It gets the better of its dynamic and static KV cache.
"""

import functools

import numpy as np
import torch
import transformers
from absl import app, flags
from timing import summary, take_turns, usable_cores, wait_until_idle
from workloads import passages

import mirjax

MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "A hub id or a folder.")
BATCH = flags.DEFINE_integer("batch", 32, "The requests.")
PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 32, "The tokens of each prompt.")
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "The tokens to generate for each.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Rounds to time, after one that compiles.")


def main(_: list[str]) -> None:
    torch.set_num_threads(usable_cores())
    llm = mirjax.LLM(MODEL.value, dtype="float32", enable_prefix_caching=False, progress=False)
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL.value, dtype="float32").eval()
    tokens, count = llm.tokenizer.encode(" ".join(passages(BATCH.value, 50, 100))), NEW_TOKENS.value
    prompts, outputs = np.resize(tokens, (BATCH.value, PROMPT_TOKENS.value)), {}

    def ours() -> None:
        params = mirjax.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        outputs["mirjax"] = [completion.token_ids for completion in llm.generate(prompts.tolist(), params)]

    @torch.inference_mode()
    def theirs(cache: str) -> None:
        inputs = torch.tensor(prompts)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
        rows = peer.generate(inputs, attention_mask=torch.ones_like(inputs), cache_implementation=cache, **options)
        outputs[cache] = rows[:, inputs.shape[1] :].tolist()

    runs = {"mirjax": ours, **{cache: functools.partial(theirs, cache) for cache in ("dynamic", "static")}}
    times = take_turns(runs, 1 + REPEATS.value, before=lambda name: wait_until_idle())
    seconds = {name: np.array(samples[1:]) for name, samples in times.items()}
    same = sum(mine == other for mine, other in zip(outputs["mirjax"], outputs["dynamic"], strict=True))
    print(f"{same} of {len(prompts)} outputs are equal")
    for name, samples in seconds.items():
        label = name if name == "mirjax" else f"transformers, {name} cache"
        print(f"{label:32}{summary(len(prompts) * count / samples, 0)} tokens a second")
    best = min(seconds["dynamic"], seconds["static"], key=np.median)
    print(f"Measured: {summary(best / seconds['mirjax'], 2)} times as fast as the better of those")


if __name__ == "__main__":
    app.run(main)
