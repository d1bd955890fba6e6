"""llama.cpp through its C API, with every sequence in one batch and float32 weights and K/V."""

import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from peers.run import Run

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)


class LlamaCppPeer:
    """It is timed with its flash attention on and off, and gets the better of the two."""

    def __init__(self, source: Any, path: Path, threads: int) -> None:
        write_gguf(source, path)
        llama_cpp.llama_log_set(_SILENT, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._threads, self._vocab = threads, source.config.vocab_size

    def run(self, prompts: np.ndarray, new_tokens: int) -> Run:
        plain, flash = (self._run(prompts, new_tokens, flash) for flash in (False, True))
        return Run(max(plain.prefill_rate, flash.prefill_rate), max(plain.decode_rate, flash.decode_rate), plain.tokens)

    def _run(self, prompts: np.ndarray, new_tokens: int, flash: bool) -> Run:
        rows, length = prompts.shape
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.n_batch, params.n_ctx = (
            rows,
            prompts.size,
            rows * -(-(length + new_tokens) // 256) * 256,
        )
        params.n_threads = params.n_threads_batch = self._threads
        params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
        params.flash_attn_type = int(flash)
        context = llama_cpp.llama_init_from_model(self._model, params)
        batch = llama_cpp.llama_batch_init(prompts.size, 0, 1)
        tokens, times = [prompts], [time.perf_counter()]
        for step in range(new_tokens):
            tokens.append(self._decode(context, batch, tokens[-1], length + step - 1 if step else 0))
            times.append(time.perf_counter())
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
        decode_rate = rows * (new_tokens - 1) / (times[-1] - times[1])
        return Run(prompts.size / (times[1] - times[0]), decode_rate, np.concatenate(tokens[1:], 1))

    def _decode(self, context: Any, batch: Any, tokens: np.ndarray, position: int) -> np.ndarray:
        rows, length = tokens.shape
        batch.n_tokens = tokens.size
        for index, token in enumerate(tokens.ravel().tolist()):
            row, column = divmod(index, length)
            batch.token[index], batch.pos[index], batch.logits[index] = token, position + column, column == length - 1
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = (llama_cpp.llama_get_logits_ith(context, (row + 1) * length - 1) for row in range(rows))
        return np.array([[np.ctypeslib.as_array(each, (self._vocab,)).argmax()] for each in logits])


def write_gguf(model: Any, path: Path) -> None:
    """A transformers Llama as a GGUF file with no vocabulary, since the benchmark gives token ids."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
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
        tensor = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, where transformers pairs the two halves of a head.
            halves = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
