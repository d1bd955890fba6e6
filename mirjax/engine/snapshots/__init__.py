"""The engine as a value: saved and restored, forked, or recorded and replayed."""

from mirjax.engine.snapshots.forks import fork
from mirjax.engine.snapshots.records import Outline, Run, record, replay
from mirjax.engine.snapshots.stored import restore, save

__all__ = ["Outline", "Run", "fork", "record", "replay", "restore", "save"]
