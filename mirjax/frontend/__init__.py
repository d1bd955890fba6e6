"""Text in and out: tokenizing, chat templates, incremental detokenizing and stop strings; and images in."""

from mirjax.frontend.detokenizer import Detokenizer
from mirjax.frontend.frontend import Frontend, Input
from mirjax.frontend.images import PLACEHOLDERS
from mirjax.frontend.prompts import Conversation, PromptLike, conversations_of, is_conversation, prompt_of, prompts_of

__all__ = [
    "PLACEHOLDERS",
    "Conversation",
    "Detokenizer",
    "Frontend",
    "Input",
    "PromptLike",
    "conversations_of",
    "is_conversation",
    "prompt_of",
    "prompts_of",
]
