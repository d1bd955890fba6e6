"""A task's `generation_kwargs`, read as transformers reads them."""

import random
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from mirjax.llm import LLM
from mirjax.types.errors import CheckpointError, InvalidArgumentError
from mirjax.types.params import SamplingParams

# transformers' default top-k, for when neither the task nor the checkpoint sets one.
_TOP_K = 50
_RENAMED = {"min_new_tokens": "min_tokens"}
_ONE_ANSWER = ("num_beams", "num_return_sequences", "n")


class Generation(NamedTuple):
    prompt: list[int]
    params: SamplingParams


def read_generation(
    llm: LLM, prompt: list[int], kwargs: dict[str, Any], context: int, *, causal: bool, lora: str | None
) -> Generation:
    """Builds a request from a task's kwargs.

    The prompt is truncated from the left, so that the output fits in `context`.
    """
    given = normalize_gen_kwargs(kwargs)
    until, max_tokens, do_sample = given.pop("until"), given.pop("max_gen_toks"), given.pop("do_sample")
    if given.get("lora") is not None:
        raise InvalidArgumentError(
            "a task cannot pick an adapter, as its scores would not name it; use the model's lora"
        )
    room = context - max_tokens if causal else context
    if room < 1:
        raise InvalidArgumentError(
            f"max_gen_toks is {max_tokens}, which leaves no room for a prompt in {context} tokens; lower it"
        )
    prompt = prompt[-room:]
    if (length := given.pop("max_length", None)) is not None:
        max_tokens = length - (len(prompt) if causal else 1)
    overrides = {"num_beams": 1} if given.get("num_beams") == 1 else {}
    for name in _ONE_ANSWER:
        if (count := given.pop(name, 1)) != 1:
            raise InvalidArgumentError(f"{name} is {count}, but each request gets one sample; use the task's repeats")
    temperature = float(given.pop("temperature", 0))
    if do_sample and not temperature:
        raise InvalidArgumentError("do_sample needs a temperature above 0; give one, or set do_sample to false")

    # Whether the checkpoint's other settings apply, and so must be supported, depends on how the task decodes.
    generation = llm._frontend.generation
    try:
        checkpoint = generation.default_params(do_sample=do_sample, temperature=temperature, **overrides)
    except CheckpointError as error:
        cause = str(error).partition("; ")[0]
        raise CheckpointError(f"{cause}; take it out of a copy of the file, or for beams set num_beams=1") from error
    top_k = checkpoint.top_k or generation.values.get("top_k", _TOP_K)
    fields = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k if do_sample else 0,
        "top_p": checkpoint.top_p,
        "min_p": checkpoint.min_p,
        "repetition_penalty": checkpoint.repetition_penalty,
        # The harness seeds `random`. A seed from the engine would change the samples that a trainer gets next.
        "seed": random.getrandbits(64) ^ (llm.config.seed or 0) if do_sample else 0,
        "stop": [stop for stop in until if stop],
        "skip_special_tokens": False,  # A special token may be a stop string.
        "lora": lora,
    }
    fields |= {_RENAMED.get(name, name): value for name, value in given.items() if value is not None}
    return Generation(prompt, SamplingParams(**fields))


def answer_of(tokenizer: Any, tokens: list[int], params: SamplingParams, think_end: str | int | None) -> str:
    """The text after any thinking, and before any stop string."""
    if isinstance(think_end, int):
        start = max((index + 1 for index, token in enumerate(tokens) if token == think_end), default=0)
        text, think_end = tokenizer.decode(tokens[start:], skip_special_tokens=True).lstrip(), None
    else:
        text = tokenizer.decode(tokens, skip_special_tokens=True)
    return postprocess_generated_text(text, [*params.stop, tokenizer.eos_token or ""], think_end)
