"""Prompts for direct tests of a `Machine`, and short views of what it did."""

import hashlib

from mirjax.kv_cache.managers.base import Lookup
from mirjax.types.encoding import Encoding
from mirjax.types.params import SamplingParams
from mirjax.types.request import Request, frozen_ints


def prompt(name, length):
    """Prompts with different names share no token, and a longer one of the same name continues a shorter."""
    return list(range(1000 * (name + 1), 1000 * (name + 1) + length))


def encoding(name, start, length, rows):
    """An image at `start`, or with None an encoder-decoder's source."""
    return Encoding(None, hashlib.sha256(name.encode()).digest(), rows, length, start)


def lengths(plan):
    """The tokens that each request computes."""
    return {span.state.id: span.length for span in plan.spans}


def phases(machine):
    return [machine.state.requests[each].phase for each in sorted(machine.state.requests.keys())]


def start_order(machine):
    """The requests, in the order that they first ran."""
    return list(dict.fromkeys(span.state.id for plan in machine.plans for span in plan.spans))


def endings(machine):
    """Each ended request's error code, or else its finish reason, by id."""
    return [state.outcome.code or state.outcome.finish_reason for _, state in sorted(machine.ended.items())]


def step_until(machine, condition, most=200):
    """Returns the plan of the first step after which `condition()` holds."""
    for _ in range(most):
        plan = machine.step()
        if condition():
            return plan
    raise AssertionError(f"the condition did not hold within {most} steps")


def cached(machine, tokens):
    """How many of these tokens the cache holds, and where. Looking is not a use."""
    table = machine.state.cache.new_table(machine.config, Request.template(SamplingParams()))
    match = machine.cache.match(Lookup(table, frozen_ints(tokens, [-1]), len(tokens)))
    return match.tokens, match.source


def hit(state):
    return state.history.cached_tokens, state.history.cache_source
