"""`save` and `restore`.

The checkpoint `values` has the configs and the requests, which every release reads, and apart from them the scheduler's
state. Each of `pages-0`, `pages-1`, ... has one part of the live pages, so the host never holds more than that.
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
    """Every process of the engine gives up its share of the pages, and the first one writes."""
    core, folder = shell.core, local_path("a snapshot's folder", path)
    core.require_open()
    writer, led = Writer(folder), functools.partial(_led, shell.hosts, folder)
    with core.paused("save"), contextlib.closing(writer):
        led(writer.begin)
        ledger, state = value_of(shell)
        parts = list(live_pages(shell, state, _MOST_PART_BYTES))

        def write_values() -> None:
            lasting = LASTING.dumps({**_configs(shell), "ledger": ledger})
            own = {"state": state, "parts": parts, "layout": kv_transfer.layout(core.runner.parts)}
            stored = {"lasting": lasting, "scheduler": STATE.dumps(own)}
            writer.write("values", {name: np.frombuffer(each, np.uint8) for name, each in stored.items()})

        led(write_values)
        for number, part in enumerate(parts):
            led(writer.write, f"pages-{number}", shell.hosts.guard(functools.partial(_export, shell, part)))
        facts = {
            "model": _name(shell.parts.source),
            "commit": shell.parts.source.commit,
            "weights": state.fingerprint[:TENSOR_BYTES].hex(),
            "weights_version": state.counters[0].weights_version,
            "state_form": state_form(),
        }
        led(writer.commit, facts)


def restore(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | None,
    weights: WeightSource | None,
    mesh: Mesh | None,
    fields: Mapping[str, Any],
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
        parts = load(name, config, revision, mesh, weights, fixed=["dtype"])._replace(asked=asked)
        with closing_on_failure(parts.runner):
            shell = Shell(parts)
            parts.hosts.require_equal("snapshots", facts["subfolder"])
            _require_weights(shell, facts, given=weights is not None)
            state = _carry(shell, reader, before, values["scheduler"])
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
    """The images of the requests in flight were checked only against the limit of the engine that was saved."""
    contents = (encoding.content for submitted in ledger.submitted for encoding in submitted.request.encodings)
    for picture in {content.picture for content in contents if isinstance(content, Patches)}:
        try:
            Picture.read(picture.data if picture.packed else picture.decode(), most_pixels)
        except ImageError as error:
            raise SnapshotError(f"an image in the snapshot {error}") from error


def _led(hosts: Hosts, folder: Path, work: Callable[..., None], *arguments: Any) -> None:
    """Only the leader does the work. If that fails, all processes raise, so none waits for the next step of it."""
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


def _require_weights(shell: Shell, facts: Mapping[str, Any], *, given: bool) -> None:
    if (ours := shell.parts.fingerprint[:TENSOR_BYTES].hex()) == facts["weights"]:
        return
    whose = "the given weights" if given else f"those of {shell.parts.source.name}"
    history = f"after {facts['weights_version']} updates" if facts["weights_version"] else "as it was built"
    raise SnapshotError(
        f"the snapshot needs other weights: it has the fingerprint {facts['weights']}, from an engine of "
        f"{facts['model']} {history}, but {whose} have {ours}; give the engine's own with weights= or model="
        + ", as they were before they were quantised"
        * bool(shell.core.config.quantization)
    )


def _carry(shell: Shell, reader: Reader, before: Mapping[str, Any], stored: np.ndarray) -> Replicas | None:
    """Fills the pools and returns the state, if they suit the new engine."""
    config = shell.core.config
    if reader.facts["state_form"] != state_form():
        cause = f"another release wrote them ({reader.facts['state_form']})"
    elif changed := changes(before, _configs(shell)["resolved"], config):
        cause = f"{', '.join(changed)} changed"
    else:
        own = STATE.loads(stored.tobytes())
        if not (cause := misfit(shell, own["state"], own["layout"]) or ""):
            for number, part in enumerate(own["parts"]):
                _insert(shell, part, reader.read(f"pages-{number}"))
            return own["state"]
    logger.warning("the snapshot's pages are not used and its requests are recomputed, as %s", cause)
    return None


def _export(shell: Shell, part: Part) -> dict[str, np.ndarray]:
    """An array for each of each pool's, whatever batches the pages were moved in."""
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
    jax.block_until_ready([runner.allocate() for runner in runners])
