"""The release, apart from `mirjax` itself so that its parts can read it."""

__version__ = "0.1.0"
