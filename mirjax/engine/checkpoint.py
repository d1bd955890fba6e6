"""Reads and validates a checkpoint's metadata before any weight is downloaded. `doctor` uses it too."""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from mirjax.checkpoints import Catalogue, Source, WeightSource
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.files import NoWeightsError
from mirjax.checkpoints.hub import HubUnreachableError
from mirjax.checkpoints.load import is_headless, settings_for
from mirjax.checkpoints.replacement import find_weights, open_for
from mirjax.checkpoints.trained_lora import has_trained_adapter
from mirjax.config import EngineConfig
from mirjax.frontend import Frontend
from mirjax.models import Model, Settings, family_of, model_config
from mirjax.models.classifier import Classifier
from mirjax.runtime import Weights
from mirjax.runtime.compilation_cache import tokenizer_folder
from mirjax.types.errors import CheckpointError, InvalidArgumentError


class Checkpoint(NamedTuple):
    """The checkpoint of the target model or of the draft model.

    Attributes:
        settings: Its config, corrected to describe its weights.
        headless: Its config has an untied LM head, but none is stored, so it can only embed.
        tensors: The weights to load, whose names and shapes have been checked.
        missing: Why there are no `tensors`. An engine can be planned without them, so this is raised only to load.
        weights: Weights shared with another engine, whose hash is `fingerprint`.
        replaced: Other weights were given, and not just an adapter for the checkpoint's.
        adapted: They come from a trainer's model, whose adapter is merged in.
    """

    source: Source
    settings: Settings
    headless: bool = False
    tensors: Catalogue | None = None
    missing: CheckpointError | None = None
    weights: Weights | None = None
    fingerprint: bytes = b""
    replaced: bool = False
    adapted: bool = False

    @staticmethod
    def at(source: Source) -> "Checkpoint":
        return Checkpoint(source, Settings(source.read_json("config.json", required=True)))


class LoadedWeights(Weights):
    """Weights together with their base checkpoint, which `update_weights` reads to merge an adapter.

    `replaced` is False if they came from that checkpoint, with or without an adapter. `adapted` is as in `Checkpoint`.
    """

    def __init__(
        self,
        model: Model,
        source: Source,
        settings: Settings,
        *,
        replaced: bool,
        adapted: bool = False,
        borrowed: bool = False,
        classifier: Classifier | None = None,
    ) -> None:
        super().__init__(model, borrowed=borrowed, classifier=classifier)
        self.source, self.settings, self.replaced, self.adapted = source, settings, replaced, adapted


def replaces(model: Source, weights: WeightSource) -> bool:
    """Whether `weights`, a result of `find_weights`, come from somewhere other than the model's own files."""
    return not isinstance(weights, Source) or weights.root.folder.resolve() != model.root.folder.resolve()


def read_checkpoints(
    model: str | os.PathLike[str], config: EngineConfig, revision: str | None, weights: WeightSource | None = None
) -> tuple[list[Checkpoint], Frontend]:
    """Reads the target, any draft model and the frontend. Raises any error that their configs and headers reveal."""
    target = Checkpoint.at(Source.find(model, revision))
    frontend = frontend_for(target, config)
    checked = _with_tensors(target, weights)
    if checked.headless or model_config(checked.settings).vocab_size != frontend.vocab_size:
        frontend = frontend_for(checked, config)
    return [checked, *read_drafts(checked, config)], frontend


def read_drafts(target: Checkpoint, config: EngineConfig) -> list[Checkpoint]:
    """The draft model that the config names, if it names one."""
    if config.speculation is None or config.speculation == "ngram":
        return []
    try:
        source = Source.find(config.speculation)
    except CheckpointError as error:
        raise CheckpointError(f"speculation must be 'ngram' or a draft model, but {error}") from error
    draft, size = Checkpoint.at(source), model_config(target.settings).vocab_size
    # Only an adapter can change the size that the config gives.
    if model_config(draft.settings).vocab_size != size and not source.has(ADAPTER_CONFIG):
        return [draft]  # `blueprint` raises the error.
    draft = _with_tensors(draft, None, text_only=True)
    if draft.headless:
        raise InvalidArgumentError(f"the draft model {source.name} has no lm_head.weight; use speculation='ngram'")
    # Added tokens may differ, as between a base model and its chat version.
    ours, theirs = _vocabulary(target.source), _vocabulary(source)
    if ours and theirs and ours != theirs:
        raise InvalidArgumentError(
            f"the draft model {source.name} has another vocabulary than {target.source.name}, as their "
            "tokenizer.json show; use a smaller model of the same family, or speculation='ngram'"
        )
    return [draft]


def frontend_for(checkpoint: Checkpoint, config: EngineConfig) -> Frontend:
    return Frontend(
        checkpoint.source.fetch_tokenizer(),
        checkpoint.source.read_json("generation_config.json"),
        checkpoint.settings.values,
        processor=checkpoint.source.read_processor,
        image_options=config.image_options,
        max_image_pixels=config.max_image_pixels,
        headless=checkpoint.headless,
        cache=tokenizer_folder(config.compilation_cache),
    )


def _with_tensors(checkpoint: Checkpoint, weights: WeightSource | None, *, text_only: bool = False) -> Checkpoint:
    family = family_of(checkpoint.settings)
    try:
        found = find_weights(checkpoint.source, weights)
        tensors = open_for(checkpoint.source, checkpoint.settings, found)
    except (NoWeightsError, HubUnreachableError) as error:
        return checkpoint._replace(missing=error)
    settings = settings_for(checkpoint.settings, tensors, download=False)
    shape = family.read(settings)
    if text_only and family.abilities(shape).images:
        shape = dataclasses.replace(shape, vision=None)
    tensors.check_names(family.build(shape, np.dtype(np.float32), scan_layers=True))
    headless, replaced = is_headless(checkpoint.settings, tensors), replaces(checkpoint.source, found)
    adapted = has_trained_adapter(found)
    return checkpoint._replace(
        settings=settings, headless=headless, tensors=tensors, replaced=replaced, adapted=adapted
    )


def _vocabulary(source: Source) -> Any:
    return Settings(source.read_json("tokenizer.json")).section("model").get("vocab")
