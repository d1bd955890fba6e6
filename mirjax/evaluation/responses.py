"""Keeps the harness's cache of responses true. Its keys hold a request's text, and nothing of the model."""

import logging
from collections.abc import MutableMapping
from typing import Any

from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")
_KEY, _VERSION = "mirjax", 1


def claim(responses: MutableMapping[str, Any], maker: tuple[Any, ...]) -> None:
    """Drops the responses unless this `maker` gave them. Those of another kind of model are not ours to drop."""
    stamp, found = (_VERSION, *maker), responses.get(_KEY)
    if found == stamp:
        return
    if found is not None:
        logger.warning("the cached responses came from other weights or settings, so they were dropped")
        responses.clear()
    elif len(responses):
        raise InvalidArgumentError("use_cache has responses that mirjax did not give; name another file")
    responses[_KEY] = stamp
