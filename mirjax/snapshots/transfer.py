"""Shared by forks and snapshots: capturing an engine's state, and starting another engine from it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mirjax.engine.shell import Shell
from mirjax.kv_cache.page_pool import PoolState
from mirjax.runtime import kv_transfer
from mirjax.scheduler import Event, Events, History, transplant
from mirjax.scheduler.commands import Cancel
from mirjax.scheduler.policies import policy_of
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.scheduler.state import Counters
from mirjax.snapshots.requests import Ledger, handle_for, ledger_of

# Some of a replica's pages in each pool, all on the device or all in the host tier.
Part = tuple[int, list[list[int]]]


class Value(NamedTuple):
    """An engine between two steps, without its weights and the contents of its pages."""

    ledger: Ledger
    state: Replicas


def value_of(shell: Shell) -> Value:
    """Captures a paused engine's state. Other threads may still submit and cancel, but only a step changes a page."""
    core = shell.core
    with core.locks.edit():
        state = transplant.unlink(core.config, core.replicas)
        return Value(ledger_of(shell, state), state)


def live_pages(shell: Shell, state: Replicas, most_bytes: int) -> Iterator[Part]:
    """Yields the pages that are in use or cached, in parts of about `most_bytes`."""
    runners = shell.core.runner.parts
    most_bytes = max(most_bytes // runners[0].placement.split.size, 1)
    if not runners[0].movers:
        return
    for replica, replica_state in enumerate(state.states):
        live = [(pool, _sources(pool)) for pool in replica_state.cache.pools]
        for on_host in (False, True):
            pages = [[page for page in ids if pool.on_host(page) == on_host] for pool, ids in live]
            yield from ((replica, part) for part in kv_transfer.in_parts(shell.core.config.pools, pages, most_bytes))


def misfit(shell: Shell, state: Replicas, layout: Sequence[str]) -> str | None:
    """Why a new engine with a compatible config still cannot use this state and page `layout`, or None if it can."""
    core, policy = shell.core, policy_of(shell.core.config)
    if state.fingerprint != core.replicas.fingerprint:
        return "the model's settings, its draft model or its arithmetic differ"
    if list(layout) != kv_transfer.layout(core.runner.parts) or _sizes(state) != _sizes(core.replicas):
        return "the pools differ"
    if any(
        policy.rank(record.request) != record.rank for replica in state.states for record in replica.requests.values()
    ):
        return "the policy ranks the requests otherwise"
    return None


def start_from(shell: Shell, ledger: Ledger, state: Replicas | None, *, reseeded: bool) -> None:
    """Resumes the ledger's requests in a new engine.

    With a `state`, the engine must already hold its pages. With None, the KV cache is empty and the requests are
    recomputed.
    """
    core = shell.core
    carried = (submitted.request.lora for submitted in ledger.submitted)
    shell.loras.inherit(ledger.loras, [lora for lora in carried if lora is not None])
    rebuilt = [handle_for(shell, submitted) for submitted in ledger.submitted]
    shell.inherited = [handle for handle, _ in rebuilt]
    outputs = (output for handle in shell.inherited for output in handle.samples)
    samples = (sample for submitted in ledger.submitted for sample in submitted.samples)
    unfinished = [pair for pair in zip(outputs, samples, strict=True) if pair[1].progress.completion is None]
    if not reseeded:
        shell.seeds.setstate(ledger.seeds)
    ended: list[Event] = []
    if state is None:
        state = _with_counters(core.replicas, ledger.counters)
        for output, (progress, scored, history) in unfinished:
            request, known = output.request(progress.arrival), History(**_known(History, history))
            tokens = progress.tokens[request.inherited :]
            state, events, _ = transplant.resume(core.config, state, request, tokens, scored, known)
            ended += events.milestones
    for handle, failure in rebuilt:
        if failure is not None:
            state, events, _ = Cancel(handle.ids, failure).apply(core.config, state)
            ended += events.milestones
    with core.locks.edit():
        core.clock.set(ledger.now)
        start = Transition(transplant.fitted(core.config, state), Events(tuple(ended)))
        core.resume(start, [output for output, _ in unfinished], ledger.next_id)


def _sources(pool: PoolState) -> list[int]:
    """The pages that hold live contents. For a pending move that is its source, which may look free."""
    return sorted(set(map(pool.source_of, (*pool.ref_counts, *pool.ages))))


def _sizes(state: Replicas) -> list[tuple[int, int]]:
    return [(pool.free.stop, pool.host_free.stop) for replica in state.states for pool in replica.cache.pools]


def _with_counters(empty: Replicas, stored: Sequence[Mapping[str, Any]]) -> Replicas:
    """With fewer replicas than before, the first also gets the totals of those that are gone."""
    counters, count = [Counters(**_known(Counters, values)) for values in stored], len(empty.states)
    for gone in counters[count:]:
        counters[0] = Counters(*map(_joined, Counters._fields, counters[0], gone))
    counters += [Counters(weights_version=counters[0].weights_version)] * (count - len(counters))
    states = (
        dataclasses.replace(state, counters=totals) for state, totals in zip(empty.states, counters, strict=False)
    )
    return empty._replace(states=tuple(states))


def _joined(name: str, total: Any, other: Any) -> Any:
    if not isinstance(total, int):
        return total.update({key: total.get(key, 0) + count for key, count in other.items()})
    return max(total, other) if name in ("steps", "failed_steps", "weights_version") else total + other


def _known(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in kind._fields}
