"""A stand-in for the model and the device. A slot holds a hash of its whole prefix, so any wrong page shows."""

import collections
import itertools

from mirjax.kv_cache.specs import Kind
from mirjax.scheduler import Result

# Few tokens, so that unrelated requests often share a prefix by chance.
VOCAB = 5
NAN_TOKEN = 100  # Its slot, and every later one, is not finite.
CRASH_TOKEN = 101  # A step that runs it throws.
EMPTY, NAN, GARBAGE, INEXACT = 0, -1, -2, -3


class DeviceError(Exception):
    pass


class Stamped(int):
    """A slot's value, with the `version` of the oldest weights that went into it."""

    def __new__(cls, value, version):
        stamped = super().__new__(cls, value)
        stamped.version = version
        return stamped


def absorb(prefix, token):
    """The hash of a prefix that is one token longer."""
    return NAN if prefix == NAN or token == NAN_TOKEN else (prefix * 1_000_003 + token + 1) % (2**61 - 1)


def patched(request, token, position):
    """The token as the model sees it: a patch at its position gives it another value."""
    for patch in request.patches:
        if position in patch.positions and token != NAN_TOKEN:
            return (token ^ dict(request.position_salts)[position]) | -(2**63)
    return token


def patched_tokens(request, tokens):
    return [patched(request, token, position) for position, token in enumerate(tokens)] if request.patches else tokens


def hashes(tokens, prefix=EMPTY):
    return list(itertools.accumulate(tokens, absorb, initial=prefix))[1:]


def outputs_of(encoding):
    return [(encoding.digest, index) for index in range(encoding.length)]


def root_of(request):
    """The hash before the first token, which an adapter and an encoder-decoder's source decide."""
    digests = [each.digest for each in request.encodings if each.start is None]
    return sum(int.from_bytes(digest[:6]) for digest in digests + ([request.lora.digest] if request.lora else []))


def sample(request, prefix, position):
    """The token at `position`. A request's key is its seed, and a position at which it samples NAN_TOKEN."""
    seed, nan_at = request.key
    return NAN_TOKEN if position == nan_at else (prefix * 31 + seed) % 1009 % VOCAB


def cold_tokens(request, length):
    """The request's first `length` tokens, alone and with no cache, if nothing stopped it."""
    tokens = request.prompt.tolist()
    prefix = hashes(patched_tokens(request, tokens), root_of(request))[-1] if tokens else EMPTY
    while len(tokens) < length:
        tokens.append(sample(request, prefix, len(tokens)))
        prefix = absorb(prefix, patched(request, tokens[-1], len(tokens) - 1))
    return tokens


