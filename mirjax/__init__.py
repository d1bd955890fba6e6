"""A fast, small and exact LLM inference engine for JAX."""

import typing

from mirjax import tunix as tunix
from mirjax.checkpoints import convert, tensors_of
from mirjax.config import EngineConfig
from mirjax.engine.handle import Handle
from mirjax.engine.stats import Stats
from mirjax.kv_cache.eviction import PageFacts
from mirjax.llm import LLM
from mirjax.models import register_model
from mirjax.sampling import LogitsContext
from mirjax.scheduler import Plan, Policy, SchedulerState
from mirjax.server import Server
from mirjax.simulation import simulate
from mirjax.snapshots import Outline, Run, replay
from mirjax.timeline import Timeline
from mirjax.tools.sweeps import SweepResults, read_sweep, sweep
from mirjax.training import LoRA, load_model, lora_tensors, save_lora
from mirjax.types import vllm_names
from mirjax.types.attention import Attention, AttentionContext, LayerSpec
from mirjax.types.errors import (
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
from mirjax.types.hooks import HookContext
from mirjax.types.outputs import Classification, Completion, Embedding, Piece, Score, Timings
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.version import __version__ as __version__

__all__ = [
    "LLM",
    "Attention",
    "AttentionContext",
    "CheckpointError",
    "Classification",
    "Completion",
    "Embedding",
    "EngineAsleepError",
    "EngineClosedError",
    "EngineConfig",
    "ErrorCode",
    "Handle",
    "HookContext",
    "InvalidArgumentError",
    "LayerSpec",
    "LoRA",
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
    "Server",
    "SnapshotError",
    "Stats",
    "SweepResults",
    "Timeline",
    "Timings",
    "convert",
    "load_model",
    "lora_tensors",
    "read_sweep",
    "register_model",
    "replay",
    "save_lora",
    "simulate",
    "sweep",
    "tensors_of",
]

if not typing.TYPE_CHECKING:  # A type checker would take every name as valid.

    def __getattr__(name: str) -> typing.NoReturn:
        # `from mirjax import X` would replace the message of an AttributeError.
        if advice := vllm_names.vllm_advice("name in mirjax", name):
            raise ImportError(f"mirjax has no {name}; {advice}")
        raise AttributeError(f"module 'mirjax' has no attribute {name!r}")
