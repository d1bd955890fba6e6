"""A decode's tokens wait in a buffer by slot, and reach their request whole and in order."""

import collections

import pytest

from mirjax.engine import output_processor
from mirjax.engine.request_output import RequestOutputState
from mirjax.scheduler.slots import SlotTable
from support.engines import assert_idle, engine, greedy, random_prompts, tokens_of
from support.oracle import assert_same_answer


def counting(monkeypatch, *methods):
    calls = collections.Counter()
    for owner, name in methods:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, m=method: calls.update([m.__name__]) or m(*args))
    return calls


def test_no_request_is_built_or_told_anything_while_it_decodes(llm, monkeypatch):
    calls = counting(monkeypatch, (SlotTable, "read"), (RequestOutputState, "accept"), (RequestOutputState, "report"))
    totals = []
    for length in (6, 60):
        calls.clear()
        llm.clear_cache()
        llm.generate(random_prompts(3, 4, 5), greedy(length))
        totals.append(dict(calls))
    assert totals[0] == totals[1] and totals[0]["accept"] == 3


def test_tokens_pass_through_full_buffers_and_preemptions(tiny, monkeypatch):
    monkeypatch.setattr(output_processor, "_BUFFERED_TOKENS", 6)
    llm, calls = (
        engine(tiny, admission_reserve=0, decode_headroom=0),
        counting(monkeypatch, (RequestOutputState, "extend")),
    )
    completions = llm.generate(random_prompts(9, 10, 11, 12), greedy(150))
    assert llm.stats().preemptions and calls["extend"] > 60
    assert [len(each.token_ids) for each in completions] == [150] * 4
    assert_same_answer(tiny, completions)
    assert_idle(llm)


@pytest.mark.parametrize("steps", [0, 3, 99], ids=["from the start", "from the middle", "after the end"])
def test_a_reader_gets_a_piece_for_each_step_whenever_it_begins(llm, steps):
    handle = llm.submit(random_prompts(5)[0], greedy(19))
    for _ in range(steps):
        llm.step()
    pieces = list(handle)
    assert [len(piece.token_ids) for piece in pieces] == [1, 4, 4, 4, 4, 2]
    assert [token for piece in pieces for token in piece.token_ids] == pieces[-1].completion.token_ids
    assert [value for piece in pieces for value in piece.logprobs] == pieces[-1].completion.logprobs


def test_a_cancel_and_a_close_keep_the_tokens_in_the_buffer(tiny):
    with engine(tiny) as llm:
        (whole,) = tokens_of(llm.generate(random_prompts(5), greedy(30)))
        cancelled, closed = (llm.submit(random_prompts(5)[0], greedy(30)) for _ in range(2))
        for _ in range(3):
            llm.step()
        lengths = [len(llm.state.requests[handle.ids[0]].tokens) - 5 for handle in (cancelled, closed)]
        cancelled.cancel()
    assert min(lengths) > 1 and tokens_of([cancelled.result(), closed.result()]) == [whole[:n] for n in lengths]


def test_a_stop_token_that_the_device_does_not_know_ends_the_output_there(llm):
    (whole,) = tokens_of(llm.generate(random_prompts(9), greedy(20)))
    last = next(index for index in (2, 3, 6, 7, 10) if whole[index] not in whole[:index])
    unused = [token for token in range(200) if token not in whole][:10]
    handle = llm.submit(random_prompts(9)[0], greedy(20, stop_token_ids=[*unused, whole[last]]))
    completion = handle.result()
    assert (completion.token_ids, completion.finish_reason) == (whole[: last + 1], "stop")
    assert len(completion.logprobs) == last + 1 == sum(len(piece.token_ids) for piece in handle)
