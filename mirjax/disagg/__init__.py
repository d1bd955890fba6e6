"""Prefill on one engine and decode on another. `scheduler/handover.py` has the pure half."""

from mirjax.disagg.pairs import Pairs

__all__ = ["Pairs"]
