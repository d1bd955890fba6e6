"""Chooses a replica for each request."""

from collections.abc import Sequence
from typing import NamedTuple

from mirjax.config import ResolvedConfig
from mirjax.request import Request
from mirjax.scheduler.state import RequestState, SchedulerState


class Routes(NamedTuple):
    """What the router remembers."""

    routed: int = 0

    @staticmethod
    def empty(config: ResolvedConfig) -> "Routes":
        return Routes()


def route(
    config: ResolvedConfig, routes: Routes, states: Sequence[SchedulerState], request: Request
) -> tuple[Routes, int]:
    return Routes(routes.routed + 1), routes.routed % len(states)


def leave(config: ResolvedConfig, routes: Routes, replica: int, ended: RequestState) -> Routes:
    """A request that was routed has ended."""
    return routes
