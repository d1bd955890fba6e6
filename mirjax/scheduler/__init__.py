"""The scheduler: pure functions from one immutable state to the next. None reads a clock, a device or chance."""

from mirjax.scheduler.commit import commit, recover, restart
from mirjax.scheduler.disagg import receive, recompute, waits_until
from mirjax.scheduler.intake import cancel, submit
from mirjax.scheduler.plan import Event, Plan, Result, Span
from mirjax.scheduler.policies import Policy
from mirjax.scheduler.schedule import schedule
from mirjax.scheduler.state import Phase, RequestState, SchedulerState, initial_state

__all__ = [
    "Event",
    "Phase",
    "Plan",
    "Policy",
    "RequestState",
    "Result",
    "SchedulerState",
    "Span",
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
