"""A fast, small and exact LLM inference engine for JAX."""

from mirjax.attention import Attention, AttentionContext, LayerSpec
from mirjax.cache.eviction import PageFacts
from mirjax.checkpoints import convert, load_model, tensors_of
from mirjax.completion import Completion, Embedding, Piece, Score, Timings
from mirjax.config import EngineConfig
from mirjax.engine import LLM, Handle, Outline, Run, Stats, replay
from mirjax.errors import (
    CheckpointError,
    EngineAsleepError,
    EngineClosedError,
    ErrorCode,
    InvalidArgumentError,
    MirjaxError,
    OutOfMemoryError,
    PeerError,
    SnapshotError,
)
from mirjax.models import register_model
from mirjax.params import SamplingParams
from mirjax.prompt import Prompt
from mirjax.sampling import LogitsContext
from mirjax.scheduler import Plan, Policy, SchedulerState
from mirjax.simulation import simulate
from mirjax.sweeps import SweepResults, read_sweep, sweep
from mirjax.timeline import Timeline
from mirjax.version import __version__ as __version__

__all__ = [
    "LLM",
    "Attention",
    "AttentionContext",
    "CheckpointError",
    "Completion",
    "Embedding",
    "EngineAsleepError",
    "EngineClosedError",
    "EngineConfig",
    "ErrorCode",
    "Handle",
    "InvalidArgumentError",
    "LayerSpec",
    "LogitsContext",
    "MirjaxError",
    "OutOfMemoryError",
    "Outline",
    "PageFacts",
    "PeerError",
    "Piece",
    "Plan",
    "Policy",
    "Prompt",
    "Run",
    "SamplingParams",
    "SchedulerState",
    "Score",
    "SnapshotError",
    "Stats",
    "SweepResults",
    "Timeline",
    "Timings",
    "convert",
    "load_model",
    "read_sweep",
    "register_model",
    "replay",
    "simulate",
    "sweep",
    "tensors_of",
]
