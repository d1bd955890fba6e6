"""The one mutable shell around the pure scheduler and the pure step: clock, lock, loop and handles."""

from mirjax.engine.handle import Handle
from mirjax.engine.llm import LLM
from mirjax.engine.snapshots import Outline, Run, replay
from mirjax.engine.stats import Stats

__all__ = ["LLM", "Handle", "Outline", "Run", "Stats", "replay"]
