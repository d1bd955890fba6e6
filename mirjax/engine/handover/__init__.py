"""Prefill on one engine and decode on another. `scheduler/handover.py` has the pure half."""

from mirjax.engine.handover.pairs import Pairs

__all__ = ["Pairs"]
