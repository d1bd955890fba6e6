"""A step between its plan and its commit."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mirjax.runtime import Output, Started
from mirjax.scheduler import Plan


class Flight(NamedTuple):
    """`outputs` waits for the devices. If it `lets_plan`, the next step may be planned and sent before that."""

    plans: Sequence[Plan]
    sent_at: float
    outputs: Callable[[], list[list[Output]]]
    lets_plan: bool

    @staticmethod
    def of(plans: Sequence[Plan], start: Callable[[], Started]) -> "Flight":
        """If `start` raises, `outputs` does so in its place. An earlier step is then still committed first."""
        sent_at = time.perf_counter()
        try:
            started = start()
        except BaseException as error:
            failure = error

            def fail() -> list[list[Output]]:
                raise failure

            return Flight(plans, sent_at, fail, lets_plan=False)
        # Only the host sees a stop string. A request that runs alone would lose more by a step too many than it gains.
        spans = [span for plan in plans for span in plan.spans]
        hasty = len(spans) == 1 and bool(spans[0].state.request.params.stop)
        return Flight(plans, sent_at, started.outputs, started.leads and not hasty)
