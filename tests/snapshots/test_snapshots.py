"""Saving, restoring and forking. A page is 4 tokens."""

import bisect
import errno
import functools
import itertools
import json
import logging
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import mirjax
from mirjax.disagg import decode
from mirjax.runtime import Placement
from mirjax.scheduler import History
from mirjax.scheduler.state import Counters
from mirjax.snapshots import folder as folders
from mirjax.snapshots import format_1, forms, stored
from mirjax.snapshots.folder import reading
from support.engines import assert_idle, engine, eventually, greedy, random_prompts, tokens_of
from support.marks import redundant
from support.processes import child, say
from support.snapshots import SPLIT, TIGHT, finish, in_mid_flight, lasting_model, lasting_run, phases, results, totals

pytestmark = pytest.mark.xdist_group("snapshots")
restore = functools.partial(mirjax.LLM.restore, compilation_cache=False, progress=False)
KEPT = Path(__file__).with_name("snapshot_1")


@pytest.fixture
def llm(tiny):
    with engine(tiny, **TIGHT) as llm:
        yield llm


@pytest.fixture(params=["fork", "restore"])
def copy_of(request, tmp_path):
    def through_a_folder(llm, **fields):
        llm.save(tmp_path / "copy")
        return restore(tmp_path / "copy", **fields)

    return mirjax.LLM.fork if request.param == "fork" else through_a_folder


def judge(model, completions, **options):
    from support.oracle import assert_same_answer

    assert_same_answer(model, completions, **options)


def assert_alike(ours, theirs):
    """For runs whose steps differ, and so whose last bits may."""
    assert tokens_of(ours) == tokens_of(theirs) and [each.text for each in ours] == [each.text for each in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert one.finish_reason == other.finish_reason
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4, rtol=0)


def restoring():
    """Finishes each snapshot that it is told of. Then it saves over the last, and dies before that is whole."""
    while path := json.loads(input()):
        llm = restore(last := path, overlap=False)  # The run that was saved went step by step.
        say({"results": results(finish(llm)), "totals": totals(llm)})
    write = folders.Writer.write

    def dying(writer, name, arrays):
        write(writer, name, arrays)
        if name.startswith("pages"):
            signal.raise_signal(signal.SIGKILL)

    folders.Writer.write = dying
    llm.save(last)


def workloads(folder):
    """For each kind of cache: an engine, its prompts, their lengths of output, and what judges them."""
    from support.checkpoints import WINDOW_FAMILIES, make_checkpoint, make_vision_checkpoint
    from support.encoder_checkpoints import assert_same_answer_seq2seq, make_t5_checkpoint
    from support.image_oracle import assert_same_answer_with_images
    from support.images import asking, picture

    name, settings = WINDOW_FAMILIES["gemma3"]
    model = make_checkpoint(folder / "windows", name, tokenizer=False, **settings)
    yield engine(model, **TIGHT), random_prompts(5, 45, 9), (45, 25, 5), lambda done: judge(model, done)

    model, images = (
        make_vision_checkpoint(folder / "vision", "qwen3.5"),
        [[], [picture(40, 60, 0)], [picture(40, 60, 1)]],
    )
    llm = engine(model, **TIGHT | {"num_pages": 24}, state_slots=8, encoder_pages=16)
    prompts = [[1, 2, 3, 4, 5, 6, 7, 8, 9, 10], asking("What?", *images[1]), asking("Who?", *images[2])]
    yield llm, prompts, (45, 35, 3), lambda done: assert_same_answer_with_images(model, done, images)

    model = make_t5_checkpoint(folder / "t5", tokenizer=False)
    llm = engine(model, **TIGHT | {"num_pages": 12}, encoder_pages=32, max_model_len=64)
    yield llm, random_prompts(7, 30, 12), (30, 30, 5), lambda done: assert_same_answer_seq2seq(model, done)


