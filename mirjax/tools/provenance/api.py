"""`dependencies`: the one account of what decides a run of a sweep, or the rows of a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mirjax.checkpoints import Source
from mirjax.llm import LLM
from mirjax.tools.provenance.digests import checkpoint_digest, engine_digest, file_digest
from mirjax.tools.provenance.values import describe


class Dependencies(NamedTuple):
    """Strict JSON that is the same in every process. `inputs` has a digest for each input that exists."""

    settings: Any
    inputs: dict[str, str]


def dependencies(settings: Any, inputs: Mapping[str, Any]) -> Dependencies:
    """Describes all that a result depends on, by contents and never by times.

    Args:
        settings: Any value. Code in it counts with the helpers, globals, flags and environment variables that it reads.
        inputs: By name, each an `LLM`, a checkpoint's `Source` or a file's path.
    """
    digests = {name: _digest_of(given) for name, given in inputs.items()}
    return Dependencies(describe(settings), {name: found for name, found in digests.items() if found})


def _digest_of(given: Any) -> str | None:
    if isinstance(given, LLM):
        return engine_digest(given)
    return checkpoint_digest(given) if isinstance(given, Source) else file_digest(given)
