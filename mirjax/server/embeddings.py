"""Answers a request for embeddings."""

import base64
import functools
from typing import Any

from starlette.responses import Response

from mirjax.server.backend import Backend
from mirjax.server.errors import invalid, raise_failure
from mirjax.server.protocol import EmbeddingBody
from mirjax.server.translation import listed
from mirjax.server.wire import json_response
from mirjax.server.workers import Workers
from mirjax.types.outputs import Embedding


async def embed(body: EmbeddingBody, backend: Backend, workers: Workers) -> Response:
    """`LLM.embed` blocks, so it gets one batch at a time. A client that goes away then costs at most that batch."""
    options = body.model_dump(include={"pooling", "normalize", "truncate", "prefix"})
    options |= {"details": True, "lora": backend.adapter(body.model)}
    prompts, size = listed(body.input), backend.config.max_num_seqs
    size = min(size, backend.config.max_waiting or size)
    results: list[Embedding] = []
    for start in range(0, len(prompts), size):
        batch = functools.partial(backend.engine.embed, prompts[start : start + size], **options)
        for result in await workers.run_awake(backend, batch):
            raise_failure(result.error and f"input {len(results)}: {result.error}", result.error_code)
            results.append(result)
        if body.dimensions not in (None, width := len(results[0].vector)):
            raise invalid("dimensions", f"this model's embeddings have {width} dimensions; leave dimensions out")
    return await workers.run(lambda: json_response(_listing(body, backend, results)))


def _listing(body: EmbeddingBody, backend: Backend, results: list[Embedding]) -> dict[str, Any]:
    def encoded(result: Embedding) -> str | list[float]:
        if body.encoding_format == "base64":
            return base64.b64encode(result.vector.astype("<f4").tobytes()).decode()
        return result.vector.tolist()

    data = [{"object": "embedding", "index": index, "embedding": encoded(item)} for index, item in enumerate(results)]
    tokens = sum(result.tokens for result in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": body.model or backend.name, "data": data, "usage": usage}
