import functools
import threading

import pytest

from mirjax.runtime.background import in_order


def test_works_run_side_by_side_but_never_more_than_asked():
    meeting, taken = threading.Barrier(3, timeout=60), []

    def work(number):
        if number < 3:
            meeting.wait()
        return number

    def works():
        for number in range(7):
            assert number - len(taken) < 3
            yield functools.partial(work, number)

    for result in in_order(works(), 3):
        taken.append(result)
    assert taken == list(range(7))


def test_a_failure_is_raised_once_the_others_have_ended():
    release, ended = threading.Event(), []

    def fail():
        threading.Timer(0.05, release.set).start()
        raise MemoryError

    with pytest.raises(MemoryError):
        list(in_order([fail, lambda: ended.append(release.wait(60))], 2))
    assert ended == [True]


def test_with_no_thread_to_be_had_the_caller_does_the_work(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert list(in_order([threading.get_ident] * 3, 2)) == [threading.get_ident()] * 3
