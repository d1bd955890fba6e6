"""Tiny checkpoints, made by transformers. Every parameter is random, at a scale where a wrong mask shows."""

import copy
import json
import math
import re
import shutil

import numpy as np
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.judge import needs_torch

VOCAB = 300
START, END = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% if tools %}[{{ tools[0].function.name }}]{% endif %}{{ note }}"
    "{% for m in messages %}{% if m.role == 'judge' %}{{ raise_exception('no judges') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": START,
    "eos_token_id": END,
}
WINDOW = 8
# gpt-oss alternates window and full layers, Gemma 3 here has two windows to a full layer, and the others only windows.
WINDOW_FAMILIES = {
    "gpt-oss": (
        "GptOss",
        {
            "sliding_window": WINDOW,
            "hidden_size": 64,
            "intermediate_size": 96,
            "head_dim": 16,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "swiglu_limit": 2.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 4.0,
                "truncate": False,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "mistral": ("Mistral", {"sliding_window": WINDOW}),
    "gemma3": (
        "Gemma3",
        {
            "sliding_window": WINDOW,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
            },
        },
    ),
    "qwen3-moe": (
        "Qwen3Moe",
        {
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "head_dim": 16,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
    ),
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
}
_THREE_AXES = {"rope_parameters": _HYBRID["rope_parameters"] | {"mrope_section": [4, 3, 1], "mrope_interleaved": True}}
_SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
HYBRID_FAMILIES = {
    "qwen3-next": ("Qwen3Next", _HYBRID | _SHARED_EXPERT),
    "qwen3.5": ("Qwen3_5", _HYBRID | _THREE_AXES),
    "qwen3.5-moe": ("Qwen3_5Moe", _HYBRID | _THREE_AXES | _SHARED_EXPERT),
}
_PIXELS = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if 'image' in part or 'image_url' in part or part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:{% if m.content is string %} {{ m.content }}"
    "{% else %}{{ '' if m.content[0].type == 'image' else ' ' }}{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '<end_of_utterance>\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "eos_token_id": 200002,
    "experts_per_token": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 2880,
    "initial_context_length": 4096,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "pad_token_id": 199999,
    "quantization_config": {
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
        "quant_method": "mxfp4",
    },
    "rms_norm_eps": 1e-05,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
}


@needs_torch
def make_checkpoint(folder, family="Llama", *, seed=0, dtype="float32", shard="1GB", tokenizer=True, **settings):
    """A `vision_config` makes the checkpoint multimodal."""
    import torch

    settings = copy.deepcopy(SIZES | settings)
    vision = settings.pop("vision_config", None)
    causal = getattr(transformers, "GPT2LMHeadModel" if family == "GPT2" else f"{family}ForCausalLM")
    config = causal.config_class(**settings)
    if vision is None:
        model = causal(config)
    else:
        whole = getattr(transformers, f"{family}ForConditionalGeneration")
        tied = config.tie_word_embeddings
        model = whole(whole.config_class(text_config=config, vision_config=vision, tie_word_embeddings=tied))
    randomize(model, seed).to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def randomize(model, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        inputs = math.prod(parameter.shape[1:]) if parameter.ndim > 3 else parameter.shape[-1]
        scale = 1.5 * inputs**-0.5 if parameter.ndim > 1 and "bias" not in name else 0.3
        # Some norms start at 0, and add the 1 themselves. A recurrent state loses about 2% a token.
        mean = -4 if "A_log" in name else bool(re.search(r"norm|\.ln_|router\..*scale", name) and parameter.any())
        parameter.data.copy_(noise * scale + mean)
        if "k_norm" in name and model.config.model_type.startswith("gemma4"):
            parameter.data *= len(parameter) ** -0.5  # Its scores have no other scale, and its published norms are so.
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += 0.2 * torch.randn(buffer.shape, generator=generator)
    return model


@needs_torch
def make_vision_checkpoint(folder, name, *, seed=0, **text):
    """A "qwen3.5", "qwen3.5-moe" or "smolvlm". Its own special tokens start at `VOCAB`, and `text` sets the rest.

    An image of 40 by 60 pixels makes 15 tokens in Qwen3.5, and 7 tiles of 4 tokens in SmolVLM.
    """
    tokenizer, text = byte_tokenizer(), SIZES | HYBRID_FAMILIES.get(name, (None, {}))[1] | text
    model, files = _smolvlm(tokenizer, text) if name == "smolvlm" else _qwen(tokenizer, text, HYBRID_FAMILIES[name][0])
    randomize(model, seed).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, values in files.items():
        edit_json(folder / file, **values)
    return folder


def _qwen(tokenizer, text, family):
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{mark}|>" for mark in ("im_start", "im_end", *marks.values())], special_tokens=True)
    tokenizer.chat_template = _QWEN_TEMPLATE
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for role, mark in marks.items()}
    patches = {"patch_size": 6, "temporal_patch_size": 2}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "num_position_embeddings": 25}
    vision |= patches | {"out_hidden_size": text["hidden_size"]}
    whole, text = getattr(transformers, f"{family}ForConditionalGeneration"), text | {"vocab_size": len(tokenizer)}
    images = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 24**2, "longest_edge": 96**2},
        "merge_size": 2,
    }
    model = whole(whole.config_class(text_config=copy.deepcopy(text), vision_config=vision, **ids))
    return model, {"preprocessor_config.json": images | patches | _PIXELS}


def _smolvlm(tokenizer, text):
    marks = ["|im_start|", "end_of_utterance", "fake_token_around_image", "image", "global-img"]
    marks += [f"row_{row}_col_{column}" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens([f"<{mark}>" for mark in marks], special_tokens=True)
    vision = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    tokenizer.chat_template, processor = _SMOLVLM_TEMPLATE, {"processor_class": "Idefics3Processor"}
    steps = ("convert_rgb", "image_splitting", "normalize", "pad", "rescale", "resize")
    images = {f"do_{step}": True for step in steps} | {
        "image_processor_type": "Idefics3ImageProcessor",
        "max_image_size": {"longest_edge": 16},
        "size": {"longest_edge": 48},
        "resample": 1,
        "rescale_factor": 1 / 255,
    }
    return transformers.Idefics3ForConditionalGeneration(config), {
        "preprocessor_config.json": images | processor | _PIXELS,
        "processor_config.json": processor | {"image_seq_len": 4},
    }


@needs_torch
def make_mxfp4_checkpoints(folder, **settings):
    """A gpt-oss with random MXFP4 experts as published, and its twin in floats by transformers' dequantisation."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = make_checkpoint(folder / "plain", "GptOss", **WINDOW_FAMILIES["gpt-oss"][1] | settings)
    packed = shutil.copytree(plain, folder / "packed")
    floats, generator = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    tensors = dict(floats)
    for name in sorted(name for name in floats if name.endswith("_proj")):
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = generator.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = generator.integers(120, 124, size=blocks.shape[:-1], dtype=np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    save_file(tensors, packed / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config=GPT_OSS_20B["quantization_config"])
    return packed, plain


def byte_tokenizer():
    """A token for each byte, so that any character past ASCII is split. It writes its own start token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ["<s>", "</s>", *(f"w{index}" for index in range(END + 1, VOCAB))]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet + words)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def edit_json(path, *remove, **values):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in old.items() if key not in remove} | values))
