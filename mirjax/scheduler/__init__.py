"""The scheduler: pure functions from one immutable state to the next. None reads a clock, a device or chance."""

from mirjax.scheduler.commit import commit
from mirjax.scheduler.disagg import receive, recompute, waits_until
from mirjax.scheduler.intake import cancel, submit
from mirjax.scheduler.plan import Event, Events, Plan, Result, Results, Span, Spans
from mirjax.scheduler.policies import Policy
from mirjax.scheduler.recovery import recover, restart
from mirjax.scheduler.requests import History, Phase, RequestState
from mirjax.scheduler.schedule import schedule
from mirjax.scheduler.state import SchedulerState, initial_state

__all__ = [
    "Event",
    "Events",
    "History",
    "Phase",
    "Plan",
    "Policy",
    "RequestState",
    "Result",
    "Results",
    "SchedulerState",
    "Span",
    "Spans",
    "cancel",
    "commit",
    "initial_state",
    "receive",
    "recompute",
    "recover",
    "restart",
    "schedule",
    "submit",
    "waits_until",
]
