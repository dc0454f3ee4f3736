"""Failures, and their shape in each API."""

import json
import logging
from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response

from colibri_py.errors import ColibriError, InputError

logger = logging.getLogger(__name__)

_TYPE_OF_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS_OF_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """What a client is told when it gets no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self._type = _TYPE_OF_STATUS.get(status, "invalid_request_error")

    def for_openai(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self._type, "param": None, "code": None}}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self._type, "message": str(self)}}

    def response(self, request: HTTPConnection) -> Response:
        body = self.for_anthropic() if _is_anthropic(request) else self.for_openai()
        # Escaped to ASCII, since a message may quote a lone surrogate.
        content = json.dumps(body)
        headers = _HEADERS_OF_STATUS.get(self.status)
        return Response(content, self.status, headers, media_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    """Blame the client or the server. The server's own failures are logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, ColibriError):
        logger.error("A request failed: %s", error)
        return ApiError(500, str(error))
    logger.error("A request failed", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}: see its log")


def _is_anthropic(request: HTTPConnection) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1/messages") or "anthropic-version" in request.headers
