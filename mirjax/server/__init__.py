"""Serves an engine over the OpenAI protocol. FastAPI and uvicorn are imported only when a server starts."""

from mirjax.server.options import ServerOptions
from mirjax.server.server import Server, require_serve_extra

__all__ = ["Server", "ServerOptions", "require_serve_extra"]
