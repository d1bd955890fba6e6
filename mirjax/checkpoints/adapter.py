"""Reads a PEFT adapter into low-rank deltas and fully trained tensors. Merging happens elsewhere."""

import collections
import dataclasses
import re
from typing import NoReturn

import numpy as np

from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG, MERGE_WITH_PEFT, LoraConfig
from mirjax.checkpoints.catalogue import FLOATS, Entry
from mirjax.checkpoints.files import refuse_pickles
from mirjax.checkpoints.names import Rename, model_name, unwrapped
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.tensors import Safetensors
from mirjax.types.errors import CheckpointError

ADAPTER_WEIGHTS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_LORA = re.compile(r"(?P<module>.+)\.lora_(?P<role>[A-Za-z_]+)(\.default)?(\.weight|(?P<bias>\.bias))?")
_TOKENS = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
# peft keeps the base model's own module under one of these, and a trained copy of it under the other.
_ORIGINAL = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
# In the order that peft wraps them, so the first is innermost.
_EXPERT_PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
# T5 has these three modules for its one embedding.
_T5_EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")


@dataclasses.dataclass(frozen=True)
class LowRank:
    """The delta `scale * B @ A` of one weight, with a row for each output (LoRA; Hu et al., 2021).

    Attributes:
        transposed: The weight has a row for each input, as an embedding does.
        experts: The number of stacked matrices in the weight, each with its own delta; 0 for a single matrix.
        magnitude: The norm that each output's weights are given after the sum (DoRA; Liu et al., 2024).
    """

    a: Entry
    b: Entry
    scale: float
    transposed: bool = False
    experts: int = 0
    magnitude: Entry | None = None


