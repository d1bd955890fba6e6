"""Two real processes, as one sharded engine and as a prefill/decode pair."""

import contextlib
import signal
import threading
import time

import pytest

import mirjax
from support.engines import assert_idle, engine, eventually, greedy, random_prompts
from support.marks import redundant
from support.processes import child, completions_of, free_port, join, plain, say

pytestmark = pytest.mark.slow
# One request on each replica at a time, so that each process compiles only two steps.
SIZES = {"max_num_seqs": 1, "host_pages": 40}
TIMEOUT_S = 3


def judge(model, said, **options):
    from support.oracle import assert_same_answer

    assert_same_answer(model, completions_of(said), **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With experts, and with no tokenizer to load."""
    from support.checkpoints import WINDOW_FAMILIES, make_checkpoint

    name, settings = WINDOW_FAMILIES["gpt-oss"]
    return str(make_checkpoint(tmp_path_factory.mktemp("model"), name, tokenizer=False, **settings))


def one_script(model, port, rank, sizes, folder):
    """The second process is slow, and alone in its cancel. The first alone has a timeout that passes on its clock."""
    join(port, rank)
    llm, prompts = engine(model, **SIZES, **sizes), random_prompts(43, 5, 18)
    first = llm.generate(prompts, greedy(6))
    llm.offload_cache()
    first += llm.generate(prompts[0], greedy(2))
    unseeded = llm.generate(prompts[1], mirjax.SamplingParams(max_tokens=6, n=2, ignore_eos=True))
    scores = [each.token_logprobs for each in llm.score(prompts[2], first[2].token_ids)]

    kept, dropped = (llm.submit(prompt, greedy(20)) for prompt in prompts[1:])
    llm.step()
    (kept if rank else dropped).cancel()
    timed = llm.submit(mirjax.Prompt(token_ids=prompts[0], timeout_s=1000), greedy(20))
    llm.step()
    with pytest.raises(mirjax.SnapshotError, match=r"nothing was saved.*holds config.json"):
        llm.save(model)
    llm.save(folder)
    copies = []
    for copy in (mirjax.LLM.restore(folder, compilation_cache=False, progress=False), llm.fork()):
        assert not copy.stats().preempted and copy.stats().pages_in_use == llm.stats().pages_in_use > 0
        copies += [handle.result() for handle in copy.handles()]
        copy.close()
    if rank == 0:
        llm._core.clock.set(llm._core.clock.now() + 1000)
    ended = [handle.result() for handle in (kept, dropped, timed)]

    llm.start()
    handles = []
    for prompt in prompts:
        handles.append(llm.submit(prompt, greedy(9)))
        time.sleep(0.1 * rank)
    llm.clear_cache()
    background = [handle.result() for handle in handles]
    assert_idle(llm)
    results = {"first": first, "unseeded": unseeded, "ended": ended, "background": background, "copies": copies}
    say({name: plain(each) for name, each in results.items()} | {"scores": scores, "steps": llm.stats().steps})

    eventually(lambda: not llm._loop.running)
    llm._shell.started = False  # So that the request is still in flight when the other process goes.
    handle = llm.submit(prompts[1], greedy(200))
    llm.step()
    say("running")
    input()
    llm._shell.hosts._timeout_s = TIMEOUT_S  # Compiling is over.
    if rank:
        signal.raise_signal(signal.SIGKILL if sizes.get("expert_parallel_size") else signal.SIGSTOP)
    say(plain([handle.result()]))
    with pytest.raises(mirjax.PeerError, match="has stopped"):
        llm.generate(prompts[1], greedy())
    llm.close()
    say("closed")


@pytest.mark.parametrize(
    ("sizes", "devices"),
    [({"tensor_parallel_size": 2}, 1), redundant({"data_parallel_size": 4, "expert_parallel_size": 2}, 2)],
    ids=["heads across hosts, and one hangs", "replicas and experts, and one is killed"],
)
def test_every_process_of_one_engine_gets_all_the_results_and_none_outwaits_a_lost_one(model, sizes, devices, tmp_path):
    port = free_port()
    with contextlib.ExitStack() as stack:
        arguments = [(model, port, rank, sizes, str(tmp_path)) for rank in (0, 1)]
        both = [stack.enter_context(child(one_script, *own, devices=devices)) for own in arguments]
        ours, theirs = (each.hear() for each in both)
        assert ours == theirs
        judge(model, ours["first"] + ours["background"] + ours["ended"][:1])
        assert ours["copies"][:2] == ours["copies"][2:] and ours["copies"][0] == ours["ended"][0]
        judge(model, ours["copies"])
        judge(model, ours["unseeded"], greedy=False)
        assert ours["unseeded"][0]["token_ids"] != ours["unseeded"][1]["token_ids"]
        assert ours["first"][3]["cache_source"] == "host"
        assert ours["scores"][0] == pytest.approx(ours["first"][2]["logprobs"], abs=1e-4)
        assert [each["finish_reason"] for each in ours["ended"]] == ["length", "cancelled", "timeout"]
        assert [each.hear() for each in both] == ["running"] * 2
        for each in both:
            each.tell()
        (lost,) = both[0].hear()
        assert lost["error_code"] == "peer_lost" and "process" in lost["error"] and lost["token_ids"]
        assert both[0].hear() == "closed"


def prefill_side(model):
    llm = engine(model, **SIZES, tensor_parallel_size=2)
    say(llm.listen())
    while input():
        eventually(lambda: not llm._core.clients)
        assert_idle(llm)
        say(dict(llm.stats()))


def test_a_prefill_process_serves_a_decode_one_and_its_death_costs_only_time(model, monkeypatch, caplog):
    from mirjax.disagg.carriers import Transfer

    with child(prefill_side, model, devices=2) as prefiller:
        llm, prompts = engine(model, max_num_seqs=2), random_prompts(43, 5, 18)
        llm.pair(prefiller.hear())
        judge(model, plain(llm.generate(prompts, greedy(9))))
        prefiller.tell()
        assert prefiller.hear()["computed_tokens"] == 66 and llm.stats().computed_tokens == 3 * 8

        take, killed = Transfer.take, threading.Event()

        def dying(*arguments):
            prefiller.process.kill()
            prefiller.process.wait()
            killed.set()
            return take(*arguments)

        monkeypatch.setattr(Transfer, "take", dying)
        judge(model, plain(llm.generate(random_prompts(20, 30, 9, seed=1), greedy(9))))
        assert killed.is_set() and "the other engine is gone" in caplog.text
        assert llm.stats().handovers == 3 and llm.stats().failed_handovers >= 2
        assert_idle(llm)
        llm.close()


def decode_side(model, address):
    from mirjax.disagg.decode import DecodeSide

    DecodeSide._pull = lambda *arguments: time.sleep(1000)
    llm = engine(model, **SIZES)
    llm.pair(address)
    llm.generate(random_prompts(30), greedy())


def test_the_prefill_side_frees_what_it_holds_for_a_decode_process_that_is_killed(model):
    with engine(model, max_num_seqs=2, peer_timeout_s=10**6) as llm:
        with child(decode_side, model, llm.listen()):
            eventually(lambda: llm.stats().remote)
            assert llm.stats().pages_in_use == 8
        eventually(lambda: not llm.stats().remote)
        assert_idle(llm)
