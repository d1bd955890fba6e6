"""Maps the arrays of tunix's models to a checkpoint's names and layouts, and qwix's adapters to PEFT's.

An array is keyed by its path in the model, joined with dots, as in `layers.0.attn.q_proj.w`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mirjax.types.errors import InvalidArgumentError


class Adapter(NamedTuple):
    """A module's LoRA factors as PEFT lays them out, with the scale multiplied into `b`."""

    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]


class _Rule(NamedTuple):
    """`names` are the checkpoint's tensors that the array at a path holds, and `split` returns those tensors."""

    pattern: str
    names: tuple[str, ...]
    split: Callable[[Array], list[Array]]


def _as_it_is(array: Array) -> list[Array]:
    return [array]


def _inputs_first(array: Float[Array, "inputs *outputs"]) -> list[Array]:
    return [array.reshape(len(array), -1).T]


def _outputs_last(array: Float[Array, "*inputs outputs"]) -> list[Array]:
    return [array.reshape(-1, array.shape[-1]).T]


def _heads_first(array: Float[Array, "*parts heads inputs head_dim"]) -> list[Array]:
    heads, inputs, head_dim = array.shape[-3:]
    return list(array.swapaxes(-1, -2).reshape(-1, heads * head_dim, inputs))


def _experts_first(array: Float[Array, "experts inputs outputs"]) -> list[Array]:
    return [array.swapaxes(1, 2)]


_Q, _K, _V, _O = (f"self_attn.{part}_proj.weight" for part in "qkvo")
_EXPERT = "{expert}"
_LAYER_RULES = (
    # Llama and Qwen.
    _Rule(r"attn\.([qkv]_proj)\.w", (r"self_attn.\1.weight",), _inputs_first),
    _Rule(r"attn\.([qkv])_bias", (r"self_attn.\1_proj.bias",), _as_it_is),
    _Rule(r"attn\.o_proj\.w", (_O,), _outputs_last),
    _Rule(r"attn\.([qk]_norm)\.w", (r"self_attn.\1.weight",), _as_it_is),
    _Rule(r"(input_layernorm|post_attention_layernorm)\.w", (r"\1.weight",), _as_it_is),
    _Rule(r"mlp\.(\w+_proj)\.kernel", (r"mlp.\1.weight",), _inputs_first),
    # Qwen3's experts.
    _Rule(r"mlp\.router\.kernel", ("mlp.gate.weight",), _inputs_first),
    _Rule(r"mlp\.(\w+_proj)", (rf"mlp.experts.{_EXPERT}.\1.weight",), _experts_first),
    # Gemma 3.
    _Rule(r"attn\.q_einsum\.w", (_Q,), _heads_first),
    _Rule(r"attn\.kv_einsum\.w", (_K, _V), _heads_first),
    _Rule(r"attn\.qkv_einsum\.w", (_Q, _K, _V), _heads_first),
    _Rule(r"attn\.attn_vec_einsum\.w", (_O,), _outputs_last),
    _Rule(r"attn\._(q|k)(?:uery|ey)_norm\.scale", (r"self_attn.\1_norm.weight",), _as_it_is),
    _Rule(r"pre_attention_norm\.scale", ("input_layernorm.weight",), _as_it_is),
    _Rule(r"post_attention_norm\.scale", ("post_attention_layernorm.weight",), _as_it_is),
    _Rule(r"(pre|post)_ffw_norm\.scale", (r"\1_feedforward_layernorm.weight",), _as_it_is),
)
_OUTER_RULES = (
    _Rule(r"embedder\.input_embedding", ("model.embed_tokens.weight",), _as_it_is),
    _Rule(r"final_norm\.(w|scale)", ("model.norm.weight",), _as_it_is),
    _Rule(r"lm_head\.w", ("lm_head.weight",), _inputs_first),
)
_LAYER = re.compile(r"layers\.\d+\.")
# Rollouts are text, so they never run Gemma 3's vision tower.
_VISION = re.compile(r"vision_encoder\.|embedder\.mm_")
_PROJECTION = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj\.weight")


def checkpoint_tensors(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The weights, as `LLM.update_weights` takes them."""
    tensors: dict[str, Array] = {}
    for path, rule in _with_rules(arrays):
        for name, tensor in zip(rule.names, rule.split(arrays[path]), strict=True):
            if _EXPERT in name:
                tensors |= {name.format(expert=expert): matrix for expert, matrix in enumerate(tensor)}
            else:
                tensors[name] = tensor
    return tensors


def adapters(arrays: Mapping[str, Array], scales: Mapping[str, float]) -> dict[str, Adapter]:
    """qwix's adapters, by the checkpoint's name for the weight that each changes.

    Beside a weight at `path`, qwix keeps `path_lora_a`, which is `[*inputs, rank]`, and `path_lora_b`, which is
    `[rank, *outputs]`. `scales` has alpha over the rank, by that path. The parts of a fused weight share their A.
    """
    found = {}
    for path, rule in _with_rules(scales):
        if rule.split in (_as_it_is, _experts_first):
            raise InvalidArgumentError(
                f"qwix put an adapter on {path}, which mirjax cannot apply; narrow the LoraProvider's module_path, "
                "as in '.*_proj|.*_einsum'"
            )
        a, b = (arrays[f"{path}_lora_{factor}"].astype(jnp.float32) for factor in "ab")
        rank = len(b)
        parts = b.reshape(rank, len(rule.names), -1) * scales[path]
        for index, name in enumerate(rule.names):
            found[name] = Adapter(a.reshape(-1, rank).T, parts[:, index].T)
    return found


def can_stay_apart(by_name: Mapping[str, Adapter]) -> bool:
    """Whether `LLM.add_lora` takes them all. It takes none for the LM head or a router."""
    return all(map(_PROJECTION.fullmatch, by_name))


def peft_tensors(by_name: Mapping[str, Adapter]) -> dict[str, Array]:
    """The adapters, as `LLM.add_lora` takes them."""
    return {
        f"{name.removesuffix('.weight')}.lora_{factor}.weight": array
        for name, adapter in by_name.items()
        for factor, array in zip("AB", adapter, strict=True)
    }


def merged(tensors: Mapping[str, Array], by_name: Mapping[str, Adapter]) -> dict[str, Array]:
    """The checkpoint's tensors, with the adapters added to them."""
    changed = {
        name: (tensors[name].astype(jnp.float32) + jnp.matmul(b, a, precision="highest")).astype(tensors[name].dtype)
        for name, (a, b) in by_name.items()
    }
    return {**tensors, **changed}


def _with_rules(paths: Mapping[str, object]) -> Iterator[tuple[str, _Rule]]:
    for path in paths:
        if not _VISION.match(path):
            yield path, _rule_for(path)


def _rule_for(path: str) -> _Rule:
    """The rule that matches the path, with its names filled in."""
    layer = _LAYER.match(path)
    prefix, rules = (f"model.{layer[0]}", _LAYER_RULES) if layer else ("", _OUTER_RULES)
    for rule in rules:
        if match := re.fullmatch(rule.pattern, path[layer.end() if layer else 0 :]):
            return rule._replace(names=tuple(prefix + match.expand(name) for name in rule.names))
    raise InvalidArgumentError(
        f"the actor has a weight at {path}, which mirjax has no place for; use one of tunix's models as it is, or "
        "rollout_engine='vanilla'"
    )