@pytest.mark.parametrize(
    ("count", "pools"), [(1, {"full", "window"}), redundant(3, {"full", "window", "recurrent", "features", "cross"})]
)
@pytest.mark.slow
def test_a_new_process_finishes_a_run_in_each_kind_of_cache_and_a_kill_in_its_save_is_harmless(tmp_path, count, pools):
    kinds = set()
    with child(restoring) as other:
        for number, (llm, prompts, lengths, check) in enumerate(itertools.islice(workloads(tmp_path), count)):
            handles, seen, saved = list(map(llm.submit, prompts, map(greedy, lengths))), set(), {}
            while llm.state.requests:
                llm.step()
                if not phases(llm) <= seen:
                    seen |= phases(llm)
                    llm.save(path := tmp_path / f"{number}-{len(saved)}")
                    saved[path] = llm.handles()
            assert seen == {"waiting", "prefill", "decode", "preempted"}
            check([handle.result() for handle in handles])
            kinds |= {pool.kind.value for pool in llm.config.pools}
            for path, going in saved.items():
                other.tell(str(path))
                # With the same steps and computed tokens, nothing can have been recomputed.
                expected = {"results": results(handle.result() for handle in going), "totals": totals(llm)}
                assert other.hear() == expected
        assert kinds == pools
        other.tell()
        assert other.process.wait() == -signal.SIGKILL
    assert len(os.listdir(path)) == 3
    assert results(finish(restore(path, overlap=False))) == expected["results"]
    llm.save(path)
    assert len(os.listdir(path)) == 2 and not restore(path).handles()


@pytest.mark.parametrize("fields", [{}, {"max_conversations": 3}], ids=["carried", "recomputed"])
def test_all_that_a_request_has_and_reports_goes_on(llm, copy_of, fields):
    sampled, steering = {"max_tokens": 14, "ignore_eos": True}, {1: np.linspace(-1, 1, 48)}
    params = [
        mirjax.SamplingParams(**sampled, regex="[ab]{14}", stop="abab", n=4, seed=5, frequency_penalty=0.1),
        greedy(5, prompt_logprobs=True, top_logprobs=2, return_logits=True, hidden_states=-1, steering=steering),
    ]
    handles, copies = list(map(llm.submit, ["Hi", random_prompts(50)[0]], params)), []
    while llm.state.requests:
        llm.step()
        if llm.stats().steps % 5 == 1 and (going := llm.handles()):
            copies.append((copy_of(llm, **fields), going, llm.stats().completed))
    assert {each.finish_reason for each in handles[0].result()} == {"stop"} and len({*(own[2] for own in copies)}) > 2
    assert any(len(each.text) < len(each.token_ids) for each in handles[0].result())
    for copy, going, _ in copies:
        for handle, original in zip(copy.handles(), going, strict=True):
            pieces, ours, theirs = list(handle), handle.completions(), original.completions()
            for sample, completion in enumerate(ours):
                own = [piece for piece in pieces if piece.sample_index == sample]
                assert "".join(piece.text for piece in own) == completion.text
                assert [token for piece in own for token in piece.token_ids] == completion.token_ids
            assert_alike(ours, theirs)
            assert fields or results(ours) == results(theirs)
        if going[-1] is handles[1]:
            (ours,), (theirs,) = ours, theirs
            assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))
            np.testing.assert_allclose(ours.prompt_logprobs[1:], theirs.prompt_logprobs[1:], atol=1e-4)
            np.testing.assert_allclose(ours.logits, theirs.logits, atol=1e-4)
            np.testing.assert_allclose(ours.hidden_states[-1], theirs.hidden_states[-1], atol=1e-4)
        assert_idle(copy)


