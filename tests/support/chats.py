"""A tiny model that can speak in the chat formats of several families, under their published chat templates."""

import importlib.metadata
import json

import pytest

from support.checkpoints import END, byte_tokenizer, edit_json, make_checkpoint

# By the name of its template in trl, each family's token that ends a turn with a call.
FAMILIES = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma4": "<|tool_response>",
    "gptoss": "<|call|>",
}
ENDS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>"]
# As in the published tokenizers, Qwen's tags are added tokens that are not special.
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = [
    *ENDS,
    *("<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"),
    *("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
]
# A context that holds the templates' long instructions, at a token for each byte.
ROOMY = {"page_size": 16, "num_pages": 512, "max_model_len": 4096}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "enum": ["Oslo", "São Paulo"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
TOOLS = [WEATHER, CLOCK]
QUESTION = [{"role": "user", "content": "Rain?"}]


def published_template(name):
    try:
        trl = importlib.metadata.distribution("trl")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the published chat templates come with trl; pip install --no-deps trl")
    return trl.locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def make_chat_checkpoint(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(PLAIN)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    make_checkpoint(folder, tokenizer=False, vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[END, *tokenizer.convert_tokens_to_ids(ENDS)])
    return folder


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def saying(tokenizer, messages, text, **template_options):
    """Sampling parameters under which a model with any weights replies with this text."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **template_options)
    before, reply = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, text))
    tokens = before[-8:] + reply
    biases = [[tokens[max(stop - 24, 0) : stop], 1000.0] for stop in range(9, len(tokens) + 1)]
    return {"sequence_bias": biases, "temperature": 0, "max_tokens": len(reply)}


def summed(pieces):
    """The message that a sample's deltas add up to."""
    message = {"role": "assistant", "content": ""}
    for piece in pieces:
        for key, more in piece.delta.items():
            message[key] = message[key] + more if key in message else more
    return message


def calls_of(message):
    """The calls of a message from the openai client, in the form that `LLM.chat` gives."""
    return [call(made.function.name, **json.loads(made.function.arguments)) for made in message.tool_calls or ()]
