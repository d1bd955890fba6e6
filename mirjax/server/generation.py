"""Runs one request for completions: submits its prompts, sends their output, and cancels whatever is left."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mirjax.engine.handle import Handle
from mirjax.server import translation
from mirjax.server.backend import Backend
from mirjax.server.errors import raise_failure
from mirjax.server.metrics import Metrics
from mirjax.server.protocol import ChatBody, CompletionBody
from mirjax.server.responses import ChatWriter, TextWriter, Writer
from mirjax.server.wire import END_OF_EVENTS, EVENT_STREAM_START, body_part, events, json_response
from mirjax.server.workers import Workers
from mirjax.types.outputs import Completion, Piece


class Generation(Response):
    """A response that does its work when it is sent, so that however sending ends, no request stays in the engine.

    Args:
        preparing: Tokenizes the prompts, and compiles any grammar.
        writing: Serialises a whole response.
    """

    def __init__(
        self, body: ChatBody | CompletionBody, backend: Backend, metrics: Metrics, preparing: Workers, writing: Workers
    ) -> None:
        super().__init__()
        self._body, self._backend, self._metrics = body, backend, metrics
        self._preparing, self._writing = preparing, writing
        self._handles: list[Handle] = []
        self._over = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            writer = await self._preparing.run_awake(self._backend, self._submit)
            if self._body.stream:
                await self._stream(writer, send)
            else:
                for handle in self._handles:
                    await handle.ended()
                response = await self._writing.run(functools.partial(self._whole, writer))
                await response(scope, receive, send)
        finally:
            self._over = True
            self._cancel()

    def _submit(self) -> Writer:
        """On a worker thread. If it is run again, it goes on from the first prompt that is not yet submitted."""
        body, backend = self._body, self._backend
        lora, options = backend.adapter(body.model), dict[str, Any]()
        prompts: Sequence[Any]
        if isinstance(body, ChatBody):
            params, prompts = translation.chat_params(body, lora), [translation.conversation(body.messages)]
            options = translation.chat_options(body, backend.tokenizer)
        else:
            params, prompts = translation.completion_params(body, lora), translation.completion_prompts(body)
        for prompt in prompts[len(self._handles) :]:
            self._handles.append(handle := backend.engine.submit(prompt, params, **options))
            if self._over:  # The client left meanwhile.
                self._cancel()
                break
            # A refused sample ends at once, so even a stream can answer with the error's own status.
            for completion in handle.failures():
                raise_failure(completion.error, completion.error_code)
        if isinstance(body, ChatBody):
            return ChatWriter(body, backend)
        echoes = [prompt.text or backend.detokenize(prompt.token_ids or ()) for prompt in prompts] if body.echo else []
        return TextWriter(body, backend, params, echoes)

    def _cancel(self) -> None:
        for handle in self._handles.copy():
            if not handle.done():
                handle.cancel()

    def _whole(self, writer: Writer) -> Response:
        completions = [completion for handle in self._handles for completion in handle.completions()]
        for completion in completions:
            self._finish(completion)
        return json_response(writer.whole(completions))

    async def _stream(self, writer: Writer, send: Send) -> None:
        async def forward(handle: Handle, first_index: int) -> None:
            async for piece in handle:
                if piece.completion is not None:
                    self._finish(piece.completion)
                write = functools.partial(_serialised, writer, first_index + piece.sample_index, piece)
                # An echoed prompt's log-probabilities can be megabytes.
                is_large = piece.completion is not None and piece.completion.prompt_logprobs is not None
                if data := await self._writing.run(write) if is_large else write():
                    await send(body_part(data))
                await asyncio.sleep(0)  # Neither call above yields while there is a backlog.

        await send(EVENT_STREAM_START)
        async with asyncio.TaskGroup() as group:
            for number, handle in enumerate(self._handles):
                group.create_task(forward(handle, number * len(handle.ids)))
        await send(body_part(events(writer.last_chunks()) + END_OF_EVENTS, last=True))

    def _finish(self, completion: Completion) -> None:
        raise_failure(completion.error, completion.error_code)
        self._metrics.observe(completion)


def _serialised(writer: Writer, index: int, piece: Piece) -> bytes:
    return events(writer.chunks(index, piece))