def test_cached_pages_come_back_from_both_tiers_and_from_moves_that_have_not_run(tiny, copy_of, monkeypatch):
    monkeypatch.setattr(stored, "_MOST_PART_BYTES", 2**14)
    llm, prompts = engine(tiny, **TIGHT, host_pages=40, max_cached_pages=4), random_prompts(41, 30)
    llm.generate(prompts[0], greedy(1))
    llm.generate(prompts[1], greedy(1))
    assert llm.state.cache.pools[0].sources and llm.stats().pages_on_host and llm.stats().pages_cached
    completions = copy_of(llm).generate(prompts, greedy(3))
    assert [(each.cache_source, each.cached_tokens) for each in completions] == [("host", 40), ("host", 29)]
    judge(tiny, completions)


def test_seeds_and_deadlines_go_on_but_no_time_passes_in_a_folder(llm, tmp_path):
    llm._core.clock.set(10**9)
    for seconds in (1000, 3000):
        llm.submit(mirjax.Prompt(token_ids=[1, 2], timeout_s=seconds), greedy(6))
    llm.step()
    llm.save(tmp_path)
    copies = restore(tmp_path), llm.fork(), llm, restore(tmp_path, seed=1), llm.fork(seed=1)
    for copy in copies:
        copy._core.clock.set(copy._core.clock.now() + 2000)
        ended = finish(copy)
        assert [each.finish_reason for each in ended] == ["timeout", "length"] and 2000 < ended[
            1
        ].timings.total_s < 3000
    drawn = [tokens_of(copy.generate([1], mirjax.SamplingParams(max_tokens=6, ignore_eos=True))) for copy in copies]
    assert drawn[0] == drawn[1] == drawn[2] != drawn[3] == drawn[4]


def test_handles_are_those_in_flight_and_a_copy_keeps_its_own_until_they_are_asked_for(llm):
    handles = in_mid_flight(llm)
    assert llm.handles() == handles and phases(llm) == {"decode", "prefill", "waiting"}
    fork = llm.fork()
    while fork.state.requests:
        fork.step()
    later = fork.submit([1], greedy())
    assert [each.ids for each in fork.handles()] == [[0], [1], [2], [3]] and fork.handles() == [later]
    handles[1].cancel()
    assert llm.handles() == handles[::2]


def test_a_fork_and_its_parent_never_affect_each_other(tiny, llm):
    handles, weights = in_mid_flight(llm), llm._core.runner.weights
    forks, before = [llm.fork() for _ in range(4)], llm.state
    assert all(fork._core.runner.weights is weights for fork in forks)
    forks[0].cancel_all()
    forks[0].generate(random_prompts(70, seed=1), greedy(9))
    forks[0].close()
    forks[1].update_weights({name: array * 0.5 for name, array in llm.weights().items()}, "recompute")
    updated = finish(forks[1])
    assert llm.state is before and not any(handle.done() for handle in handles)
    expected = results(ours := finish(llm))
    judge(tiny, ours[:2])
    assert tokens_of(updated) != tokens_of(ours) and (updated[0].weights_version, ours[0].weights_version) == (1, 0)

    llm.update_weights(forks[1].weights())
    llm.generate(random_prompts(70, seed=2), greedy(9))
    assert results(finish(forks[2])) == expected
    llm.close()
    forks[2].close()
    grandchild = forks[3].fork()
    assert results(finish(grandchild)) == results(finish(forks[3])) == expected
    forks[3].close()
    assert not weights.arrays[0].is_deleted()
    grandchild.close()
    assert weights.arrays[0].is_deleted()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"policy": "priority", "max_waiting": 1, "starvation_limit": 9}, None),
        ({"eviction": "lfu", "max_waiting": 1}, "eviction changed"),
        ({"host_pages": 40}, "host_pages changed"),
        ({"policy": type("Last", (mirjax.Policy,), {"rank": lambda _, request: -request.id})()}, "ranks"),
    ],
)
def test_with_other_fields_pages_are_carried_if_they_can_be_and_requests_always(llm, copy_of, caplog, fields, cause):
    in_mid_flight(llm)
    with caplog.at_level(logging.INFO, "mirjax"):
        copy = copy_of(llm, **fields)
    assert all(getattr(copy.config, name) == value for name, value in fields.items())
    assert (copy.stats().preempted, copy.stats().pages_in_use) == ((2, 0) if cause else (0, llm.stats().pages_in_use))
    assert cause in caplog.text if cause else "recompute" not in caplog.text
    assert_alike(finish(copy), finish(llm))
    assert copy.stats().generated_tokens == llm.stats().generated_tokens
    assert_idle(copy)


