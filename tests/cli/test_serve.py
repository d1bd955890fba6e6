"""`mirjax serve` answers, and ends on SIGTERM once its requests have finished."""

import signal
import socket
import sys

import pytest

from mirjax.cli.main import main
from support.adapters import make_adapter
from support.engines import SMALL, greedy
from support.serving import ask, begin, events_of, finish, serve_command

CONFIG = [f"--config.{name}={value}" for name, value in SMALL.items()]
REQUEST = {"prompt": "Hi", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--host=0.0.0.0"], "it needs an API key"),
        (["--max_requests=0"], "max_requests must be"),
        (["--port=0", "--chat_template=absent.jinja"], "--chat_template takes its text or a file"),
        (["--port=0", "--lora=some/folder"], "--lora=NAME=some/folder"),
    ],
)
def test_wrong_flags_are_refused_before_the_model_loads(capsys, flags, problem):
    assert main(["serve", "--model=/no/model", *flags]) == 2
    assert problem in capsys.readouterr().err


@pytest.mark.redundant
def test_the_command_serves_its_adapters_and_its_template_and_exits_cleanly(tiny, llm, tmp_path):
    make_adapter(tmp_path, tiny, r=4, target_modules=["q_proj"])
    llm.add_lora("poet", tmp_path)
    command = [sys.executable, "-m", "mirjax", "serve", f"--model={tiny}", f"--lora=poet={tmp_path}", "--name=base"]
    (template := tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }}")
    with serve_command(*command, f"--chat_template={template}", *CONFIG) as (process, url):
        tokens = ask(url, "/tokenize", {"messages": [{"role": "user", "content": "Hi"}]})[1]["tokens"]
        assert tokens == llm.tokenizer.encode("Q: Hi", add_special_tokens=False)
        assert [model["id"] for model in ask(url, "/v1/models")[1]["data"]] == ["base", "poet"]
        held = begin(url, "/v1/completions", REQUEST | {"model": "poet", "stream": True})
        held.recv(1, socket.MSG_PEEK)  # The stream has begun, and its programs are still compiling.
        process.send_signal(signal.SIGTERM)
        text = "".join(event["choices"][0]["text"] for event in events_of(finish(held)[1]))
        assert text == llm.generate("Hi", greedy(lora="poet"))[0].text
        assert (process.wait(120), process.stderr.read()) == (0, "")
