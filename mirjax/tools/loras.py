"""Builds engines for LoRA adapters that a user names by folder or hub id, with the room that those adapters need."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from mirjax.checkpoints import Source
from mirjax.checkpoints.adapter import Adapter
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.config import EngineConfig
from mirjax.engine.checkpoint import Checkpoint
from mirjax.llm import LLM
from mirjax.models import family_of
from mirjax.types.errors import CheckpointError, InvalidArgumentError

Location = str | os.PathLike[str]
# With more adapters than this, the rest wait on the host unless the user sets `max_loras`.
_MOST_RESIDENT = 8
# The config fields that `room_for` gives.
ROOM_FIELDS = ("max_loras", "max_lora_rank", "lora_experts")


def engine_with_loras(model: Location, revision: str | None, loras: Mapping[str, Location], /, **fields: Any) -> LLM:
    """A new engine with these adapters, by name. It has room for them, as far as its config's `fields` allow."""
    llm = LLM(model, revision=revision, **room_for(model, revision, loras.values()) | fields)
    try:
        for name, location in loras.items():
            llm.add_lora(name, location)
    except BaseException:
        llm.close()
        raise
    return llm


def room_for(model: Location, revision: str | None, loras: Collection[Location]) -> dict[str, Any]:
    """The config fields with which the model can run these adapters. It reads only configs and headers."""
    if not loras:
        return {}
    deltas = [item for location in loras for item in _read_header(location).deltas.items()]
    settings = Checkpoint.at(Source.find(model, revision)).settings
    family = family_of(settings)
    if not family.abilities(family.read(settings)).decoder_only:
        raise InvalidArgumentError(
            f"only a causal decoder keeps adapters apart, and {model} is none; to merge an adapter into its base, give "
            "it as the model"
        )
    ranks = (delta.a.shape[0] // max(delta.experts, 1) for _, delta in deltas)
    return {
        "max_loras": min(len(loras), _MOST_RESIDENT),
        "max_lora_rank": max([EngineConfig.max_lora_rank, *ranks]),
        "lora_experts": any(".experts." in name for name, _ in deltas),
    }


def _read_header(location: Location) -> Adapter:
    source = Source.locate(location)
    if not source.has(ADAPTER_CONFIG):
        raise CheckpointError(f"{source.name} has no {ADAPTER_CONFIG}; give a folder that peft or save_lora wrote")
    return Adapter(source, rename=lambda name: name)
