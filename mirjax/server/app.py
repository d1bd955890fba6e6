"""The routes."""

import functools
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mirjax.server import translation
from mirjax.server.backend import Backend
from mirjax.server.embeddings import embed
from mirjax.server.errors import ApiError, invalid
from mirjax.server.gateway import Gateway, Traffic
from mirjax.server.generation import Generation
from mirjax.server.metrics import CONTENT_TYPE, Metrics
from mirjax.server.options import ServerOptions
from mirjax.server.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, EmbeddingBody, TokenizeBody
from mirjax.server.wire import error_response, json_response
from mirjax.server.workers import Workers
from mirjax.version import __version__

B = TypeVar("B", bound=Body)
_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_PATHS = (*_BODIES, "/v1/models", "/health", "/metrics")
# Up to this size, parsing a body takes less time than handing it to a thread.
_SMALL_BODY_BYTES = 2**14


class Routes:
    """A route's docstring is its description in `/openapi.json`."""

    def __init__(self, backend: Backend, metrics: Metrics) -> None:
        self._backend, self._metrics = backend, metrics
        self._text, self._compiling, self._embedding = Workers(8), Workers(4), Workers(32)

    async def chat_completions(self, request: Request) -> Response:
        """Generates the assistant's next message."""
        return self._generation(await self._read(request, ChatBody))

    async def completions(self, request: Request) -> Response:
        """Continues texts or token ids."""
        return self._generation(await self._read(request, CompletionBody))

    async def embeddings(self, request: Request) -> Response:
        """Embeds texts or token ids."""
        return await embed(await self._read(request, EmbeddingBody), self._backend, self._embedding)

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt, or of messages under the chat template."""
        body = await self._read(request, TokenizeBody)
        return await self._text.run(functools.partial(self._tokenize, body))

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        body = await self._read(request, DetokenizeBody)
        self._backend.adapter(body.model)
        return await self._text.run(lambda: json_response({"prompt": self._backend.detokenize(body.tokens)}))

    async def models(self) -> Response:
        """Lists the model and its adapters."""
        return json_response({"object": "list", "data": list(map(self._backend.describe, self._backend.model_names()))})

    async def model(self, model: str) -> Response:
        """Describes the model or one of its adapters."""
        return json_response(self._backend.describe(model))

    async def health(self) -> Response:
        """Whether the engine is open. It needs no API key."""
        return json_response({"status": "asleep" if self._backend.asleep else "ok"})

    async def metrics(self) -> Response:
        """The engine's counters and the server's latencies, for Prometheus."""
        return Response(self._metrics.text(), media_type=CONTENT_TYPE)

    async def _read(self, request: Request, kind: type[B]) -> B:
        data = request.scope.pop("body")  # The gateway has read it.
        if len(data) <= _SMALL_BODY_BYTES:
            return kind.read(data)
        return await self._text.run(functools.partial(kind.read, data))

    def _generation(self, body: ChatBody | CompletionBody) -> Generation:
        preparing = self._compiling if translation.needs_compiling(body) else self._text
        return Generation(body, self._backend, self._metrics, preparing, self._text)

    def _tokenize(self, body: TokenizeBody) -> Response:
        backend = self._backend
        backend.adapter(body.model)
        if body.messages is not None and body.prompt is None:
            options = translation.chat_options(body, backend.tokenizer)
            tokens = backend.tokenize_chat(translation.conversation(body.messages), options)
        elif body.prompt is not None and body.messages is None:
            tokens = backend.tokenize(body.prompt, add_special_tokens=body.add_special_tokens is not False)
        else:
            raise invalid("prompt", "give either prompt or messages")
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": backend.config.max_model_len})


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes parse their own bodies, off the event loop, so FastAPI does not know their schemas."""
        if self.openapi_schema is not None:
            return self.openapi_schema
        document = super().openapi()
        shared = document.setdefault("components", {}).setdefault("schemas", {})
        for path, kind in _BODIES.items():
            schema = kind.schema_for_clients()
            shared |= schema.pop("$defs", {})
            content = {"application/json": {"schema": schema}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document


def make_app(backend: Backend, options: ServerOptions, traffic: Traffic) -> FastAPI:
    metrics = Metrics(lambda: backend.engine.stats(), lambda: traffic.working, _PATHS)
    routes = Routes(backend, metrics)
    # FastAPI's documentation pages would load scripts from other sites.
    app = _App(title="mirjax", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/embeddings")(routes.embeddings)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{model:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.exception_handler(HTTPException)(_no_route)
    app.add_middleware(Gateway, options=options, traffic=traffic, metrics=metrics)
    return app


async def _no_route(request: Request, cause: HTTPException) -> Response:
    what = f"{request.method} {request.scope['path']!r:.80}"
    error = ApiError(cause.status_code, f"there is no route {what}; the paths are {', '.join(_PATHS)}")
    error.headers.update(cause.headers or {})
    return error_response(error)
