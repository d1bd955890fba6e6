"""`Prompt`: a request's input, with its images and its scheduling options."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mirjax.types.checks import Checks
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.fields import NamedFields
from mirjax.types.values import is_integer, plain


@dataclasses.dataclass(frozen=True)
class Prompt(NamedFields):
    """A prompt with options. Give either `text` or `token_ids`.

    Attributes:
        text: The prompt as text. The tokenizer adds its start token, if it has one.
        token_ids: The prompt as token ids, to which nothing is added.
        context_key: Names a conversation. Its requests run one at a time, in order, and its KV cache is
            evicted last.
        priority: Under the `priority` policy, a lower number runs sooner and is preempted later.
        timeout_s: The request ends with the finish reason `timeout` this many seconds after it was submitted.
        images: One for each placeholder, in order: a path, a file's bytes, a PIL image, an array, or a dict of
            `bytes` and `path` as `datasets` has it. One image needs no list.
    """

    FIELD = "prompt option"

    text: str | None = None
    token_ids: Sequence[int] | None = None
    context_key: str | None = None
    priority: int = 0
    timeout_s: float | None = None
    images: Any = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if (self.text is None) == (self.token_ids is None):
            raise InvalidArgumentError("a Prompt takes either text or token_ids; give exactly one")
        check = Checks(self)
        for name in ("text", "context_key"):
            check.store(name, plain(getattr(self, name)))
        check.require("text", isinstance(self.text, str | None), "a string")
        check.require("context_key", isinstance(self.context_key, str | None), "a string")
        check.integer("priority")
        check.number("timeout_s", 0, optional=True)
        images: Any = () if self.images is None else self.images
        if getattr(images, "ndim", None) == 1 and getattr(images.dtype, "kind", "") in ("O", "U"):
            images = plain(images)  # pandas gives a cell with several images as an array.
        check.store("images", tuple(images) if isinstance(images, list | tuple | Iterator) else (images,))
        if self.token_ids is not None:
            ids = plain(self.token_ids)
            is_list = isinstance(ids, Sequence) and not isinstance(ids, str | bytes)
            if not is_list or not (set(map(type, ids)) <= {int} or all(map(is_integer, ids))):
                raise InvalidArgumentError(
                    f"a prompt is a string, a flat list of integer token ids or a Prompt, not {ids!r:.80}"
                )
            check.store("token_ids", tuple(map(int, ids)))
