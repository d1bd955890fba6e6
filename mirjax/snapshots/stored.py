"""`save` and `restore`.

The orbax checkpoint `values` has the configs and the requests, which every release reads, and separately the
scheduler's state. Each of `pages-0`, `pages-1`, ... has one part of the live pages, so the host never holds more than
one part.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mirjax.checkpoints import Source, WeightSource
from mirjax.checkpoints.fingerprint import TENSOR_BYTES
from mirjax.engine.checkpoint import LoadedWeights
from mirjax.engine.hosts import Hosts
from mirjax.engine.load import closing_on_failure, load
from mirjax.engine.shell import Shell
from mirjax.frontend.patches import Patches
from mirjax.frontend.pictures import ImageError, Picture
from mirjax.output_guard import local_path
from mirjax.runtime import kv_transfer
from mirjax.runtime.gpu_memory import DEFAULT_UTILIZATION
from mirjax.scheduler.replicas import Replicas
from mirjax.snapshots.folder import Reader, Writer, reading
from mirjax.snapshots.forms import LASTING, STATE, state_form
from mirjax.snapshots.requests import Ledger
from mirjax.snapshots.settings import changes, config_from, described, require_unchanged, with_sizes
from mirjax.snapshots.transfer import Part, live_pages, misfit, start_from, value_of
from mirjax.types.errors import CheckpointError, InvalidArgumentError, SnapshotError

logger = logging.getLogger("mirjax")
_MOST_PART_BYTES = 2**27


def save(shell: Shell, path: str | os.PathLike[str]) -> None:
    """Writes a snapshot. Every process of the engine exports its share of the pages, and the leader writes them."""
    core, folder = shell.core, local_path("a snapshot's folder", path)
    core.require_open()
    writer, on_leader = Writer(folder), functools.partial(_run_on_leader, shell.hosts, folder)
    with core.paused("save"), contextlib.closing(writer):
        on_leader(writer.begin)
        ledger, state = value_of(shell)
        parts = list(live_pages(shell, state, _MOST_PART_BYTES))

        def write_values() -> None:
            lasting = LASTING.dumps({**_configs(shell), "ledger": ledger})
            scheduler = {"state": state, "parts": parts, "layout": kv_transfer.layout(core.runner.parts)}
            stored = {"lasting": lasting, "scheduler": STATE.dumps(scheduler)}
            writer.write("values", {name: np.frombuffer(data, np.uint8) for name, data in stored.items()})

        on_leader(write_values)
        for number, part in enumerate(parts):
            on_leader(writer.write, f"pages-{number}", shell.hosts.guard(functools.partial(_export, shell, part)))
        facts = {
            "model": _name(shell.parts.source),
            "commit": shell.parts.source.commit,
            "weights": state.fingerprint[:TENSOR_BYTES].hex(),
            "classifier": _classifier_digest(shell),
            "weights_version": state.counters[0].weights_version,
            "state_form": state_form(),
        }
        on_leader(writer.commit, facts)


def restore(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | None,
    weights: WeightSource | None,
    mesh: Mesh | None,
    fields: Mapping[str, Any],
    *,
    share_weights: bool = False,
) -> Shell:
    with reading(local_path("a snapshot's folder", path)) as reader:
        facts, values = reader.facts, reader.read("values")
        try:
            lasting = LASTING.loads(values["lasting"].tobytes())
        except ValueError as error:
            raise SnapshotError(f"{path} holds what this mirjax does not know ({error}); upgrade it") from error
        before = lasting["resolved"]
        require_unchanged(["dtype"], fields, before, "that makes other weights than the snapshot's; leave it out")
        asked = config_from(lasting["asked"], fields, "restore")
        _require_images_within(asked.max_image_pixels, lasting["ledger"])
        config = with_sizes(asked, before, _changed_by_caller(before, fields, mesh))
        name, revision = _find(facts, model)
        parts = load(name, config, revision, mesh, weights, ["dtype"], share_weights)._replace(asked=asked)
        with closing_on_failure(parts.runner):
            shell = Shell(parts)
            parts.hosts.require_equal("snapshots", facts["subfolder"])
            _require_weights(shell, facts, given=weights is not None)
            state = _restore_cache(shell, reader, before, values["scheduler"])
            start_from(shell, lasting["ledger"], state, reseeded="seed" in fields)
    return shell


def _changed_by_caller(before: Mapping[str, Any], fields: Mapping[str, Any], mesh: Mesh | None) -> list[str]:
    """The settings that the snapshot's default sizes may no longer suit."""
    names = list(fields)
    if mesh is not None:
        names.append("mesh")
    if (before.get("gpu_memory_utilization") or 0) > DEFAULT_UTILIZATION:
        names.append("gpu_memory_utilization")  # Its pools were sized for more than this engine gets by default.
    return names


def _require_images_within(most_pixels: int, ledger: Ledger) -> None:
    """Checks the images in flight against this engine's pixel limit, which may be lower than the saved engine's."""
    contents = (encoding.content for submitted in ledger.submitted for encoding in submitted.request.encodings)
    for picture in {content.picture for content in contents if isinstance(content, Patches)}:
        try:
            Picture.read(picture.data if picture.packed else picture.decode(), most_pixels)
        except ImageError as error:
            raise SnapshotError(f"an image in the snapshot {error}") from error


