"""One of vLLM's names gets the exact name to use, from the table that the manual shows."""

import dataclasses
import re

import pytest

import mirjax
from mirjax.cli.main import main
from mirjax.config import CONFIG_FIELDS
from mirjax.server.options import OPTION_FIELDS
from mirjax.server.protocol import ChatBody
from mirjax.types.params import PARAM_FIELDS
from mirjax.types.vllm_names import ABSENT, RENAMED
from support.engines import greedy
from support.notebooks import ROOT

HEADINGS = {
    "config field": "Arguments of `LLM`",
    "sampling parameter": "`SamplingParams`",
    "argument": "Arguments of `generate`, `chat` and the other calls",
    "prompt option": "Prompts",
    "attribute of LLM": "Methods of `LLM`",
    "attribute of Completion": "Outputs",
    "server option": "Options of the server",
    "request field": "Fields of an HTTP request",
    "name in mirjax": "Classes",
}


def tables():
    sections = (
        "\n".join(
            [f"### {HEADINGS[kind]}\n\n| in vLLM | use |\n|---|---|", *(f"| `{a}` | {b} |" for a, b in rows.items())]
        )
        for kind, rows in RENAMED.items()
    )
    return "\n\n".join(sections) + "\n"


def test_the_manuals_page_ends_with_the_table():
    assert (ROOT / "docs/guides/vllm.md").read_text().endswith(tables()), f"end the page with:\n{tables()}"


def test_every_name_gets_its_advice_and_no_guess(llm, tiny):
    (completion,) = llm.generate([1], greedy(1))
    attempts = {
        "config field": lambda name: mirjax.LLM(tiny, **{name: 1}),
        "sampling parameter": lambda name: mirjax.SamplingParams(**{name: 1}),
        "argument": lambda name: llm.generate([1], **{name: 1}),
        "prompt option": lambda name: llm.generate({name: 1}),
        "attribute of LLM": lambda name: getattr(llm, name),
        "attribute of Completion": lambda name: getattr(completion, name),
        "server option": lambda name: llm.serve(**{name: 1}),
        "name in mirjax": lambda name: exec(f"from mirjax import {name}"),
    }
    for kind, attempt in attempts.items():
        for name, advice in {**dict.fromkeys(ABSENT.get(kind, ()), "leave it out"), **RENAMED[kind]}.items():
            with pytest.raises((mirjax.InvalidArgumentError, AttributeError, ImportError)) as raised:
                attempt(name)
            assert str(raised.value).endswith(advice) and not getattr(raised.value, "name", None), name
    with pytest.raises(mirjax.InvalidArgumentError, match="did you mean 'temperature'"):
        mirjax.SamplingParams(temprature=1)
    with pytest.raises(mirjax.InvalidArgumentError, match="use prompt_logprobs=True, top_logprobs=5"):
        mirjax.SamplingParams(prompt_logprobs=5)
    assert not hasattr(llm, "absent") and not hasattr(mirjax, "absent")


def test_the_advice_names_only_what_exists():
    fields = {field.name for kind in (mirjax.Completion, mirjax.Prompt) for field in dataclasses.fields(kind)}
    arguments = {
        "llm",
        "mirjax",
        "mesh",
        "params",
        "prompts",
        "chat_template_kwargs",
        "pooling",
        "normalize",
        "truncate",
        "chat_template",
    }
    ours = {*CONFIG_FIELDS, *PARAM_FIELDS, *fields, *arguments, *dir(mirjax), *dir(mirjax.LLM), *dir(mirjax.Handle)}
    for rows in RENAMED.values():
        for code in re.findall(r"`([^`]+)`", " ".join(rows.values())):
            if not code.startswith(("HF_", "jax.", "'")):
                assert set(re.findall(r"(?<!['\w])[A-Za-z_]+", code)) <= {
                    *ours,
                    "NAME",
                    "FOLDER",
                    "True",
                    *OPTION_FIELDS,
                    *ChatBody.model_fields,
                }, code


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--max-model-len=64", "write it as --config.max_model_len"),
        ("--max-tokens=4", "write it as --max_tokens"),
        ("--served-model-name=policy", "use `name`"),
        ("--allowed-origins=*", "leave it out"),
        ("--block-size=16", "use `page_size`"),
        ("--config.enforce_eager", "leave it out"),
    ],
)
def test_a_flag_gets_the_same_advice(flag, advice, capsys):
    assert main(["generate" if "tokens" in flag else "serve", flag]) == 2 and advice in capsys.readouterr().err
