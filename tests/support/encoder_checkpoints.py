"""Tiny BERT and T5 checkpoints with every parameter random, and transformers as their judge."""

import functools
from pathlib import Path

import numpy as np
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import processors

from support.checkpoints import END, START, VOCAB, byte_tokenizer
from support.judge import needs_torch

BERT_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "layer_norm_eps": 1e-2,
}
T5_SIZES = {
    "vocab_size": VOCAB,
    "d_model": 48,
    "d_kv": 8,
    "d_ff": 80,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "layer_norm_epsilon": 1e-2,
    "decoder_start_token_id": START,
    "eos_token_id": END,
}


@needs_torch
def make_bert_checkpoint(folder, architecture="BertModel", *, seed=0, tokenizer=True, **settings):
    """Its tokenizer writes a start and an end token around the bytes."""
    build = getattr(transformers, architecture)
    _randomised(build(build.config_class(**BERT_SIZES | settings)), seed).save_pretrained(folder)
    if tokenizer:
        _tokenizer("<s> $A </s>").save_pretrained(folder)
    return folder


@needs_torch
def make_t5_checkpoint(folder, *, gated=False, seed=0, tokenizer=True, **settings):
    """Like T5, or if `gated` like Flan-T5, whose head is its own and not scaled. Its tokenizer adds an end token."""
    import torch

    flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if gated else {}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**T5_SIZES | flan | settings))
    if gated:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
        model.config.tie_word_embeddings = False
    _randomised(model, seed).save_pretrained(folder)
    if tokenizer:
        _tokenizer("$A </s>").save_pretrained(folder)
    return folder


def _randomised(model, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            scale = 1.5 * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
            # T5 leaves it to its weights to scale the scores and the embeddings.
            scale *= 0.3 if name.endswith(".q.weight") else 5 if name == "shared.weight" else 1
            offset = parameter.ndim == 1 and name.endswith(".weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale + offset)
    return model


def _tokenizer(template):
    tokenizer = byte_tokenizer()
    specials = [("<s>", START), ("</s>", END)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    tokenizer.chat_template = None
    return tokenizer


@functools.lru_cache(maxsize=3)
def _reference(kind, model):
    return getattr(transformers, kind).from_pretrained(model, dtype="float32", attn_implementation="eager").eval()


@needs_torch
def encoder_hidden(model, tokens):
    """A BERT's last hidden state for one text."""
    import torch

    with torch.no_grad():
        return _reference("AutoModel", model)(torch.tensor([list(tokens)])).last_hidden_state[0].numpy()


@needs_torch
def seq2seq_logprobs(model, source, output):
    """The distribution from which each token of the output was to be picked."""
    import torch

    judge = _reference("AutoModelForSeq2SeqLM", model)
    inputs = torch.tensor([[judge.config.decoder_start_token_id, *output[:-1]]])
    with torch.no_grad():
        return judge(torch.tensor([list(source)]), decoder_input_ids=inputs).logits[0].log_softmax(-1).numpy()


@needs_torch
def assert_same_answer_seq2seq(model, completions, *, greedy=True):
    """Each log-probability is within the tolerance, and a greedy token is the likeliest but for a tie within it."""
    tolerance = 1e-4 if Path(model).is_dir() else 1e-3
    assert completions
    for completion in completions:
        assert completion.error is None
        expected = seq2seq_logprobs(model, completion.prompt_token_ids, completion.token_ids)
        picked = expected[np.arange(len(expected)), completion.token_ids]
        np.testing.assert_allclose(completion.logprobs, picked, atol=tolerance, rtol=0)
        if greedy:
            assert (expected.max(-1) - picked).max() <= tolerance


@needs_torch
def t5_buckets(sizes, causal):
    """For each `(buckets, max_distance)`, the bucket of every distance up to twice that far, both ways."""
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    bucket = T5Attention._relative_position_bucket
    return [bucket(torch.arange(-2 * reach, 2 * reach + 1), not causal, count, reach).numpy() for count, reach in sizes]


def load_family(family, build, folder, *, dtype="float32", scan_layers=True):
    """A model with no engine. `family` is the module with its `read` and `stored_name`."""
    import jax

    from mirjax.checkpoints import Source, Tensors, load_weights
    from mirjax.models import Settings
    from mirjax.runtime import Placement

    source = Source.find(folder)
    config = family.read(Settings(source.read_json("config.json")))
    model, tensors = build(config, jax.numpy.dtype(dtype), scan_layers=scan_layers), Tensors(source, family.stored_name)
    load_weights(model, tensors, Placement.default().sharding.mesh, progress=False)
    return model


def rename_tensors(folder, rename):
    """Stores each tensor under all the names that `rename` gives it."""
    tensors = load_file(folder / "model.safetensors")
    renamed = {new: tensor for name, tensor in tensors.items() for new in rename(name)}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def packed(texts, rows):
    """`(tokens, positions, starts, lens)`, with a row of padding before each text and an empty segment last."""
    lens = np.array([*map(len, texts), 0], np.int32)
    starts = (np.cumsum(lens + 1) - lens).astype(np.int32)
    tokens, positions = np.zeros((2, rows), np.int32)
    for text, start in zip(texts, starts, strict=False):
        tokens[start : start + len(text)], positions[start : start + len(text)] = text, range(len(text))
    return tokens, positions, starts, lens
