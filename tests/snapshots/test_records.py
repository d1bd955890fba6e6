"""A recorded run replays in the scheduler alone."""

import collections
import json
import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest

import mirjax
from mirjax.runtime import Runner
from mirjax.scheduler import commands
from support.engines import engine, greedy, random_prompts
from support.marks import redundant
from support.snapshots import SPLIT, TIGHT, finish, in_mid_flight

pytestmark = pytest.mark.xdist_group("snapshots")
# `eventful` on the first release, which is never written again.
KEPT = Path(__file__).with_name("record_1.mirjax")


def assert_same(ours, theirs):
    (leaves, structure), (others, other) = map(jax.tree.flatten, (ours, theirs))
    assert structure == other and all(map(np.array_equal, leaves, others))


def eventful(llm):
    """Each step's state and plan."""
    steps, run, fails = [], llm._core.runner.start, []

    def advance(count):
        for _ in range(count):
            plan = llm.step()
            steps.append((llm.state, plan))

    def failing(*arguments):
        if fails:
            raise fails.pop()
        return run(*arguments)

    llm._core.runner.start = failing
    long = [llm.submit(prompt, greedy(60)) for prompt in random_prompts(6, 7, 8, 9, seed=1)]
    llm.submit(mirjax.Prompt(token_ids=[1, 2], timeout_s=1000, context_key="talk"), greedy(70))
    llm.submit([], greedy())
    advance(22)
    long[3].cancel()
    llm.offload_cache()
    llm._core.clock.set(llm._core.clock.now() + 1000)
    advance(2)
    fails.append(RuntimeError("a fault"))
    advance(3)
    llm.submit(random_prompts(40)[0], greedy(3))
    llm.update_weights(llm.weights(), "recompute")
    advance(2)
    llm.release_conversation("talk")
    llm.clear_cache()
    llm.sleep("recompute")
    llm.wake()
    while llm.handles():
        advance(1)
    advance(1)
    stats = llm.stats()
    assert stats.preemptions or llm.config.max_num_seqs == 1
    assert (stats.failed, stats.failed_steps, stats.weights_version) == (3, 1, 1)
    return steps


@pytest.mark.usefixtures("on_cpus")
@pytest.mark.parametrize("split", [{}, redundant(SPLIT)], ids=["one", "replicas"])
def test_every_state_and_plan_comes_again_with_no_device(tiny, tmp_path, monkeypatch, split):
    llm = engine(tiny, **split, speculation=tiny) if split else engine(tiny, **TIGHT, host_pages=40)
    in_mid_flight(llm)
    with llm.record() as run:
        steps = eventful(llm)
    llm.generate([1], greedy(1))
    llm.close()
    monkeypatch.delattr(Runner, "start")
    run.save(tmp_path / "run")
    for source in (run, tmp_path / "run"):
        assert_same([(step.state, step.plan) for step in mirjax.replay(source)], steps)
    outlines = [tuple(map(mirjax.Outline.of, plan)) if split else mirjax.Outline.of(plan) for _, plan in steps]
    assert run.plans == mirjax.Run.load(tmp_path / "run").plans == outlines


class Shortest(mirjax.Policy):
    def rank(self, request):
        return len(request.prompt)


def test_a_policy_must_be_given_again_and_one_that_plans_otherwise_is_found_out(tiny, tmp_path):
    llm = engine(tiny, **TIGHT, policy=Shortest())
    with llm.record() as run:
        llm.start()
        in_mid_flight(llm, steps=0)
        finish(llm)
        llm.generate(random_prompts(20, 9, 5), greedy(3))
    run.save(path := tmp_path / "run")
    with pytest.raises(mirjax.InvalidArgumentError, match="policy Shortest"):
        mirjax.replay(path)
    *_, last = mirjax.replay(mirjax.Run.load(path, policy=Shortest()))
    assert last.state.counters == llm.state.counters
    with pytest.raises(mirjax.SnapshotError, match=r"step \d+ of the replay has the plan"):
        list(mirjax.replay(mirjax.Run.load(path, policy="balanced")))


def test_a_file_that_is_damaged_newer_or_no_run_is_refused(tiny, tmp_path):
    with engine(tiny, **TIGHT).record() as run:
        pass
    run.save(path := tmp_path / "run")
    whole = path.read_bytes()
    head, _, body = whole.partition(b"\n")
    newer, other = (json.dumps(json.loads(head) | own).encode() for own in ({"version": 3}, {"state_form": "x"}))
    contents = {
        "damaged": whole[:-1],
        "version 3": newer,
        "no recorded run": body,
        "another scheduler": other + b"\n" + body,
    }
    for message, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(mirjax.SnapshotError, match=message):
            mirjax.replay(path)
    with pytest.raises(mirjax.SnapshotError, match="cannot be written"):
        run.save(tmp_path / "absent" / "run")


def test_a_run_of_the_first_version_has_its_plans_and_inputs(tmp_path):
    run = mirjax.Run.load(KEPT)
    kinds = collections.Counter(type(command).__name__ for command in run.inputs)
    assert len(run.plans) == kinds["Schedule"] > 30 and (kinds["Recover"], kinds["Restart"]) == (1, 2)
    assert {"Cancel", "OffloadCache", "ClearCache", "ReleaseConversation"} < kinds.keys()
    requests = [
        request for command in run.inputs if isinstance(command, commands.Submit) for request in command.requests
    ]
    assert [len(request.prompt) for request in requests] == [6, 7, 8, 9, 2, 0, 40]
    first = next(command for command in run.inputs if isinstance(command, commands.Commit))
    assert len(first.results[0].counts) == len(run.plans[0].spans) and first.results[0].counts.any()
    with pytest.raises(mirjax.SnapshotError, match=r"another scheduler \(mirjax 0.1.0, state 1"):
        mirjax.replay(run)
    run.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == KEPT.read_bytes()


def test_a_run_replaces_no_file_but_another_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, notes = mirjax.Run.load(KEPT), tmp_path / "notes"
    (tmp_path / "link").symlink_to(notes)
    for contents in (b"my notes", b'{"format": "mine"}\n', b"[" * 5000, b"\xff\x00"):
        notes.write_bytes(contents)
        for path in (notes, "link"):
            with pytest.raises(mirjax.SnapshotError, match="exists; it is no recorded run"):
                run.save(path)
        assert notes.read_bytes() == contents
    with pytest.raises(mirjax.InvalidArgumentError, match="a path on this machine"):
        run.save(Path("gs://bucket/run"))
    notes.write_bytes(KEPT.read_bytes()[:-9])
    run.save("link")
    assert (tmp_path / "link").is_symlink() and mirjax.Run.load(notes).plans == run.plans

    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        run.save("pipe")
        assert pipe.read() == notes.read_bytes() and stat.S_ISFIFO(os.stat("pipe").st_mode)
