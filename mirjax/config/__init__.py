"""The engine's settings, and how it is sharded over devices."""

from mirjax.config.engine import POLICIES, ROUTINGS, EngineConfig, ResolvedConfig, config_of

__all__ = ["POLICIES", "ROUTINGS", "EngineConfig", "ResolvedConfig", "config_of"]
