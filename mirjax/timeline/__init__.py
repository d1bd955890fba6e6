"""What each request was doing and how full the pools were, over a real or a simulated run."""

from mirjax.timeline.recorder import Recorder
from mirjax.timeline.records import PHASES, Ending, Lane, PageUse, Pool, StepTime, Stretch
from mirjax.timeline.timeline import Timeline

__all__ = ["PHASES", "Ending", "Lane", "PageUse", "Pool", "Recorder", "StepTime", "Stretch", "Timeline"]