class Device:
    """Runs plans as the runtime does, and checks every slot that a span reads.

    After a replay's start, a window pool's slots are INEXACT for as long as its layers' would be if they came last.
    """

    def __init__(self, config, read=None, version=0):
        self.version, self._oldest_read, self._lora_slots = version, version, config.lora_slots
        self.read = collections.defaultdict(set) if read is None else read
        self.pools, self.page_size, self.last_token = config.pools, config.page_size, {}
        self.memories = [
            [[GARBAGE] * config.page_size for _ in range(pool.pages + pool.host_pages)] for pool in config.pools
        ]
        self.spread = sum(pool.layers * (pool.window - 1) for pool in self.pools if pool.window)

    def run(self, plan, expected, void=(), most=None):
        """`expected` has each request's cold hashes. Spans of `void` requests follow a step that ended early."""
        adapters = {span.state.request.lora for span in plan.spans} - {None}
        assert len(adapters) <= self._lora_slots, "a step has more adapters than the device has room for"
        contents = [list(self.memories[move.pool][move.source]) for move in plan.moves]
        for move, content in zip(plan.moves, contents, strict=True):
            self.memories[move.pool][move.target] = content
        for encoding, pages, _ in (each for span in plan.spans for each in span.encodes):
            for index, output in enumerate(outputs_of(encoding)):
                self.memories[-1][pages[index // self.page_size]][index % self.page_size] = output
        # Now and then no request has a draft, and the step takes its trips instead.
        checks = any(span.drafts for span in plan.spans) and plan.spans[0].start % 4
        most = min(10**6 if most is None else most, 10**6 if checks else plan.trips)
        run = self._check_drafts if checks else self._run_span
        return [
            self._scribble(span) if span.state.id in void else run(span, expected[span.state.id], most)
            for span in plan.spans
        ]

    def has_read(self, request):
        return request.reading is None or self.read[request.id] >= set(range(*request.reading[:2]))

    def _check_drafts(self, span, expected, most):
        """Some are right. The rest leave garbage in their pages, but as in the runtime not in the state."""
        result = self._run_span(span, expected, min(most, 1 + expected[span.start] % (span.drafts + 1)))
        for position in range(span.start + max(len(result.tokens), 1), span.start + 1 + span.drafts):
            self._write(span.state.table, position, GARBAGE, state=False)
        return result._replace(drafted=span.drafts)

    def _run_span(self, span, expected, most):
        state, position = span.state, span.start
        inputs = state.tokens[position : position + span.length].tolist() or [self.last_token[state.slot]]
        assert len(inputs) == span.length, f"request {state.id} runs a token that does not exist yet"
        self._oldest_read = self.version
        self._check_reads(state, position, position + span.length, expected)
        assert self._oldest_read == self.version or state.history.stale, f"request {state.id} read older weights' K/V"
        if wanted := state.unscored:
            assert position <= wanted.start or state.in_flight, f"request {state.id} skips a token that it must score"
            assert self._exact(state.table, wanted.start), f"request {state.id} scores a token during its replay"
            self.read[state.id].update(range(max(position, wanted.start), position + span.length))
        if CRASH_TOKEN in inputs:
            raise DeviceError
        prefix, tokens = expected[position - 1] if position else root_of(state.request), []
        samples = min(span.samples, most)
        while True:
            for token in inputs:
                prefix = absorb(prefix, patched(state.request, token, position))
                self._write(state.table, position, Stamped(prefix, self._oldest_read))
                position += 1
            if prefix == NAN or not samples:
                return Result(tuple(tokens), finite=prefix != NAN)
            assert self._exact(state.table, position - 1), f"request {state.id} samples during its replay"
            tokens.append(sample(state.request, prefix, position))
            self.last_token[state.slot], inputs = tokens[-1], tokens[-1:]
            if len(tokens) == samples or tokens[-1] in state.request.stop_tokens:
                return Result(tuple(tokens))

    def _check_reads(self, state, start, end, expected):
        table, size = state.table, self.page_size
        for pool, memory, pages in zip(self.pools, self.memories, pages_by_pool(self.pools, table), strict=True):
            if pool.kind is Kind.RECURRENT:
                assert not start or memory[pages[0]][0] == expected[start - 1], f"request {state.id} has a wrong state"
                self._note_versions(memory[pages[0]][: bool(start)])
                continue
            if pool.kind in (Kind.FEATURES, Kind.CROSS):
                self._check_encoded(state, start, end)
                continue
            if pool.window is None:
                seen = range(max(start, min(table.read_only, end)))
            else:
                first = max(start - pool.window + 1, table.windows.first_key, 0)
                seen = [*range(min(pool.keep_tokens, start)), *range(first, start)]
            read = [memory[pages[each // size]][each % size] for each in seen]
            wanted = [expected[each] if not pool.window or self._exact(table, each, pool) else INEXACT for each in seen]
            assert read == wanted, f"request {state.id} read a slot that does not hold its prefix"
            self._note_versions(read)

    def _note_versions(self, slots):
        self._oldest_read = min([self._oldest_read, *(slot.version for slot in slots if isinstance(slot, Stamped))])

    def _check_encoded(self, state, start, end):
        held = {each.encoding: each.pages for each in state.table.encoded}
        for encoding in state.request.encodings:
            if encoding.start is None or max(start, encoding.start) < min(end, encoding.start + encoding.length):
                found = [slot for page in held.get(encoding, ()) for slot in self.memories[-1][page]]
                assert found[: encoding.length] == outputs_of(encoding), f"request {state.id} read a wrong encoding"

    def _exact(self, table, position, pool=None):
        """Whether a pool's K and V there are exact, or with no pool the model's output."""
        start = table.windows.first_key
        if pool is not None and pool.window is None:
            return position < table.read_only or self._exact(table, position)
        return not start or position < start or position >= start + self.spread - (pool.window - 1 if pool else 0)

    def _write(self, table, position, value, state=True):
        for pool, memory, pages in zip(self.pools, self.memories, pages_by_pool(self.pools, table), strict=True):
            if pool.kind is Kind.RECURRENT and state:
                memory[pages[0]][0] = value
            elif pool.window or (pool.kind is Kind.FULL and position >= table.read_only):
                page = memory[pages[position // self.page_size]]
                page[position % self.page_size] = value if self._exact(table, position, pool) else INEXACT

    def _scribble(self, span):
        for position in written_positions(span):
            self._write(span.state.table, position, GARBAGE)
        return Result((VOCAB,) * span.samples)


def pages_by_pool(pools, table):
    """For each pool, the table's pages by their index in the request."""
    indexed = [dict(enumerate(table.pages.tolist()))] if pools[0].window is None else []
    for pool, pages in itertools.zip_longest([p for p in pools if p.window], table.windows.pages, fillvalue=()):
        gap = pool.dropped(table.num_computed_tokens)
        indexed.append({index + gap * (index >= pool.kept_pages): int(page) for index, page in enumerate(pages)})
    for pool in pools[len(indexed) :]:
        slots = [page for page in (table.recurrence.slot, table.recurrence.copy) if page is not None]
        encoded = [page for each in table.encoded for page in each.pages.tolist()]
        indexed.append(dict(enumerate(slots if pool.kind is Kind.RECURRENT else encoded)))
    return indexed


def written_positions(span):
    """All that the span may write."""
    return range(span.start, span.start + span.length + max(span.samples - 1, 0))
