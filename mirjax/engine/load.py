"""Loads a checkpoint, and any draft model, into the parts of an engine."""

import os
import random
from typing import Any, NamedTuple

from jax.sharding import Mesh

from mirjax.checkpoints import Source, WeightSource, load_weights, open_weights
from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.engine.build import Blueprint, blueprint
from mirjax.engine.deterministic import NO_PROBES, arithmetic, require_exact_repeats
from mirjax.engine.hosts import Hosts
from mirjax.engine.placing import place
from mirjax.errors import CheckpointError, InvalidArgumentError
from mirjax.frontend import Frontend
from mirjax.models import Bert, Settings, family_of, model_config
from mirjax.runtime import AnyRunner, DraftModelRunner, EncoderOnlyRunner, LookupRunner, Placement, Runner, Weights
from mirjax.runtime.programs import use_persistent_cache

# Processes may differ in these, and in anything of the caller's own, which has no name that all would give it.
_OWN_FIELDS = ("compilation_cache", "progress", "speculation", "seed")


class Parts(NamedTuple):
    """`seed` is the config's, or one that the leader drew."""

    source: Source
    config: ResolvedConfig
    frontend: Frontend
    runner: AnyRunner
    fingerprint: bytes
    hosts: Hosts
    seed: int


def load(
    model: str | os.PathLike[str],
    config: EngineConfig,
    revision: str | None,
    mesh: Mesh | None,
    weights: WeightSource | None = None,
) -> Parts:
    use_persistent_cache(config.compilation_cache)
    sources = [Source.find(model, revision)]
    if config.speculation is not None and config.speculation != "ngram":
        sources.append(find_draft(config.speculation))
    settings = [Settings(source.read_json("config.json", required=True)) for source in sources]
    placement = place(config, list(map(model_config, settings)), mesh)
    hosts = Hosts(placement, config.peer_timeout_s)
    frontend = Frontend(
        sources[0].fetch_tokenizer(),
        sources[0].read_json("generation_config.json"),
        settings[0].values,
        processor=sources[0].read_processor,
        image_options=config.image_options,
        max_image_pixels=config.max_image_pixels,
        no_probes=NO_PROBES if config.deterministic else None,
    )
    plain = {k: v for k, v in config.to_dict().items() if k not in _OWN_FIELDS and isinstance(v, str | int | float)}
    hosts.require_equal("config", [plain, config.speculation is None])
    seed = hosts.share(random.SystemRandom().getrandbits(128) if config.seed is None else config.seed)[0]
    free = min(hosts.share(placement.free_bytes()))

    def design() -> Blueprint:
        draft = settings[1] if settings[1:] else None
        return blueprint(settings[0], config, placement, frontend.most_image_rows, draft, free)

    plan = design()  # Before any weight is downloaded.
    if len({tuple(names) for names in hosts.share([part.kernel.name for part in plan.parts])}) > 1:
        config = config.replace(attention="xla")  # A kernel failed its check on some host.
        plan = design()
    if len(sources) > 1:
        _require_one_vocabulary(*sources)
    stores = [sources[0] if weights is None else weights, *sources[1:]]
    tensors = [open_weights(store, family_of(own)) for store, own in zip(stores, settings, strict=True)]
    for index, (own, part) in enumerate(zip(tensors, plan.parts, strict=True)):
        if part.model.config.tied_head and own.has_own_head():
            settings[index] = settings[index].replace(tie_word_embeddings=False)
            plan = design()
    with placement.allocating("the weights", "use a smaller model, or raise tensor_parallel_size"):
        fingerprint = b"".join(
            load_weights(part.model, own, placement.mesh, progress=config.progress)
            for own, part in zip(tensors, plan.parts, strict=True)
        )
    hosts.require_equal("models", fingerprint.hex())
    fingerprint += (config.quantization or "").encode()
    if config.context_overflow == "slide":
        fingerprint += f"slide {plan.config.max_model_len} {config.keep_tokens}".encode()
    if config.deterministic:
        fingerprint += arithmetic(plan.config, placement, plan.most_rows)
    runner = _runner(plan, placement)
    # Before anything else can take the memory. A CPU's is only claimed when the first step needs it.
    for part in runner.parts if placement.platform != "cpu" else ():
        part.allocate()
    return Parts(sources[0], plan.config, frontend, runner, fingerprint, hosts, seed)


def find_draft(name: str) -> Source:
    try:
        return Source.find(name)
    except CheckpointError as error:
        raise CheckpointError(f"speculation must be 'ngram' or a draft model, but {error}") from error


def _runner(plan: Blueprint, placement: Placement) -> AnyRunner:
    if isinstance(plan.model, Bert):
        return EncoderOnlyRunner(plan.config, Weights(plan.model), placement)
    target = Runner(plan.config, Weights(plan.model), placement, plan.most_rows)
    if plan.config.deterministic:
        require_exact_repeats(target)
    if plan.draft is not None:
        return DraftModelRunner(target, Runner(plan.draft.config, Weights(plan.draft.model), placement))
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
