"""Disaggregated prefill: one engine prefills and another decodes. `scheduler/disagg.py` has the pure half."""

from mirjax.disagg.pairs import Pairs

__all__ = ["Pairs"]
