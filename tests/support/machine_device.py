"""A stand-in for the model and the device. A slot holds a hash of its whole prefix, so any wrong page shows."""

import itertools

from mirjax.scheduler import Result

# Few tokens, so that unrelated requests often share a prefix by chance.
VOCAB = 5
NAN_TOKEN = 100  # Its slot, and every later one, is not finite.
CRASH_TOKEN = 101  # A step that runs it throws.
EMPTY, NAN, GARBAGE = 0, -1, -2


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
    """Runs plans as the runtime does, and checks every slot that a span reads."""

    def __init__(self, config):
        self.page_size = config.page_size
        self.memory = [[GARBAGE] * config.page_size for _ in range(config.num_pages + config.host_pages)]
        self.last_token = {}

    def run(self, plan, expected, void=(), most=None):
        """`expected` has each request's cold hashes. Spans of `void` requests follow a step that ended early."""
        contents = [list(self.memory[move.source]) for move in plan.moves]
        for move, content in zip(plan.moves, contents, strict=True):
            self.memory[move.target] = content
        return [
            self._scribble(span) if span.state.id in void else self._run_span(span, expected[span.state.id], most)
            for span in plan.spans
        ]

    def _run_span(self, span, expected, most):
        state, position = span.state, span.start
        pages = [self.memory[page] for page in state.table.pages.tolist()]
        read = list(itertools.chain.from_iterable(pages))[:position]
        assert read == expected[:position], f"request {state.id} read a slot that does not hold its prefix"
        inputs = state.tokens[position : position + span.length].tolist() or [self.last_token[state.slot]]
        assert len(inputs) == span.length, f"request {state.id} runs a token that does not exist yet"
        if CRASH_TOKEN in inputs:
            raise DeviceError
        prefix, tokens = read[-1] if read else EMPTY, []
        samples = span.samples if most is None else min(span.samples, most)
        while True:
            for token in inputs:
                prefix = pages[position // self.page_size][position % self.page_size] = absorb(prefix, token)
                position += 1
            if prefix == NAN or not samples:
                return Result(tuple(tokens), finite=prefix != NAN)
            tokens.append(sample(state.request, prefix, position))
            self.last_token[state.slot], inputs = tokens[-1], tokens[-1:]
            if len(tokens) == samples or tokens[-1] in state.request.stop_tokens:
                return Result(tuple(tokens))

    def _scribble(self, span):
        for position in written_positions(span):
            self.memory[span.state.table.pages[position // self.page_size]][position % self.page_size] = GARBAGE
        return Result((VOCAB,) * span.samples)


def written_positions(span):
    """All that the span may write."""
    return range(span.start, span.start + span.length + max(span.samples - 1, 0))
