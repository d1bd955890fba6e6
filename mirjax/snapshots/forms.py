"""The types that are stored, in two classes: those that every later release must read, and the scheduler's own."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mirjax.config import EngineConfig
from mirjax.engine.codec import REQUEST_TYPES, Codec
from mirjax.engine.output_processor import Progress
from mirjax.frontend.inputs import SourceTokens
from mirjax.frontend.patches import Colours, Patches, Tiled, Whole
from mirjax.frontend.pictures import Picture
from mirjax.kv_cache.conversations import Conversations
from mirjax.kv_cache.encoded import EncodedCache
from mirjax.kv_cache.eviction import Order, Ranking
from mirjax.kv_cache.full import FullCache
from mirjax.kv_cache.index import PrefixIndex
from mirjax.kv_cache.pool import PagePool
from mirjax.kv_cache.pools import PoolSpec
from mirjax.kv_cache.recurrent import RecurrentCache
from mirjax.kv_cache.specs import AttentionSpec, CrossSpec, FeatureSpec, RecurrentSpec
from mirjax.kv_cache.table import BlockTable, Encoded, Recurrence
from mirjax.kv_cache.tier import Tier
from mirjax.kv_cache.trail import Trail
from mirjax.kv_cache.window import WindowPool
from mirjax.kv_cache.windowed import WindowedCache
from mirjax.runtime.output import Readout
from mirjax.scheduler import Phase, RequestState, Result, SchedulerState
from mirjax.scheduler.drafting import Drafting
from mirjax.scheduler.replicas import Replicas
from mirjax.scheduler.routing import Load, Routes, Stay
from mirjax.scheduler.state import Counters, History
from mirjax.scheduler.step_limit import StepLimit
from mirjax.snapshots.requests import Ledger, Sample, Submitted
from mirjax.types.encoding import Encoding
from mirjax.types.errors import ErrorCode
from mirjax.types.outputs import Completion, Timings
from mirjax.types.params import SamplingParams
from mirjax.types.request import Reading, Steering
from mirjax.version import __version__

# These may gain a field that has a default. None may lose one, and no name may change.
LASTING = Codec(
    *(Ledger, Submitted, Sample, Progress, SamplingParams, Reading, Steering, Readout, Completion, Timings, ErrorCode),
    *(Encoding, SourceTokens, Patches, Picture, Whole, Tiled, Colours),
)
_STATE_TYPES = (
    *(Replicas, Routes, Load, Stay, SchedulerState, RequestState, Phase, History, Counters, Drafting, Result),
    StepLimit,
    *(FullCache, Trail, WindowedCache, WindowPool, RecurrentCache, EncodedCache, BlockTable, Recurrence, Encoded),
    *(PagePool, Tier, PrefixIndex, Conversations, Ranking),
    *(PoolSpec, AttentionSpec, RecurrentSpec, FeatureSpec, CrossSpec, *REQUEST_TYPES),
)
# Raise it when a field of the scheduler's state, or a page's contents, come to mean something else.
_STATE_VERSION = 1


def state_codec(config: EngineConfig, stand_ins: Mapping[type, Any] = {}) -> Codec:
    """For the scheduler's state, which comes back with that config's order of eviction."""
    ranking = Ranking.of(config)
    return Codec(*_STATE_TYPES, stand_ins={Order: ranking and ranking.order, **stand_ins})


def state_form() -> str:
    """A stored state can be read where this is the same."""
    schema = hashlib.sha256(json.dumps(Codec(*_STATE_TYPES).schema, sort_keys=True).encode()).hexdigest()
    return f"mirjax {__version__}, state {_STATE_VERSION}.{schema[:12]}"


def means_the_same(form: object) -> bool:
    """Whether the fields of a state with that `state_form` mean what they do here. Some may have been added since."""
    return re.search(rf", state {_STATE_VERSION}\.", str(form)) is not None
