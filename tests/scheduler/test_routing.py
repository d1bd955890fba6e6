"""Which replica a request goes to, with the replicas' real schedulers and a model that always gives token 1."""

import collections
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from mirjax.config import ROUTINGS
from mirjax.scheduler import Results
from mirjax.scheduler.commands import Cancel, ClearCache, Commit, ReleaseConversation, Schedule, Submit
from mirjax.scheduler.replicas import Replicas
from mirjax.scheduler.routing import Routes
from mirjax.types.encoding import with_names
from mirjax.types.errors import ErrorCode
from mirjax.types.params import SamplingParams
from mirjax.types.request import Reading, Request
from support.machine import make_config
from support.machine_actions import CROSS, IMAGES, STATE
from support.machine_views import encoding, prompt

KINDS = {
    "full": {},
    "window": {"layers": (None, 8)},
    "window alone": {"layers": (8,)},
    "window alone, no checkpoints": {"layers": (4,), "max_checkpoints": 0},
    "recurrent": {"others": (STATE,)},
    "images": {"others": (IMAGES,)},
    "sliding": {"context_overflow": "slide"},
}


class Group:
    """Four replicas. `places` has each request's, and `ended` its last state."""

    def __init__(self, **fields):
        self.config = make_config(data_parallel_size=4, **fields)
        self.replicas, self.places, self.ended = Replicas.initial(self.config), [], {}

    def submit(self, tokens, max_tokens=2, **fields):
        """Returns the replica, or None if the request was refused."""
        tokens = with_names(tokens, fields.get("encodings", ()))
        self.apply(Submit([Request(len(self.places), tokens, SamplingParams(max_tokens=max_tokens), **fields)]))
        found = self.replicas.find(len(self.places))
        self.places.append(found and found[0])
        return self.places[-1]

    def complete(self, tokens, **fields):
        place = self.submit(tokens, **fields)
        self.drain()
        return place

    def apply(self, command):
        self.replicas, events, plans = command.apply(self.config, self.replicas)
        self.ended.update((event.state.id, event.state) for event in events if event.state.outcome)
        return plans

    def drain(self):
        while self.replicas.busy:
            plans = self.apply(Schedule(0.0))
            self.apply(Commit(plans, [Results.repeating(1, plan.spans) for plan in plans]))

    def hit(self):
        """That of the latest request."""
        return self.ended[len(self.places) - 1].history.cached_tokens


