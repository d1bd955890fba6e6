"""Times a new process from its start to its first token: mirjax with a warm and a cold cache, and transformers.

A cold cache has no compiled program, no saved tokenizer and no build of the C++ kernels. The processes take turns.
A first turn is not counted: it fills mirjax's cache, the hub's, and Python's of bytecode.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from absl import app, flags
from huggingface_hub import constants

MODELS = flags.DEFINE_list(
    "models", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"], "Hub ids or folders."
)
PROMPT = flags.DEFINE_string("prompt", "The capital of France is", "A text.")
REPEATS = flags.DEFINE_integer("repeats", 5, "Turns that count.")

# The first piece of a longer answer, so that a process has no reason to leave its decode unprepared.
MIRJAX = """
import sys, mirjax
llm = mirjax.LLM(sys.argv[1], dtype="float32", progress=False)
piece = next(llm.stream(sys.argv[2], mirjax.SamplingParams(temperature=0, max_tokens=64)))
print(piece.token_ids[0], flush=True)
"""
TRANSFORMERS = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
tokens = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), do_sample=False, max_new_tokens=1)
print(int(tokens[0, -1]), flush=True)
"""


def first_token(script: str, model: str, cache: str) -> tuple[float, int]:
    """The seconds until the script prints a token, and that token."""
    variables = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": constants.HF_HOME,
        "PYTHONDONTWRITEBYTECODE": "",
        "TQDM_DISABLE": "1",
    }
    command, start = [sys.executable, "-c", script, model, PROMPT.value], time.perf_counter()
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        token = int(process.stdout.readline())
        return time.perf_counter() - start, token


def one_turn(model: str, warm: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cold:
        runs = {"transformers": (TRANSFORMERS, warm), "mirjax, warm": (MIRJAX, warm), "mirjax, cold": (MIRJAX, cold)}
        results = {name: first_token(script, model, cache) for name, (script, cache) in runs.items()}
    if len({token for _, token in results.values()}) > 1:
        raise RuntimeError(f"the first tokens differ: {results}")
    return {name: seconds for name, (seconds, _) in results.items()}


def main(_: list[str]) -> None:
    for model in MODELS.value:
        with tempfile.TemporaryDirectory() as warm:
            turns = [one_turn(model, warm) for _ in range(1 + REPEATS.value)][1:]
        print(f"{model}: seconds to the first token, median (least to most) of {REPEATS.value}")
        peer = statistics.median(turn["transformers"] for turn in turns)
        for name in turns[0]:
            times = [turn[name] for turn in turns]
            median = statistics.median(times)
            print(f"  {name:13} {median:5.1f} ({min(times):.1f} to {max(times):.1f})  {median / peer:.2f} times")


if __name__ == "__main__":
    app.run(main)