class Adapter:
    """A LoRA adapter, keyed by the names of the tensors that it changes. Only its file's header is read at first.

    Attributes:
        deltas: Are added to weights.
        biases: Are multiplied by their scale, and added to biases.
        rows: Replace the rows of those token ids.
        originals: Replace the base model's tensors, and so also any that are tied to those.
        copies: Replace one tensor each, and take precedence over `originals`.
    """

    def __init__(self, source: Source, rename: Rename) -> None:
        self.name, self._rename = f"the adapter {source.name}", rename
        self._config = LoraConfig.read(source.read_json(ADAPTER_CONFIG, required=True))
        if not source.has(ADAPTER_WEIGHTS):
            if source.has(_PICKLE):
                refuse_pickles(source, [_PICKLE], ADAPTER_WEIGHTS)
            raise CheckpointError(
                f"{source.name} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}; save the adapter there again, "
                f"or move {ADAPTER_CONFIG} away if the model beside it is already merged"
            )
        self.file = Safetensors(source, [ADAPTER_WEIGHTS])
        if not self.file.entries:
            raise CheckpointError(f"{ADAPTER_WEIGHTS} of {source.name} holds no tensor; save the adapter again")
        self.deltas: dict[str, LowRank] = {}
        self.biases: dict[str, tuple[Entry, float]] = {}
        self.rows: dict[str, tuple[Entry, list[int]]] = {}
        self.originals: dict[str, Entry] = {}
        self.copies: dict[str, Entry] = {}

        by_module: dict[str, dict[str, Entry]] = collections.defaultdict(dict)
        for stored, entry in sorted(self.file.entries.items()):
            name = unwrapped(stored)
            if entry.dtype not in FLOATS:
                self._refuse(entry, f"is {entry.dtype}, which is not supported")
            if match := _LORA.fullmatch(name):
                self._put(by_module[match["module"]], match["role"] + (match["bias"] or ""), entry)
            elif match := _TOKENS.fullmatch(name):
                self._add_rows(match["module"], entry)
            else:
                self._add_whole(name, entry)
        for module, tensors in by_module.items():
            self._add_delta(module, tensors)

    @property
    def may_classify(self) -> bool:
        """Whether a head in it is a sequence classifier's. Other tasks' heads have tensors of the same names."""
        return self._config.settings.get("task_type", "SEQ_CLS") == "SEQ_CLS"

    def read(self, entry: Entry) -> np.ndarray:
        return self.file.read_whole(entry.name).astype(np.float64)

    def factors(self, delta: LowRank) -> tuple[np.ndarray, np.ndarray]:
        """B as `[experts, outputs, rank]` and A as `[experts, rank, inputs]`, with one expert if it has none."""
        a, b, experts = self.read(delta.a), self.read(delta.b), max(delta.experts, 1)
        rank = len(a) // experts
        return b.reshape(len(b), rank, experts).transpose(2, 0, 1), a.reshape(experts, rank, -1)

    def _add_whole(self, name: str, entry: Entry) -> None:
        plain = _ORIGINAL.sub("", _COPY.sub("", name))
        module, target = plain.rpartition(".")[0], model_name(plain, self._rename)
        if _ORIGINAL.search(name):
            self.originals.setdefault(target, entry)
        elif _COPY.search(name) or self._config.saves_module(module):
            self._require_unshared(module, entry)
            # With its embeddings, peft saves a copy under both names, and loads the plain one.
            if name == plain or target not in self.copies:
                self.copies[target] = entry
        else:
            self.originals[target] = entry

    def _add_rows(self, module: str, entry: Entry) -> None:
        self._require_unshared(module, entry)
        tokens = self._config.trained_tokens(module)
        if entry.shape[:1] != (len(tokens),):
            self._refuse(entry, f"has shape {entry.shape}, but trainable_token_indices has {len(tokens)} tokens")
        self.rows[model_name(f"{module}.weight", self._rename)] = entry, tokens

    def _add_delta(self, wrapper: str, tensors: dict[str, Entry]) -> None:
        embedding, settings = "embedding_A" in tensors, self._config.settings
        roles = ["embedding_A", "embedding_B"] if embedding else ["A", "B"]
        if settings.flag("use_dora"):
            roles.append("magnitude_vector")
        if settings.flag("lora_bias"):
            roles.append("B.bias")
        first = next(iter(tensors.values()))
        for role in sorted(tensors.keys() - set(roles)):
            self._refuse(tensors[role], f"has no use under the use_dora and lora_bias of {ADAPTER_CONFIG}")
        for role in sorted(set(roles) - tensors.keys()):
            self._refuse(first, f"has no lora_{role} beside it, which {ADAPTER_CONFIG} implies")

        module, parameter, key = self._target(wrapper, first)
        self._require_unshared(module, first)
        a, b, rank = tensors[roles[0]], tensors[roles[1]], self._config.rank(key)
        stacked = parameter in ("gate_up_proj", "down_proj")
        experts = a.shape[0] // rank if stacked and a.shape else 0
        expected = rank * max(experts, 1)
        if len(a.shape) < 2 or a.shape[0] != expected or b.shape[1:] != (expected,) + (1,) * (len(a.shape) - 2):
            self._refuse(a, f"has shape {a.shape} and its B has {b.shape}, but {ADAPTER_CONFIG} gives the rank {rank}")
        for role in roles[2:]:
            if np.prod(tensors[role].shape) != b.shape[0]:
                self._refuse(tensors[role], f"has shape {tensors[role].shape}, but its B has {b.shape[0]} outputs")

        scale, target = self._config.scale(key), model_name(f"{module}.{parameter}", self._rename)
        if target in self.deltas:
            self._refuse(a, f"is for the same weight as {self.deltas[target].a.name}")
        self.deltas[target] = LowRank(a, b, scale, embedding, experts, tensors.get("magnitude_vector"))
        if "B.bias" in tensors:
            self.biases[model_name(f"{module}.bias", self._rename)] = tensors["B.bias"], scale

    def _target(self, wrapper: str, entry: Entry) -> tuple[str, str, str]:
        """The module, its parameter, and the name that the config's patterns are matched against.

        The file does not name a parameter of `target_parameters`. peft wraps the module once for each of them.
        """
        module, depth = wrapper.replace(".base_layer", ""), wrapper.count(".base_layer")
        candidates = _EXPERT_PARAMETERS if module.endswith(".experts") else ("weight",)
        outermost_first = [name for name in reversed(candidates) if self._config.targets_parameter(f"{module}.{name}")]
        if depth < len(outermost_first):
            return module, outermost_first[depth], f"{module}.{outermost_first[depth]}"
        if depth or not self._config.targets_module(module):
            self._refuse(entry, f"is for a module that the targets in {ADAPTER_CONFIG} leave out")
        return module, "weight", module

    def _put(self, tensors: dict[str, Entry], role: str, entry: Entry) -> None:
        if role in tensors:
            self._refuse(entry, f"stands for the same tensor as {tensors[role].name}")
        tensors[role] = entry

    def _require_unshared(self, module: str, entry: Entry) -> None:
        if module in _T5_EMBEDDINGS:
            raise CheckpointError(
                f"{entry.name} in {self.name} changes the embedding for only some of the encoder, the decoder and "
                f"the head, which share it here; if they are meant to share it, {MERGE_WITH_PEFT}"
            )

    def _refuse(self, entry: Entry, problem: str) -> NoReturn:
        raise CheckpointError(f"{entry.name} in {self.name} {problem}; check that the adapter's files belong together")
