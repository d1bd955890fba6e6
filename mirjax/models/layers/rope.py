"""Rotary position embeddings (RoPE, arXiv 2104.09864), and the kinds of `rope_scaling`."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.fusion_barrier import fusion_barrier
from mirjax.kv_cache.pool_spec import MOST_POSITIONS
from mirjax.models.config import LongRope, ModelConfig, Rope
from mirjax.models.settings import Settings
from mirjax.types.errors import CheckpointError
from mirjax.types.values import as_float

Rotation = tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]]
Frequencies = Float[np.ndarray, " half"]
_ORIGINAL = "original_max_position_embeddings"
_LONG = "longrope"


def rope_settings(settings: Settings) -> Settings:
    """Reads `rope_parameters`, or the older `rope_scaling` and `rope_theta`."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    section = settings.section(name).values
    flat = not any(isinstance(value, dict) for value in section.values())
    settings.require(name, flat, "one set of parameters for all layers in this family")
    # transformers prefers the section's value for these two, but the top level's for the original context.
    fallbacks = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    overrides = {_ORIGINAL: settings.get(_ORIGINAL)}
    given = {key: value for part in (fallbacks, section, overrides) for key, value in part.items() if value is not None}
    # It also takes a null for false here, and not for the default.
    truncate = section.get("truncate", True) is not None
    return Settings({"rope_theta": 1e4, "truncate": truncate} | given, settings.path)


def scaled_context(settings: Settings, context: int) -> int:
    """The context length of a model whose `max_position_embeddings` is `context`, allowing for YaRN.

    Qwen's model cards tell users to add YaRN and leave that field alone. It then lies at or a little above the original
    context, as Qwen3's 40,960 does above 32,768. In any other config, the field is taken as it stands.
    """
    rope = rope_settings(settings)
    if _kind(rope) != "yarn":
        return context
    original = rope.integer(_ORIGINAL, context)
    if not original <= context < 2 * original:
        return context
    return max(context, int(min(rope.number("factor", 1) * original, MOST_POSITIONS)))


