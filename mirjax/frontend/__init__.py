"""Input and output processing: tokenizing, chat templates, images, incremental detokenizing and stop strings."""

from mirjax.frontend.detokenizer import Detokenizer
from mirjax.frontend.frontend import Frontend
from mirjax.frontend.images import PLACEHOLDERS
from mirjax.frontend.inputs import Input
from mirjax.frontend.prompts import (
    Conversation,
    PromptLike,
    classified_of,
    conversations_of,
    is_conversation,
    pairs_of,
    prompt_of,
    prompts_of,
)
from mirjax.frontend.readings import read_embedding, read_score
from mirjax.frontend.sentence_files import read_pooling

__all__ = [
    "PLACEHOLDERS",
    "Conversation",
    "Detokenizer",
    "Frontend",
    "Input",
    "PromptLike",
    "classified_of",
    "conversations_of",
    "is_conversation",
    "pairs_of",
    "prompt_of",
    "prompts_of",
    "read_embedding",
    "read_pooling",
    "read_score",
]
