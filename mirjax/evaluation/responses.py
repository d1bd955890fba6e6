"""Keeps the harness's response cache valid. Its keys hold only a request's text, and nothing about the model."""

import logging
from collections.abc import MutableMapping
from typing import Any

from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")
_KEY, _VERSION = "mirjax", 1


def claim(responses: MutableMapping[str, Any], maker: tuple[Any, ...]) -> None:
    """Stamps the cache with `maker`, and clears it if it has another stamp.

    It raises if another kind of model filled it.
    """
    stamp, found = (_VERSION, *maker), responses.get(_KEY)
    if found == stamp:
        return
    if found is not None:
        logger.warning("the cached responses came from other weights or settings, so they were dropped")
        responses.clear()
    elif len(responses):
        raise InvalidArgumentError("use_cache has responses that mirjax did not give; name another file")
    responses[_KEY] = stamp
