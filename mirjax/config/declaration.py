"""What each field of `EngineConfig` declares: its check, its help, its snapshot rule and what it affects."""

import dataclasses
import enum
from typing import TypeVar

from mirjax.types.checks import Check
from mirjax.types.fields import Declaration

T = TypeVar("T")


class OnChange(enum.Enum):
    """What `restore` and `fork` do with the scheduler's state and the KV cache if the field has a new value."""

    # They are dropped, and the requests in flight are computed again.
    RECOMPUTE = enum.auto()
    # They are carried over. The policy's ranks, the pages' layout and the draft's weights are compared separately.
    CARRY = enum.auto()
    # They are carried over, unless the model has sliding-window layers: a request's share of that pool depends on it.
    CARRY_WITHOUT_WINDOWS = enum.auto()
    # They are carried over if both values are names of kernels, which all use the same pages.
    CARRY_BETWEEN_KERNELS = enum.auto()


class Trait(enum.Flag):
    """A fact about a field that code outside the config acts on. `fields_with` lists the fields that have one."""

    NONE = 0
    # It may hold the user's object or function. A snapshot stores only the name, and the caller gives it again.
    USER_CODE = enum.auto()
    # It concerns the machine or the process. A snapshot may be someone else's, so its stored value is never used.
    HOST = enum.auto()
    # It decides the weights' arrays or their sharding. A fork cannot change it, and a sweep reloads the model for it.
    WEIGHTS = enum.auto()
    # The tokenizer's and image processor's front end depends on it, so a fork that changes it builds another.
    FRONTEND = enum.auto()
    # The processes of a multi-host engine may disagree on it.
    PER_PROCESS = enum.auto()
    # It decides a batch job's results, so a job does not resume under another value.
    BATCH_RESULTS = enum.auto()
    # It changes no result or metric, so a sweep reuses runs across its values.
    COSMETIC = enum.auto()
    # It is one of the ways to size the KV cache. Setting one of them clears the others.
    CACHE_SIZE = enum.auto()
    # It is the number of pages in one pool.
    POOL_PAGES = enum.auto()
    # It is newer than some stored results. At its default it stays out of an engine's digest, so those keep their ids.
    ADDED = enum.auto()


@dataclasses.dataclass(frozen=True)
class SettingDeclaration(Declaration):
    """The declaration of one field of `EngineConfig`.

    Attributes:
        inherit_unless: For a field whose default depends on the device and its free memory. A restored or forked engine
            takes the value that the first one chose, unless the caller gives this field or one of those listed here.
            None means that the default is chosen anew.
    """

    on_change: OnChange
    traits: Trait
    inherit_unless: tuple[str, ...] | None


def setting(
    default: T,
    check: Check,
    help: str,
    on_change: OnChange,
    traits: Trait = Trait.NONE,
    *,
    inherit_unless: tuple[str, ...] | None = None,
    hash: bool | None = None,
) -> T:
    """Declares a field of `EngineConfig`. `hash` is as in `dataclasses.field`."""
    return SettingDeclaration(default, check, help, on_change, traits, inherit_unless).as_field(hash=hash)
