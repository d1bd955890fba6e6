"""Errors in the protocol's form, each with its HTTP status."""

import logging
from typing import Any

from mirjax.types.errors import CheckpointError, EngineClosedError, ErrorCode, InvalidArgumentError, MirjaxError

logger = logging.getLogger("mirjax")
# The status of a request that the engine ended. Any other code is the server's fault.
_STATUS = {
    ErrorCode.INVALID_PROMPT: 400,
    ErrorCode.INVALID_PARAMS: 400,
    ErrorCode.TOO_LONG_FOR_MODEL: 400,
    ErrorCode.TOO_LONG_FOR_STEP: 400,
    ErrorCode.TOO_LARGE_FOR_POOL: 400,
    ErrorCode.TIMED_OUT: 408,
    ErrorCode.NOT_FINITE: 422,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.CANCELLED: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_LONGEST_MESSAGE = 2000


class ApiError(Exception):
    """Ends a request with this status. `param` names the field that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = dict(_HEADERS.get(status, {}))

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        """The answer to any exception. One that mirjax did not raise on purpose is logged, and not shown."""
        if isinstance(error, BaseExceptionGroup):
            return ApiError.of(error.exceptions[0])
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidArgumentError | CheckpointError):
            return ApiError(400, str(error))
        if isinstance(error, EngineClosedError):
            return ApiError(503, "the engine is closed", code="engine_closed")
        if isinstance(error, MirjaxError):
            return ApiError(503, str(error))
        logger.error("a request raised an unexpected error", exc_info=error)
        return ApiError(500, "the server failed on this request; its log has the cause")

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {
            "error": {"message": str(self)[:_LONGEST_MESSAGE], "type": kind, "param": self.param, "code": self.code}
        }


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param)


def raise_failure(message: str | None, code: ErrorCode | None) -> None:
    """Raises the error of a completion, an embedding or a refused input, if it has one."""
    if code is not None:
        name = "context_length_exceeded" if code is ErrorCode.TOO_LONG_FOR_MODEL else code.value
        raise ApiError(_STATUS.get(code, 500), message or name, code=name)
