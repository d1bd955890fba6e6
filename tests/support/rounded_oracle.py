"""transformers as the judge of 8-bit values: its cache rounds K and V, or each `Linear` rounds its input."""

from unittest import mock

import numpy as np
import transformers

from support import encoder_checkpoints, oracle, sliding_oracle
from support.judge import needs_torch

TOLERANCE = 1e-4
# A value this near the middle of two codes, as a share of the largest code, may round either way in float32.
_TIE = 2e-6
_MOST_TIES_TURNED = 4


class _Rounding:
    """Rounds the rows of each array that it is called with, by search among the format's values.

    It notes each tie as `(call, index)`, and gives those in `turned` the farther of their two codes.
    """

    def __init__(self, format, turned):
        import torch

        stored = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}[format]
        values = torch.arange(256, dtype=torch.uint8).view(stored).double().numpy()
        self.codes = np.unique(values[np.isfinite(values) & np.isin(-values, values)])
        self.turned, self.ties, self.calls = turned, [], 0

    def __call__(self, states):
        x = states.double().numpy()
        scales = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-30) / self.codes[-1]
        y = (x / scales).ravel()
        above = np.searchsorted(self.codes, y).clip(1, len(self.codes) - 1)
        past_middle = y - (self.codes[above - 1] + self.codes[above]) / 2
        up = past_middle > 0
        up[[index for call, index in self.turned if call == self.calls]] ^= True
        self.ties += [(self.calls, index) for index in np.flatnonzero(np.abs(past_middle) < _TIE * self.codes[-1])]
        self.calls += 1
        return states.new_tensor(self.codes[above - 1 + up].reshape(x.shape) * scales)


def _in_the_cache(rounding):
    update = transformers.Cache.update

    def rounded_update(cache, keys, values, *others, **options):
        return update(cache, rounding(keys), rounding(values), *others, **options)

    return mock.patch.object(transformers.Cache, "update", rounded_update)


def _before_each_linear(rounding):
    """Rounds blocks of 32 inputs. Projections of one input share its rounding, as a fused matmul's do."""
    import torch

    forward, seen = torch.nn.Linear.forward, {}

    def rounded_forward(linear, x):
        if x not in seen:
            blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
            seen[x] = rounding(blocks).flatten(-2)[..., : x.shape[-1]]
        return forward(linear, seen[x])

    return mock.patch.object(torch.nn.Linear, "forward", rounded_forward)


def assert_same_with_rounded_activations(model, completions):
    assert_same_rounded_answer("int8", completions, decoder_logprobs, model, patch=_before_each_linear)


@needs_torch
def assert_same_rounded_answer(format, completions, logprobs_of, *arguments, patch=_in_the_cache):
    """Each log-probability is within the usual tolerance of transformers', once a few ties have gone the engine's way.

    `logprobs_of(*arguments, completion)` gives those of a dense pass. Without the rounding, they must be far off.
    """

    def error(completion, turned):
        with patch(rounding := _Rounding(format, turned)):
            expected = logprobs_of(*arguments, completion)
        return np.abs(expected - completion.logprobs).max(), turned, rounding.ties

    assert completions
    for completion in completions:
        assert completion.error is None
        assert np.abs(logprobs_of(*arguments, completion) - completion.logprobs).max() > 10 * TOLERANCE
        found, turned, ties = error(completion, ())
        while found > TOLERANCE and ties and len(turned) < _MOST_TIES_TURNED:
            found, turned, ties = min(error(completion, (*turned, tie)) for tie in ties)
        assert found <= TOLERANCE


def decoder_logprobs(model, completion):
    return _picked(oracle.dense_logprobs(model, completion), completion)


def seq2seq_logprobs(model, completion):
    found = encoder_checkpoints.seq2seq_logprobs(model, completion.prompt_token_ids, completion.token_ids)
    return _picked(found, completion)


def sliding_logprobs(model, context, keep, completion):
    tokens = completion.prompt_token_ids + completion.token_ids
    return sliding_oracle.sliding_logprobs(model, tokens, context, keep)[-len(completion.token_ids) :]


def _picked(logprobs, completion):
    return logprobs[np.arange(len(logprobs)), completion.token_ids]
