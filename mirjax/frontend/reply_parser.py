"""Turns a chat's output into an assistant message, with its reasoning and its tool calls, as the output grows."""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mirjax.frontend.detokenizer import Detokenizer
from mirjax.types.outputs import Completion, Piece

_TEXT_KEYS = {"content": "content"} | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning_content")
# A noncharacter. It is put into a special token that the model spelt out as text, so that no delimiter matches there.
_BREAK = "\ufdd0"
_CONTEXT_TOKENS = 16
_BLANK_LINES = re.compile(r"\A\s*\n")


class ReplySpec(NamedTuple):
    """How one chat's output is parsed. Snapshots store it by these names.

    Attributes:
        template: A response template, as JSON. With None, all of the output is content.
        prefix: The end of the prompt, from the start of the assistant's message.
        tools: The tools' names and the types of their arguments, as JSON. With None, nothing counts as a call.
        markers: The special tokens that the template names, each with its text.
        forced: A grammar forces the calls. It reads a marker as its text, however that is tokenized.
        parallel: Whether calls after the first count.
    """

    template: str | None = None
    prefix: str = ""
    tools: str | None = None
    markers: tuple[tuple[int, str], ...] = ()
    forced: bool = False
    parallel: bool = True

    @property
    def grammar_tokens(self) -> frozenset[int]:
        """The special tokens that the request's grammar may use."""
        return frozenset(token for token, _ in self.markers if self.forced)


