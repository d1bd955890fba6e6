"""Measures prefill and decode speed on random prompts."""

import statistics
import time
from typing import NamedTuple

import jax
import numpy as np
from absl import flags

from mirjax.cli.config_flags import define_model, load_engine, read_config
from mirjax.engine import LLM
from mirjax.errors import InvalidArgumentError, MirjaxError
from mirjax.params import SamplingParams
from mirjax.scheduler import Plan
from mirjax.simulation import Step, write_steps


class Run(NamedTuple):
    """One batch. A step that holds any prefill counts wholly as prefill."""

    prefill_rate: float
    decode_rate: float
    first_token_s: float
    steps: list[Step]


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_list("batch_sizes", "1,8,32", "Requests that arrive together.", flag_values=values)
    flags.DEFINE_integer("prompt_tokens", 128, "The length of each prompt.", lower_bound=1, flag_values=values)
    flags.DEFINE_integer("max_tokens", 64, "The length of each output.", lower_bound=2, flag_values=values)
    flags.DEFINE_integer("repeats", 3, "Runs to take the median of.", lower_bound=1, flag_values=values)
    flags.DEFINE_string("record_steps", None, "Writes each step's time here, for `simulate --fit`.", flag_values=values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    if not values.batch_sizes or not all(size.isdecimal() and int(size) for size in values.batch_sizes):
        raise InvalidArgumentError(f"batch_sizes must be positive integers such as 1,8,32, but is {values.batch_sizes}")
    steps: list[Step] = []
    if values.record_steps is not None and read_config(values).speculation:
        raise InvalidArgumentError("recorded steps have no place for drafts; leave out record_steps or speculation")
    with load_engine(values) as llm:
        print(f"Measured on {jax.devices()[0].device_kind}: {llm!r}")
        print(f"{'batch':>5}{'prefill tokens/s':>19}{'decode tokens/s':>18}{'first token s':>16}", flush=True)
        for size in map(int, values.batch_sizes):
            prompts = np.random.default_rng(size).integers(llm.vocab_size, size=(size, values.prompt_tokens))
            # The first run compiles.
            runs = [measure(llm, prompts.tolist(), values.max_tokens) for _ in range(1 + values.repeats)][1:]
            prefill, decode, first = (
                statistics.median(column) for column in zip(*(run[:3] for run in runs), strict=True)
            )
            print(f"{size:5}{prefill:19.1f}{decode:18.1f}{first:16.3f}", flush=True)
            steps += [step for run in runs for step in run.steps]
    if values.record_steps is not None:
        write_steps(values.record_steps, steps)
    return 0


def measure(llm: LLM, prompts: list[list[int]], max_tokens: int) -> Run:
    """Runs the prompts from a cold cache. Times take in the scheduler and the detokenizer."""
    llm.clear_cache()
    params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    handles = [llm.submit(prompt, params) for prompt in prompts]
    prefills: list[Step] = []
    decodes: list[Step] = []
    while not all(handle.done() for handle in handles):
        generated, started = llm.stats().generated_tokens, time.perf_counter()
        plans = llm.step()
        seconds, plans = time.perf_counter() - started, [plans] if isinstance(plans, Plan) else plans
        plan = Plan(sum((each.spans for each in plans), ()), sum((each.moves for each in plans), ()))
        step = Step.of(llm.config, plan, seconds)
        if all(span.state.decoding for span in plan.spans):
            # With drafts, a step gives fewer tokens than its plan allows.
            decodes.append(step._replace(tokens=llm.stats().generated_tokens - generated))
        else:
            prefills.append(step)
    completions = [handle.result() for handle in handles]
    if error := next((completion.error for completion in completions if completion.error), None):
        raise MirjaxError(f"the benchmark cannot run: {error}")

    def rate(steps: list[Step]) -> float:
        return sum(step.tokens for step in steps) / sum(step.seconds for step in steps) if steps else float("nan")

    first_token_s = statistics.median(completion.timings.first_token_s for completion in completions)
    return Run(rate(prefills), rate(decodes), first_token_s, prefills + decodes)
