"""A stand-in for the model and the device. A slot holds a hash of its whole prefix, so any wrong page shows."""

import itertools

from mirjax.scheduler import Result

# Few tokens, so that unrelated requests often share a prefix by chance.
VOCAB = 5
NAN_TOKEN = 100  # Its slot, and every later one, is not finite.
CRASH_TOKEN = 101  # A step that runs it throws.
EMPTY, NAN, GARBAGE, INEXACT = 0, -1, -2, -3


class DeviceError(Exception):
    pass


def absorb(prefix, token):
    """The hash of a prefix that is one token longer."""
    return NAN if prefix == NAN or token == NAN_TOKEN else (prefix * 1_000_003 + token + 1) % (2**61 - 1)


def hashes(tokens, prefix=EMPTY):
    return list(itertools.accumulate(tokens, absorb, initial=prefix))[1:]


def sample(request, prefix, position):
    """The token at `position`. A request's key is its seed, and a position at which it samples NAN_TOKEN."""
    seed, nan_at = request.key
    return NAN_TOKEN if position == nan_at else (prefix * 31 + seed) % 1009 % VOCAB


def cold_tokens(request, length):
    """The request's first `length` tokens, alone and with no cache, if nothing stopped it."""
    tokens = request.prompt.tolist()
    prefix = hashes(tokens)[-1] if tokens else EMPTY
    while len(tokens) < length:
        tokens.append(sample(request, prefix, len(tokens)))
        prefix = absorb(prefix, tokens[-1])
    return tokens


class Device:
    """Runs plans as the runtime does, and checks every slot that a span reads.

    After a replay's start, a window pool's slots are INEXACT for as long as its layers' would be if they came last.
    """

    def __init__(self, config):
        self.pools, self.page_size, self.last_token = config.pools, config.page_size, {}
        self.memories = [
            [[GARBAGE] * config.page_size for _ in range(pool.pages + pool.host_pages)] for pool in config.pools
        ]
        self.spread = sum(pool.layers * (pool.window - 1) for pool in self.pools if pool.window)

    def run(self, plan, expected, void=(), most=None):
        """`expected` has each request's cold hashes. Spans of `void` requests follow a step that ended early."""
        contents = [list(self.memories[move.pool][move.source]) for move in plan.moves]
        for move, content in zip(plan.moves, contents, strict=True):
            self.memories[move.pool][move.target] = content
        return [
            self._scribble(span) if span.state.id in void else self._run_span(span, expected[span.state.id], most)
            for span in plan.spans
        ]

    def _run_span(self, span, expected, most):
        state, position = span.state, span.start
        inputs = state.tokens[position : position + span.length].tolist() or [self.last_token[state.slot]]
        assert len(inputs) == span.length, f"request {state.id} runs a token that does not exist yet"
        self._check_reads(state, position, position + span.length, expected)
        if wanted := state.unscored:
            assert position <= wanted.start or state.in_flight, f"request {state.id} skips a token that it must score"
            assert self._exact(state.table, wanted.start), f"request {state.id} scores a token during its replay"
        if CRASH_TOKEN in inputs:
            raise DeviceError
        prefix, tokens = expected[position - 1] if position else EMPTY, []
        samples = span.samples if most is None else min(span.samples, most)
        while True:
            for token in inputs:
                prefix = absorb(prefix, token)
                self._write(state.table, position, prefix)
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
            if pool.window is None:
                seen = range(max(start, min(table.windows.read_only, end)))
            else:
                first = max(start - pool.window + 1, table.windows.first_key, 0)
                seen = [*range(min(pool.keep_tokens, start)), *range(first, start)]
            read = [memory[pages[each // size]][each % size] for each in seen]
            wanted = [expected[each] if self._exact(table, each, pool) else INEXACT for each in seen]
            assert read == wanted, f"request {state.id} read a slot that does not hold its prefix"

    def _exact(self, table, position, pool=None):
        """Whether a pool's K and V there are exact, or with no pool the model's output."""
        start = table.windows.first_key
        if pool is not None and pool.window is None:
            return position < table.windows.read_only or self._exact(table, position)
        return not start or position < start or position >= start + self.spread - (pool.window - 1 if pool else 0)

    def _write(self, table, position, value):
        for pool, memory, pages in zip(self.pools, self.memories, pages_by_pool(self.pools, table), strict=True):
            if pool.window or position >= table.windows.read_only:
                page = memory[pages[position // self.page_size]]
                page[position % self.page_size] = value if self._exact(table, position, pool) else INEXACT

    def _scribble(self, span):
        for position in written_positions(span):
            self._write(span.state.table, position, GARBAGE)
        return Result((VOCAB,) * span.samples)


def pages_by_pool(pools, table):
    """For each pool, the table's pages by their index in the request."""
    indexed = [dict(enumerate(table.pages.tolist()))] if pools[0].window is None else []
    for pool, pages in itertools.zip_longest(pools[len(indexed) :], table.windows.pages, fillvalue=()):
        gap = pool.dropped(table.written)
        indexed.append({index + gap * (index >= pool.kept_pages): int(page) for index, page in enumerate(pages)})
    return indexed


def written_positions(span):
    """All that the span may write."""
    return range(span.start, span.start + span.length + max(span.samples - 1, 0))
