"""Measures beam search against transformers, for one batch of prompts of equal length."""

import numpy as np
import torch
import transformers
from absl import app, flags
from timing import summary, take_turns, usable_cores, wait_until_idle
from workloads import passages

import mirjax

MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "A hub id or a folder.")
PROMPTS = flags.DEFINE_integer("prompts", 8, "The prompts.")
BEAMS = flags.DEFINE_integer("beams", 8, "The beams of each.")
PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 256, "The tokens of each prompt.")
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 32, "The most tokens of each beam.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Rounds to time, after one that compiles.")


def main(_: list[str]) -> None:
    torch.set_num_threads(usable_cores())
    llm = mirjax.LLM(MODEL.value, dtype="float32", progress=False)
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL.value, dtype="float32").eval()
    tokens = llm.tokenizer.encode(" ".join(passages(8 * PROMPTS.value, 50, 100)), verbose=False)
    prompts, beams = np.resize(tokens, (PROMPTS.value, PROMPT_TOKENS.value)), {}

    def ours() -> None:
        llm.clear_cache()
        beams["mirjax"] = [beam.token_ids for beam in llm.beam_search(prompts.tolist(), BEAMS.value, NEW_TOKENS.value)]

    @torch.inference_mode()
    def theirs() -> None:
        inputs = torch.tensor(prompts)
        options = {"num_beams": BEAMS.value, "num_return_sequences": BEAMS.value, "max_new_tokens": NEW_TOKENS.value}
        rows = peer.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, pad_token_id=0, **options)
        beams["transformers"] = rows[:, inputs.shape[1] :].tolist()

    times = take_turns({"mirjax": ours, "transformers": theirs}, 1 + REPEATS.value, before=lambda _: wait_until_idle())
    seconds = {name: np.array(samples[1:]) for name, samples in times.items()}
    same = sum(mine == other[: len(mine)] for mine, other in zip(beams["mirjax"], beams["transformers"], strict=True))
    print(f"{same} of {len(beams['mirjax'])} beams are equal")
    for name, samples in seconds.items():
        print(f"{name:16}{summary(samples, 2)} s")
    print(f"Measured: {summary(seconds['transformers'] / seconds['mirjax'], 2)} times as fast")


if __name__ == "__main__":
    app.run(main)
