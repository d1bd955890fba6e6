"""The engine's settings, and how it is sharded over devices."""

from mirjax.config.declaration import OnChange, Trait
from mirjax.config.engine import CONFIG_FIELDS, POLICIES, ROUTINGS, EngineConfig, ResolvedConfig, config_of, fields_with

__all__ = [
    "CONFIG_FIELDS",
    "POLICIES",
    "ROUTINGS",
    "EngineConfig",
    "OnChange",
    "ResolvedConfig",
    "Trait",
    "config_of",
    "fields_with",
]
