"""mirjax's exceptions, and the error codes of single requests.

Each message names the cause and the fix, so the command line prints it without a traceback.
"""

import enum


class MirjaxError(Exception):
    """The base of every error that mirjax raises on purpose."""


class InvalidArgumentError(MirjaxError, ValueError):
    """A parameter, a config field or a prompt's form is not valid."""


class CheckpointError(MirjaxError, ValueError):
    """A model is missing, damaged or of a kind that is not supported."""


class SnapshotError(MirjaxError, ValueError):
    """A snapshot or a recorded run cannot be written, is damaged, or does not match the model or the config."""


class OutOfMemoryError(MirjaxError, MemoryError):
    """The weights or the KV cache do not fit in the device's memory."""


class EngineClosedError(MirjaxError, RuntimeError):
    """The engine was used after `close`."""


class EngineAsleepError(MirjaxError, RuntimeError):
    """The engine was asked to run between `sleep` and `wake`."""


class PeerError(MirjaxError, RuntimeError):
    """Another process or engine cannot be reached, or does not agree with this one."""


class ErrorCode(enum.StrEnum):
    """Why one request did not finish. It is reported in that request's `Completion`, never raised."""

    INVALID_PROMPT = "invalid_prompt"
    INVALID_PARAMS = "invalid_params"
    TOO_LONG_FOR_MODEL = "too_long_for_model"
    TOO_LONG_FOR_STEP = "too_long_for_step"
    TOO_LARGE_FOR_POOL = "too_large_for_pool"
    QUEUE_FULL = "queue_full"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    NOT_FINITE = "not_finite"
    DEVICE_FAILURE = "device_failure"
    PEER_LOST = "peer_lost"
    INTERNAL = "internal"
