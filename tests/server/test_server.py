"""Who may call a server, what it does with clients that misbehave, and how it ends."""

import concurrent.futures
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref

import openai
import pytest

import mirjax
from mirjax import InvalidArgumentError, MirjaxError
from mirjax.frontend.grammar import Grammars
from support.chats import QUESTION, ROOMY
from support.engines import engine, eventually, greedy
from support.serving import JSON, ask, begin, events_of, finish, in_progress, metrics

pytestmark = pytest.mark.xdist_group("server")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 4000}
# Some hundred kilobytes of events.
WORDY = {"messages": QUESTION, "max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


def text_of(server):
    return ask(server, TEXT, SHORT)[1]["choices"][0]["text"]


def paused(llm):
    """No step runs in the block, but requests can come and go."""
    return llm._core.paused("test")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com:80"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:9000", "Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Host": "[::1]:9000", "Sec-Fetch-Mode": "cors"}, 200),
    ],
)
def test_a_web_page_cannot_call_it(server, headers, status):
    found, _, answered = ask(server, TEXT, SHORT, JSON | headers)
    assert found == status
    assert not [name for name in answered if name.lower().startswith("access-control")]


def test_with_a_key_every_route_but_health_needs_it(llm, monkeypatch):
    monkeypatch.setenv("MIRJAX_API_KEY", "sesame")
    with llm.serve() as server:
        assert openai.OpenAI(base_url=server.url, api_key="sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=server.url, api_key="sesam").models.list()
        assert [ask(server, path)[0] for path in ("/health", "/metrics", "/openapi.json", "/other")] == [
            200,
            *[401] * 3,
        ]
        key = JSON | {"Authorization": "Bearer sesame"}
        assert ask(server, TEXT, SHORT, JSON | {"Authorization": "Bearer é"})[0] == 401
        assert ask(server, TEXT, SHORT, key | {"Host": "trainer:8000"})[0] == 200
        assert ask(server, TEXT, SHORT, key | {"Origin": "https://example.com"})[0] == 403


def test_wrong_options_are_refused_before_it_listens(llm, server):
    assert server.url.startswith("http://127.0.0.1:")
    for options, problem in [
        ({"host": "0.0.0.0"}, "it needs an API key"),
        ({"host": "0.0.0.0", "api_key": ""}, "api_key must be printable"),
        ({"host": ""}, "host must be"),
        ({"port": 70000}, "port must be at most 65535"),
        ({"max_request": 1}, "did you mean 'max_requests'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=problem):
            llm.serve(**options)
    with pytest.raises(MirjaxError, match=r"cannot listen on port.*give another"):
        llm.serve(port=int(server.url.split(":")[2].removesuffix("/v1")))


def test_a_large_body_gets_413_unread_and_a_late_one_408(llm):
    with llm.serve(max_body_bytes=1000, client_timeout_s=0.2) as server:
        assert ask(server, TEXT, json.dumps(SHORT).encode().ljust(1000))[0] == 200
        status, text = finish(begin(server, TEXT, b"", length=1001))
        assert (status, "raise max_body_bytes" in text) == (413, True)
        assert ask(server, TEXT, iter([b" " * 600] * 2))[0] == 413  # In chunks, with no declared length.
        assert finish(begin(server, TEXT, b"{", length=9))[0] == 408


def test_a_full_server_or_queue_gets_429(llm, chat_checkpoint):
    with llm.serve(max_requests=2) as server:
        with paused(llm):
            held = [begin(server, TEXT, SHORT) for _ in range(2)]
            eventually(lambda: in_progress(server) == 2)
            status, body, headers = ask(server, TEXT, SHORT)
            assert (status, body["error"]["type"], headers["retry-after"]) == (429, "rate_limit_error", "1")
            assert ask(server, "/health")[0] == 200
        assert [finish(connection)[0] for connection in held] == [200, 200]
    with engine(chat_checkpoint, **ROOMY, max_waiting=2) as limited, paused(limited), limited.serve() as server:
        status, body, _ = ask(server, TEXT, SHORT | {"n": 3, "stream": True})
        assert (status, body["error"]["code"], len(limited.state.requests)) == (429, "queue_full", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_cancels_its_request(llm, server, stream):
    before, gone = llm.stats(), metrics(server).get(("mirjax_http_requests_total", TEXT, "499"), 0)
    with begin(server, TEXT, LONG | {"prompt": ["Hi", "Ho"], "n": 3, "stream": stream}):
        eventually(lambda: llm.stats().generated_tokens > before.generated_tokens)
    eventually(lambda: not llm.state.requests and not in_progress(server))
    assert (llm.stats().failed - before.failed, llm.stats().completed) == (6, before.completed)
    assert metrics(server)["mirjax_http_requests_total", TEXT, "499"] == gone + 1


def with_small_buffers(server):
    server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    return server


def test_a_slow_reader_holds_up_no_one_and_loses_nothing(llm):
    with with_small_buffers(llm.serve()) as server:
        completed, slow = llm.stats().completed, begin(server, CHAT, WORDY | {"stream": True})
        eventually(lambda: llm.stats().completed > completed)
        assert text_of(server) == llm.generate("Hi", greedy())[0].text
        assert (in_progress(server), llm.stats().running) == (1, 0)
        choices = [event["choices"][0] for event in events_of(finish(slow)[1])]
        assert sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]) == 200


def test_a_reader_that_stops_is_dropped(llm):
    with with_small_buffers(llm.serve(client_timeout_s=0.2)) as server, begin(server, CHAT, WORDY | {"stream": True}):
        eventually(lambda: ("mirjax_http_requests_total", CHAT, "499") in metrics(server))
        assert in_progress(server) == 0
        server.close(0)


def test_a_slow_grammar_blocks_neither_steps_nor_other_requests(llm, server, monkeypatch):
    entered, release, compile_grammar = threading.Semaphore(0), threading.Event(), Grammars.compile

    def slowly(*arguments):
        entered.release()
        assert release.wait(120)
        return compile_grammar(*arguments)

    monkeypatch.setattr(Grammars, "compile", slowly)
    staying, *leaving = [begin(server, TEXT, {"prompt": "Hi", "regex": "ab"}) for _ in range(20)]
    try:
        assert entered.acquire(timeout=120)
        assert text_of(server) == llm.generate("Hi", greedy())[0].text
        for connection in leaving:
            connection.close()
        eventually(lambda: in_progress(server) == 1)
    finally:
        release.set()
    assert json.loads(finish(staying)[1])["choices"][0]["text"] == "ab"


def test_requests_wait_while_a_trainer_sleeps_the_engine_and_see_its_new_weights(chat_checkpoint):
    with engine(chat_checkpoint, **ROOMY) as llm, concurrent.futures.ThreadPoolExecutor() as pool:
        server, weights = llm.serve(), llm.weights()
        old = text_of(server)
        llm.sleep()
        asked = pool.submit(ask, server, TEXT, SHORT | {"return_token_ids": True})
        embedded = pool.submit(ask, server, "/v1/embeddings", {"input": "Hi"})
        eventually(lambda: in_progress(server) == 2)
        assert ask(server, "/health")[1] == {"status": "asleep"}
        llm.update_weights(weights | {"lm_head.weight": -weights["lm_head.weight"]})
        llm.wake()
        (choice,) = asked.result()[1]["choices"]
        assert choice["text"] == llm.generate("Hi", greedy())[0].text != old
        assert (choice["token_versions"], embedded.result()[0]) == ([1] * 8, 200)


def test_closing_lets_requests_finish_within_its_limit(llm):
    with concurrent.futures.ThreadPoolExecutor() as pool, llm.serve() as server:
        with paused(llm):
            held = begin(server, TEXT, SHORT)
            eventually(lambda: llm.state.requests)
            closing = pool.submit(server.close, 120)
            eventually(lambda: server._socket.fileno() < 0)
        assert json.loads(finish(held)[1])["choices"][0]["text"] == llm.generate("Hi", greedy())[0].text
        closing.result()

    with llm.serve(shutdown_timeout_s=0.05) as server, paused(llm):
        whole, streamed = (begin(server, TEXT, SHORT | {"stream": stream}) for stream in (False, True))
        eventually(lambda: len(llm.state.requests) == 2)
        streamed.recv(1, socket.MSG_PEEK)
        server.close()
        assert (finish(whole)[0], len(llm.state.requests)) == (503, 0)
        assert events_of(finish(streamed)[1])[-1]["error"]["code"] == "shutting_down"


def test_sigterm_lets_a_request_finish(llm):
    """The request's body arrives only after the signal."""
    data, answers = json.dumps(SHORT).encode(), []

    def client():
        with begin(server, TEXT, data[:5], len(data)) as held:
            try:
                eventually(lambda: in_progress(server) == 1)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            eventually(lambda: server._socket.fileno() < 0)
            held.sendall(data[5:])
            answers.append(json.loads(finish(held)[1]))

    server, thread, handler = llm.serve(), threading.Thread(target=client), signal.getsignal(signal.SIGTERM)
    server.wait(ready=thread.start)
    thread.join()
    assert answers[0]["choices"][0]["text"] == llm.generate("Hi", greedy())[0].text
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.redundant
def test_a_closed_server_does_not_keep_its_engine(chat_checkpoint):
    llm = engine(chat_checkpoint, **ROOMY)
    with llm.serve() as server:
        assert ask(server, "/v1/models")[0] == 200
    engine_ref = weakref.ref(llm)
    del llm
    gc.collect()
    assert (engine_ref(), repr(server).endswith("closed)")) == (None, True)


def test_without_the_extra_the_error_says_what_to_install(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(mirjax.MirjaxError, match=r"serving needs fastapi.*\[serve\]"):
        llm.serve()


@pytest.mark.redundant
def test_importing_mirjax_imports_no_web_framework():
    program = "import sys, mirjax.cli.main; assert not {'fastapi', 'starlette', 'uvicorn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
