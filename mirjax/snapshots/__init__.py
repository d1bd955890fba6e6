"""The engine as a value: saved and restored, forked, or recorded and replayed."""

from mirjax.snapshots.forks import fork
from mirjax.snapshots.records import Outline, Run, record, replay
from mirjax.snapshots.stored import restore, save

__all__ = ["Outline", "Run", "fork", "record", "replay", "restore", "save"]
