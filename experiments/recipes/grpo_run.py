"""The folder of one run of `grpo.py`: its config, its latest checkpoint and its exports."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from absl import app
from flax import nnx, traverse_util

import mirjax

CONFIG, CHECKPOINTS = "grpo_config.json", "checkpoints"
# These change no step's result, so a resumed run may change them.
MAY_CHANGE = ("steps", "export_merged")
# A record for each step so far. That of step 0 has the base model's evaluation.
History = list[dict[str, float]]


class RunFolder:
    """A new or empty folder, or that of a run with the same config. Nothing is written before the first `save`."""

    def __init__(self, path: str | Path, config: Mapping[str, Any]) -> None:
        if "://" in str(path):
            raise app.UsageError(
                f"the output must be a local folder, but is {path}; mount it, or copy to it afterwards"
            )
        self.path, self._config = Path(path).expanduser().resolve(), json.loads(json.dumps(config))
        if (self.path / CONFIG).is_file():
            self._require_same_config()
        elif self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise app.UsageError(f"{self.path} exists and is not a run of this recipe; give a new or empty folder")

    def restore(self, state: Any) -> tuple[Any, History]:
        """The latest state and history, or in a new run `state` itself and no history."""
        history = read_history(self.path)
        if not history:
            return state, []
        with _manager(self.path) as manager:
            wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state))
            return manager.restore(history[-1]["step"], args=wanted).state, history

    def save(self, state: Any, history: History) -> None:
        """Writes a checkpoint atomically, and only then removes the one before."""
        if not (self.path / CONFIG).exists():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / CONFIG).write_text(json.dumps(self._config, indent=2) + "\n", encoding="utf-8")
        with _manager(self.path) as manager:
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), history=ocp.args.JsonSave(history))
            manager.save(history[-1]["step"], args=items)

    def export(self, model: nnx.Module, step: int) -> None:
        """Writes the adapter for peft, and the merged model for transformers. It keeps any that is already there."""
        adapter, merged = self.path / f"adapter-{step}", self.path / f"merged-{step}"
        if not adapter.exists():
            print("wrote", mirjax.save_lora(model, adapter))
        if self._config["export_merged"] and not merged.exists():
            print("wrote", mirjax.convert(self._config["model"], merged, weights=model, format="safetensors"))

    def _require_same_config(self) -> None:
        stored = json.loads((self.path / CONFIG).read_text(encoding="utf-8"))
        old, new = (traverse_util.flatten_dict(config, sep=".") for config in (stored, self._config))
        changes = [
            f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
            for name in sorted(old | new)
            if name not in MAY_CHANGE and old.get(name) != new.get(name)
        ]
        if changes:
            raise app.UsageError(
                f"{self.path} has a run with another config: {', '.join(changes)}; "
                "resume with the old values, or give a new folder"
            )
        if (history := read_history(self.path)) and (step := history[-1]["step"]) > self._config["steps"]:
            raise app.UsageError(
                f"{self.path} is at step {step}, but steps is {self._config['steps']}; raise it, or give a new folder"
            )


def read_history(path: Path) -> History:
    """The history in a run's latest checkpoint, or an empty one if it has none. It writes nothing."""
    if not (path / CHECKPOINTS).is_dir():
        return []
    with _manager(path) as manager:
        if (step := manager.latest_step()) is None:
            return []
        return manager.restore(step, args=ocp.args.Composite(history=ocp.args.JsonRestore())).history


def _manager(path: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    return ocp.CheckpointManager(path.resolve() / CHECKPOINTS, options=options)
