"""What `--image` asks of the engine."""

from types import SimpleNamespace
from unittest import mock

import pytest

from mirjax import Prompt, SamplingParams
from mirjax.cli import chat, generate
from mirjax.cli.main import main
from support.images import asking


@pytest.fixture
def engine(monkeypatch):
    llm = mock.MagicMock(default_params=SamplingParams())
    llm.__enter__.return_value = llm
    llm.stream.return_value = [
        SimpleNamespace(text="", completion=SimpleNamespace(text="Yes", token_ids=[], error=None))
    ]
    for command in (chat, generate):
        monkeypatch.setattr(command, "load_engine", lambda values: llm)
    return llm


def test_generate_asks_a_prompt_with_no_placeholder_as_a_chat_turn(engine):
    for prompts in (["Hi"], ["<image><image>Hi"], ["Hi", "Yo"]):
        assert main(["generate", "--image=a", "--image=b", *(f"--prompt={text}" for text in prompts)]) == 0
    streamed = [call.args[0] for call in engine.stream.call_args_list]
    assert streamed == [asking("Hi", "a", "b"), Prompt("<image><image>Hi", images=["a", "b"])]
    assert engine.chat.call_args.args[0] == [asking("Hi", "a", "b"), asking("Yo", "a", "b")]


def test_chat_gives_the_images_with_the_first_turn(engine):
    assert main(["chat", "--image=a", "--prompt=Hi", "--prompt=Why?"]) == 0
    later = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]
    assert engine.stream.call_args.args[0] == asking("Hi", "a") + later
