"""The tags under which types are stored: those that every later release must read, and the scheduler state's."""

import hashlib
import json

from mirjax.engine.codec import REQUEST_TAGS, Codec
from mirjax.engine.request_output import Progress
from mirjax.frontend.reply_parser import ReplySpec
from mirjax.kv_cache.block_table import BlockTable, Encoded, Recurrence
from mirjax.kv_cache.conversations import Conversations
from mirjax.kv_cache.coordinator import KVCacheState
from mirjax.kv_cache.page_pool import FreeList, PoolState
from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.kv_cache.prefix_index import PrefixIndex
from mirjax.kv_cache.specs import AttentionSpec, CrossSpec, FeatureSpec, LatentSpec, RecurrentSpec
from mirjax.scheduler import History, Phase, RequestState, Result, Results, SchedulerState, commands
from mirjax.scheduler.replicas import Replicas
from mirjax.scheduler.routing import Load, Routes, Stay
from mirjax.scheduler.slots import COLUMNS, SlotTable
from mirjax.scheduler.state import Counters, StepLimit
from mirjax.snapshots import format_1
from mirjax.snapshots.requests import Ledger, Sample, Submitted, stored_params
from mirjax.types.outputs import Completion, Timings
from mirjax.version import __version__

_MIGRATIONS = format_1.MIGRATIONS | {"SamplingParams": stored_params}
# A snapshot's requests. Like those of a run, these types may gain a field that has a default, and change no further.
LASTING = Codec(
    REQUEST_TAGS
    | {
        "Ledger": Ledger,
        "Submitted/2": Submitted,
        "Sample": Sample,
        "Progress": Progress,
        "Completion": Completion,
        "Timings": Timings,
        "ReplySpec": ReplySpec,
    },
    _MIGRATIONS,
)
# A recorded run's config and inputs.
_RUN_TAGS: dict[str, type] = REQUEST_TAGS | {
    "PoolSpec": PoolSpec,
    "AttentionSpec": AttentionSpec,
    "LatentSpec": LatentSpec,
    "RecurrentSpec": RecurrentSpec,
    "FeatureSpec": FeatureSpec,
    "CrossSpec": CrossSpec,
    "Result": Result,
    "Results": Results,
    "Submit": commands.Submit,
    "Cancel": commands.Cancel,
    "Schedule": commands.Schedule,
    "Commit": commands.Commit,
    "Recover": commands.Recover,
    "Restart": commands.Restart,
    "Reweight": commands.Reweight,
    "Reset": commands.Reset,
    "Receive": commands.Receive,
    "Recompute": commands.Recompute,
    "OffloadCache": commands.OffloadCache,
    "ClearCache": commands.ClearCache,
    "ReleaseConversation": commands.ReleaseConversation,
}
# The scheduler's state. These may change freely: a release that cannot read them recomputes, or does not replay.
_STATE_TAGS: dict[str, type] = {
    "Replicas": Replicas,
    "Routes": Routes,
    "Load": Load,
    "Stay": Stay,
    "SchedulerState": SchedulerState,
    "SlotTable": SlotTable,
    "RequestState": RequestState,
    "Phase": Phase,
    "History": History,
    "Counters": Counters,
    "StepLimit": StepLimit,
    "KVCacheState": KVCacheState,
    "PoolState": PoolState,
    "FreeList": FreeList,
    "PrefixIndex": PrefixIndex,
    "Conversations": Conversations,
    "BlockTable": BlockTable,
    "Recurrence": Recurrence,
    "Encoded": Encoded,
}
# Raise it when a field of the scheduler's state, or a page's contents, come to mean something else.
STATE_VERSION = 2
STATE = Codec(REQUEST_TAGS | _STATE_TAGS, _MIGRATIONS)


def run_codec(*, with_state: bool) -> Codec:
    """The codec for a run record. It skips pixels, encoder tokens and adapters, which the scheduler never reads."""
    skipped = ["Patches", "SourceTokens", "LoraTensors", *([] if with_state else ["Replicas"])]
    return Codec(_RUN_TAGS | _STATE_TAGS, _MIGRATIONS, skipped)


def state_form() -> str:
    """Identifies the release and the schema of the scheduler's state. A stored state is usable only if it matches."""
    return f"mirjax {__version__}, state {_meaning()}.{_digest(STATE.schema)}"


def means_the_same(form: object) -> bool:
    """Whether the fields of a state with that `state_form` mean what they do here. Some may have been added since."""
    return f", state {_meaning()}." in str(form)


def _meaning() -> str:
    """The slot table's columns are stored by position, so any change to them changes the meaning."""
    return f"{STATE_VERSION}-{_digest(COLUMNS)}"


def _digest(names: dict[str, list[str]]) -> str:
    return hashlib.sha256(json.dumps(names, sort_keys=True).encode()).hexdigest()[:12]
