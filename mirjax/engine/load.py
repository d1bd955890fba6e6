"""Loads a checkpoint, and any draft model, into the parts of an engine."""

import os
from typing import Any, NamedTuple

from mirjax.checkpoints import Source, Tensors, load_weights
from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.engine.build import Blueprint, blueprint
from mirjax.errors import CheckpointError, InvalidArgumentError
from mirjax.frontend import Frontend
from mirjax.models import Bert, Settings, family_of
from mirjax.runtime import AnyRunner, DraftModelRunner, EncoderOnlyRunner, LookupRunner, Placement, Runner
from mirjax.runtime.programs import use_persistent_cache


class Parts(NamedTuple):
    source: Source
    config: ResolvedConfig
    frontend: Frontend
    runner: AnyRunner
    fingerprint: bytes


def load(model: str | os.PathLike[str], config: EngineConfig, revision: str | None) -> Parts:
    use_persistent_cache(config.compilation_cache)
    placement, sources = Placement.default(), [Source.find(model, revision)]
    if config.speculation is not None and config.speculation != "ngram":
        sources.append(find_draft(config.speculation))
    settings = [Settings(source.read_json("config.json", required=True)) for source in sources]
    frontend = Frontend(
        sources[0].fetch_tokenizer(),
        sources[0].read_json("generation_config.json"),
        settings[0].values,
        processor=sources[0].read_processor,
        image_options=config.image_options,
        max_image_pixels=config.max_image_pixels,
    )

    def design() -> Blueprint:
        return blueprint(settings[0], config, placement, frontend.most_image_rows, *settings[1:])

    plan = design()  # Before any weight is downloaded.
    if len(sources) > 1:
        _require_one_vocabulary(*sources)
    tensors = [Tensors(source, family_of(own).stored_name) for source, own in zip(sources, settings, strict=True)]
    for index, (own, part) in enumerate(zip(tensors, plan.parts, strict=True)):
        if part.model.config.tied_head and own.has_own_head():
            settings[index] = settings[index].replace(tie_word_embeddings=False)
            plan = design()
    with placement.allocating("the weights", "use a smaller model or a larger device"):
        fingerprint = b"".join(
            load_weights(part.model, own, placement.sharding.mesh, progress=config.progress)
            for own, part in zip(tensors, plan.parts, strict=True)
        )
    if config.context_overflow == "slide":
        fingerprint += f"slide {plan.config.max_model_len} {config.keep_tokens}".encode()
    runner = _runner(plan, placement)
    if placement.platform != "cpu":
        # Before anything else can take the memory. A CPU's is only claimed when the first step needs it.
        runner.allocate()
    return Parts(sources[0], plan.config, frontend, runner, fingerprint)


def find_draft(name: str) -> Source:
    try:
        return Source.find(name)
    except CheckpointError as error:
        raise CheckpointError(f"speculation must be 'ngram' or a draft model, but {error}") from error


def _runner(plan: Blueprint, placement: Placement) -> AnyRunner:
    if isinstance(plan.model, Bert):
        return EncoderOnlyRunner(plan.config, plan.model, placement)
    target = Runner(plan.config, plan.model, placement, plan.most_rows)
    if plan.draft is not None:
        assert not isinstance(plan.draft.model, Bert)
        return DraftModelRunner(target, Runner(plan.draft.config, plan.draft.model, placement))
    return LookupRunner(target) if plan.config.speculation else target


def _require_one_vocabulary(target: Source, draft: Source) -> None:
    """Their sizes agree by now. Added tokens may differ, as between a base model and its chat version."""
    ours, theirs = (_vocabulary(source) for source in (target, draft))
    if ours and theirs and ours != theirs:
        raise InvalidArgumentError(
            f"the draft model {draft.name} has another vocabulary than {target.name}, as their tokenizer.json show; "
            "use a smaller model of the same family, or speculation='ngram'"
        )


def _vocabulary(source: Source) -> Any:
    return Settings(source.read_json("tokenizer.json")).section("model").get("vocab")
