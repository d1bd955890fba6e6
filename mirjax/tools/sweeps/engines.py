"""Gives each run of a sweep a fresh engine, forked from one that holds the weights, so they load only once."""

from collections.abc import Mapping, Sequence
from typing import Any

from mirjax.checkpoints import Source
from mirjax.config import EngineConfig, Trait, fields_with
from mirjax.llm import LLM

MODEL_FIELDS = ("model", "revision")
_DEFAULTS = EngineConfig().to_dict()
# The fields that decide the weights' dtype, layout and sharding. Runs that agree on them can share weights.
_LAYOUT = fields_with(Trait.WEIGHTS)
# The base engine only holds the weights, so it leaves the rest of the memory to the runs.
_SMALL: dict[str, Any] = {"num_pages": 2, "max_num_seqs": 1, "max_num_batched_tokens": 32, "attention": "xla"}


class Engines:
    """Keeps one base engine at a time, since two models may not fit together. `by_weights` orders runs to suit."""

    def __init__(self) -> None:
        self._base: LLM | None = None
        self._weights: dict[str, Any] = {}
        self._commit: str | None = None

    def fork(self, config: Mapping[str, Any]) -> LLM:
        """A new engine with this config. Its caches are empty, as the base never runs a request."""
        given = {name: value for name, value in config.items() if name in _DEFAULTS}
        fields, weights = EngineConfig(**given).to_dict(), _weights_of(config)
        if self._base is None or weights != self._weights:
            self.close()
            self._base = LLM(**weights, **_SMALL, **{name: fields[name] for name in fields_with(Trait.COSMETIC)})
            self._weights, self._commit = weights, Source.find(config["model"], config.get("revision")).commit
        return self._base.fork(**{name: value for name, value in fields.items() if name not in _LAYOUT})

    def resolved(self, llm: LLM) -> dict[str, Any]:
        """The engine's config with every default filled in, and its commit on the hub."""
        return {"revision": self._commit, **llm.config.to_dict()}

    def close(self) -> None:
        if self._base is not None:
            self._base.close()
        self._base = None


def by_weights(configs: Sequence[Mapping[str, Any]]) -> list[int]:
    """The configs' indices, ordered so that those which share weights are adjacent."""
    keys = [repr(_weights_of(config)) if "model" in config else "" for config in configs]
    first = {key: index for index, key in reversed(list(enumerate(keys)))}
    return sorted(range(len(keys)), key=lambda index: first[keys[index]])


def _weights_of(config: Mapping[str, Any]) -> dict[str, Any]:
    layout = {name: config.get(name, default) for name, default in _DEFAULTS.items() if name in _LAYOUT}
    draft = None if str(config.get("speculation")) == "ngram" else config.get("speculation")
    return {name: config.get(name) for name in MODEL_FIELDS} | layout | {"speculation": draft}
