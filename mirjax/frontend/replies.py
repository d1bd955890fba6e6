"""Decides how a chat's reply is parsed, and turns a `tool_choice` that demands a call into a grammar."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mirjax.frontend.prompts import Conversation
from mirjax.frontend.reply_formats import ReplyFormat, Template, format_of
from mirjax.frontend.reply_parser import ReplySpec, takes_the_rest
from mirjax.frontend.tool_types import with_plain_types
from mirjax.types.checks import boolean, suggestion
from mirjax.types.errors import CheckpointError, InvalidArgumentError
from mirjax.types.params import SamplingParams

ToolChoice = str | Mapping[str, Any]
_FUNCTION_NAME = re.compile(r"[\w.:/-]+")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class ToolUse(NamedTuple):
    """What a chat may or must call.

    Attributes:
        tools: Those that the model is shown.
        forced: The schema of the arguments of each function that it must choose among. Empty if it need call none.
        parallel: Whether it may make several calls.
    """

    tools: Sequence[Any] | None
    forced: Mapping[str, Mapping[str, Any]]
    parallel: bool

    @staticmethod
    def of(tools: Sequence[Any] | None, choice: ToolChoice, parallel: bool) -> "ToolUse":
        parallel = boolean("parallel_tool_calls", parallel)
        if choice in ("auto", "none"):
            return ToolUse(tools if choice == "auto" else None, {}, parallel)
        function = choice.get("function") if isinstance(choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if choice != "required" and not isinstance(name, str):
            raise InvalidArgumentError(
                "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}, "
                f"but is {choice!r:.80}"
            )
        if not tools:
            raise InvalidArgumentError("tool_choice demands a call, but there are no tools; give tools")
        functions = dict(map(_signature, _schemas(tools)))
        if name is None:
            return ToolUse(tools, functions, parallel)
        if name not in functions:
            raise InvalidArgumentError(f"tool_choice names no tool: {name!r:.80}; {suggestion(name[:80], functions)}")
        return ToolUse(tools, {name: functions[name]}, False)


class Replies:
    """A checkpoint's replies. Its own response template is used if it has one, and otherwise that of its family."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._markers = functools.lru_cache(maxsize=64)(self._find_markers)

    def format_for(self, options: Mapping[str, Any]) -> ReplyFormat:
        """The format of the chat template that these options of `apply_chat_template` select."""
        try:
            return format_of(self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools")))
        except (ValueError, TypeError):  # Rendering then says what is wrong with the template.
            return format_of("")

    def plan(
        self, form: ReplyFormat, prompt: str, params: SamplingParams, use: ToolUse
    ) -> tuple[ReplySpec, SamplingParams]:
        """How to parse the reply to a rendered prompt, and the params with the grammar of any forced call."""
        if params.constrained:
            if use.forced:
                raise InvalidArgumentError(
                    "a schema, regex, grammar or choices already constrain the output; leave out that, or tool_choice"
                )
            return ReplySpec(), params
        if use.forced:
            template = form.forced_template(list(use.forced))
        else:
            template = getattr(self._tokenizer, "response_template", None) or form.template
        prefix, fields = _message_start(template, prompt), template["fields"]
        if not use.tools and takes_the_rest(fields.get("content")):
            fields = {name: field for name, field in fields.items() if name != "tool_calls"}
        if list(fields) == ["content"] and takes_the_rest(fields["content"]):
            return ReplySpec(), params

        text = json.dumps(template | {"fields": fields})
        if use.forced:
            params = dataclasses.replace(params, grammar=form.grammar(use.forced, prefix, parallel=use.parallel))
        tools = json.dumps(list(map(with_plain_types, _schemas(use.tools))), default=str) if use.tools else None
        return ReplySpec(text, prefix, tools, self._markers(text), bool(use.forced), use.parallel), params

    def _find_markers(self, template: str) -> tuple[tuple[int, str], ...]:
        """The special tokens that a template names, in a literal or in a pattern."""
        named = "\n".join(_strings(json.loads(template))).replace("\\", "")
        added = self._tokenizer.added_tokens_decoder.items()
        return tuple((token, entry.content) for token, entry in added if entry.special and entry.content in named)


def with_reasoning_key(messages: Conversation, key: str) -> Conversation:
    """Copies earlier reasoning to the key that the chat template reads.

    gpt-oss's template refuses a call that has both reasoning and content, so there the content stays alone.
    """

    def keyed(message: Mapping[str, Any]) -> Mapping[str, Any]:
        reasoning = message.get("reasoning_content")
        if not isinstance(reasoning, str) or key in message or ("tool_calls" in message and message.get("content")):
            return message
        return {**message, key: reasoning}

    return list(map(keyed, messages))


def with_descriptions(tools: Sequence[Any]) -> list[Any]:
    """Gives an empty description to each tool that has none, since the OpenAI protocol makes it optional."""

    def described(tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or function.get("description") is not None:
            return tool
        return {**tool, "function": {**function, "description": ""}}

    return list(map(described, tools))


def _message_start(template: Template, prompt: str) -> str:
    """The part of the assistant's message that the prompt already has."""
    try:
        anchors = list(_anchor(json.dumps(template)).finditer(prompt))
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"the checkpoint's response_template is not valid ({error}); repair it, or set "
            "llm.tokenizer.response_template to None"
        ) from error
    return prompt[anchors[-1].start() :] if anchors else ""


@functools.lru_cache(maxsize=64)
def _anchor(template: str) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template(json.loads(template)).start_anchor_re


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _schemas(tools: Sequence[Any]) -> list[Any]:
    """The tools, with each Python function replaced by its JSON schema."""
    from transformers.utils import get_json_schema

    try:
        return [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:  # transformers has an exception of its own for each kind of fault.
        raise InvalidArgumentError(f"a tool cannot be described: {error}") from error


def _signature(tool: Any) -> tuple[str, dict[str, Any]]:
    """A tool's name, and the schema of its arguments."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str) or not _FUNCTION_NAME.fullmatch(name):
        raise InvalidArgumentError(f"a tool needs a name of letters, digits, _ and -, but one is {tool!r:.80}")
    parameters = function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise InvalidArgumentError(f"the parameters of {name} must be an object's schema, but are {parameters!r:.80}")
    return name, {**parameters, "type": "object"}
