"""JSON responses and server-sent events, as bytes and ASGI messages."""

import json
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response
from starlette.types import Message

from mirjax.server.errors import ApiError

EVENT_STREAM_START: Message = {
    "type": "http.response.start",
    "status": 200,
    "headers": [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")],
}
END_OF_EVENTS = b"data: [DONE]\n\n"
# It writes ASCII, so no client can take a character of the text for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def json_response(value: Any, status: int = 200) -> Response:
    return Response(_ENCODER.encode(value), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body, error.status)
    response.headers.update(error.headers)
    return response


def events(values: Iterable[Any]) -> bytes:
    return "".join(f"data: {_ENCODER.encode(value)}\n\n" for value in values).encode()


def body_part(data: bytes, *, last: bool = False) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": not last}
