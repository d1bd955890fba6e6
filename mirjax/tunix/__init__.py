"""A rollout engine for tunix. `docs/guides/tunix.md` is its manual. tunix is imported when `Rollout` is first used."""

from typing import Any

_NEEDS_TUNIX = (
    "mirjax.tunix.Rollout needs tunix; run `pip install google-tunix==0.1.7`, and then install mirjax again, since "
    "tunix downgrades safetensors. pip warns of that conflict, but both work; see docs/guides/tunix.md"
)


def __getattr__(name: str) -> Any:
    if name != "Rollout":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from mirjax.tunix.rollout import Rollout
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("tunix", "qwix"):
            raise
        raise ModuleNotFoundError(_NEEDS_TUNIX, name="tunix") from error
    return Rollout
