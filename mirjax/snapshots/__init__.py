"""Saving, restoring and forking an engine, and recording and replaying its scheduler."""

from mirjax.snapshots.forks import fork
from mirjax.snapshots.records import Outline, Run, record, replay
from mirjax.snapshots.stored import restore, save

__all__ = ["Outline", "Run", "fork", "record", "replay", "restore", "save"]