def test_a_fork_refuses_what_its_weights_or_its_requests_cannot_follow(llm):
    with pytest.raises(mirjax.InvalidArgumentError, match="quantization cannot change"):
        llm.fork(quantization="int8")
    steered = llm.submit([1, 2], greedy(steering={1: np.ones(48)}))
    with pytest.raises(mirjax.InvalidArgumentError, match="a request in flight cannot go on"):
        llm.fork(deterministic=True)
    steered.cancel()


def test_a_default_pool_grows_with_a_longer_context(tiny):
    assert engine(tiny, num_pages=None, max_model_len=16).fork(max_model_len=256).config.num_pages == 4 * 64


def test_a_request_that_is_past_a_new_limit_ends_with_its_tokens(llm):
    handles = in_mid_flight(llm)
    ended = finish(llm.fork(max_model_len=6))
    assert [each.error_code for each in ended] == [None, "too_long_for_model", "too_long_for_model"]
    assert ended[0].finish_reason == "length" and ended[0].token_ids == handles[0].result().token_ids[:2]


def test_a_fork_that_cannot_share_the_weights_or_does_not_fit_is_refused(llm, tmp_path, monkeypatch):
    in_mid_flight(llm)
    for fields in ({"dtype": "bfloat16"}, {"scan_layers": not llm.config.scan_layers}, {"data_parallel_size": 2}):
        with pytest.raises(mirjax.InvalidArgumentError, match=f"{next(iter(fields))} cannot change.*shares"):
            llm.fork(**fields)
    with pytest.raises(mirjax.InvalidArgumentError, match="did you mean 'num_pages'"):
        llm.fork(num_page=3)
    pool = llm.config.pools[0]
    with monkeypatch.context() as patch:

        def refusal_with(free):
            patch.setattr(Placement, "free_bytes", lambda _: free)
            try:
                llm.fork().close()
            except mirjax.OutOfMemoryError as error:
                assert re.search(r"beside its parent's.*cache_bytes", str(error))
                return str(error)

        # The least memory at which only the fork's pools lack any.
        sizes = range(0, 10**7, pool.page_bytes * 8)
        least = sizes[bisect.bisect(sizes, False, key=lambda free: "20 pages" in (refusal_with(free) or "20 pages"))]
        assert "20 pages" in refusal_with(least)
        assert llm.fork(cache_bytes=None).config.num_pages < 20
    assert all(each.finish_reason == "length" for each in finish(llm))
    llm.close()
    for call in (llm.fork, lambda: llm.save(tmp_path / "closed")):
        with pytest.raises(mirjax.EngineClosedError):
            call()


def test_other_weights_are_refused_and_updated_ones_can_be_given(tiny, llm, tmp_path):
    in_mid_flight(llm)
    llm.save(tmp_path / "first")
    with pytest.raises(mirjax.SnapshotError, match=r"needs other weights.*weights= or model="):
        restore(tmp_path / "first", model=lasting_model(tmp_path / "other"))
    with pytest.raises(mirjax.InvalidArgumentError, match="dtype cannot change"):
        restore(tmp_path / "first", dtype="bfloat16")
    llm.update_weights(tmp_path / "other", "recompute")
    llm.step()
    llm.save(tmp_path / "second")
    with pytest.raises(mirjax.SnapshotError, match="after 1 updates"):
        restore(tmp_path / "second")
    copy = restore(tmp_path / "second", weights=llm.weights())
    assert results(finish(copy)) == results(finish(llm)) and totals(copy) == totals(llm)
    assert copy.stats().weights_version == 1

    engine(tmp_path / "other", **TIGHT).save(tmp_path / "third")
    moved = (tmp_path / "other").rename(tmp_path / "moved")
    with pytest.raises(mirjax.CheckpointError, match=r"is gone.*model="):
        restore(tmp_path / "third")
    assert not restore(tmp_path / "third", model=moved).handles()


