"""How each family of chat templates writes reasoning and tool calls.

A format has a response template for transformers' `parse_response`, and the form in which a grammar forces a call.
"""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mirjax.types.constraints.compiler import JSON_STYLE

Template = dict[str, Any]
_TEXT = {"content": "text", "repeats": True, "join": "\n"}
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """One family's assistant message.

    Attributes:
        template: The response template.
        call: The text of a forced call before its name, between that and its JSON arguments, and after those.
        separator: The text between two calls, or None if a message has at most one.
        thought: The text before and after the reasoning, if the family reasons.
        after_thought: The text between the reasoning and a call.
        reasoning_key: The key of a message from which the chat template reads earlier reasoning.
        needs_descriptions: Whether the chat template fails on a tool that has no description.
    """

    template: Template
    call: tuple[str, str, str]
    separator: str | None = None
    thought: tuple[str, str] | None = None
    after_thought: str = ""
    reasoning_key: str = "reasoning_content"
    needs_descriptions: bool = False

    def grammar(self, functions: Mapping[str, Mapping[str, Any]], prefix: str, *, parallel: bool) -> str:
        """A Lark grammar for calls of these functions, given as the schema of each one's arguments by name.

        `prefix` is the part of the message that the chat template wrote.
        """
        before, between, after = self.call
        start = "call"
        if parallel and self.separator is not None:
            start += f" ({_literal(self.separator)} call)*"
        rules = [f"call: ({' | '.join(f'call_{index}' for index in range(len(functions)))}) {_literal(after)}"]
        for index, (name, schema) in enumerate(functions.items()):
            arguments = json.dumps({**schema, "x-guidance": JSON_STYLE})
            rules.append(f"call_{index}: {_literal(before + name + between)} arguments_{index}")
            rules.append(f"arguments_{index}: %json {arguments}")
        if self.thought is not None and self.thought[1] not in prefix:
            opening, closing = self.thought
            start = f"THOUGHT {start}" if opening in prefix else f"({_literal(opening)} THOUGHT)? {start}"
            rules.append(f"THOUGHT: (ANY & ~(ANY {_literal(closing)} ANY)) {_literal(closing + self.after_thought)}")
            rules.append("ANY: /(?s:.*)/")
        return "\n".join([f"start: {start}", *rules])

    def forced_template(self, names: Sequence[str]) -> Template:
        """The response template for the output of `grammar`, in which a string may hold a call's closing text."""
        before, between, after = map(re.escape, self.call)
        follows = r"\Z" if self.separator is None else rf"{re.escape(self.separator)}{before}|\Z"
        name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        calls = {
            "open_pattern": f"{before}(?P<name>{name}){between}",
            "close_pattern": f"{after}(?={follows})",
            "repeats": True,
            "content": "json",
            "transform": _CALL,
        }
        return self.template | {"fields": self.template["fields"] | {"tool_calls": calls}}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _template(anchor: str | list[str], **fields: Mapping[str, Any]) -> Template:
    return {"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": fields}


_JSON_CALL = ('{"name": "', '", "arguments": ', "}")
# Only a message's start opens a thought. The tag is an ordinary token, which an answer may mention.
_THINK = {"open_pattern": r"\A\s*<think>", "close": "</think>", **_TEXT}
_QWEN_CONTENT = {"close": "<|im_end|>", **_TEXT}

QWEN = ReplyFormat(
    _template(
        "<|im_start|>assistant\n",
        reasoning_content=_THINK,
        tool_calls={
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        content=_QWEN_CONTENT,
    ),
    call=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    separator="\n",
    thought=("<think>", "</think>"),
    after_thought="\n\n",
)
# Qwen3-Coder and Qwen3.5 write each argument in a tag. A schema can only be enforced on JSON, so a forced call is that.
QWEN_XML = dataclasses.replace(
    QWEN,
    template=_template(
        "<|im_start|>assistant\n",
        reasoning_content=_THINK,
        tool_calls={
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _CALL,
        },
        content=_QWEN_CONTENT,
    ),
)
# A call is a whole message of JSON.
LLAMA = ReplyFormat(
    _template(
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        tool_calls={
            "open_pattern": r"<\|python_tag\|>|\A\s*(?=\{)",
            "close": ["<|eot_id|>", "<|eom_id|>"],
            "repeats": True,
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "{content.name}", "arguments": "{content.parameters}"},
            },
        },
        content={"close": ["<|eot_id|>", "<|eom_id|>"], **_TEXT},
    ),
    call=('{"name": "', '", "parameters": ', "}"),
)
GEMMA = ReplyFormat(
    _template(
        ["<|turn>model\n", "<tool_response|>"],
        reasoning_content={"open": "<|channel>thought", "close": "<channel|>", **_TEXT},
        tool_calls={
            "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{]+)",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
            "transform": _CALL,
        },
        content={"close": ["<turn|>", "<|tool_response>"], **_TEXT},
    ),
    call=("<|tool_call>call:", "", "<tool_call|>"),
    separator="",
    thought=("<|channel>thought", "<channel|>"),
)
# The model names a call's recipient after the channel, and the chat template names it before.
GPT_OSS = ReplyFormat(
    _template(
        "<|start|>assistant",
        reasoning_content={"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **_TEXT},
        tool_calls={
            "open_pattern": (
                r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[^\s<]+)(?:<\|channel\|>\w+)?"
                r" ?(?:<\|constrain\|>)?\w*<\|message\|>"
            ),
            "close": ["<|call|>", "<|end|>"],
            "repeats": True,
            "content": "json",
            "transform": _CALL,
        },
        content={
            "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>",
            "close": ["<|return|>", "<|end|>"],
            **_TEXT,
        },
    ),
    call=("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", ""),
    thought=("<|channel|>analysis<|message|>", "<|end|>"),
    after_thought="<|start|>assistant",
    reasoning_key="thinking",
    needs_descriptions=True,
)
_R1_ANCHOR = "<\N{FULLWIDTH VERTICAL LINE}Assistant\N{FULLWIDTH VERTICAL LINE}>"
# DeepSeek-R1, and the Qwen and Llama models distilled from it.
R1 = ReplyFormat(
    _template(_R1_ANCHOR, reasoning_content=_THINK, content=_TEXT),
    call=_JSON_CALL,
    thought=("<think>", "</think>"),
    after_thought="\n\n",
)
# Any other model has no calls of its own, but a grammar can still force one. The anchor matches nothing.
UNKNOWN = ReplyFormat({"start_anchor_pattern": "(?!)", "fields": {"content": _TEXT}}, call=_JSON_CALL)

# The first entry whose texts are all in a chat template gives its format.
_SIGNATURES = (
    (("<|start|>assistant", "<|channel|>"), GPT_OSS),
    (("<|turn>", "<|tool_call>"), GEMMA),
    (("<|start_header_id|>",), LLAMA),
    (("<|im_start|>", "<function="), QWEN_XML),
    (("<|im_start|>", "<tool_call>"), QWEN),
    (("<|im_start|>", "</think>"), QWEN),
    ((_R1_ANCHOR, "</think>"), R1),
)


def format_of(chat_template: str) -> ReplyFormat:
    """Goes by the chat template and not the architecture, since a fine-tune may have another family's template."""
    found = next((form for texts, form in _SIGNATURES if all(text in chat_template for text in texts)), UNKNOWN)
    if found.thought is not None and found.thought[1] not in chat_template:
        fields = {name: field for name, field in found.template["fields"].items() if name != "reasoning_content"}
        return dataclasses.replace(found, template=found.template | {"fields": fields}, thought=None)
    return found
