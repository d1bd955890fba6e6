"""Loads a checkpoint, and any draft model, into the parts of an engine."""

import contextlib
import functools
import os
import random
from collections.abc import Collection, Iterator
from concurrent import futures
from typing import NamedTuple

from jax.sharding import Mesh

from mirjax.checkpoints import Source, WeightSource, load_weights
from mirjax.checkpoints.classifier import read_classifier
from mirjax.checkpoints.fingerprint import FINGERPRINT_BYTES
from mirjax.checkpoints.load import settings_for
from mirjax.config import EngineConfig, ResolvedConfig, Trait, fields_with
from mirjax.engine.build import Blueprint, blueprint
from mirjax.engine.checkpoint import Checkpoint, LoadedWeights, frontend_for, read_checkpoints, read_drafts
from mirjax.engine.deterministic import arithmetic, require_exact_repeats
from mirjax.engine.hosts import Hosts
from mirjax.engine.live_engines import make_room
from mirjax.engine.placing import divide, place
from mirjax.engine.shared_weights import borrow, config_for, frozen_base
from mirjax.frontend import Frontend
from mirjax.models import Model, empty_model
from mirjax.models.layers.rope import takes_short_rope
from mirjax.models.quantization import report_dequantized
from mirjax.models.schemes import read_quantization, stored_schemes
from mirjax.runtime import (
    AnyRunner,
    DraftModelProposer,
    EncoderOnlyRunner,
    NgramProposer,
    Placement,
    Runner,
    SpeculativeRunner,
    Weights,
)
from mirjax.runtime.background import run_in_thread
from mirjax.runtime.compilation_cache import use_persistent_cache
from mirjax_kernels import native_library
from mirjax_kernels.native.library import Kernel

# Processes may differ in these fields, and in user-supplied objects, which have no name to compare.
_PER_PROCESS_FIELDS = fields_with(Trait.PER_PROCESS)
_FRONTEND_FIELDS = fields_with(Trait.FRONTEND)
_KERNELS_LOAD_S = 0.2


class Parts(NamedTuple):
    """The loaded parts of an engine.

    `asked` is the config before its defaults were filled in. `seed` is the config's, or one that the leader drew.
    """

    checkpoints: tuple[Checkpoint, ...]
    asked: EngineConfig
    config: ResolvedConfig
    frontend: Frontend
    runner: AnyRunner
    fingerprint: bytes
    hosts: Hosts
    seed: int

    @property
    def source(self) -> Source:
        return self.checkpoints[0].source


def load(
    model: str | os.PathLike[str],
    config: EngineConfig,
    revision: str | None,
    mesh: Mesh | None,
    weights: WeightSource | None = None,
    fixed: Collection[str] = (),
    share_weights: bool = False,
) -> Parts:
    """Loads an engine's parts. `fixed` lists the fields that the user cannot change, so that no error suggests them."""
    base = frozen_base(weights) if share_weights else None
    if base is not None:
        weights, config, fixed = base, config_for(weights, config), ("dtype", "quantization", *fixed)
    checkpoints, frontend = read_checkpoints(model, config, revision, weights)
    shapes = [empty_model(checkpoint.settings) for checkpoint in checkpoints]
    placement = place(config, shapes, mesh)
    if base is not None:
        checkpoints[0] = borrow(checkpoints[0], base, placement)
    if placement.platform == "cpu":
        kernels = _first_kernels(config, checkpoints[0], shapes[0])
        builds = [run_in_thread(functools.partial(native_library, kernel)) for kernel in kernels]
        if futures.wait(builds, _KERNELS_LOAD_S).not_done:
            # The C++ kernels are compiling, and the weight layout depends on them. Load the tokenizer meanwhile.
            frontend.preload()
    return _assemble(checkpoints, config, placement, frontend, fixed)


def _first_kernels(config: EngineConfig, checkpoint: Checkpoint, model: Model) -> Iterator[Kernel]:
    """The C++ kernels that the engine will wait for, and that are best compiled side by side."""
    yield from ("linear", "zeros")
    if not model.abilities.encoder_only and config.attention in ("auto", "native"):
        yield "attention"
    if config.quantization or read_quantization(checkpoint.settings):
        yield "quantized"


def load_beside(other: Parts, fingerprint: bytes, config: EngineConfig, fixed: Collection[str]) -> Parts:
    """Loads parts that share the devices and weights of another engine, which is paused and has this `fingerprint`."""
    placement, checkpoints = other.runner.parts[0].placement, []
    for number, (checkpoint, runner) in enumerate(zip(other.checkpoints, other.runner.parts, strict=True)):
        part = fingerprint[number * FINGERPRINT_BYTES :][:FINGERPRINT_BYTES]
        checkpoints.append(checkpoint._replace(weights=runner.weights, fingerprint=part))
    if config.speculation != other.config.speculation:
        checkpoints[1:] = read_drafts(checkpoints[0], config)
        divide(config, [empty_model(checkpoint.settings) for checkpoint in checkpoints], len(placement.devices))
    reads_alike = all(getattr(config, name) == getattr(other.config, name) for name in _FRONTEND_FIELDS)
    frontend = other.frontend if reads_alike else frontend_for(checkpoints[0], config)
    return _assemble(checkpoints, config, placement, frontend, fixed)