def newest_first(page):
    return -page.last_used


def test_code_of_the_users_own_must_be_given_again(tiny, tmp_path):
    own = {"policy": type("Mine", (mirjax.Policy,), {})(), "eviction": newest_first}
    llm = engine(tiny, **TIGHT, **own)
    in_mid_flight(llm)
    llm.save(tmp_path / "own")
    with pytest.raises(
        mirjax.InvalidArgumentError, match=r"policy Mine and the eviction newest_first.*policy=..., evic"
    ):
        restore(tmp_path / "own")
    copy = restore(tmp_path / "own", **own)
    assert results(finish(copy)) == results(finish(llm)) and totals(copy) == totals(llm)
    assert copy.state.cache.pools[0].evictable == llm.state.cache.pools[0].evictable
    engine(tiny, **TIGHT, logits_processor=lambda logits, context: logits).save(tmp_path / "processor")
    with pytest.raises(mirjax.InvalidArgumentError, match=r"logits_processor=..."):
        restore(tmp_path / "processor")


def test_damage_to_any_file_is_refused_with_the_cause(llm, tmp_path):
    in_mid_flight(llm)
    llm.save(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any("pages-0" in str(path) for path in files)
    for path in files:
        whole, middle = path.read_bytes(), path.stat().st_size // 2
        for damaged in (whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(mirjax.SnapshotError, match=r"damaged|no snapshot") as caught:
                restore(tmp_path)
            assert path.name in str(caught.value)
        path.write_bytes(whole)
    manifest = tmp_path / folders.MANIFEST
    manifest.write_text(json.dumps({"version": 3}))
    with pytest.raises(mirjax.SnapshotError, match=r"version 3.*upgrade"):
        restore(tmp_path)
    with pytest.raises(mirjax.SnapshotError, match="there is no folder"):
        restore(tmp_path / "absent")
    llm.save(tmp_path)
    assert len(os.listdir(tmp_path)) == 2 and len(restore(tmp_path).handles()) == 3


@pytest.mark.parametrize("more", [{"max_image_pixels": 10**15, "peer_timeout_s": 1e9}, {"gpu_memory_utilization": 0.5}])
def test_a_snapshot_sets_nothing_about_the_host_or_the_process(tiny, tmp_path, monkeypatch, more):
    theirs = {"compilation_cache": str(tmp_path / "theirs"), "progress": False, **more}
    chosen = []
    monkeypatch.setattr("mirjax.engine.load.use_persistent_cache", chosen.append)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ours"))
    llm = engine(tiny, **TIGHT, **theirs)
    in_mid_flight(llm)
    llm.save(tmp_path / "snapshot")
    with llm.record() as run:
        pass
    run.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "theirs", ignore_errors=True)
    copy, defaults = mirjax.LLM.restore(tmp_path / "snapshot"), mirjax.EngineConfig()
    for config in (copy.config, mirjax.Run.load(tmp_path / "run").config):
        assert [getattr(config, name) for name in theirs] == [getattr(defaults, name) for name in theirs]
    assert copy.stats().pages_in_use == llm.stats().pages_in_use > 0
    assert len(finish(copy)) == 3 and chosen[1:] == [True] and not (tmp_path / "theirs").exists()
    for config in (mirjax.LLM.restore(tmp_path / "snapshot", **theirs).config, llm.fork().config):
        assert {name: getattr(config, name) for name in theirs} == theirs


def test_default_pools_that_were_sized_for_a_larger_share_of_the_device_are_sized_again(tiny, tmp_path, monkeypatch):
    llm = engine(tiny, num_pages=None, gpu_memory_utilization=0.95)
    llm.save(tmp_path)
    monkeypatch.setattr(Placement, "pool_bytes", lambda *_: llm.config.pool_bytes // 2)
    assert restore(tmp_path).config.num_pages == llm.config.num_pages // 2


def test_an_image_in_a_snapshot_must_be_within_the_limit_of_whoever_restores_it(tmp_path):
    from support.checkpoints import make_vision_checkpoint
    from support.images import asking, picture

    llm = engine(make_vision_checkpoint(tmp_path / "vision", "qwen3.5"))
    llm.submit(asking("What?", picture(40, 60, 0)), greedy())
    llm.save(tmp_path / "snapshot")
    with pytest.raises(mirjax.SnapshotError, match=r"past the limit of 2,399.*max_image_pixels"):
        restore(tmp_path / "snapshot", max_image_pixels=2399)


def rewrite_manifest(folder, **changes):
    """With checksums that are right, as any writer of a snapshot can make them."""
    manifest = json.loads((folder / folders.MANIFEST).read_text())
    del manifest["sha256"]
    subfolder = folder / manifest["subfolder"]
    manifest["files"] = {name: folders._measure(subfolder / name) for name in manifest["files"]}
    manifest |= changes
    (folder / folders.MANIFEST).write_text(json.dumps(manifest | {"sha256": folders._digest(manifest)}))


@pytest.mark.parametrize("way", ["subfolder", "relative file", "absolute file", "link", "pipe", "commit", "array"])
def test_nothing_in_a_snapshots_folder_leads_out_of_it(tmp_path, way):
    folder, outside = (shutil.copytree(KEPT, tmp_path / name) for name in ("snapshot", "outside"))
    (subfolder,) = folder.glob("snapshot-*")
    measured = folders._measure(outside / folders.MANIFEST)
    changes = {
        "subfolder": {"subfolder": f"../outside/{subfolder.name}"},
        "relative file": {"files": {f"values/../../../outside/{folders.MANIFEST}": measured}},
        "absolute file": {"files": {str(outside / folders.MANIFEST): measured}},
        "commit": {"commit": "../outside"},
    }
    if way == "link":
        shutil.rmtree(subfolder / "values")
        (subfolder / "values").symlink_to(outside / subfolder.name / "values")
    elif way == "pipe":
        os.mkfifo(subfolder / "values" / "more")
    elif way == "array":
        metadata = subfolder / "values" / "_METADATA"
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"use_ocdbt": False}))
    rewrite_manifest(folder, **changes.get(way, {}))
    with pytest.raises(mirjax.SnapshotError, match=r"which no save writes|link to a folder|form that save writes"):
        restore(folder, model=tmp_path / "never read")


