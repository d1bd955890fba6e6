"""Measures how far a token's log-probability moves with the schedule, in each mode that rounds K, V or activations.

A batch decodes after prompts of real text. The same tokens are then scored in whole prefills, in short chunks, and
after a cached prompt. The last column compares the decode with an engine in float32.
"""

import functools
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from absl import app, flags
from peers.modes import MODES, define_parsed, fields_of
from transformers import AutoTokenizer

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
OURS = define_parsed("modes", "float32,kv_int8,kv_fp8,w8a8", fields_of, f"Any of {', '.join(MODES)}, or as a+b.")
TEXT = flags.DEFINE_string("text", None, "A file to cut prompts from. By default it is Python's reference manual.")
PROMPTS = flags.DEFINE_integer("prompts", 8, "Prompts in the batch.")
PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 128, "Tokens in each.")
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 64, "Tokens that each samples.")
CHUNK = flags.DEFINE_integer("chunk", 7, "Tokens in a short chunk.")


def scored(llm: mirjax.LLM, prompts: list[list[int]], outputs: list[list[int]]) -> np.ndarray:
    return np.array([score.token_logprobs for score in llm.score(prompts, outputs)])


def described(differences: np.ndarray) -> str:
    return f"mean {np.abs(differences).mean():.2g}, largest {np.abs(differences).max():.2g}"


def main(_: list[str]) -> None:
    text = Path(TEXT.value).read_text() if TEXT.value else topics["compound"]
    tokens = AutoTokenizer.from_pretrained(MODEL.value).encode(text)
    prompts = np.resize(tokens, (PROMPTS.value, PROMPT_TOKENS.value)).tolist()
    params = mirjax.SamplingParams(max_tokens=MAX_TOKENS.value, temperature=1, ignore_eos=True)
    start = functools.partial(mirjax.LLM, MODEL.value, dtype="float32", num_pages=512, seed=0, progress=False)
    with start() as unrounded:
        for name in OURS.value:
            with start(**fields_of(name)) as llm:
                completions = llm.generate(prompts, params)
                outputs = [completion.token_ids for completion in completions]
                decoded = np.array([completion.logprobs for completion in completions])
                found = [decoded, scored(llm, prompts, outputs)]
                llm.clear_cache()
                found.append(scored(llm, prompts, outputs))
                with llm.fork(max_num_batched_tokens=CHUNK.value) as chunked:
                    found.append(scored(chunked, prompts, outputs))
            spread, error = described(np.ptp(found, axis=0)), described(decoded - scored(unrounded, prompts, outputs))
            print(f"{name:8} measured across schedules: {spread}; against float32: {error}", flush=True)


if __name__ == "__main__":
    app.run(main)
