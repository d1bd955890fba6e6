"""Validates structured-output constraints, and compiles them to llguidance grammars."""

from mirjax.types.constraints.compiler import KINDS, Source, brief, checked, grammar_of, refusal
from mirjax.types.constraints.limits import on_large_stack

__all__ = ["KINDS", "Source", "brief", "checked", "grammar_of", "on_large_stack", "refusal"]
