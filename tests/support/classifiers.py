"""Tiny sequence classifiers, and transformers, peft and sentence-transformers as their judges."""

import copy
import warnings

import numpy as np
import transformers
from tokenizers import processors

from support.checkpoints import END, SIZES, START, byte_tokenizer, randomize
from support.encoder_checkpoints import make_bert_checkpoint
from support.judge import needs_torch

LABELS = {0: "bad", 1: "fair", 2: "good"}


@needs_torch
def make_reward_model(folder, family="Llama", *, seed=0, **settings):
    """As in many published ones, the end token that closes a chat is also the padding."""
    settings = copy.deepcopy(SIZES | {"pad_token_id": END, "id2label": LABELS} | settings)
    config = getattr(transformers, "GPT2LMHeadModel" if family == "GPT2" else f"{family}ForCausalLM").config_class(
        **settings
    )
    randomize(transformers.AutoModelForSequenceClassification.from_config(config), seed).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def make_reranker(folder, family="Bert", **settings):
    """Only BERT's tokenizer gives token types."""
    make_bert_checkpoint(folder, f"{family}ForSequenceClassification", tokenizer=False, id2label=LABELS, **settings)
    backend = byte_tokenizer().backend_tokenizer
    specials = [("<s>", START), ("</s>", END)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", specials)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "Bert" else [])]
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names).save_pretrained(folder)
    return folder


def _inputs(folder, prompt, max_length):
    if isinstance(prompt[0] if prompt else "", int):
        return {"input_ids": [prompt]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"truncation": max_length is not None, "max_length": max_length}
    if isinstance(prompt, str):
        return tokenizer([prompt], **options)
    if isinstance(prompt[0], str):
        return tokenizer([prompt[0]], [prompt[1]], **options)
    return tokenizer.apply_chat_template([prompt], return_dict=True, **options)


@needs_torch
def class_logits(folder, prompts, *, max_length=None, adapter=None, **options):
    """transformers' logits for each prompt alone: token ids, a text, a pair or messages."""
    import torch

    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(folder, dtype="float32", attn_implementation="eager", **options)
    if adapter is not None:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        inputs = (_inputs(folder, prompt, max_length) for prompt in prompts)
        rows = [model.eval()(**{name: torch.tensor(ids) for name, ids in given.items()}).logits[0] for given in inputs]
    return np.array([row.numpy() for row in rows])


@needs_torch
def make_classifier_adapter(folder, base, targets=("q_proj", "down_proj"), **options):
    """An adapter of peft's task SEQ_CLS, which saves a head with it."""
    import peft
    import torch

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, **options)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=3, target_modules=list(targets))
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return folder


@needs_torch
def rerank(name, pairs):
    import torch
    from sentence_transformers import CrossEncoder

    return CrossEncoder(name, device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
