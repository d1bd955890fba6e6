"""Checks that a deterministic trainer gives the bits of a real engine. It runs where the tests do not: off a CPU."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mirjax.checkpoints.trained_lora import adapter_of
from mirjax.engine.deterministic import Findings, probe_request, run_alone
from mirjax.engine.loras import lora_of
from mirjax.models import Decoder
from mirjax.models.layers.lora import lora_pairs
from mirjax.runtime import Runner, Weights
from mirjax.runtime.batch import max_positions
from mirjax.runtime.resident import model_signature, with_weights
from mirjax.training.exact import ExactForward
from mirjax.types.errors import InvalidArgumentError


def require_equal_bits(model: Decoder) -> None:
    """Decodes a short request in an engine that is built from the model's weights, and scores it with the model."""
    exact: ExactForward = model.exact
    probe = _with_an_effect(model)
    findings: Findings = collections.defaultdict(set)
    tokens = _decode(exact, probe, findings)
    ours = np.asarray(nnx.jit(type(probe).logprobs)(probe, np.array(tokens)))
    for position in range(1, len(tokens)):
        if (theirs := findings[tuple(tokens[: position + 1])]) != {ours[position].item()}:
            raise InvalidArgumentError(
                f"on {exact.placement.devices[0].device_kind} with jax {jax.__version__}, the trainer does not repeat "
                f"the engine in {exact.config.dtype}: position {position} of one request had the log-probabilities "
                f"{ours[position].item()!r} and {min(theirs)!r}; try another dtype, or set deterministic=False"
            )


def _with_an_effect(model: Decoder) -> Decoder:
    """The model with an adapter that changes its output, which a new one does not."""
    probe = nnx.merge(*nnx.split(model), copy=True)
    for pair in lora_pairs(probe):
        b = pair.lora_b[...]
        pair.lora_b.set_value(b + 0.01 * jnp.cos(jnp.arange(b.shape[-2]))[:, None])
    return probe


def _decode(exact: ExactForward, model: Decoder, findings: Findings) -> list[int]:
    definition, shapes = model_signature(exact.engine, exact.placement)
    graph, state = nnx.split(model)
    convert = jax.jit(
        lambda state: exact.weights(nnx.merge(graph, state))[: len(shapes)],
        out_shardings=tuple(like.sharding for like in shapes),
    )
    weights = Weights(with_weights(definition, convert(state)), borrowed=True)  # Some may be the trainer's own.
    config = dataclasses.replace(exact.config, progress=False)
    request = probe_request(config, 0, [0], length := min((exact.program.tile or 0) + 4, max_positions(config)))
    runner = Runner(config, weights, exact.placement)
    try:
        if modules := adapter_of(model):
            runner.expect_loras()
            request = request._replace(lora=lora_of(modules))
        (tokens,) = run_alone(runner, [request], (), findings)
    finally:
        runner.close()
    if len(tokens) < length:
        raise InvalidArgumentError("the check of equal bits met NaN or infinity; check the weights")
    return tokens
