"""Checks what a request's output is constrained to, and writes it as a grammar for llguidance."""

from mirjax.types.constraints.compiler import KINDS, Source, brief, checked, grammar_of, refusal
from mirjax.types.constraints.limits import on_large_stack

__all__ = ["KINDS", "Source", "brief", "checked", "grammar_of", "on_large_stack", "refusal"]