def _assemble(
    checkpoints: list[Checkpoint],
    asked: EngineConfig,
    placement: Placement,
    frontend: Frontend,
    fixed: Collection[str],
) -> Parts:
    use_persistent_cache(asked.compilation_cache)
    config, hosts = asked, Hosts(placement, asked.peer_timeout_s)
    settings = [checkpoint.settings for checkpoint in checkpoints]
    plain = {
        k: v for k, v in config.to_dict().items() if k not in _PER_PROCESS_FIELDS and isinstance(v, str | int | float)
    }
    hosts.require_equal("config", [plain, config.speculation is None])
    hosts.require_equal("use of the C++ kernels, which MIRJAX_NATIVE=0 turns off", bool(placement.native))
    seed = hosts.share(random.SystemRandom().getrandbits(128) if config.seed is None else config.seed)[0]
    shared_bytes = sum(checkpoint.weights.model.weight_bytes for checkpoint in checkpoints if checkpoint.weights)

    def design(free: int) -> Blueprint:
        draft = settings[1] if settings[1:] else None
        return blueprint(settings[0], config, placement, frontend.most_image_rows, draft, free + shared_bytes, fixed)

    make_room(placement, design)
    free = min(hosts.share(placement.free_bytes()))
    plan = design(free)  # Before any weight is downloaded.
    chosen = [[field, choice.name] for part in plan.parts for field, choice in part.backends.items()]
    # A kernel may have failed its check on only some hosts.
    disputed = {pairs[0][0] for pairs in zip(*hosts.share(chosen), strict=True) if pairs.count(pairs[0]) < len(pairs)}
    if disputed:
        config = config.replace(**dict.fromkeys(disputed, "xla"))
        plan = design(free)
    for index, checkpoint in enumerate(checkpoints):
        if checkpoint.missing:
            raise checkpoint.missing
        if checkpoint.tensors is not None:
            # Whether a hub checkpoint's LM head copies the embedding can be checked only now that downloads are
            # allowed.
            settings[index] = settings_for(checkpoint.settings, checkpoint.tensors)
            if settings[index] is not checkpoint.settings:
                plan = design(free)
            checkpoint.source.cache_settings()
    report_dequantized(plan.model, stored_schemes(settings[0], plan.model))
    loaded, fingerprint = [], b""
    with placement.allocating("the weights", "free some of its memory, or use a smaller model"):
        for checkpoint, part in zip(checkpoints, plan.parts, strict=True):
            if checkpoint.tensors is None:
                fingerprint, head = fingerprint + checkpoint.fingerprint, None
            else:
                fingerprint += load_weights(part.model, checkpoint.tensors, placement.mesh, progress=config.progress)
                head = read_classifier(part.model, checkpoint.tensors, checkpoint.settings, placement.mesh)
            origin = {"replaced": checkpoint.replaced, "adapted": checkpoint.adapted}
            loaded.append(
                checkpoint.weights
                or LoadedWeights(part.model, checkpoint.source, checkpoint.settings, classifier=head, **origin)
            )
    hosts.require_equal("models", fingerprint.hex())
    fingerprint += (config.quantization or "").encode()
    if config.kv_cache_dtype != "auto":
        fingerprint += f"{config.kv_cache_dtype} KV cache".encode()
    if config.activation_dtype != "auto":
        fingerprint += f"activations {config.activation_dtype}".encode()
    if config.context_overflow == "slide":
        fingerprint += f"slide {plan.config.max_model_len} {config.keep_tokens}".encode()
    if takes_short_rope(plan.model.config, plan.config.max_model_len):
        fingerprint += b"short rope"
    if config.deterministic:
        fingerprint += arithmetic(plan.config, placement, plan.most_rows)
    runner = _runner(plan, loaded, placement)
    with closing_on_failure(runner):
        if config.deterministic and isinstance(target := runner.parts[0], Runner):
            require_exact_repeats(target)
        # Allocate the KV cache before anything else takes the memory. On a CPU, the first step allocates it.
        if placement.platform != "cpu":
            for part_runner in runner.parts:
                part_runner.allocate()
    # Drop the references to the source tensors, since the engine outlives them.
    kept = tuple(
        Checkpoint(checkpoint.source, final, checkpoint.headless)
        for checkpoint, final in zip(checkpoints, settings, strict=True)
    )
    return Parts(kept, asked, plan.config, frontend, runner, fingerprint, hosts, seed)


@contextlib.contextmanager
def closing_on_failure(runner: AnyRunner) -> Iterator[None]:
    """Closes the runner if the block raises, so that a half-built engine frees its pools and any shared weights."""
    try:
        yield
    except BaseException:
        for part in runner.parts:
            part.close()
        raise


def _runner(plan: Blueprint, weights: list[Weights], placement: Placement) -> AnyRunner:
    if plan.model.abilities.encoder_only:
        return EncoderOnlyRunner(plan.config, weights[0], placement)
    target = Runner(plan.config, weights[0], placement, plan.most_rows)
    if plan.draft is not None:
        return SpeculativeRunner(target, DraftModelProposer(target, Runner(plan.draft.config, weights[1], placement)))
    return SpeculativeRunner(target, NgramProposer()) if plan.config.speculation else target
