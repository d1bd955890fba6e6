"""Tiny checkpoints, made by transformers. Every parameter is random, at a scale where a wrong mask shows."""

import json

import transformers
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


@needs_torch
def make_checkpoint(folder, family="Llama", *, seed=0, dtype="float32", shard="1GB", tokenizer=True, **settings):
    import torch

    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            scale = 1.5 * parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.3
            parameter.copy_(noise * scale + ("norm" in name))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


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
