"""Resumes output that was written in format 1. Its digests must match byte for byte, so these rules never change."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mirjax.checkpoints import Source
from mirjax.checkpoints.fingerprint import FINGERPRINT_BYTES, TENSOR_BYTES, config_digest
from mirjax.config import EngineConfig
from mirjax.engine.checkpoint import Checkpoint
from mirjax.frontend.generation_config import GenerationConfig
from mirjax.llm import LLM
from mirjax.models import ModelConfig, Settings, model_config
from mirjax.tools.batch.rows import digest_of

_ENGINE_SETTINGS = ("seed", "max_model_len", "context_overflow", "image_options")
_EMBEDDING_OPTIONS = ("pooling", "normalize", "prefix", "truncate")
_GENERATION_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def engine_config(config: EngineConfig, model: str, revision: str | None) -> EngineConfig:
    """The config with format 1's default for `max_model_len`."""
    if config.max_model_len is not None:
        return config
    return config.replace(max_model_len=_unstretched_context(Checkpoint.at(Source.find(model, revision)).settings))


def use_generation_config(llm: LLM) -> None:
    """Makes the engine read the checkpoint as format 1 did: with no bans or stop strings, and with every end token.

    No `SamplingParams` could do that, as a row's values replace them.
    """
    checkpoint, frontend = llm._shell.parts.checkpoints[0], llm._shell.parts.frontend
    generation, ends = checkpoint.source.read_json("generation_config.json"), list[Any]()
    for values in (generation, checkpoint.settings.values, checkpoint.settings.section("text_config").values):
        given = values.get("eos_token_id")
        ends += given if isinstance(given, list) else [given]
    ends.append(getattr(llm.tokenizer, "eos_token_id", None))
    honoured = {key: generation.get(key) for key in _GENERATION_KEYS}
    honoured["do_sample"] = generation.get("do_sample") is not False
    honoured["eos_token_id"] = [token for token in ends if token is not None]
    frontend.generation = GenerationConfig(honoured, {}, frontend.vocab_size)


def settings_digests(command: str, options: Mapping[str, Any], llm: LLM) -> set[str]:
    """The values that `settings_digest` may have in format 1 output with these settings.

    There can be two. Of a tokenizer's named chat templates, format 1 hashed all for a local folder, and only the
    default for a model from the hub.
    """
    if command == "Embeddings":
        options = {name: value for name, value in options.items() if name in _EMBEDDING_OPTIONS or value is not None}
    fingerprint = _fingerprint(llm)
    template, processor = getattr(llm.tokenizer, "chat_template", None), llm.config.logits_processor
    processor_name = processor and getattr(processor, "__name__", type(processor).__name__)
    settings = [getattr(llm.config, name) for name in _ENGINE_SETTINGS]
    templates = [template, template.get("default")] if isinstance(template, dict) else [template]
    return {digest_of([command, options, fingerprint.hex(), seen, processor_name, *settings]) for seen in templates}


def _fingerprint(llm: LLM) -> bytes:
    """The engine's fingerprint, with each model's config hashed at the context length that format 1 gave it."""
    parts, fingerprint = llm._shell.parts, bytearray(llm._shell.core.replicas.fingerprint)
    for number, (checkpoint, runner) in enumerate(zip(parts.checkpoints, parts.runner.parts, strict=True)):
        if (context := _unstretched_context(checkpoint.settings)) is not None:
            model = runner.weights.model
            hashed = config_digest(model, dataclasses.replace(model.config, context=context))
            start = number * FINGERPRINT_BYTES
            fingerprint[start + TENSOR_BYTES : start + FINGERPRINT_BYTES] = hashed
    return bytes(fingerprint)


def _unstretched_context(settings: Settings) -> int | None:
    """`max_position_embeddings`, if a RoPE factor now makes the context longer than that."""
    config, stated = model_config(settings), settings.text_model.get("max_position_embeddings")
    if isinstance(config, ModelConfig) and stated is not None and stated < config.context:
        return int(stated)
    return None
