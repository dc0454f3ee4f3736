"""Failures, and their shape in each API."""

import json
import logging
from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response

from colibri_py.errors import ColibriError, ContextError, InputError
from colibri_py.server.paths import PathHider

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
_HEADERS_OF_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_CLIENT_LEFT = 499  # nginx's status for it. Only the metrics see it.
_MOST_CHARACTERS = 2000  # A message may quote a value as large as the body.


class ApiError(Exception):
    """What a client is told when it gets no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self._type = _TYPE_OF_STATUS.get(status, "invalid_request_error")

    @property
    def is_cancellation(self) -> bool:
        """Whether the client left or the server is stopping, so that nothing went wrong."""
        return self.status in (_CLIENT_LEFT, 503)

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


class _ContextFull(ApiError):
    """In each API's own words, by which agents know to shorten the conversation."""

    def __init__(self, error: ContextError, paths: PathHider) -> None:
        super().__init__(400, paths.hide(str(error)))
        self._tokens, self._context, self._is_exact = error.tokens, error.context, error.is_exact
        self._reason = f" ({paths.hide(error.reason)})" if error.reason else ""

    def for_openai(self) -> dict[str, Any]:
        count = self._tokens if self._is_exact else f"at least {self._tokens}"
        message = (
            f"This model's maximum context length is {self._context} tokens. However, your "
            f"messages resulted in {count} tokens, which leaves no room for a reply{self._reason}."
        )
        fields = {"message": message, "code": "context_length_exceeded"}
        return {"error": super().for_openai()["error"] | fields}

    def for_anthropic(self) -> dict[str, Any]:
        # Clients subtract the two numbers, so a prompt that fills the context is one too long.
        most = min(self._context, self._tokens - 1)
        message = f"prompt is too long: {self._tokens} tokens > {most} maximum"
        if not self._is_exact:
            message += " (it has at least that many: the rest was not counted)"
        return {"type": "error", "error": {"type": self._type, "message": message + self._reason}}


def client_left() -> ApiError:
    return ApiError(_CLIENT_LEFT, "the client left")


def as_api_error(error: Exception, paths: PathHider) -> ApiError:
    """Blame the client or the server. What the client is not told is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return _ContextFull(error, paths)
    if not isinstance(error, ColibriError):
        logger.error("A request failed", exc_info=error)
        return ApiError(500, f"the server failed with {type(error).__name__}: see its log")
    message = str(error)
    told = paths.hide(message)
    if not isinstance(error, InputError):
        logger.error("A request failed: %s", message)
        return ApiError(500, _shortened(told))
    if told != message:
        logger.warning("A request was refused: %s", _shortened(message))
    return ApiError(400, _shortened(told))


def _shortened(message: str) -> str:
    half = _MOST_CHARACTERS // 2
    return message if len(message) <= _MOST_CHARACTERS else f"{message[:half]}...{message[-half:]}"


def _is_anthropic(request: HTTPConnection) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1/messages") or "anthropic-version" in request.headers
