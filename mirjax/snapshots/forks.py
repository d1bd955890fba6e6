"""`fork`: a second engine that shares the first's weights, and starts from a copy of its state and KV cache."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

from mirjax.config import Trait, fields_with
from mirjax.engine.load import closing_on_failure, load_beside
from mirjax.engine.shell import Shell
from mirjax.runtime import kv_transfer
from mirjax.runtime.device import GIB
from mirjax.snapshots.settings import changes, require_unchanged, with_sizes
from mirjax.snapshots.transfer import live_pages, misfit, start_from, value_of
from mirjax.types.errors import OutOfMemoryError

logger = logging.getLogger("mirjax")
_WEIGHT_FIELDS = fields_with(Trait.WEIGHTS)


def fork(parent: Shell, fields: Mapping[str, Any]) -> Shell:
    core, before = parent.core, parent.core.config.to_dict()
    why = "a fork shares its parent's weights; build a new LLM with weights=llm.weights()"
    require_unchanged(_WEIGHT_FIELDS, fields, before, why)
    asked = parent.parts.asked.replace(**fields)
    config = with_sizes(asked, before, fields).replace(**{name: before[name] for name in _WEIGHT_FIELDS})
    with core.paused("fork"):
        ledger, state = value_of(parent)
        try:
            parts = load_beside(parent.parts, state.fingerprint, config, _WEIGHT_FIELDS)._replace(asked=asked)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. {_memory_advice(parent)}") from error
        with closing_on_failure(parts.runner):
            child, ours, theirs = Shell(parts), core.runner.parts, parts.runner.parts
            changed = ", ".join(changes(before, parts.config.to_dict(), parts.config))
            cause = f"{changed} changed" if changed else misfit(child, state, kv_transfer.layout(ours))
            if cause and core.next_id:  # An engine that never had a request has nothing to lose.
                logger.info("the fork starts with empty caches and recomputes its requests, as %s", cause)
            if not cause:
                for replica, pages in live_pages(parent, state, sys.maxsize):
                    kv_transfer.copy(ours, theirs, replica, pages)
            start_from(child, ledger, None if cause else state, reseeded="seed" in fields)
    return child


def _memory_advice(parent: Shell) -> str:
    taken = parent.core.config.pool_bytes
    return (
        f"A fork needs pools of its own beside its parent's {taken / GIB:.2f} GiB, and by default those fill an "
        "accelerator. To copy the pages, build the parent with a cache_bytes that fits twice. To recompute the "
        "requests instead, use fork(cache_bytes=None), which takes what is left"
    )
