"""Random runs of the scheduler, with every invariant checked after every call. See `support/machine.py`."""

import collections
import itertools
import sys

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from mirjax import scheduler
from mirjax.kv_cache.block_table import BlockTable
from mirjax.kv_cache.managers.encoder import EncoderCacheManager
from mirjax.kv_cache.managers.full import FullAttentionManager
from mirjax.kv_cache.managers.recurrent import RecurrentStateManager
from mirjax.kv_cache.managers.window import SlidingWindowManager
from mirjax.kv_cache.pool_spec import MOST_POSITIONS
from mirjax.kv_cache.prefix_index import PrefixIndex
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.loras import LorasInUse
from mirjax.types.request import Request
from support import machine_actions as actions


def one_of_each(choices):
    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})


def explore(seed, paths, fixed, **settings):
    """A failure is shrunk, and printed as the calls that repeat it."""

    @hypothesis.seed(seed)
    class Scheduler(stateful.RuleBasedStateMachine):
        @stateful.initialize(fields=one_of_each(actions.CONFIG))
        def start(self, fields):
            self.machine = actions.machine_for(paths, **fields | fixed)

        # Hypothesis turns rules off at random, so one rule both brings requests and runs them.
        @stateful.rule(
            arrivals=st.lists(one_of_each(actions.ACTIONS[actions.arrive]), max_size=3),
            steps=one_of_each(actions.ACTIONS[actions.step]),
        )
        def arrive_and_step(self, arrivals, steps):
            for arguments in arrivals:
                actions.arrive(self.machine, **arguments)
            actions.step(self.machine, **steps)

        @stateful.rule(arguments=one_of_each(actions.ACTIONS[actions.arrive]))
        def arrive(self, arguments):
            actions.arrive(self.machine, **arguments)

        @stateful.rule(arguments=one_of_each(actions.ACTIONS[actions.fork]))
        def fork(self, arguments):
            actions.fork(self.machine, **arguments)

        @stateful.rule(arguments=one_of_each(actions.ACTIONS[actions.falter]))
        def falter(self, arguments):
            actions.falter(self.machine, **arguments)

        @stateful.rule(arguments=one_of_each(actions.ACTIONS[actions.cancel]))
        def cancel(self, arguments):
            actions.cancel(self.machine, **arguments)

        @stateful.rule(arguments=one_of_each(actions.ACTIONS[actions.edit_cache]))
        def edit_cache(self, arguments):
            actions.edit_cache(self.machine, **arguments)

        @stateful.rule()
        def reweight(self):
            actions.reweight(self.machine)

        def teardown(self):
            # Hypothesis calls this after a failure too, when a second error would hide the first.
            if sys.exception() is None:
                self.machine.drain()

    settings = hypothesis.settings(
        database=None,
        deadline=None,
        stateful_step_count=20,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        **settings,
    )
    print(f"hypothesis seed: {seed}")
    stateful.run_state_machine_as_test(Scheduler, settings=settings)


def walk_until_taken(paths, wanted, run=actions.run_episode, models=(None,), **fixed):
    """Runs seeded episodes until they have taken every wanted path, so that no check passes for want of a case."""
    for seed, model in zip(range(1000, 1300), itertools.cycle(models)):
        if all(paths[path] for path in wanted):
            return
        run(seed, 60, paths, **fixed, **({"model": model} if model else {}))
    assert [path for path in wanted if not paths[path]] == []


@pytest.mark.parametrize("preemption", ["whole", "partial", "off"])
@pytest.mark.parametrize("policy", actions.ALL_POLICIES, ids=str)
def test_every_request_gets_its_cold_answer_or_a_true_error(policy, preemption):
    paths = collections.Counter()
    explore(f"{policy} {preemption}", paths, {"policy": policy, "preemption": preemption}, max_examples=10)
    walk_until_taken(paths, ("length", "overlap", "device_hit"), policy=policy, preemption=preemption)


@pytest.mark.parametrize("model", list(actions.MODELS)[1:])
def test_the_other_kinds_of_cache_give_the_cold_answer_too(model):
    paths, others = collections.Counter(), actions.MODELS[model].get("others", ())
    explore(model, paths, {"model": model}, max_examples=10)
    own = ["state_checkpoint" if each is actions.STATE else "encoding" for each in others] or ["checkpoint"]
    walk_until_taken(paths, ("length", *own), model=model)


def test_window_and_recurrent_layers_in_one_model_start_at_the_same_position():
    paths = collections.Counter()
    for seed in range(12):
        actions.run_episode(seed, 60, paths, model="recurrent", layers=(None, 3, 3))
    assert paths["state_checkpoint"] and not paths["replay"]


def test_no_order_of_eviction_breaks_an_invariant():
    paths = collections.Counter()
    for seed, model in enumerate(actions.MODELS):
        actions.run_episode(seed, 40, paths, model=model, host_pages=2, eviction=actions.hostile_eviction)
    assert paths["to_host"] and paths["from_host"] and paths["conversation_hit"]


