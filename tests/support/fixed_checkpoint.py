"""A tiny Llama whose files are the same on every machine, for fixtures that hold its digests. It must never change."""

import json
import math
import os

import numpy as np
from safetensors.numpy import save_file

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "rms_norm_eps": 1e-06,
    "tie_word_embeddings": False,
}
_LAYER = {
    "input_layernorm": (48,),
    "post_attention_layernorm": (48,),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (48, 48)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (24, 48)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (80, 48)),
    "mlp.down_proj": (48, 80),
}


def make_fixed_checkpoint(folder, *, tokenizer=True):
    """Without a tokenizer, its files' sizes and times are fixed too."""
    shapes = {"model.embed_tokens": (300, 48), "lm_head": (300, 48), "model.norm": (48,)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in _LAYER.items()}
    tensors = {}
    for salt, (name, shape) in enumerate(shapes.items()):
        noise = ((np.arange(math.prod(shape), dtype=np.int64) + 97 * salt) ** 3 % 1009 - 504) / 2048
        tensors[f"{name}.weight"] = (noise + (len(shape) == 1)).reshape(shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 257, "top_k": 20}))
    for file in folder.iterdir():
        os.utime(file, ns=(10**18, 10**18))
    if tokenizer:
        from support.checkpoints import byte_tokenizer

        saved = byte_tokenizer()
        saved.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
        saved.save_pretrained(folder)
    return folder
