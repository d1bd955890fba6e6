"""A step between its plan and its commit."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mirjax.runtime import Output, Started
from mirjax.scheduler import Plan, Span


class PendingStep(NamedTuple):
    """`outputs` waits for the devices. If it `lets_plan`, the next step may be planned and sent before that."""

    plans: Sequence[Plan]
    sent_at: float
    outputs: Callable[[], list[list[Output]]]
    lets_plan: bool

    @staticmethod
    def of(plans: Sequence[Plan], start: Callable[[], Started], page_size: int) -> "PendingStep":
        """If `start` raises, `outputs` does so in its place. An earlier step is then still committed first."""
        sent_at = time.perf_counter()
        try:
            started = start()
        except BaseException as error:
            failure = error

            def fail() -> list[list[Output]]:
                raise failure

            return PendingStep(plans, sent_at, fail, lets_plan=False)
        spans = [span for plan in plans for span in plan.spans]
        return PendingStep(plans, sent_at, started.outputs, started.leads and _worth_following(spans, page_size))


def _worth_following(spans: Sequence[Span], page_size: int) -> bool:
    """Only the host sees a stop string, and a lone request would lose more by a step too many than it gains.

    A recurrent state waits at a page's end for its checkpoint. It would sit out the next step, which costs no less.
    """
    if len(spans) == 1 and spans[0].state.request.params.stop:
        return False
    recurrent = (span for span in spans if span.samples and span.state.table.recurrence.slot is not None)
    return all((span.start + span.length + span.samples - 1) % page_size for span in recurrent)
