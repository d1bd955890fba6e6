"""How a notebook shows the engine's values."""

from mirjax.display import views

__all__ = ["views"]
