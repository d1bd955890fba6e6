"""What the processes of one engine agree on, given what each has seen, and whose turn it is."""

import threading

import pytest

import mirjax
from mirjax.engine.hosts import Hosts, StepBroadcast
from mirjax.engine.locks import Locks
from mirjax.runtime import Placement


def meeting():
    hosts = Hosts(Placement.default(), timeout_s=10)

    def meet(leader, other, *, busy=False):
        hosts.share = lambda own: [leader, other]
        return hosts.agree(other, busy=busy)

    return meet


def test_the_leaders_clock_and_cancels_count_and_a_request_arrives_once_all_have_it():
    meet = meeting()
    assert meet(StepBroadcast(5, [1, 2], [7], None), StepBroadcast(9, [1], [8], "sleep")) == StepBroadcast(
        5, [1], [7], None
    )
    assert meet(StepBroadcast(6, [2], [], "sleep"), StepBroadcast(9, [], [], "sleep")).pause == "sleep"


@pytest.mark.parametrize(
    "other",
    [StepBroadcast(1, [2], [], None), StepBroadcast(1, [1], [], "wake"), StepBroadcast(1, [], [], "close")],
    ids=["prompt", "call", "close"],
)
def test_processes_that_part_ways_are_told(other):
    with pytest.raises(mirjax.PeerError, match="different calls"):
        meeting()(StepBroadcast(1, [1], [], "sleep" if other.pause == "wake" else None), other)


def test_a_call_that_one_process_never_makes_is_waited_for_only_so_long_once_nothing_runs():
    meet, other = meeting(), StepBroadcast(0, [], [], "sleep")
    for now, busy in ((1, True), (50, True), (51, False), (60, False)):
        assert meet(StepBroadcast(now, [1], [], None), other, busy=busy) == StepBroadcast(now, [], [], None)
    with pytest.raises(mirjax.PeerError, match="different calls"):
        meet(StepBroadcast(62, [1], [], None), other)


def test_processes_with_other_settings_are_refused():
    hosts = Hosts(Placement.default(), timeout_s=10)
    hosts.share = lambda own: [own, {"page_size": 8}]
    with pytest.raises(mirjax.PeerError, match="differ in their config"):
        hosts.require_equal("config", {"page_size": 4})


def test_a_thread_that_is_interrupted_while_it_waits_for_the_devices_leaves_the_line(monkeypatch):
    locks = Locks(lambda: None)

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with locks.use_devices():
        monkeypatch.setattr(threading.Condition, "wait_for", interrupted)
        with pytest.raises(KeyboardInterrupt), locks.use_devices():
            pass
    assert not locks.taken
