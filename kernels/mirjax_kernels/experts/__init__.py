"""Routed experts, as two grouped matmuls."""