def test_a_snapshot_whose_files_are_links_is_read(tmp_path):
    linked = shutil.copytree(KEPT, tmp_path / "snapshot", copy_function=os.symlink)
    assert (linked / folders.MANIFEST).is_symlink()
    np.testing.assert_equal(folders.Reader(linked).read("values"), folders.Reader(KEPT).read("values"))


def test_at_every_moment_of_a_save_the_folder_holds_the_earlier_snapshot_or_the_new(llm, tmp_path, monkeypatch):
    llm.save(folder := tmp_path / "snapshot")
    in_mid_flight(llm)
    moments = []

    def keeping(work):
        def after_a_copy(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return work(*arguments, **options)

        return after_a_copy

    with monkeypatch.context() as patch:
        for owner, name in ((folders.Writer, "write"), (folders.Writer, "_sweep"), (Path, "replace")):
            patch.setattr(owner, name, keeping(getattr(owner, name)))
        llm.save(folder)
    assert [len(restore(each).handles()) for each in moments] == [0, 0, 0, 0, 3]


def test_a_save_that_fails_harms_no_request_no_snapshot_and_no_other_folder(tiny, llm, tmp_path, monkeypatch):
    llm.save(folder := tmp_path / "snapshot")
    handles, before = in_mid_flight(llm), sorted(folder.rglob("*"))
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path, message in (
        (tmp_path, "holds notes.txt"),
        (notes, "nothing was saved"),
        (notes / "in", "check the path"),
    ):
        with pytest.raises(mirjax.SnapshotError, match=message):
            llm.save(path)
    for path in (None, "", "gs://bucket/snapshot", Path("gs://bucket/snapshot")):
        with pytest.raises(mirjax.InvalidArgumentError, match="a path on this machine"):
            llm.save(path)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(mirjax.SnapshotError, match="No space left"):
        patch.setattr(os, "fsync", full)
        llm.save(folder)
    assert sorted(folder.rglob("*")) == before and sorted(os.listdir(tmp_path)) == ["notes.txt", "snapshot"]
    assert not restore(folder).handles() and not llm.stats().failed_steps
    judge(tiny, [handle.result() for handle in handles[:2]])


def test_a_running_or_sleeping_engine_gives_a_copy_that_is_awake(tiny, llm, copy_of):
    in_mid_flight(llm)
    llm.sleep("recompute")
    sleeper = copy_of(llm)
    assert llm._core.runner._state is None
    llm.wake()
    handles = llm.handles()
    llm.start()
    copy = copy_of(llm)
    expected = [handle.result() for handle in handles]
    assert_alike(finish(sleeper), expected)
    for handle in copy.handles():
        assert_alike(handle.completions(), [expected[handle.ids[0]]])


def test_neither_side_of_a_hand_over_waits_for_a_link_that_it_lacks(tiny, llm, copy_of, monkeypatch):
    going, pull = threading.Event(), decode.DecodeSide._pull
    monkeypatch.setattr(decode.DecodeSide, "_pull", lambda *arguments: going.wait() and pull(*arguments))
    with engine(tiny, **TIGHT) as prefiller:
        try:
            llm.pair(prefiller)
            for prompt in random_prompts(9, 14, 7):
                llm.submit(prompt, greedy(4))
            llm.step()
            eventually(lambda: prefiller.stats().remote == 2)
            assert phases(llm) == {"receiving", "waiting"}
            decoder, other = copy_of(llm), copy_of(prefiller)
        finally:
            going.set()
        assert_idle(other)
        assert_alike(completions := finish(decoder), finish(llm))
    assert len(completions) == 3 == llm.stats().handovers and not other.handles()
    judge(tiny, completions)


@pytest.mark.usefixtures("on_cpus")
@pytest.mark.redundant
def test_replicas_split_heads_and_a_draft_models_pages(tiny, tmp_path, caplog):
    llm = engine(tiny, **SPLIT, speculation=tiny)
    in_mid_flight(llm, steps=1)
    assert all(state.running for state in llm.state)
    llm.save(tmp_path)
    fork, expected = llm.fork(), finish(llm)
    assert llm.stats().accepted_drafts == llm.stats().drafts > 0
    for copy in (fork, restore(tmp_path)):
        assert results(finish(copy)) == results(expected) and totals(copy) == totals(llm)
    sizes = {"max_num_seqs": 2, "data_parallel_size": None, "tensor_parallel_size": None}
    alone = restore(tmp_path, mesh=jax.make_mesh((1,), ("x",)), speculation=None, **sizes)
    assert_alike(finish(alone), expected)
    assert (
        "data_parallel_size changed" in caplog.text and alone.stats().generated_tokens == llm.stats().generated_tokens
    )
    judge(tiny, expected[:2])


def test_an_encoder_and_an_embedding_in_flight(tmp_path, copy_of):
    from support.encoder_checkpoints import make_bert_checkpoint

    llm, prompts = engine(make_bert_checkpoint(tmp_path / "bert", tokenizer=False)), random_prompts(20, 9)
    expected, run, copies = llm.embed(prompts), llm._loop.run_until, []
    llm._loop.run_until = lambda *arguments: copies.append(copy_of(llm)) or run(*arguments)
    llm.embed(prompts[:1])
    assert [each.finish_reason for each in finish(copies[0])] == ["stop"] and copies[0].stats().completed == 3
    np.testing.assert_array_equal(copies[0].embed(prompts), expected)


def test_a_snapshot_of_another_schedulers_state_recomputes(tiny, tmp_path, monkeypatch, caplog):
    llm = engine(tiny, **TIGHT)
    in_mid_flight(llm)
    llm.save(tmp_path / "snapshot")
    assert restore(tmp_path / "snapshot").stats().pages_in_use and "another release" not in caplog.text
    monkeypatch.setattr(forms, "STATE_VERSION", forms.STATE_VERSION + 1)
    monkeypatch.setattr(stored, "STATE", None)
    later = restore(tmp_path / "snapshot")
    assert not later.stats().pages_in_use and "another release" in caplog.text
    assert_alike(finish(later), finish(llm))


@pytest.mark.parametrize("release", ["the same", "another"])
def test_a_stored_constraint_that_is_now_refused_fails_its_request_alone(tmp_path, monkeypatch, release):
    from support.checkpoints import make_checkpoint

    llm, schema = engine(make_checkpoint(tmp_path / "model")), '{"const": 9007199254740993}'
    with pytest.raises(mirjax.InvalidArgumentError, match="json_schema cannot be enforced"):
        mirjax.SamplingParams(json_schema=schema)
    with llm.record() as run:
        bound = llm.submit("a", mirjax.SamplingParams(json_schema={"const": "a long text" * 9}, max_tokens=99, n=2))
        free = llm.submit("b", greedy(40))
        llm.step()
    object.__setattr__(bound.submission.source.params, "json_schema", schema)  # As an earlier release accepted it.
    llm.save(tmp_path / "snapshot")
    run.save(tmp_path / "run")
    assert schema in [
        command.requests[0].params.json_schema for command in mirjax.Run.load(tmp_path / "run").inputs[:2]
    ]
    if release == "another":
        monkeypatch.setattr(forms, "STATE_VERSION", forms.STATE_VERSION + 1)
    later = restore(tmp_path / "snapshot")
    *failed, other = finish(later)
    assert [each.error_code for each in failed] == ["invalid_params"] * 2 and "json_schema" in failed[0].error
    assert failed[0].token_ids and failed[0].token_ids == bound.completions()[0].token_ids[: len(failed[0].token_ids)]
    assert_alike([other], [free.result()])
    assert_idle(later)


def test_a_snapshot_of_the_first_version_opens(tmp_path, caplog):
    model = lasting_model(tmp_path)
    llm = restore(KEPT, model=model)
    assert "another release" in caplog.text and llm.stats().preempted
    assert llm.stats().completed == 2 and llm.stats().generated_tokens > 6
    ours = finish(llm)
    assert_alike(ours, finish(lasting_run(model)))
    judge(model, ours, greedy=False)
    assert [len(ours), len(ours[0].prompt_logprobs), len(ours[0].top_logprobs)] == [4, 6, 20]


def test_no_type_that_snapshots_of_the_first_version_hold_has_lost_a_name():
    first = json.loads(KEPT.with_suffix(".json").read_text())
    assert "Picture" in first and first.pop("Submitted") and "Submitted" in format_1.MIGRATIONS
    for tag, fields in first.items():
        assert set(fields) <= set(forms.LASTING.schema[tag]), tag


def test_no_counter_of_the_first_version_is_dropped():
    """They are stored by name, and a name that a release does not know is left out."""
    with reading(KEPT) as reader:
        ledger = forms.LASTING.loads(reader.read("values")["lasting"].tobytes())["ledger"]
    histories = [sample.history for submitted in ledger.submitted for sample in submitted.samples]
    assert len(ledger.counters[0]) == 19 and ledger.counters[0].keys() <= set(Counters._fields)
    assert any(histories) and all(history.keys() <= set(History._fields) for history in histories)
