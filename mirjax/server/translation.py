"""Turns a request's body into the arguments of `LLM.submit`."""

import inspect
import json
from typing import Any

from mirjax.server.errors import ApiError, invalid
from mirjax.server.protocol import (
    MOST_CHOICES,
    PYTHON_FIELDS,
    RENAMED_FIELDS,
    ChatBody,
    ChatFields,
    CompletionBody,
    GenerationBody,
    ImagePart,
    Message,
    RefusalPart,
    TextPart,
    ToolCall,
)
from mirjax.types.constraints import KINDS
from mirjax.types.params import PARAM_FIELDS, SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.vllm_names import vllm_advice

_DEFAULT_COMPLETION_TOKENS = 16
_MOST_IMAGES = 128
# The extra fields are checked again for each prompt, so this limits their JSON times the number of prompts.
_MOST_EXTRA_CHARS = 2**22
_UNSUPPORTED = {
    "functions": "give tools",
    "function_call": "give tool_choice",
    "audio": "leave it out",
    "verbosity": "leave it out",
    "web_search_options": "leave it out",
}
_QUEUEING = {"context_key", "priority", "timeout_s"}


def needs_compiling(body: GenerationBody) -> bool:
    """Whether preparing it may take seconds, for a grammar or for images."""
    if body.response_format is not None or any(kind in (body.model_extra or {}) for kind in KINDS):
        return True
    if not isinstance(body, ChatBody):
        return False
    return body.tool_choice not in (None, "auto", "none") or _count_images(body.messages) > 0


def listed(texts: str | list[int] | list[str] | list[list[int]]) -> list[Any]:
    """A list of prompts, each a text or token ids."""
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts


def completion_prompts(body: CompletionBody) -> list[Prompt]:
    prompts, queueing = listed(body.prompt), _given(body, _QUEUEING)
    if (count := len(prompts) * (body.n or 1)) > MOST_CHOICES:
        raise invalid("prompt", f"the prompts and n make {count} choices, but the limit is {MOST_CHOICES}; send fewer")
    return [Prompt(item, **queueing) if isinstance(item, str) else Prompt(None, item, **queueing) for item in prompts]


def completion_params(body: CompletionBody, lora: str | None) -> SamplingParams:
    if body.suffix:
        raise _unsupported("suffix", "write the model's fill-in-the-middle tokens into the prompt")
    if body.best_of not in (None, 1, body.n):
        raise _unsupported("best_of", "ask for n choices with logprobs, and pick one")
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "max_tokens is 0, so there would be no output; raise it, or set echo")
    # With 0 only the prompt is wanted, but the engine's requests sample at least one token.
    fields = {"max_tokens": _DEFAULT_COMPLETION_TOKENS if body.max_tokens is None else max(body.max_tokens, 1)}
    if body.logprobs is not None:
        fields["top_logprobs"] = body.logprobs
        if body.echo:
            fields["prompt_logprobs"] = True
    return _params(body, lora, fields)


def chat_params(body: ChatBody, lora: str | None) -> SamplingParams:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs; set that to true")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return _params(body, lora, {"max_tokens": limit, "top_logprobs": body.top_logprobs or 0})


def chat_options(body: ChatFields, tokenizer: Any) -> dict[str, Any]:
    """The keyword arguments of `LLM.chat`."""
    options = _given(body, {"tools", "tool_choice", "parallel_tool_calls", "continue_final_message", *_QUEUEING})
    variables = _given(body, {"reasoning_effort"}) | (body.chat_template_kwargs or {})
    if variables and tokenizer is not None:
        # These are arguments of transformers, and `chat_template` would run a client's own template.
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "messages", "conversations"}
        if refused := sorted((reserved - {"documents"}) & set(variables)):
            raise invalid("chat_template_kwargs", f"{refused[0]} is no variable of the chat template; leave it out")
    return options | {"tools": options.get("tools") or None, "chat_template_kwargs": variables}


