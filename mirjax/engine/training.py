"""Support for a training loop: sleep and wake, which free and restore the KV cache, and weight updates."""

import logging

from jax.sharding import Mesh
from jaxtyping import Array

from mirjax.checkpoints import Catalogue, WeightSource, check_weights, load_weights, tensors_of
from mirjax.checkpoints.classifier import read_classifier
from mirjax.checkpoints.placing import whole_on
from mirjax.checkpoints.replacement import find_weights, is_adapter_on, open_for
from mirjax.checkpoints.trained_lora import has_trained_adapter
from mirjax.engine.checkpoint import LoadedWeights, replaces
from mirjax.engine.core import Core
from mirjax.engine.loop import Loop
from mirjax.engine.shell import Shell
from mirjax.models.classifier import Classifier
from mirjax.runtime.resident import model_signature, with_weights
from mirjax.scheduler.commands import Restart, Reweight
from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")
# Loading needs memory for the new weights, plus a tensor or two in transit.
_LOAD_MEMORY_FACTOR = 1.5


def weights(core: Core) -> dict[str, Array]:
    runner = core.runner.parts[0]
    with core.paused("weights"), runner.placement.allocating("a copy of the weights", "call sleep() first"):
        head = runner.weights.classifier.tensors if runner.weights.classifier else {}
        copies = {name: whole_on(runner.placement.mesh, tensor.copy()) for name, tensor in head.items()}
        return tensors_of(runner.weights.model) | copies


def update_weights(shell: Shell, source: WeightSource, in_flight: str) -> None:
    """Swaps in new weights. They load fully before the old ones are freed, so a failure leaves the engine usable."""
    core, runner = shell.core, shell.core.runner.parts[0]
    core.require_open()
    _require_choice(in_flight, ("finish", "recompute", "keep"))
    placement, model = runner.placement, with_weights(*model_signature(runner.weights.model, runner.placement))
    old = runner.weights
    assert isinstance(old, LoadedWeights)
    found = find_weights(old.source, source)
    if old.replaced and is_adapter_on(old.source, found):
        raise InvalidArgumentError(
            f"{source} is an adapter, but the engine was given other weights than those of {old.source.name}, so it "
            "is unclear which it is for; give load_model(ITS_BASE, weights=ADAPTER), or a folder that convert merged"
        )
    if adapted := has_trained_adapter(found):
        shell.loras.require_none_from_a_model()
    opened = check_weights(model, open_for(old.source, old.settings, found))
    _finish_in_flight(shell.loop, in_flight)
    with core.paused("update_weights"):
        head = _new_classifier(runner.weights, opened, placement.mesh)
        free, keeps = min(shell.hosts.share(placement.free_bytes())), in_flight == "keep" and bool(core.replicas.busy)
        if free < _LOAD_MEMORY_FACTOR * model.weight_bytes and not keeps:
            _drop_caches(core)  # They are about to be stale.
        fix = "lower cache_bytes, or use in_flight='recompute'" if keeps else "free some, or build a new engine"
        with placement.allocating("the new weights beside the old", fix):
            fingerprint = load_weights(model, opened, placement.mesh, progress=core.config.progress)
        shell.hosts.require_equal("new weights", fingerprint.hex())
        replaced = replaces(old.source, found)
        runner.swap(LoadedWeights(model, old.source, old.settings, replaced=replaced, adapted=adapted, classifier=head))
        with core.locks.edit():
            # Keep the rest of the fingerprint, which covers the draft model and the settings.
            fingerprint += core.replicas.fingerprint[len(fingerprint) :]
            core.apply(Reweight(fingerprint) if keeps else Restart(fingerprint))


def sleep(loop: Loop, in_flight: str) -> None:
    core = loop.core
    _require_choice(in_flight, ("finish", "recompute"))
    _finish_in_flight(loop, in_flight)
    with core.paused("sleep"):
        _drop_caches(core)
        with core.locks.edit():
            core.set_asleep(True)


def wake(core: Core) -> None:
    with core.paused("wake"):
        try:
            for part in core.runner.parts:
                part.allocate()
        except BaseException:
            if core.asleep:
                for part in core.runner.parts:
                    part.drop_caches()
            raise
        with core.locks.edit():
            core.set_asleep(False)


def _new_classifier(old: LoadedWeights, opened: Catalogue, mesh: Mesh) -> Classifier | None:
    """The classifier head after an update. Requests in flight count on one, so the old one stays if none comes."""
    head = read_classifier(old.model, opened, old.settings, mesh)
    if head is None and old.classifier is not None:
        names = " and ".join(old.classifier.spec.names)
        logger.warning("%s has no classifier head of just %s, so the engine keeps its own", opened.name, names)
    return head or old.classifier


def _require_choice(in_flight: object, choices: tuple[str, ...]) -> None:
    if in_flight not in choices:
        raise InvalidArgumentError(f"in_flight must be {' or '.join(map(repr, choices))}, but is {in_flight!r:.80}")


def _finish_in_flight(loop: Loop, in_flight: str) -> None:
    """With `finish`, waits for the requests in flight. Later ones do not count, so other threads cannot stall it."""
    core = loop.core
    with core.locks.changed:
        first_later = core.next_id
    if in_flight == "finish" and not core.asleep:
        loop.run_until(lambda: next(iter(core.clients), first_later) >= first_later)


def _drop_caches(core: Core) -> None:
    for part in core.runner.parts:
        part.drop_caches()
    with core.locks.edit():
        core.apply(Restart())