def read_rope(settings: Settings, head_dim: int, context: int, *, partial: bool = False) -> Rope:
    """Reads RoPE's frequencies and scaling. Only with `partial` may `partial_rotary_factor` be below 1."""
    rope = rope_settings(settings)
    kind = _kind(rope)
    share = 1 if kind == "proportional" else rope.number("partial_rotary_factor", 1)
    rope.require("partial_rotary_factor", partial or share == 1, "1 in this family")
    rotated = int(head_dim * min(share, 1))
    valid = share <= 1 and rotated > 0 and rotated % 2 == 0
    rope.require("partial_rotary_factor", valid, f"a share of a head's {head_dim} channels that makes whole pairs")
    # In float32, as models are trained: late positions magnify the last bit.
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
    periods = (rope.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    if kind == _LONG:
        return _long_rope(rope, periods, context)
    frequencies, scale = _SCALINGS[kind](rope, 1 / periods, context)
    return Rope(_as_tuple(frequencies), scale)


def rope_attention_gain(settings: Settings) -> float:
    """The factor that DeepSeek's YaRN puts on the attention scores, for the channels that take no RoPE too."""
    rope = rope_settings(settings)
    if _kind(rope) == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return _sharpening(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def takes_short_rope(config: object, max_model_len: int) -> bool:
    """Whether a model has LongRoPE, and a context of this length takes its short factors.

    transformers switches factors when a sequence outgrows the short context, which would make a token's result depend
    on how its request was chunked.
    """
    ropes = (layer.rope for layer in config.layers) if isinstance(config, ModelConfig) else ()
    return any(isinstance(rope, LongRope) and max_model_len <= rope.short_context for rope in ropes)


def rotation(rope: Rope, positions: Int[Array, "*axes tokens"], *, exact: bool = False) -> Rotation:
    """The cosines and sines for the positions.

    By default the angles are float32 products, as in training. Those are off by 0.03 radians at a million tokens, which
    `exact` avoids.
    """
    column = positions[:, None, None] if positions.ndim == 1 else positions[np.array(rope.axes)].T[:, None]
    frequencies = np.array(rope.frequencies)
    angles = _reduced(column, frequencies) if exact else column.astype(jnp.float32) * frequencies.astype(np.float32)
    # Without the barrier, a CPU recomputes the sines for every head of every layer.
    return fusion_barrier((jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale))


def rotate(x: Float[Array, "tokens heads dim"], by: Rotation) -> Float[Array, "tokens heads dim"]:
    """Applies RoPE. Channel `i` pairs with channel `i + half`, and any further channels are unchanged."""
    (cos, sin), half = by, by[0].shape[-1]
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _reduced(positions: Int[Array, "tokens 1 #half"], frequencies: Frequencies) -> Float[Array, "tokens 1 half"]:
    """The angles modulo 2π. They are counted in 2**-32 of a revolution, so a uint32 product wraps them exactly."""
    unit = 2 * math.pi / 2**32
    units = np.round(frequencies / unit)
    wrapped = positions.astype(jnp.uint32) * (units % 2**32).astype(np.uint32)
    rest = positions.astype(jnp.float32) * (frequencies - units * unit).astype(np.float32)
    return lax.bitcast_convert_type(wrapped, jnp.int32).astype(jnp.float32) * unit + rest


def _kind(rope: Settings) -> str:
    kind = rope.get("rope_type", rope.get("type", "default" if rope.get("factor") is None else None))
    rope.require("rope_type", kind is not None, "given with a factor")
    if not isinstance(kind, str) or kind not in (*_SCALINGS, _LONG):
        raise CheckpointError(
            f"in {rope.file}, {rope.path}rope_type {kind!r:.80} is not supported; "
            f"the supported ones are {', '.join(_SCALINGS)}, {_LONG}"
        )
    return kind


def _default(rope: Settings, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(rope: Settings, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    return frequencies / rope.number("factor"), 1.0


def _proportional(rope: Settings, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    """Frequencies span the whole head, and all but the highest `partial_rotary_factor` of them are zero."""
    share = rope.number("partial_rotary_factor", 1)
    rope.require("partial_rotary_factor", share <= 1, "at most 1")
    rotated = np.arange(len(frequencies)) < int(share * len(frequencies))
    return np.where(rotated, frequencies, 0) / rope.number("factor", 1), 1.0


def _llama3(rope: Settings, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    """Llama 3's scaling: low frequencies are divided by the factor, high ones stay, and a ramp joins them."""
    rotations = frequencies * rope.integer(_ORIGINAL, context) / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _blend(frequencies, rope.number("factor"), kept=(rotations - few) / max(many - few, 1e-6)), 1.0


def _yarn(rope: Settings, frequencies: Frequencies, context: int) -> tuple[Frequencies, float]:
    """YaRN (arXiv 2309.00071): a ramp like Llama 3's but linear in the pair's index, and an attention factor."""
    original, pairs = rope.integer(_ORIGINAL, context), len(frequencies)
    factor = rope.number("factor", context / original)
    first, last = (
        pairs * math.log(original / (2 * math.pi * rotations)) / math.log(rope.number("rope_theta"))
        for rotations in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    scale = _sharpening(factor, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = _sharpening(factor, rope.number("mscale")) / _sharpening(factor, rope.number("mscale_all_dim"))
    return _blend(frequencies, factor, kept=1 - slowed), rope.number("attention_factor", scale)


def _sharpening(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _long_rope(rope: Settings, periods: Frequencies, context: int) -> LongRope:
    """Each pair's period has its own factor, from one of two lists. Both take the same attention factor."""
    original = rope.integer(_ORIGINAL, context)
    rope.require(_ORIGINAL, original > 1, "above 1")
    factor = rope.number("factor", context / original)
    scale = rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))

    def frequencies(name: str) -> tuple[float, ...]:
        factors = rope.get(name)
        valid = isinstance(factors, list) and all(0 < as_float(value) < math.inf for value in factors)
        rope.require(name, valid and len(factors) == len(periods), f"a list of {len(periods)} positive numbers")
        return _as_tuple(1 / (np.array(factors, np.float32) * periods))

    short = Rope(frequencies("short_factor"), scale)
    return LongRope(frequencies("long_factor"), scale, short=short, short_context=original)


def _as_tuple(frequencies: Frequencies) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    kept = kept.clip(0, 1)
    return frequencies / factor * (1 - kept) + frequencies * kept


_SCALINGS: dict[str, Callable[[Settings, Frequencies, int], tuple[Frequencies, float]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    # Dynamic NTK changes the frequencies only past `max_position_embeddings`, where the context ends.
    "dynamic": _default,
    "proportional": _proportional,
}
