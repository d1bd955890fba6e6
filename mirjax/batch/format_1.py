"""The checks that output in format 1 stored. Its digests must come out to the byte, so nothing here may change."""

from collections.abc import Mapping
from typing import Any

from mirjax.batch.rows import digest_of
from mirjax.engine import LLM
from mirjax.params import SamplingParams

_ENGINE_SETTINGS = ("seed", "max_model_len", "context_overflow", "image_options")
_EMBEDDING_OPTIONS = ("pooling", "normalize", "prefix", "truncate")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def default_params(llm: LLM) -> SamplingParams:
    """Those under the flags when it was written, so that the rest of its rows are sampled as the first were."""
    generation = llm._shell.parts.source.read_json("generation_config.json")
    given = {name: generation.get(name) for name in _SAMPLING} | {"max_tokens": generation.get("max_new_tokens")}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    return SamplingParams(**{name: value for name, value in given.items() if value is not None})


def settings_digests(command: str, options: Mapping[str, Any], llm: LLM) -> set[str]:
    """What its `settings_digest` may be. Of named chat templates it saw all in a folder, and from the hub only one."""
    if command == "Embeddings":
        options = {name: value for name, value in options.items() if name in _EMBEDDING_OPTIONS or value is not None}
    fingerprint = llm._shell.core.replicas.fingerprint
    template, processor = getattr(llm.tokenizer, "chat_template", None), llm.config.logits_processor
    processor_name = processor and getattr(processor, "__name__", type(processor).__name__)
    settings = [getattr(llm.config, name) for name in _ENGINE_SETTINGS]
    templates = [template, template.get("default")] if isinstance(template, dict) else [template]
    return {digest_of([command, options, fingerprint.hex(), seen, processor_name, *settings]) for seen in templates}
