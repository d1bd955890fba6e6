"""llama.cpp through its C API, batched as its server does it."""

import collections
import ctypes
import dataclasses
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from timing import usable_cores

from peers.contest import Tokens, converted_name
from peers.transformers_peer import load_transformers

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)
_TYPES = {
    torch.float32: gguf.GGMLQuantizationType.F32,
    torch.float16: gguf.GGMLQuantizationType.F16,
    torch.bfloat16: gguf.GGMLQuantizationType.BF16,
}
_QUANTISED = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
# The server's defaults: the tokens in a batch, and the share of a prompt that makes a slot's cache worth choosing.
_BATCH_TOKENS, _SIMILAR = 2048, 0.1


class LlamaCppModel:
    """The weights of a transformers Llama, which all peers made from it share. `folder` keeps them for later runs.

    `weights` is a dtype, which K and V then have too, or `Q8_0` or `Q4_0`, with K and V in its default of float16.
    """

    def __init__(self, model: str, weights: str, folder: Path) -> None:
        llama_cpp.llama_log_set(_SILENT, None)
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # A new file that is mapped goes to disk during the runs.
        path = converted(model, weights, folder)
        self.pointer = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not self.pointer:
            raise RuntimeError(f"llama.cpp cannot load {path}; delete it, and it is converted again")
        self.weights = weights
        self.cache_type = _TYPES[torch.float16 if weights in _QUANTISED else getattr(torch, weights)]
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.pointer))


@dataclasses.dataclass(eq=False)
class _Slot:
    """Its K/V are those of `held`. While it has a request, `unread` is the rest of the prompt or the latest token."""

    number: int
    held: Tokens = dataclasses.field(default_factory=list)
    unread: Tokens = dataclasses.field(default_factory=list)
    output: Tokens = dataclasses.field(default_factory=list)
    wanted: int = 0


class LlamaCppPeer:
    """Requests wait for one of the `slots`. Each batch has a token of every decode, and then as much prefill as fits.

    Args:
        length: The most tokens in a prompt and its output.
        flash: Its flash attention, which rounds float32 K and V to 16 bits.
        unified: All slots share one buffer of K/V, in place of having one each.
    """

    def __init__(
        self, model: LlamaCppModel, slots: int, length: int, *, flash: bool = False, unified: bool = False
    ) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.n_ctx, params.n_batch = slots, slots * -(-length // 256) * 256, _BATCH_TOKENS
        params.n_threads = params.n_threads_batch = usable_cores()
        params.type_k = params.type_v = model.cache_type
        params.flash_attn_type, params.kv_unified = int(flash), unified
        self._context = llama_cpp.llama_init_from_model(model.pointer, params)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot make {slots} slots of {length} tokens; ask for fewer")
        self._memory, self._vocab = llama_cpp.llama_get_memory(self._context), model.vocab
        self._batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._room = llama_cpp.llama_n_batch(self._context)
        self._slots = [_Slot(number) for number in range(slots)]
        self.name = f"llama.cpp {model.weights}, {slots} slots" + ", flash" * flash + ", unified" * unified

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        outputs: list[Tokens] = [[] for _ in prompts]
        waiting, idle = collections.deque(zip(prompts, outputs, lengths, strict=True)), list(self._slots)
        while waiting or len(idle) < len(self._slots):
            while waiting and idle:
                idle.remove(self._admit(idle, *waiting.popleft()))
            idle += self._step()
        return outputs

    def score(self, tokens: Tokens) -> list[float]:
        """The log-probability of each token but the first."""
        if len(tokens) > self._room:
            raise ValueError(f"llama.cpp scores at most {self._room} tokens at once, not {len(tokens)}; use fewer")
        self.clear()
        for position, token in enumerate(tokens):
            self._put(position, token, position, 0, logits=True)
        self._decode(len(tokens))
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(tokens), self._vocab))
        logprobs = torch.from_numpy(logits).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        self.clear()
        return logprobs.tolist()

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._slots = [_Slot(slot.number) for slot in self._slots]

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def _admit(self, idle: list[_Slot], prompt: Tokens, output: Tokens, wanted: int) -> _Slot:
        """Takes the idle slot that holds most of the prompt, or else the one that has been idle longest.

        The server can also restore an ended request's K/V from the host. Here any slot's serve, even a busy one's.
        """
        common = {slot: _common_length(slot.held, prompt[:-1]) for slot in self._slots}
        slot, donor = (max(among, key=common.__getitem__) for among in (idle, self._slots))
        slot = slot if common[slot] > _SIMILAR * len(prompt) else idle[0]
        if common[donor] - common[slot] > _SIMILAR * len(prompt):
            llama_cpp.llama_memory_seq_rm(self._memory, slot.number, -1, -1)
            llama_cpp.llama_memory_seq_cp(self._memory, donor.number, slot.number, -1, -1)
            common[slot] = common[donor]
        llama_cpp.llama_memory_seq_rm(self._memory, slot.number, kept := common[slot], -1)
        slot.held, slot.unread, slot.output, slot.wanted = prompt[:kept], prompt[kept:], output, wanted
        return slot

    def _step(self) -> list[_Slot]:
        """Returns the slots whose requests have ended."""
        count, sampling = 0, []
        for slot in sorted((slot for slot in self._slots if slot.unread), key=lambda slot: not slot.output):
            taken, slot.unread = slot.unread[: self._room - count], slot.unread[self._room - count :]
            for position, token in enumerate(taken, len(slot.held)):
                self._put(count, token, position, slot.number, logits=False)
                count += 1
            slot.held += taken
            if not slot.unread:
                self._batch.logits[count - 1] = True
                sampling.append((slot, count - 1))
        self._decode(count)
        for slot, index in sampling:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, index), (self._vocab,))
            slot.output.append(int(logits.argmax()))
            slot.unread = slot.output[-1:] if len(slot.output) < slot.wanted else []
        return [slot for slot, _ in sampling if not slot.unread]

    def _put(self, index: int, token: int, position: int, slot: int, *, logits: bool) -> None:
        batch = self._batch
        batch.token[index], batch.pos[index], batch.logits[index] = token, position, logits
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, slot

    def _decode(self, count: int) -> None:
        self._batch.n_tokens = count
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")


def _common_length(one: Tokens, other: Tokens) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def converted(model: str, weights: str, folder: Path) -> Path:
    """The model's GGUF file, which is written if it is missing. One that was cut short never gets the name."""
    path = folder.expanduser() / f"{converted_name(model)}-{weights}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if weights in _QUANTISED:
            _quantise(converted(model, "float16", folder), partial, weights)
        else:
            _write_gguf(load_transformers(model, weights), partial)
        partial.replace(path)
    return path


def _quantise(source: Path, path: Path, weights: str) -> None:
    """With the defaults of `llama-quantize`, by which `Q4_0` keeps the head in 6 or 8 bits."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = _QUANTISED[weights], usable_cores()
    if status := llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp returned {status} when it quantised {source}; delete that, and run again")


def _write_gguf(model: Any, path: Path) -> None:
    """A transformers Llama as a GGUF file with no vocabulary, since the benchmark gives token ids."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    if (kind := (config.model_type, config.rope_parameters["rope_type"])) != ("llama", "default"):
        raise ValueError(f"only a Llama with the default RoPE can be converted, but this is {kind}")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach() if parameter.ndim > 1 else parameter.detach().float()  # As its converter does.
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, where transformers pairs the two halves of a head.
            halves = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        kind, data = _TYPES[tensor.dtype], tensor.view(torch.uint8).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