def test_seeded_walks_take_every_path():
    paths = collections.Counter()
    for seed in range(40):
        actions.run_episode(seed, 60, paths)
    walk_until_taken(
        paths, actions.PATHS, models=("recurrent with images", "sliding with images", "full"), host_pages=16
    )


@pytest.mark.parametrize("model", actions.MODELS)
def test_a_request_that_is_handed_over_gets_its_cold_answer_too(model):
    paths = collections.Counter()
    first = 100 * list(actions.MODELS).index(model)
    for seed in range(first, first + 4):
        actions.run_pair_episode(seed, 50, paths, model=model)
    assert paths["handover"]


def test_seeded_walks_of_a_pair_take_every_path():
    paths = collections.Counter()
    for seed in range(20):
        actions.run_pair_episode(seed, 60, paths)
    walk_until_taken(paths, actions.PAIR_PATHS, actions.run_pair_episode)


def share_a_partial_page_without_copying(patch):
    adopt = FullAttentionManager._hold

    def faulty(manager, match):
        if match.partial is not None:
            match = match._replace(pages=(*match.pages, match.partial), partial=None)
        return adopt(manager, match)

    patch.setattr(FullAttentionManager, "_hold", faulty)


def publish_the_last_token_though_it_never_ran(patch):
    release = FullAttentionManager.release

    def faulty(manager, table, tokens, until):
        if until is None and table.num_computed_tokens == len(tokens) - 1 and (len(tokens) - 1) % manager.page_size:
            table = table._replace(num_computed_tokens=len(tokens))
        return release(manager, table, tokens, until)

    patch.setattr(FullAttentionManager, "release", faulty)


