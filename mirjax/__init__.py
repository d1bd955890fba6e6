"""A fast, small and exact LLM inference engine for JAX."""

from mirjax.attention import Attention, AttentionContext, LayerSpec
from mirjax.cache.eviction import PageFacts
from mirjax.checkpoints import convert, load_model, tensors_of
from mirjax.completion import Completion, Embedding, Piece, Score, Timings
from mirjax.config import EngineConfig
from mirjax.engine import LLM, Handle, Stats
from mirjax.errors import (
    CheckpointError,
    EngineAsleepError,
    EngineClosedError,
    ErrorCode,
    InvalidArgumentError,
    MirjaxError,
    OutOfMemoryError,
    PeerError,
)
from mirjax.models import register_model
from mirjax.params import SamplingParams
from mirjax.prompt import Prompt
from mirjax.sampling import LogitsContext
from mirjax.scheduler import Plan, Policy, SchedulerState
from mirjax.simulation import simulate
from mirjax.sweeps import SweepResults, read_sweep, sweep

__version__ = "0.1.0"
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
    "PageFacts",
    "PeerError",
    "Piece",
    "Plan",
    "Policy",
    "Prompt",
    "SamplingParams",
    "SchedulerState",
    "Score",
    "Stats",
    "SweepResults",
    "Timings",
    "convert",
    "load_model",
    "read_sweep",
    "register_model",
    "simulate",
    "sweep",
    "tensors_of",
]
