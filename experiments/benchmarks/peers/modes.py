"""The names of mirjax's numeric modes and of the peers' settings, and the engines that they stand for."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from peers.contest import Engine

MODES: dict[str, dict[str, str]] = {
    "float32": {},
    "int8": {"quantization": "int8"},
    "w8a8": {"quantization": "int8", "activation_dtype": "int8"},
    "int4": {"quantization": "int4"},
    "w4a8": {"quantization": "int4", "activation_dtype": "int8"},
    "kv_int8": {"kv_cache_dtype": "int8"},
    "kv_fp8": {"kv_cache_dtype": "fp8"},
}
# For each engine: the bits of each kind of weights that it takes, and its options. A number is the tokens in a step.
_PEERS = {
    "llama.cpp": ({"float32": 32, "Q8_0": 8, "Q4_0": 4}, ("flash", "unified")),
    "openvino": ({"float32": 32, "int8": 8}, ("f32", "NUMBER")),
    "transformers": ({"float32": 32}, ("NUMBER",)),
}


def fields_of(mode: str) -> dict[str, str]:
    """The config of a mode such as `w8a8` or `w8a8+kv_int8`."""
    if unknown := [name for name in mode.split("+") if name not in MODES]:
        raise ValueError(f"{unknown[0]!r} is no mode; use any of {', '.join(MODES)}, or several joined by +")
    return {field: value for name in mode.split("+") for field, value in MODES[name].items()}


def bits_of(mode: str) -> int:
    return {None: 32, "int8": 8, "int4": 4}[fields_of(mode).get("quantization")]


class PeerSetting(NamedTuple):
    """A peer, as `ENGINE:WEIGHTS+OPTION+...` names it: `llama.cpp:Q8_0+flash`, say, or `openvino:int8+512`."""

    engine: str
    weights: str
    options: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "PeerSetting":
        engine, _, rest = text.partition(":")
        weights, *options = rest.split("+")
        if engine not in _PEERS:
            raise ValueError(f"{text!r} names no peer; begin it with one of {', '.join(f'{name}:' for name in _PEERS)}")
        kinds, allowed = _PEERS[engine]
        if weights not in kinds:
            raise ValueError(f"{engine} has no weights {weights!r}; use one of {', '.join(kinds)}")
        for option in options:
            if ("NUMBER" if option.isdecimal() and int(option) else option) not in allowed or option == "NUMBER":
                raise ValueError(f"{engine} has no option {option!r}; use any of {', '.join(allowed)}")
        return cls(engine, weights, tuple(options))

    @property
    def bits(self) -> int:
        return _PEERS[self.engine][0][self.weights]

    def start(self, model: str, folder: Path, slots: int, length: int) -> Engine:
        """An engine for `slots` requests of `length` tokens. Only the peers that are used need to be installed."""
        numbers = [int(option) for option in self.options if option.isdecimal()]
        step = {"step_tokens": numbers[-1]} if numbers else {}
        switches = {option: True for option in self.options if not option.isdecimal()}
        if self.engine == "llama.cpp":
            from peers.llama_cpp_peer import LlamaCppPeer

            return LlamaCppPeer(_llama_model(model, self.weights, folder), slots, length, **switches)
        if self.engine == "openvino":
            from peers.openvino_peer import OpenVinoPeer

            return OpenVinoPeer(model, self.weights, folder, slots, length, **step, **switches)
        from peers.transformers_peer import ContinuousBatches, load_transformers

        return ContinuousBatches(load_transformers(model, self.weights), **step)


def define_parsed(name: str, default: str, parse: Callable[[str], object], meaning: str) -> flags.FlagHolder:
    """A list, for each item of which `parse` must raise no `ValueError`."""

    def is_valid(values: list[str]) -> bool:
        try:
            for value in values:
                parse(value)
        except ValueError as error:
            raise flags.ValidationError(str(error)) from None
        return True

    holder = flags.DEFINE_list(name, default, meaning)
    flags.register_validator(holder, is_valid)
    return holder


@functools.cache
def _llama_model(model: str, weights: str, folder: Path) -> Any:
    from peers.llama_cpp_peer import LlamaCppModel

    return LlamaCppModel(model, weights, folder)
