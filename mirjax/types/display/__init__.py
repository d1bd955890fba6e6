"""How a notebook shows the engine's values."""

from mirjax.types.display import views

__all__ = ["views"]
