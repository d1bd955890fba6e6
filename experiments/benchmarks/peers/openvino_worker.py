"""OpenVINO GenAI's continuous batching, in its own environment. Each line of input is a call, and gets a line back."""

import json
import os
import sys
from typing import Any

import numpy as np
import openvino
import openvino_genai

Tokens = list[int]


def start(path: str, scheduler: dict[str, Any], properties: dict[str, Any]) -> Any:
    config = openvino_genai.SchedulerConfig()
    for name, value in scheduler.items():
        setattr(config, name, value)
    return openvino_genai.ContinuousBatchingPipeline(path, config, "CPU", properties)


def generate(pipeline: Any, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
    configs = [openvino_genai.GenerationConfig(max_new_tokens=length, ignore_eos=True) for length in lengths]
    return [result.m_generation_ids[0] for result in pipeline.generate(list(map(_tensor, prompts)), configs)]


def score(pipeline: Any, tokens: Tokens) -> list[float]:
    handle = pipeline.add_request(0, _tensor(tokens), openvino_genai.GenerationConfig(max_new_tokens=0, echo=True))
    while pipeline.has_non_finished_requests():
        pipeline.step()
    return [logprob for output in handle.read_all() for logprob in output.generated_log_probs][1:]


def _tensor(tokens: Tokens) -> Any:
    return openvino.Tensor(np.array([tokens], np.int64))


def main() -> None:
    # The library prints to standard output, so the replies get a copy of it to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    pipeline = start(**json.loads(sys.stdin.readline()))
    print(json.dumps(openvino_genai.__version__), file=replies, flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        result = {"generate": generate, "score": score}[name](pipeline, *arguments)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
