"""The request bodies of the OpenAI protocol, and of `/tokenize` and `/detokenize`.

A field that is null counts as absent. Unknown fields are dropped inside messages and tools, since clients send back
whatever they were given. At the top level they are sampling parameters, or else errors.
"""

import dataclasses
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from mirjax.server.errors import ApiError
from mirjax.types.params import MAX_TOP_LOGPROBS, PARAM_FIELDS, SamplingParams

T = TypeVar("T")
# The most choices of one request, over all its prompts.
MOST_CHOICES = 1024
# These return arrays, or take some whose shapes would compile a step while every other client waits.
PYTHON_FIELDS: tuple[str, ...] = (
    "hidden_states",
    "return_logits",
    "return_routed_experts",
    "capture",
    "capture_positions",
)
PYTHON_FIELDS += ("patch", "hook_args")
# Sampling parameters that the protocol has under another name.
RENAMED_FIELDS = {"lora": "model", "top_logprobs": "logprobs"}

# Without `fail_fast`, a list of a million wrong items would make a million errors.
Many = Annotated[list[T], Field(fail_fast=True)]
Some = Annotated[list[T], Field(fail_fast=True, min_length=1)]
Batch = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=2048)]
Ids = Annotated[list[int], Field(fail_fast=True, min_length=1, max_length=2**20)]
Texts = Annotated[str | Ids | Batch[str] | Batch[Ids], Field(union_mode="left_to_right")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
FunctionName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
# Every step searches for stop strings, so their size is limited for the sake of other requests.
Stop = Annotated[str, Field(max_length=256)]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


class TextPart(Part):
    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Part):
    url: str


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None


# Some chat templates take a time that is quadratic in the number of messages.
Messages = Annotated[Some[Message], Field(max_length=4096)]


class Function(Part):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class ChosenFunction(Part):
    name: FunctionName


class NamedToolChoice(Part):
    type: Literal["function"]
    function: ChosenFunction


class NamedSchema(Part):
    value: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Part):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            raise _explained(error) from None

    @classmethod
    def schema_for_clients(cls) -> dict[str, Any]:
        """Its JSON schema for an OpenAPI document, with the definitions that it refers to under `$defs`."""
        return cls.model_json_schema(ref_template="#/components/schemas/{model}")


class GenerationBody(Body):
    """What both kinds of completion take. Its extra fields are those of `SamplingParams`."""

    model_config = ConfigDict(extra="allow")

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    seed: Int64 | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=64)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None

    return_token_ids: bool | None = None
    context_key: Annotated[str, Field(max_length=256)] | None = None
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    timeout_s: Annotated[float, Field(ge=0, le=10**9)] | None = None

    @classmethod
    def schema_for_clients(cls) -> dict[str, Any]:
        schema = super().schema_for_clients()
        for field in dataclasses.fields(SamplingParams):
            if field.name not in (*cls.model_fields, *PYTHON_FIELDS, *RENAMED_FIELDS):
                description = PARAM_FIELDS[field.name].description
                schema["properties"][field.name] = _schema_of(field.type) | {"description": description}
        return schema | {"additionalProperties": False}


class CompletionBody(GenerationBody):
    prompt: Texts
    echo: bool | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    suffix: str | None = None


class ChatFields(BaseModel):
    """What decides a chat's prompt, beside its messages."""

    tools: Annotated[Many[Tool], Field(max_length=512)] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None


class ChatBody(ChatFields, GenerationBody):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    modalities: Many[Literal["text"]] | None = None

    # These concern billing, storage and routing at OpenAI, and change no answer.
    metadata: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    user: str | None = None

    pooling: str | Annotated[Many[str], Field(max_length=8)] | None = None
    normalize: bool | None = None
    truncate: bool | Count | None = None
    prefix: Annotated[str, Field(max_length=4096)] | None = None


class TokenizeBody(ChatFields, Body):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Annotated[Many[int], Field(max_length=2**20)]


def _schema_of(annotation: Any) -> dict[str, Any]:
    """Any value, for a type that JSON cannot describe."""
    try:
        return pydantic.TypeAdapter(annotation).json_schema()
    except pydantic.PydanticUserError:
        return {}


def _explained(error: pydantic.ValidationError) -> ApiError:
    """A value that fits no branch of a union has an error for each. The deepest is for the branch that was meant."""
    found = error.errors(include_url=False)
    same_field = [problem for problem in found if problem["loc"][:1] == found[0]["loc"][:1]]
    problem = max(same_field, key=lambda problem: (len(problem["loc"]), not problem["type"].endswith("_type")))
    if not problem["loc"]:
        return ApiError(400, f"the body must be a JSON object: {problem['msg']}")
    first, *rest = problem["loc"]
    param = str(first)[:80] + "".join(
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in filter(_is_key, rest)
    )
    if problem["type"] == "missing":
        return ApiError(400, f"{param} is missing; give it", param=param, code="missing_required_parameter")
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"unknown field {param!r}; leave it out", param=param, code="unknown_parameter")
    return ApiError(400, f"{param} is {problem['input']!r:.80}: {problem['msg']}", param=param, code="invalid_value")


def _is_key(step: int | str) -> bool:
    """pydantic also puts the name of a union's branch in a path."""
    return isinstance(step, int) or (step.isidentifier() and step.islower() and step not in ("str", "int", "bool"))