def conversation(messages: list[Message]) -> list[dict[str, Any]]:
    """The messages as chat templates take them. They are built anew, so no key can name a file."""
    if (count := _count_images(messages)) > _MOST_IMAGES:
        raise invalid("messages", f"the messages have {count} images, but the limit is {_MOST_IMAGES}; send fewer")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _params(body: GenerationBody, lora: str | None, fields: dict[str, Any]) -> SamplingParams:
    """What a request leaves out has the protocol's default, and not that of the checkpoint's generation config."""
    extra = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, value in extra.items():
        _check_extra(name, value)
    prompts = len(listed(body.prompt)) if isinstance(body, CompletionBody) else 1
    if (size := len(json.dumps(extra))) * prompts > _MOST_EXTRA_CHARS:
        problem = f"the extra fields have {size:,} characters for each of {prompts} prompts"
        raise ApiError(400, f"{problem}, but the limit is {_MOST_EXTRA_CHARS:,} in all; send fewer of either")
    fields = extra | _given(body, set(type(body).model_fields) & set(PARAM_FIELDS)) | fields
    if fields.get("top_p") == 0:
        fields |= {"top_p": 1.0, "top_k": 1}
    if body.stop is not None:
        fields["stop"] = [text for text in ([body.stop] if isinstance(body.stop, str) else body.stop) if text]
    if (wanted := body.response_format) is not None and wanted.type != "text":
        if taken := [kind for kind in KINDS if kind in fields]:
            raise invalid("response_format", f"response_format and {taken[0]} each constrain the output; give one")
        if wanted.type == "json_object":
            fields["json_schema"] = {"type": "object"}
        elif wanted.json_schema is None:
            raise invalid("response_format.json_schema", "response_format.json_schema is missing; give it")
        else:
            fields["json_schema"] = wanted.json_schema.value or {}
    return SamplingParams(**fields, lora=lora)


def _check_extra(name: str, value: Any) -> None:
    if name in PYTHON_FIELDS:
        raise _unsupported(name, "it reads or replaces arrays, so use the Python API")
    if name in RENAMED_FIELDS:
        raise _unsupported(name, f"give it as {RENAMED_FIELDS[name]}")
    if name in _UNSUPPORTED:
        raise _unsupported(name, _UNSUPPORTED[name])
    if advice := vllm_advice("request field", name):
        raise ApiError(400, f"unknown field {name!r}; {advice}", param=name, code="unknown_parameter")
    if name not in PARAM_FIELDS:
        try:
            SamplingParams(**{name[:80]: value})  # Its error says what to use instead.
        except (ValueError, TypeError) as error:
            raise ApiError(400, str(error), param=name[:80], code="unknown_parameter") from None


def _unsupported(name: str, fix: str) -> ApiError:
    return ApiError(400, f"{name} is not supported here; {fix}", param=name, code="unsupported_parameter")


def _given(body: Any, names: set[str]) -> dict[str, Any]:
    return body.model_dump(include=names, exclude_none=True)


def _count_images(messages: list[Message]) -> int:
    parts = (part for message in messages if isinstance(message.content, list) for part in message.content)
    return sum(isinstance(part, ImagePart) for part in parts)


def _message(message: Message, path: str) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise invalid(f"{path}.content", f"{path}.content is missing; give a string, or a list of parts")
    # Few templates know the role `developer`, and many fail on a content of None.
    fields = {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}
    result: dict[str, Any] = fields | _given(message, {"name", "reasoning_content", "tool_call_id"})
    if isinstance(message.content, list) and message.content:
        result["content"] = [_part(part, f"{path}.content[{index}]") for index, part in enumerate(message.content)]
    if message.tool_calls:
        calls = enumerate(message.tool_calls)
        result["tool_calls"] = [_call(call, f"{path}.tool_calls[{index}].function.arguments") for index, call in calls]
    return result


def _part(part: TextPart | RefusalPart | ImagePart, path: str) -> dict[str, Any]:
    if not isinstance(part, ImagePart):
        return {"type": "text", "text": part.text if isinstance(part, TextPart) else part.refusal}
    if not part.image_url.url.startswith("data:"):
        raise invalid(
            f"{path}.image_url.url",
            "the server fetches no URL and reads no file; send the image inline, as data:image/png;base64,...",
        )
    return {"type": "image", "image": part.image_url.url}


def _call(call: ToolCall, path: str) -> dict[str, Any]:
    """Templates take the arguments as an object, and the protocol has them as JSON text."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise invalid(path, f"{path} must be a JSON object as text, but is {call.function.arguments!r:.80}")
    return _given(call, {"id", "type"}) | {"function": {"name": call.function.name, "arguments": arguments}}