def leak_an_unwritten_page(patch):
    release = FullAttentionManager.release

    def faulty(manager, table, tokens, until):
        written = table.pages[: -(-table.num_computed_tokens // manager.page_size)]
        return release(manager, table._replace(pages=written), tokens, until)

    patch.setattr(FullAttentionManager, "release", faulty)


def match_one_token_too_many(patch):
    closest_child = PrefixIndex.closest_child

    def faulty(index, parent, tokens):
        page, shared = closest_child(index, parent, tokens)
        return page, shared + (0 < shared < len(tokens) - 1)

    patch.setattr(PrefixIndex, "closest_child", faulty)


def wipe_an_old_table_in_place(patch):
    try_grow = Edit.try_grow

    def faulty(edit, slots, tokens):
        old = [edit.slots.records[slot].table.pages for slot in slots if not edit.slots.in_flight[slot]]
        if grown := try_grow(edit, slots, tokens):
            for pages in old:
                pages.setflags(write=True)
                pages.fill(-1)
        return grown

    patch.setattr(Edit, "try_grow", faulty)


def miss_a_page_boundary(patch):
    store_record = Edit.store_record

    def faulty(edit, record):
        store_record(edit, record)
        late = edit.slots.next_event[record.slot] + 1
        edit.slots.next_event[record.slot] = min(late, record.limit - 1, edit.max_tokens)

    patch.setattr(Edit, "store_record", faulty)


def copy_the_state_a_step_late(patch):
    plan_ahead, cache = RecurrentStateManager.plan_ahead, RecurrentStateManager.cache

    def no_copy(manager, table, position):
        planned = plan_ahead(manager, table, position).recurrence
        manager._drop(planned.copy)
        return table._replace(recurrence=planned._replace(copy=None))

    def faulty(manager, table, *others):
        return cache(manager, table._replace(recurrence=table.recurrence._replace(planned=0)), *others)

    patch.setattr(RecurrentStateManager, "plan_ahead", no_copy)
    patch.setattr(RecurrentStateManager, "cache", faulty)


def replay_a_token_too_few(patch):
    whole = SlidingWindowManager.replay_tokens.fget
    patch.setattr(SlidingWindowManager, "replay_tokens", property(lambda manager: whole(manager) - 1))


def checkpoint_in_the_middle_of_a_replay(patch):
    release = SlidingWindowManager.release

    def faulty(manager, table, *others):
        return release(manager, table._replace(windows=table.windows._replace(exact_from=1)), *others)

    patch.setattr(SlidingWindowManager, "release", faulty)


def run_past_a_checkpoint_that_is_due(patch):
    patch.setattr(RecurrentStateManager, "bounds", lambda manager, table: (MOST_POSITIONS, MOST_POSITIONS))


def go_on_with_a_state_that_ran_ahead(patch):
    patch.setattr(RecurrentStateManager, "rewinds", True)


def take_an_encoding_as_done_before_it_ran(patch):
    patch.setattr(
        BlockTable, "unencoded", lambda table, planned: [each for each in table.encoded[:1] if not each.ready]
    )


def leave_the_source_out_of_the_keys(patch):
    patch.setattr(Request, "salt", b"")


def leave_the_adapter_out_of_the_keys(patch):
    patch.setattr(Request, "salt", b"")


def leave_patches_out_of_the_keys(patch):
    patch.setattr(BlockTable, "salted", lambda table, tokens: tokens)


def keep_a_parents_last_page_to_itself(patch):
    patch.setattr(FullAttentionManager, "share", lambda manager, table, tokens: None)


def share_a_token_that_the_parent_has_not_run(patch):
    def faulty(manager, table, tokens):
        manager.cache(table, tokens, range(len(tokens)), tail=True)

    patch.setattr(FullAttentionManager, "share", faulty)


def admit_an_adapter_too_many(patch):
    patch.setattr(LorasInUse, "add", lambda loras, state: None)


def publish_pages_of_older_weights(patch):
    patch.setattr(BlockTable, "unshared", lambda table: table)


def expect_a_page_that_matches_in_part(patch):
    match = FullAttentionManager.match
    patch.setattr(
        FullAttentionManager, "match", lambda manager, lookup, hit: match(manager, lookup._replace(remote=False), hit)
    )


def send_a_page_too_few(patch):
    lacking = BlockTable.lacking
    patch.setattr(BlockTable, "lacking", lambda *arguments: [*lacking(*arguments)[:-1], lacking(*arguments)[-1][1:]])


def publish_features_that_were_never_sent(patch):
    receive = EncoderCacheManager.receive

    def faulty(manager, table, tokens, theirs):
        for each in table.encoded:
            manager._list(table, each)
        return receive(manager, table, tokens, theirs)

    patch.setattr(EncoderCacheManager, "receive", faulty)


def wait_for_the_other_side_for_ever(patch):
    patch.setattr(scheduler.disagg, "_give_up", lambda edit, state: None)


# The model, and what shows.
FAULTS_OF_HANDOVERS = {
    expect_a_page_that_matches_in_part: ("full", "a published page is filled|does not hold its prefix"),
    send_a_page_too_few: ("recurrent", "has a wrong state"),
    publish_features_that_were_never_sent: ("images", "a published page does not hold its tokens"),
    wait_for_the_other_side_for_ever: ("full", "the wait is not bounded by a lease|each side waits for the other"),
}
FAULTS_OF_OTHER_KINDS = {
    replay_a_token_too_few: ("two window layers", "a published page does not hold its tokens"),
    checkpoint_in_the_middle_of_a_replay: ("two window layers", "a published page does not hold its tokens"),
    run_past_a_checkpoint_that_is_due: ("recurrent", "a published page does not hold its tokens"),
    copy_the_state_a_step_late: ("recurrent", "a published page does not hold its tokens"),
    go_on_with_a_state_that_ran_ahead: ("recurrent", "has a wrong state"),
    take_an_encoding_as_done_before_it_ran: ("images", "read a wrong encoding|does not hold|column is stale"),
    leave_the_source_out_of_the_keys: ("encoder-decoder", "does not hold its"),
    leave_the_adapter_out_of_the_keys: ("full", "does not hold its"),
    leave_patches_out_of_the_keys: ("full", "does not hold its"),
    keep_a_parents_last_page_to_itself: ("full", "a fork recomputes"),
    share_a_token_that_the_parent_has_not_run: ("full", "a published page does not hold its tokens"),
    admit_an_adapter_too_many: ("full", "too many adapters|more adapters than"),
    publish_pages_of_older_weights: ("full", "a published page is from older weights"),
}
FAULTS = {
    share_a_partial_page_without_copying: "a shared page is written|a published slot is written",
    publish_the_last_token_though_it_never_ran: "a published page does not hold its tokens",
    leak_an_unwritten_page: "reference counts do not match the tables",
    match_one_token_too_many: "read a slot that does not hold its prefix",
    wipe_an_old_table_in_place: "an earlier state has changed",
    miss_a_page_boundary: "a boundary was missed",
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=FAULTS[plant]):
        explore(
            0,
            collections.Counter(),
            {"page_size": 8, "num_pages": 8, "model": "full"},
            max_examples=500,
            phases=[hypothesis.Phase.generate],
        )


@pytest.mark.parametrize("plant", FAULTS_OF_OTHER_KINDS)
def test_a_planted_fault_in_another_kind_of_cache_is_caught(plant, monkeypatch):
    model, message = FAULTS_OF_OTHER_KINDS[plant]
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(300):
            actions.run_episode(seed, 60, collections.Counter(), model=model)


@pytest.mark.parametrize("plant", FAULTS_OF_HANDOVERS)
def test_a_planted_fault_in_a_hand_over_is_caught(plant, monkeypatch):
    model, message = FAULTS_OF_HANDOVERS[plant]
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(300):
            actions.run_pair_episode(seed, 60, collections.Counter(), model=model)
