"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.retry_after = status, param, code, retry_after

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, body: dict[str, Any]) -> JSONResponse:
        return JSONResponse(
            body,
            self.status,
            {"retry-after": str(self.retry_after)} if self.status in (429, 503) else None,
        )


class Overflow(ApiError):
    """Gateways and agents know it by its first words, and then shorten their history."""

    def __init__(self, context: int, cause: str, *, tokens: int = 0, param: str | None = None) -> None:
        message = f"This model's maximum context length is {context} tokens. However, {cause}"
        super().__init__(400, message, param=param, code="context_length_exceeded")
        self.context, self.tokens = context, tokens
        self.interrupts = False  # its client compacts only on an answer that is cut short


def internal_error() -> ApiError:
    return ApiError(500, "an internal error occurred; the router's log has the details")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