def test_round_robin_takes_turns_and_least_loaded_counts_tokens():
    def places(routing):
        group = Group(routing=routing)
        return [group.submit(prompt(0, length)) for length in (90, 40, 9, 20, 50, 9, 9)]

    assert places("round_robin") == [0, 1, 2, 3, 0, 1, 2]
    assert places("least_loaded") == [0, 1, 2, 3, 2, 3, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_goes_where_its_prefix_is_cached(kind):
    group = Group(**KINDS[kind])
    homes = [group.complete(prompt(name, 41)) for name in range(4)]
    assert sorted(homes) == [0, 1, 2, 3]
    for name in (2, 2, 1, 3):
        assert group.complete(prompt(name, 50)) == homes[name] and group.hit() >= 32


def test_the_longest_prefix_wins():
    group = Group()
    homes = [
        group.submit(tokens) for tokens in (prompt(0, 4) + prompt(1, 40), prompt(0, 4) + prompt(2, 40), prompt(3, 44))
    ]
    group.drain()
    assert homes == [0, 1, 2]
    assert [group.complete(prompt(0, 4) + prompt(name, 30)) for name in (2, 1)] == [1, 0]


def test_a_prefix_with_no_checkpoint_yet_draws_the_request_that_will_leave_one():
    group = Group(others=(STATE,))
    visits = [(group.complete(prompt(0, 40) + prompt(name, 9)), group.hit()) for name in (1, 2, 3)]
    assert visits == [(0, 0), (0, 0), (0, 40)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_with_nothing_cached_keeps_each_prefix_on_one_replica(kind):
    group = Group(**KINDS[kind])
    for index in range(16):
        group.submit(prompt(index // 4, 40) + prompt(9 + index, 3))
    assert group.places == [index // 4 for index in range(16)]


def test_a_source_draws_its_requests_before_and_after_it_is_encoded():
    group = Group(others=(CROSS,), encoder_pages=32)

    def submit(name):
        return group.submit([0], encodings=(encoding(name, None, 24, 24),))

    assert [submit(name) for name in "aabbc"] == [0, 0, 1, 1, 2]
    group.drain()
    assert [submit(name) for name in "bad"] == [1, 0, 3]
    group.drain()
    assert sum(state.counters.encodings for state in group.replicas.states) == 4


def test_a_prefix_that_cannot_be_reused_draws_nothing():
    group = Group()
    assert [group.submit(prompt(0, 41), reading=Reading(0, 40)) for _ in range(4)] == [0, 1, 2, 3]
    group = Group(enable_prefix_caching=False)
    assert [group.submit(prompt(0, 41)) for _ in range(4)] == [0, 1, 2, 3]


def test_an_evicted_prefix_draws_nothing():
    group = Group()
    assert group.complete(prompt(0, 41)) == group.complete(prompt(0, 41)) == 0
    group.apply(ClearCache())
    assert group.complete(prompt(0, 41)) == 1


@pytest.mark.parametrize("length", [5, 120])
@pytest.mark.parametrize("max_tokens", [1, None])
def test_many_samples_of_one_prompt_spread(length, max_tokens):
    group = Group()
    counts = collections.Counter(group.submit(prompt(0, length), max_tokens) for _ in range(64))
    assert counts == dict.fromkeys(range(4), 16)


def test_a_system_prompt_spreads_even_if_requests_come_one_at_a_time():
    group = Group()
    counts = collections.Counter(group.complete(prompt(0, 16) + prompt(1 + index, 30)) for index in range(40))
    assert len(counts) == 4 and max(counts.values()) <= 1.25 * 10


def test_a_lone_chat_with_no_key_never_leaves_its_cache():
    group = Group()
    assert {group.complete(prompt(0, length)) for length in range(9, 120, 4)} == {0}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_stays_while_it_runs_and_while_it_is_kept(kind, shared, routing):
    group = Group(routing=routing, enable_prefix_caching=shared, **KINDS[kind])
    # The turns share no token, so only the key holds them together.
    assert [group.submit(prompt(turn, 20), context_key="a") for turn in range(3)] == [0, 0, 0]
    group.drain()
    assert list(group.ended) == [0, 1, 2]
    assert group.complete(prompt(3, 20), context_key="a") == 0
    group.apply(ReleaseConversation("a"))
    assert group.complete(prompt(4, 20), context_key="a") == 1


def test_a_cancelled_turn_holds_the_conversation_until_its_last_plan_is_committed():
    group = Group()
    group.submit(prompt(0, 9), context_key="a")
    group.apply(Schedule(0.0))
    group.apply(Cancel())
    assert group.submit(prompt(1, 9), context_key="a") == 0


@pytest.mark.parametrize("routing", ROUTINGS)
def test_no_request_is_refused_while_any_queue_has_room(routing):
    group = Group(routing=routing, max_waiting=2)
    group.submit(prompt(0, 41), context_key="a")
    group.submit(prompt(0, 41), context_key="a")
    assert [group.submit(prompt(0, 41)) is None for _ in range(7)] == [False] * 6 + [True]
    assert group.ended[8].outcome.code is ErrorCode.QUEUE_FULL


def test_refused_and_cancelled_requests_leave_no_load_and_a_huge_prompt_is_not_read():
    group = Group()
    group.submit([])
    group.apply(Submit([Request(9, np.broadcast_to(np.int32(0), 2**40), SamplingParams())]))
    group.submit(prompt(0, 41))
    group.apply(Cancel())
    assert len(group.ended) == 3 and group.replicas.routes._replace(turn=0) == Routes.empty(group.config)


def busy_group():
    group = Group()
    for index in range(24):
        group.submit(prompt(index % 5, 9 + index), context_key="ab"[index % 2] if index % 3 == 0 else None)
        if index == 12:
            group.drain()
    return group


def test_the_router_keeps_nothing_for_a_request_that_has_ended():
    group = busy_group()
    group.drain()
    routes = group.replicas.routes
    assert not routes.stays and not any(load.tokens or load.keys for load in routes.loads)


def test_routes_are_scalars_and_go_on_the_same_when_rebuilt_from_them():
    group, twin = busy_group(), busy_group()
    leaves, structure = jax.tree.flatten(twin.replicas.routes)
    assert {type(leaf) for leaf in leaves} == {int, bytes}
    twin.replicas = twin.replicas._replace(routes=jax.tree.unflatten(structure, leaves))
    for each in (group, twin):
        each.submit(prompt(1, 30))
        each.drain()
    assert (twin.places, twin.replicas.routes) == (group.places, group.replicas.routes)


def test_routes_are_the_same_in_another_process():
    code = f"import runpy; print(runpy.run_path({__file__!r})['history']())"
    env = os.environ | {"PYTHONHASHSEED": "1234", "PYTHONPATH": os.pathsep.join(sys.path)}
    theirs = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True).stdout
    assert theirs.strip() == str(history())


def history():
    group = busy_group()
    return group.places, jax.tree.leaves(group.replicas.routes)
