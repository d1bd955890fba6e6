"""transformers' `generate` as the judge of a checkpoint's generation config."""

import transformers

from support.judge import needs_torch


@needs_torch
def generated(folder, prompts, **arguments):
    """The new tokens after each prompt, under the folder's own settings and these."""
    import torch

    seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    if model.generation_config.stop_strings:
        arguments["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    outputs = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        (whole,) = model.generate(ids, attention_mask=torch.ones_like(ids), **arguments).tolist()
        outputs.append(whole[1 if seq2seq else len(prompt) :])
    return outputs


@needs_torch
def processed_logits(cases, logits):
    """Each row of logits after transformers' processors. A case has its settings, prompt, output and any source."""
    import torch

    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=0)
    model, rows = transformers.LlamaForCausalLM(config), []
    for (settings, prompt, output, source), row in zip(cases, logits, strict=True):
        generation = transformers.GenerationConfig(**settings)
        model._prepare_special_tokens(generation)
        processors = model._get_logits_processor(
            generation, len(prompt), torch.tensor([source or prompt]), device="cpu"
        )
        rows.append(processors(torch.tensor([prompt + output]), torch.tensor(row)[None])[0])
    return torch.stack(rows).numpy()


@needs_torch
def params_from_tensors():
    """`SamplingParams`' fields, given as torch's tensors."""
    import torch

    from mirjax import SamplingParams

    vector = torch.tensor([0.5, -2.0], dtype=torch.bfloat16, requires_grad=True)
    return SamplingParams(
        seed=torch.tensor(7),
        temperature=torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True),
        ignore_eos=torch.tensor(True),
        stop_token_ids=torch.tensor(3),
        logit_bias={torch.tensor(5): torch.tensor(9.0), torch.tensor(5): vector[0]},
        sequence_bias={torch.tensor([1, 2]): vector[1]},
        hidden_states=torch.tensor([0, 1]),
        processor_args=vector,
        steering={torch.tensor(0): vector * 2, "1": list(vector)},
    )
