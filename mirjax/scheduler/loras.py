"""The limit on adapters: the running batch uses at most `lora_slots` different ones."""

import collections

from mirjax.scheduler.edit import Edit
from mirjax.scheduler.requests import Phase, RequestState


class LorasInUse:
    """The adapters of the running batch. It stays right only while no request leaves the batch."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._digests: set[bytes] | None = None

    def fit(self, state: RequestState) -> bool:
        """Whether the request can join the batch without going over the limit on adapters."""
        if (lora := state.request.lora) is None:
            return True
        if self._digests is None:
            self._digests = set(_users(self._edit))
        return lora.digest in self._digests or len(self._digests) < self._edit.config.lora_slots

    def add(self, state: RequestState) -> None:
        """For a request that fits, and was admitted."""
        if self._digests is not None and state.request.lora is not None:
            self._digests.add(state.request.lora.digest)


def preempt_for_lora(edit: Edit, state: RequestState) -> bool:
    """Whether the request's adapter can be loaded. For that it preempts another's users, if all arrived later."""
    if LorasInUse(edit).fit(state):
        return True
    later = [
        users
        for users in _users(edit).values()
        if all(user.id > state.id and user.phase is Phase.RUNNING for user in users)
    ]
    if not later or edit.config.preemption == "off":
        return False
    for user in min(later, key=len):
        edit.preempt(edit.get(user.id))
    return True


def _users(edit: Edit) -> dict[bytes, list[RequestState]]:
    users = collections.defaultdict(list)
    for record in edit.slots.records:
        if record is not None and record.request.lora is not None:
            users[record.request.lora.digest].append(record)
    return users