class ReplyParser:
    """Parses one sample. Its message is the sum of its deltas, and does not depend on how the output was divided.

    Args:
        tokenizer: Finds where the markers lie in the text. None if the text already shows special tokens.
        prompt: The tokens before the output.
    """

    def __init__(self, spec: ReplySpec, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._spec = spec
        self._markers = _Markers(spec, tokenizer, prompt) if spec.markers and tokenizer is not None else None
        self._texts = {key: _Stripped() for key in _TEXT_KEYS.values()}
        self._message: dict[str, Any] = {"role": "assistant", "content": ""}
        self._regions: Any = None
        if spec.template is not None:
            from transformers.utils.chat_parsing import ResponseParser

            self._regions = ResponseParser(_region_template(spec.template), spec.prefix)
            for event in self._regions.initial_events:  # A continued message goes on with its spaces.
                if event["type"] == "region_chunk" and event["field"] in _TEXT_KEYS:
                    self._texts[_TEXT_KEYS[event["field"]]].begun |= bool(event["text"].strip())

    def piece(self, piece: Piece) -> Piece:
        """The sample's next piece, with its `delta`. The last one's completion gets its `message`."""
        ended = piece.completion
        delta = self._add(piece.text, piece.token_ids, ended)
        return dataclasses.replace(piece, delta=delta, completion=ended and self._with_message(ended))

    def whole(self, completion: Completion) -> Completion:
        """The completion with its `message`, from a parser that has had no piece."""
        self._add(completion.text, completion.token_ids, completion)
        return self._with_message(completion)

    def _with_message(self, completion: Completion) -> Completion:
        return dataclasses.replace(completion, message=self._message)

    def _add(self, text: str, tokens: Sequence[int], ended: Completion | None) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        if self._regions is None:
            self._extend(delta, "content", text)
            return delta
        events = self._regions.feed(text if self._markers is None else self._markers.restore(text, tokens))
        if ended is not None:
            events += self._regions.finalize()[1]
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in _TEXT_KEYS:
                self._add_text(delta, _TEXT_KEYS[event["field"]], event["text"])
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                self._add_calls(delta, event["value"], cut_off=ended is not None and ended.finish_reason != "stop")
        if ended is not None and self._has_no_regions(ended):
            self._add_text(delta, "content", ended.text)
        return delta

    def _has_no_regions(self, ended: Completion) -> bool:
        """Whether the model wrote plain text, in a format whose content begins only at a marker."""
        if self._message != {"role": "assistant", "content": ""} or self._spec.template is None:
            return False
        needs_marker = not takes_the_rest(json.loads(self._spec.template)["fields"].get("content"))
        return needs_marker and dict(self._spec.markers).keys().isdisjoint(ended.token_ids[:-1])

    def _add_text(self, delta: dict[str, Any], key: str, text: str) -> None:
        """A marker that closes nothing, such as an end token inside the reasoning, stays hidden."""
        text = text if self._markers is None else self._markers.remove(text)
        self._extend(delta, key, self._texts[key].add(text.replace(_BREAK, "")))

    def _add_calls(self, delta: dict[str, Any], region: Mapping[str, str], *, cut_off: bool) -> None:
        """What is not a whole and valid call goes to the content, so that nothing that the model wrote is lost."""
        text = region["opening"] + region["body"] + region["closing"]
        calls = [] if cut_off and not region["closing"] else _parse_calls(self._spec, text)
        if not calls:
            self._add_text(delta, "content", text)
        elif self._spec.parallel:
            self._extend(delta, "tool_calls", calls)
        elif "tool_calls" not in self._message:
            self._extend(delta, "tool_calls", calls[:1])

    def _extend(self, delta: dict[str, Any], key: str, more: Any) -> None:
        if more:
            for target in (delta, self._message):
                target[key] = target.get(key, more[:0]) + more


def takes_the_rest(field: Mapping[str, Any] | None) -> bool:
    """Whether a template's field has no opening delimiter, and so gets the text that is in no other."""
    return field is not None and "open" not in field and "open_pattern" not in field


class _Stripped:
    """Passes on a growing text without the blank lines at its start, and the whitespace at its end."""

    def __init__(self) -> None:
        self.begun, self._held = False, ""

    def add(self, text: str) -> str:
        text = self._held + text if self.begun else _BLANK_LINES.sub("", self._held + text)
        shown = text.rstrip()
        self.begun, self._held = self.begun or bool(shown), text[len(shown) :]
        return shown


class _Markers:
    """Puts the special tokens that delimit a message back into its text, which leaves them out.

    The text decides what counts, so whatever a stop string has cut off is never parsed.
    """

    def __init__(self, spec: ReplySpec, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._spellings, self._tokenizer, self._forced = dict(spec.markers), tokenizer, spec.forced
        self._pattern = re.compile("|".join(map(re.escape, self._spellings.values())))
        self._longest = max(map(len, self._spellings.values()))
        # The tokens since the last marker, a few before those, and the length of the text up to that marker.
        self._run, self._context, self._offset = list[int](), list(prompt[-_CONTEXT_TOKENS:]), 0
        self._waiting: collections.deque[tuple[int, str]] = collections.deque()
        self._passed, self._tail = 0, ""

    def restore(self, text: str, tokens: Sequence[int]) -> str:
        """The next part of the text, with its markers. The text may lag behind the tokens."""
        for token in tokens:
            if token in self._spellings:
                self._offset += self._end_run()
                self._waiting.append((self._offset, self._spellings[token]))
            else:
                self._run.append(token)
        parts, start = [], 0
        while self._waiting and self._waiting[0][0] <= self._passed + len(text):
            offset, spelling = self._waiting.popleft()
            stop = max(offset - self._passed, start)
            parts += [self._broken(text[start:stop]), spelling]
            start, self._tail = stop, ""
        self._passed += len(text)
        return "".join([*parts, self._broken(text[start:])])

    def remove(self, text: str) -> str:
        return self._pattern.sub("", text)

    def _end_run(self) -> int:
        """The length of the text of the tokens since the last marker."""
        if not self._run:
            return 0
        text = Detokenizer.of(self._tokenizer, self._context, (), skip_special_tokens=True)
        text.add_last(self._run)
        self._context, self._run = (self._context + self._run)[-_CONTEXT_TOKENS:], []
        return len(text.output)

    def _broken(self, text: str) -> str:
        """Breaks each marker that ordinary tokens spell, before its last character."""
        if self._forced:
            return text
        tail, self._tail = self._tail, (self._tail + text)[-self._longest :]
        for match in reversed(list(self._pattern.finditer(tail + text))):
            if (last := match.end() - 1 - len(tail)) >= 0:
                text = text[:last] + _BREAK + text[last:]
        return text


@functools.lru_cache(maxsize=64)
def _region_template(template: str) -> Any:
    """The template with every field read as text, so that no output makes its parser raise.

    A region of calls comes out with its delimiters, ready for `_parse_calls`.
    """
    from transformers.utils.chat_parsing.response_templates import load_response_template

    spec = json.loads(template)
    fields = {}
    for name, field in load_response_template(spec).fields.items():
        delimiters = {key: value for key, value in spec["fields"][name].items() if key.startswith(("open", "close"))}
        fields[name] = delimiters | {"transform": "{content}"}
        if name == "tool_calls" and field.open_re is not None:
            fields[name] = {
                "open_pattern": f"(?P<opening>{field.open_re.pattern})(?P<closing>)",
                "content_args": {"strip": False},
                "transform": {"opening": "{opening}", "body": "{content}", "closing": "{closing}"},
            }
            if field.close_re is not None:
                fields[name]["close_pattern"] = f"(?P<closing>{field.close_re.pattern})"
        elif name == "tool_calls":
            fields[name] |= {"transform": {"opening": "", "body": "{content}", "closing": ""}}
    return load_response_template(spec | {"fields": fields})


def _parse_calls(spec: ReplySpec, text: str) -> list[dict[str, Any]]:
    """The calls in one region, or none if it is malformed."""
    from transformers.utils.chat_parsing import parse_response

    if spec.template is None or spec.tools is None:
        return []
    template = json.loads(spec.template)
    template |= {"defaults": {}, "fields": {"tool_calls": template["fields"]["tool_calls"]}}
    try:
        found = parse_response(text, template, prefix="", tools=json.loads(spec.tools))["tool_calls"]
        return [_call(call) for item in _as_list(found) for call in _as_list(item)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _call(parsed: Mapping[str, Any]) -> dict[str, Any]:
    function = parsed.get("function", parsed)
    name, arguments = function["name"], function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call is a name and an object of arguments")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return json.loads(json.dumps(call, ensure_ascii=False, allow_nan=False).replace(_BREAK, ""))
