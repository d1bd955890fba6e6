"""What uses the runner's state waits for a step that a GPU's thread is still launching."""

import re
import subprocess
import sys
import time

import pytest

import mirjax
from mirjax.frontend.grammar import Matcher
from mirjax.runtime.batch import Bucket
from mirjax.runtime.programs import Programs
from support.engines import assert_idle, engine, eventually, greedy, random_prompts, tokens_of
from support.oracle import assert_same_answer
from support.snapshots import finish


@pytest.fixture
def slow_launches(as_on_a_gpu, monkeypatch):
    run = Programs.run
    monkeypatch.setattr(Programs, "run", lambda *arguments: time.sleep(0.02) or run(*arguments))


def test_a_fork_a_snapshot_offload_and_sleep_with_a_step_in_flight(tiny, tmp_path, slow_launches):
    with engine(tiny, host_pages=32) as llm:
        handles = [llm.submit(prompt, greedy(30)) for prompt in random_prompts(9, 20, 3)]

        def step_ahead():
            llm.step(ahead=True)
            assert llm._core.pending

        step_ahead()
        with llm.fork() as fork:
            forked = finish(fork)
        step_ahead()
        llm.save(tmp_path / "snapshot")
        step_ahead()
        llm.offload_cache()
        step_ahead()
        llm.sleep(in_flight="recompute")
        llm.wake()
        completions = [handle.result() for handle in handles]
        assert not llm.stats().failed_steps
        assert_idle(llm)
    with mirjax.LLM.restore(tmp_path / "snapshot") as restored:
        assert tokens_of(finish(restored)) == tokens_of(forked) == tokens_of(completions)
    assert_same_answer(tiny, completions)


def test_masks_are_computed_while_the_step_runs_and_give_the_same_answer(tiny, as_on_a_gpu, monkeypatch):
    options = {"regex": "[a-f]{3,9}x", "max_tokens": 12, "top_logprobs": 2, "logprobs_mode": "processed"}
    params = [mirjax.SamplingParams(**options, seed=seed, presence_penalty=seed) for seed in (0, 1)] + [greedy(12)]
    prompts, events, masks, run = random_prompts(9, 20, 3), [], Matcher.masks, Programs.run
    with engine(tiny, overlap=False) as llm:
        expected = llm.generate(prompts, params)

    def waiting(matcher):
        eventually(lambda: events[-1:] in (["step"], ["mask"]))
        events.append("mask")
        return masks(matcher)

    def noting(programs, name, *arguments):
        if isinstance(name, Bucket):
            events.append("resample" if name.resample else "step")
        return run(programs, name, *arguments)

    monkeypatch.setattr(Programs, "run", noting)
    with engine(tiny) as llm:
        handles = list(map(llm.submit, prompts, params))  # Each grammar's first mask is tried here.
        monkeypatch.setattr(Matcher, "masks", waiting)
        completions = [handle.result() for handle in handles]
        assert not llm.stats().failed_steps
    assert events[:4] == ["step", "mask", "mask", "resample"]
    assert tokens_of(completions) == tokens_of(expected) and re.fullmatch(options["regex"], completions[0].text)
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)
    assert [list(top) for top in completions[1].top_logprobs] == [list(top) for top in expected[1].top_logprobs]


@pytest.mark.parametrize("speculation", ["ngram", pytest.param("model", marks=pytest.mark.redundant)])
def test_drafts_are_checked_in_a_step_with_no_loop(tiny, slow_launches, speculation):
    with engine(tiny, speculation=tiny if speculation == "model" else speculation, max_num_seqs=1) as llm:
        # The bias decides the tokens, so that drafts are right.
        (completion,) = llm.generate([1, 2, 3, 4, 5, 5, 5, 5], greedy(6, logit_bias={5: 50}))
        assert completion.token_ids == [5] * 6 and llm.stats().accepted_drafts and not llm.stats().failed_steps


ENDS_EARLY = """
import sys, time, mirjax
from mirjax.runtime import Placement, Runner
Placement.dispatch_blocks = True
def slowly(*arguments):
    time.sleep(0.05)
    print("step", flush=True)
    return launch(*arguments)
launch, Runner._launch = Runner._launch, slowly
llm = mirjax.LLM(sys.argv[1], decode_steps=1, max_num_seqs=1, compilation_cache=False, progress=False)
llm.start()
handle = llm.submit([1], mirjax.SamplingParams(max_tokens=250, temperature=0, ignore_eos=True))
while llm.stats().steps < 5:
    time.sleep(0.01)
"""


@pytest.mark.redundant
def test_a_script_that_ends_does_not_wait_for_its_requests(tiny):
    assert 5 <= subprocess.check_output([sys.executable, "-c", ENDS_EARLY, tiny], text=True).count("step") < 100