def _run_on_leader(hosts: Hosts, folder: Path, work: Callable[..., None], *arguments: Any) -> None:
    """Runs `work` on the leader alone. If it fails, all processes raise, so that none waits for the next stage."""
    failure, cause = None, None
    try:
        if hosts.leads:
            work(*arguments)
    except InvalidArgumentError as error:
        failure = f"nothing was saved, as {error}"
    except Exception as error:  # Under orbax, a full disk raises one of several kinds, with the cause at the end.
        reason = getattr(error, "strerror", None) or str(error).partition(" [")[0].rpartition(": ")[2]
        failure, cause = f"nothing was saved in {folder} ({reason:.300}); check the path and the free space", error
    if failure := hosts.share(failure)[0]:
        raise SnapshotError(failure) from cause


def _configs(shell: Shell) -> dict[str, Any]:
    drafts = shell.parts.checkpoints[1:]
    draft = {"speculation": _name(drafts[0].source)} if drafts else {}
    return {"asked": described(shell.parts.asked) | draft, "resolved": described(shell.core.config) | draft}


def _name(source: Source) -> str:
    return source.name if source.commit else str(source.folder)


def _find(facts: Mapping[str, Any], model: str | os.PathLike[str] | None) -> tuple[str | os.PathLike[str], str | None]:
    if model is not None and model != facts["model"]:
        return model, None
    if facts["commit"] is None and not os.path.isdir(facts["model"]):
        raise CheckpointError(
            f"the snapshot's model was in {facts['model']}, which is gone; say where it is with model="
        )
    return facts["model"], facts["commit"]


def _classifier_digest(shell: Shell) -> str | None:
    """The fingerprint of the weights leaves a classifier head out."""
    classifier = shell.core.runner.parts[0].weights.classifier
    return classifier and classifier.digest


def _require_weights(shell: Shell, facts: Mapping[str, Any], *, given: bool) -> None:
    if (ours := shell.parts.fingerprint[:TENSOR_BYTES].hex()) == facts["weights"]:
        # An engine may lack the head, since it can do all else without one.
        if len({facts.get("classifier"), _classifier_digest(shell)} - {None}) > 1:
            raise SnapshotError(
                "the snapshot needs other weights: its engine had another classifier head; give the engine's own with "
                "weights= or model="
            )
        return
    whose = "the given weights" if given else f"those of {shell.parts.source.name}"
    history = f"after {facts['weights_version']} updates" if facts["weights_version"] else "as it was built"
    note = ", as they were before they were quantised" if shell.core.config.quantization else ""
    if isinstance(weights := shell.core.runner.parts[0].weights, LoadedWeights) and weights.adapted:
        note += ", and share_weights=True if the engine had that, so that the model's adapter is not merged in"
    raise SnapshotError(
        f"the snapshot needs other weights: it has the fingerprint {facts['weights']}, from an engine of "
        f"{facts['model']} {history}, but {whose} have {ours}; give the engine's own with weights= or model={note}"
    )


def _restore_cache(shell: Shell, reader: Reader, before: Mapping[str, Any], stored: np.ndarray) -> Replicas | None:
    """Loads the stored pages and returns the scheduler's state, or None if they do not fit the new engine."""
    config = shell.core.config
    if reader.facts["state_form"] != state_form():
        cause = f"another release wrote them ({reader.facts['state_form']})"
    elif changed := changes(before, _configs(shell)["resolved"], config):
        cause = f"{', '.join(changed)} changed"
    else:
        scheduler = STATE.loads(stored.tobytes())
        if not (cause := misfit(shell, scheduler["state"], scheduler["layout"]) or ""):
            for number, part in enumerate(scheduler["parts"]):
                _insert(shell, part, reader.read(f"pages-{number}"))
            return scheduler["state"]
    logger.warning("the snapshot's pages are not used and its requests are recomputed, as %s", cause)
    return None


def _export(shell: Shell, part: Part) -> dict[str, np.ndarray]:
    """Exports a part as one array per pool and leaf, regardless of the batches that the pages were copied in."""
    parcel = kv_transfer.export(shell.core.runner.parts, *part, to_host=True)
    return {
        f"{pool}-{number}": np.concatenate(pieces)
        for pool, batches in enumerate(parcel)
        for number, pieces in enumerate(zip(*map(jax.tree.leaves, batches), strict=True))
    }


def _insert(shell: Shell, part: Part, arrays: Mapping[str, np.ndarray]) -> None:
    (replica, pages), runners, parcel = part, shell.core.runner.parts, kv_transfer.Parcel()
    for pool, batches in enumerate(kv_transfer.shapes(runners, replica, list(map(len, pages)))):
        parcel.append([])
        start = 0
        for likes, structure in map(jax.tree.flatten, batches):
            rows = slice(start, start := start + likes[0].shape[0])
            leaves = [arrays[f"{pool}-{number}"][rows] for number in range(len(likes))]
            parcel[-1].append(jax.tree.unflatten(structure, leaves))
    kv_transfer.insert(runners, replica, pages, parcel)
    jax.block_until_ready([runner.caches() for runner in runners])
