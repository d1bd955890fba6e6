"""The scheduler, driven as the engine drives it, on a stand-in device and with every invariant checked."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from mirjax import scheduler
from mirjax.config import EngineConfig
from mirjax.kv_cache.coordinator import KVCacheCoordinator
from mirjax.kv_cache.prefix_index import address_of, key_of, tokens_at
from mirjax.kv_cache.specs import AttentionSpec, Kind
from mirjax.scheduler import Phase, Plan, Result
from mirjax.scheduler.budget import smaller_step
from mirjax.scheduler.recovery import reweight
from mirjax.types.encoding import with_names
from mirjax.types.errors import ErrorCode
from mirjax.types.hooks import Patch, Site
from mirjax.types.lora import Lora
from mirjax.types.params import SamplingParams
from mirjax.types.request import Outcome, Reading, Request, Role, frozen_ints
from support import machine_checks as checks
from support.machine_device import (
    CRASH_TOKEN,
    NAN,
    NAN_TOKEN,
    Device,
    DeviceError,
    cold_tokens,
    hashes,
    outputs_of,
    patched_tokens,
    root_of,
)

_SIZES = {"page_size": 4, "num_pages": 64, "max_num_seqs": 8, "max_num_batched_tokens": 64, "max_model_len": 128}


def make_config(layers=(None,), others=(), **fields):
    """Small, with one token a step and no slack, so that a test can count pages.

    `layers` has each attention layer's window, and `others` the model's other cache specs.
    """
    plain = {"decode_steps": 1, "decode_headroom": 0, "admission_reserve": 0.0}
    config = EngineConfig(**_SIZES | plain | fields)
    specs = [AttentionSpec(count, 1, 1, 1, window) for window, count in collections.Counter(layers).items()]
    return config.resolve("cpu", context=config.max_model_len, token_bytes=1, spare_bytes=0, specs=[*specs, *others])


class Flight(NamedTuple):
    """A plan that the device has run. It has no results if that threw."""

    plan: Plan
    results: list[Result] | None


class Machine:
    """Every call checks the state that it leaves, and every token is compared with the cold answer.

    Attributes:
        outputs: The tokens that events gave for each request.
        ended: Each request's last state.
        plans: Every plan with work.
        paths: How often each path through the scheduler was taken.
        asking: The requests that have become `RECEIVING`, until a `Pair` takes them.
        prefilled: The last result of each request that has become `REMOTE`.
    """

    def __init__(self, paths=None, **fields):
        self.config = make_config(**fields)
        self.state, self.device, self.now = scheduler.initial_state(self.config), Device(self.config), 0.0
        self.requests, self.outputs, self.ended, self.plans = [], [], {}, []
        self.paths = collections.Counter() if paths is None else paths
        self.flights, self.asking, self.prefilled = collections.deque(), collections.deque(), {}
        self._cold, self._hashes, self._stop_strings = [], [], []
        self._cancelled, self._failures = set(), collections.Counter()
        self.short_of_memory = False
        self._pulled, self._lost, self._results, self._remote_since = set(), set(), {}, {}
        self._prefix_at_key, self._contents = {}, {}
        self._token_versions = collections.defaultdict(list)
        self._earlier = self.state, checks.snapshot(self.state)

    def submit(self, prompt, max_tokens=4, *, seed=0, nan_after=None, timeout=None, stop_string=None, **fields):
        """`stop_string` is a pair of tokens, and the output's token `nan_after` makes the model overflow."""
        if fields.pop("prompt_logprobs", False):
            fields.setdefault("reading", Reading(0, len(prompt) - 1))
        if (lora := fields.pop("lora", None)) is not None:
            fields["lora"] = Lora(lora.encode() * 32)
        if (patch := fields.pop("patch", None)) is not None:
            position, value = patch
            arrays = np.array([position]), np.array([[value]], np.float32), np.array([[True]])
            fields["patches"] = (Patch(Site(0, "resid_pre"), (1,), *arrays),)
        request = Request(
            id=len(self.requests),
            prompt=with_names(list(prompt), fields.get("encodings", ())),
            params=SamplingParams(max_tokens=max_tokens, return_logits=fields.pop("return_logits", False)),
            key=(seed, -1 if nan_after is None else len(prompt) + nan_after),
            arrival=self.now,
            deadline=None if timeout is None else self.now + timeout,
            **fields,
        )
        return self._submit(request, stop_string)

    def fork(self, parent, at, max_new_tokens=4, seed=0):
        """A request that goes on after `at` tokens of another's output. A running parent's pages must all be found."""
        old, output = self.requests[parent], self.outputs[parent][:at]
        request = old._replace(
            id=len(self.requests),
            prompt=frozen_ints(old.prompt, output, dtype=old.prompt.dtype),
            key=(seed, -1),
            arrival=self.now,
            **{"deadline": None, "context_key": None, "reading": None, "role": Role.WHOLE},
            **{"parent": parent, "inherited": old.inherited + len(output), "max_new_tokens": max_new_tokens},
        )
        self._submit(request, None)
        self.paths["fork_of_an_ended_request"] += parent in self.ended
        if request.id not in self.ended and self.phase_of(parent) is Phase.RUNNING:
            self._check_shared(self.state.requests[parent], self.state.requests[request.id])
        return request.id

    def submit_for(self, other, request_id):
        """Takes another machine's request, to prefill it."""
        request = other.requests[request_id]
        deadline = None if request.deadline is None else self.now + request.deadline - other.now
        request = request._replace(id=len(self.requests), arrival=self.now, deadline=deadline, role=Role.PREFILL)
        return self._submit(request, other._stop_strings[request_id])

    def receive(self, request_id, theirs, result):
        self._take(*scheduler.receive(self.config, self.state, request_id, theirs, result))

    def recompute(self, request_id):
        self._take(*scheduler.recompute(self.config, self.state, request_id))

    def let_go(self, request_id):
        """Ends a `REMOTE` request whose pages were pulled."""
        self._pulled.add(request_id)
        self._take(*scheduler.cancel(self.config, self.state, [request_id], Outcome("length")))

    def phase_of(self, request_id):
        return Phase.ENDED if request_id in self.ended else self.state.requests[request_id].phase

    @property
    def cache(self):
        """A working copy of the state's cache, to ask."""
        return KVCacheCoordinator(self.config, self.state.cache)

    @property
    def sound(self):
        """No step has thrown since the device was last rebuilt."""
        return all(flight.results is not None for flight in self.flights)

    def _submit(self, request, stop_string):
        new_tokens = request.max_new_tokens or request.params.max_tokens or self.config.max_model_len
        most = len(request.prompt) + new_tokens * request.samples
        self.requests.append(request)
        self.outputs.append([])
        self._stop_strings.append(stop_string)
        self._cold.append(cold_tokens(request, min(most, self.config.max_length)))
        self._hashes.append(hashes(patched_tokens(request, self._cold[-1]), root_of(request)))
        self._learn_keys(request)
        self._take(*scheduler.submit(self.config, self.state, request))
        return request.id

    def cancel(self, ids=None):
        ids = None if ids is None else list(ids)
        self._cancelled.update(self.state.requests.keys() if ids is None else ids)
        self._take(*scheduler.cancel(self.config, self.state, ids))
        assert all(each in self.ended for each in self._cancelled), "a cancelled request goes on"

    def edit_cache(self, method, *args):
        """`offload`, `clear` or `release_conversation`."""
        getattr(cache := self.cache, method)(*args)
        self._take(dataclasses.replace(self.state, cache=cache.state()), ())

    def reweight(self):
        """New weights, under which running requests keep their pages. Every other update brings the first ones back."""
        while self.flights:
            self.commit()
        self.device.version += 1
        state, events = reweight(self.config, self.state, b"other" * (self.device.version % 2))
        self.paths["kept_through_an_update"] += len(state.running)
        before, self.state = self.state, state
        for each in state.requests.values():
            self._learn_keys(each.request)
        self.state = before
        self._take(state, events)

    def schedule(self, fail=False, most=None):
        """Plans a step and runs it. The device throws with `fail`, and gives each span at `most` so many tokens."""
        if len(self.flights) == 2:
            self.commit()
        before = self.state
        after, plan = scheduler.schedule(self.config, before, self.now)
        checks.check_plan(self.config, before, after, plan)
        if after.requests and not plan.spans and not self.flights:
            until = scheduler.waits_until(after)
            assert until is not None, "requests wait, but nothing runs"
            assert self.now < until <= self.now + self.config.peer_timeout_s, "the wait is not bounded by a lease"
        self._note_paths(before, after, plan)
        if plan.has_work:
            self.plans.append(plan)
            self.flights.append(Flight(plan, self._run(plan, fail, most)))
        self._take(after, plan.events)
        return plan

    def commit(self):
        plan, results = self.flights.popleft()
        if results is None:
            self.flights.clear()
            self.device = Device(self.config, self.device.read, self.device.version)
            limit = smaller_step(self.config, [self.state], [plan]) if self.short_of_memory else None
            if limit is None:
                self._failures.update(span.state.id for span in plan.spans)
            self._lost.update(self.prefilled.keys() - self.ended.keys())
            self.paths["failed_step_in_handover"] += any(each.handing_over for each in self.state.requests.values())
            self._take(*scheduler.recover(self.config, self.state, plan, "it threw", limit))
        else:
            results = [self._cut(span.state.id, result) for span, result in zip(plan.spans, results, strict=True)]
            for result in (each for each in results if each.drafted):
                self.paths.update(
                    accepted_draft=len(result.tokens) > 1, rejected_draft=len(result.tokens) <= result.drafted
                )
            running = set(self.state.running)
            self._results = {span.state.id: result for span, result in zip(plan.spans, results, strict=True)}
            self._take(*scheduler.commit(self.config, self.state, plan, results))
            self.paths["lost_state"] += len(running.intersection(self.state.queue.values()))

    def step(self, overlap=False, **faults):
        """One step and one tick of the clock. With `overlap`, its plan is left uncommitted."""
        plan = self.schedule(**faults)
        while len(self.flights) > (overlap and plan.has_work):
            self.commit()
        self.now += 1
        state, snapshot = self._earlier
        assert checks.snapshot(state) == snapshot, "an earlier state has changed"
        if self.now % 16 == 1:
            self._earlier = self.state, checks.snapshot(self.state)
        return plan

    def drain(self, overlap=False):
        """Steps until every request has ended, then checks that nothing is left behind."""
        patience = 100 + 20 * sum(each.limit for each in self.state.requests.values())
        while self.state.requests or self.flights:
            self.step(overlap)
            patience -= 1
            assert patience, "the requests never finish"
        counters = self.state.counters
        assert len(self.ended) == len(self.requests) == counters.completed + counters.failed
        assert counters.generated_tokens == sum(map(len, self.outputs))
        assert not any(pool.ref_counts for pool in self.state.cache.pools), "a page has leaked"

    def complete(self, prompt, max_tokens=4, **fields):
        """The last state of a request, after it and all others have ended."""
        request_id = self.submit(prompt, max_tokens, **fields)
        self.drain()
        return self.ended[request_id]

    def _run(self, plan, fail, most):
        void = set()
        if self.flights:
            earlier, results = self.flights[-1]
            if results is None:
                return None
            pairs = zip(earlier.spans, results, strict=True)
            void = {span.state.id for span, result in pairs if len(result.tokens) < span.samples or not result.finite}
            void &= {span.state.id for span in plan.spans}
            self.paths.update(overlap=1, void_span=len(void))
        try:
            return None if fail else self.device.run(plan, self._hashes, void, most)
        except DeviceError:
            return None

    def _check_shared(self, parent, child):
        """With full layers alone, a fork finds all that its parent has computed, unless the index lost those pages."""
        table, size = parent.table, self.config.page_size
        if (
            [pool.kind for pool in self.config.pools] != [Kind.FULL]
            or not table.keys
            or table.keys[:1] != child.table.keys
        ):
            return
        if None not in self.state.cache.pools[0].prefixes.addresses.get_all(
            table.pages[: len(table.keys) - 1].tolist()
        ):
            wanted, found = min(table.num_computed_tokens, len(child.tokens) - 1), self.cache.match(child.lookup).tokens
            assert found >= wanted, f"a fork recomputes {wanted - found} tokens of its running parent"
            self.paths["fork_within_a_page"] += wanted % size > 0 and wanted > len(parent.request.prompt)

    def _cut(self, request_id, result):
        """Ends the tokens at a stop string, as the frontend does after the device has written more."""
        tokens = (None, *self.outputs[request_id])[-1:] + result.tokens
        for count in range(1, len(tokens)):
            if tokens[count - 1 : count + 1] == self._stop_strings[request_id]:
                self.paths["cut_by_stop_string"] += count < len(result.tokens)
                return result._replace(tokens=result.tokens[:count], stopped=True)
        return result

    def _take(self, state, events):
        before, self.state = self.state, state
        for event in events:
            request_id = event.state.id
            assert request_id not in self.ended, f"request {request_id} has an event after its final status"
            self.outputs[request_id] += event.tokens
            self._token_versions[request_id] += [self.device.version] * len(event.tokens)
            if event.state.phase is Phase.RECEIVING:
                self.asking.append(request_id)
            elif event.state.phase is Phase.REMOTE:
                self.prefilled[request_id], self._remote_since[request_id] = self._results[request_id], self.now
                self.outputs[request_id] += self._results[request_id].tokens
                self._token_versions[request_id] += [self.device.version] * len(self._results[request_id].tokens)
            tokens = self.requests[request_id].prompt.tolist() + self.outputs[request_id]
            assert tokens == event.state.tokens.tolist() == self._cold[request_id][: len(tokens)], "not the cold answer"
            if event.state.outcome is not None:
                self.ended[request_id] = event.state
                self._check_outcome(event.state)
        checks.check_counts(self.config, state)
        for spec, pool, old in zip(self.config.pools, state.cache.pools, before.cache.pools, strict=True):
            if pool is not old:
                checks.check_pool(self.config, spec, pool)
        checks.check_slots(self.config, state)
        checks.check_queues(self.config, state, [flight.plan for flight in self.flights])
        if self.sound:
            for spec, pool, memory in zip(self.config.pools, state.cache.pools, self.device.memories, strict=True):
                self._check_contents(spec, pool, memory)

    def _check_outcome(self, state):
        """A request ends as it would alone, or earlier for a cause that is true."""
        request, outcome, config = state.request, state.outcome, self.config
        self.paths["reading"] += not request.samples and outcome.code is None
        assert outcome.code or self.device.has_read(request), "a position was not read"
        self.paths[str(outcome.code or outcome.finish_reason)] += 1
        assert state.history.token_versions(state.output_length) == self._token_versions[request.id]
        self.paths["recomputed_on_new_weights"] += bool(state.history.recomputed_at)
        assert (outcome.code is None) == (outcome.message is None)
        if request.id in self.prefilled:
            self._check_remote_outcome(state)
            return
        assert outcome.code or request.role is not Role.PREFILL, "a request has ended before it was pulled"
        length, ending = self._cold_ending(request)
        if (len(state.tokens), outcome.code or outcome.finish_reason) == (length, ending):
            return
        causes = {
            ErrorCode.CANCELLED: request.id in self._cancelled,
            ErrorCode.TIMED_OUT: request.deadline is not None and request.deadline <= self.now,
            ErrorCode.DEVICE_FAILURE: self._failures[request.id] >= 3,
            ErrorCode.QUEUE_FULL: config.max_waiting is not None
            and len(self.state.requests) - len(self.state.running) >= config.max_waiting,
        }
        assert causes.get(outcome.code) and len(state.tokens) <= length, f"{outcome}, but cold ends with {ending}"

    def _check_remote_outcome(self, state):
        request, code = state.request, state.outcome.code
        expired = self._remote_since[request.id] + self.config.peer_timeout_s <= self.now
        causes = {
            None: request.id in self._pulled,
            ErrorCode.CANCELLED: request.id in self._cancelled,
            ErrorCode.TIMED_OUT: expired or (request.deadline is not None and request.deadline <= self.now),
            ErrorCode.DEVICE_FAILURE: request.id in self._lost,
        }
        self.paths[f"remote_{code or 'pulled'}"] += 1
        assert causes.get(code) and len(state.tokens) == len(request.prompt) + request.samples, state.outcome

    def _cold_ending(self, request):
        tokens, start, config = self._cold[request.id], len(request.prompt), self.config
        slides = (config.pools[0].window or 10**6) - 1 + config.page_size
        pool = config.num_pages * config.page_size
        pool = 10**6 if config.context_overflow == "slide" or pool >= slides else pool
        if not start:
            return start, ErrorCode.INVALID_PROMPT
        if start + request.samples > config.max_length or request.source_length > config.max_length:
            return start, ErrorCode.TOO_LONG_FOR_MODEL
        encoded = sum(-(-each.length // config.page_size) for each in request.encodings)
        if start > pool or encoded > (config.encoder_pages or 0):
            return start, ErrorCode.TOO_LARGE_FOR_POOL
        if request.prompt_length > config.max_num_batched_tokens and not (
            config.enable_chunked_prefill and request.causal
        ):
            return start, ErrorCode.TOO_LONG_FOR_STEP
        if not request.samples:
            return start, ErrorCode.NOT_FINITE if NAN_TOKEN in tokens else None if CRASH_TOKEN in tokens else "stop"
        for length in range(start, len(tokens)):
            if length > pool:
                return length, ErrorCode.TOO_LARGE_FOR_POOL
            if CRASH_TOKEN in tokens[:length] and NAN_TOKEN not in tokens[:length]:
                return length, None
            if NAN_TOKEN in tokens[:length]:
                return length, ErrorCode.NOT_FINITE
            pair = tuple(tokens[max(length - 1, start) : length + 1])
            if tokens[length] in request.stop_tokens or pair == self._stop_strings[request.id]:
                return length + 1, "stop"
        return len(tokens), "length"

    def _learn_keys(self, request):
        tokens, size = frozen_ints(self._cold[request.id], dtype="int64"), self.config.page_size
        table = self.state.cache.new_table(self.config, request)
        tokens = table.salted(tokens)
        for key in table.keys:
            self._prefix_at_key[key] = root_of(request)
            for each in request.encodings:
                for index, start in enumerate(range(0, each.length, size)):
                    self._contents[key + each.digest + index.to_bytes(4)] = outputs_of(each)[start : start + size]
            for end in range(size, len(tokens) + 1, size):
                key = key_of(address_of(key, tokens[end - size : end]))
                self._prefix_at_key[key] = self._hashes[request.id][end - 1]

    def _check_contents(self, spec, pool, memory):
        """Every page in the index holds what its address says, or will once the recorded moves have run."""
        for page, address in pool.prefixes.addresses.items():
            if spec.kind is Kind.RECURRENT:
                expected = [self._prefix_at_key[address]]
                assert expected != [NAN], "values that are not finite are cached"
            elif (expected := self._contents.get(address)) is None:
                tokens = tokens_at(address)
                parent = self._prefix_at_key[address[: -tokens.nbytes]]
                expected = self._contents[address] = hashes(tokens.tolist(), parent)
                assert NAN not in expected, "values that are not finite are cached"
            found = memory[pool.source_of(page)][: len(expected)]
            assert found == expected, "a published page does not hold its tokens"
            versions = {getattr(slot, "version", self.device.version) for slot in found}
            assert versions <= {self.device.version}, "a published page is from older weights"

    def _note_paths(self, before, after, plan):
        paths = self.paths
        paths["steps"] += bool(plan.spans)
        paths[f"{self.config.preemption}_preemption"] += after.counters.preemptions - before.counters.preemptions
        seated = [after.requests[request_id] for request_id in after.running]
        if after.slots is before.slots and all(each.phase is Phase.RUNNING for each in seated):
            most, room = after.cache.max_tokens, after.slots.room
            paths["preemption_put_off"] += any(room[s.slot] < s.length <= min(s.limit - 1, most) for s in seated)
        in_use = {each.request.lora for each in seated} - {None}
        if len(in_use) == self.config.lora_slots:
            paths["waits_for_a_lora"] += any(e.request.lora not in {None, *in_use} for e in after.waiting.values())
        paths["blocked_turn"] += any(len(turns) > 1 for turns in after.turns.values())
        paths["state_" * bool(self.config.state_slots) + "checkpoint"] += (
            after.counters.restored_checkpoints - before.counters.restored_checkpoints
        )
        paths["replay"] += after.counters.replays - before.counters.replays
        for source, target, number in plan.moves:
            on_host, kind = (
                after.cache.pools[number].on_host,
                f"{self.config.pools[number].kind}_".removeprefix("full_"),
            )
            paths[kind + ("to_host" if on_host(target) else "from_host" if on_host(source) else "copy_on_write")] += 1
        for span in plan.spans:
            paths["chunk"] += not span.samples
            paths["multi_step_decode"] += span.samples > 1
            paths["read_only_span"] += span.start < min(span.state.table.read_only, len(span.state.table.pages))
            paths["encoding"] += len(span.encodes)
            end = span.start + span.length
            paths["chunk_in_an_image"] += any(
                0 < end - (e.start or end) < e.length for e in span.state.request.encodings
            )
            paths["past_the_context"] += span.start >= self.config.max_model_len
            paths["past_a_planned_checkpoint"] += span.state.table.recurrence.copy is not None
            paths["patch_after_a_hit"] += any(
                0 < span.state.history.cached_tokens <= patch.positions[0] < end for patch in span.state.request.patches
            )
            paths["jump"] += span.state.table.windows.jump > 0
            paths["limited_step"] += self.state.step_limit is not None
            paths["isolation"] += span.state.failures >= 2
        for request_id in after.running:
            old, new = before.requests[request_id], after.requests[request_id]
            if old.phase is Phase.RECEIVING:
                paths["gave_up_receiving"] += new.phase is Phase.RUNNING
            elif old.phase is not Phase.RUNNING and new.phase is Phase.RUNNING:
                had = {before.requests[each].request.lora for each in before.running} - {None}
                took = len(had) == self.config.lora_slots and new.request.lora not in {None, *had}
                paths["preempted_for_a_lora"] += took and after.counters.preemptions > before.counters.preemptions
                paths["forced_admission"] += new.starved and not old.starved
                paths[f"{self.config.pools[-1].kind}_hit"] += any(each.ready for each in new.table.encoded)
                paths["resume_from_kept_pages"] += old.table.num_computed_tokens > 0
                paths[f"{new.history.cache_source}_hit"] += old.history.admitted_at is None
