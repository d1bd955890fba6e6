"""Turns plans into arrays and runs them on the device."""

from mirjax.runtime.device import Placement
from mirjax.runtime.runner import Output, Runner

__all__ = ["Output", "Placement", "Runner"]
