"""Who may ask: the checks of Host, Origin and key that come before any route."""

import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from colibri_py.server.errors import ApiError
from colibri_py.server.listening import is_loopback, parse_address
from colibri_py.server.options import ServerOptions

_PATHS_WITHOUT_KEY = ("/", "/health")


class Guards:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._is_exposed = not is_loopback(options.host)
        names = (options.host, *options.allowed_hosts)
        self._names = {_host_name(f"//{name}") for name in names} - {""}
        self._key_digest = _digest(options.api_key.encode()) if options.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        try:
            self._check_host(request.headers.get("host", ""))
            if self._key_digest is None:
                self._check_origin(request.headers.get("origin"))
            elif scope["path"] not in _PATHS_WITHOUT_KEY:
                _check_key(request.headers, self._key_digest)
        except ApiError as error:
            await error.response(request)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """A web page can point its own name at this machine, but cannot do so with an address."""
        name = _host_name(f"//{host}")
        if not self._is_known(name) and not (self._is_exposed and parse_address(name)):
            raise ApiError(403, f"the Host {host!r} is not allowed: see --allowed-host")

    def _check_origin(self, origin: str | None) -> None:
        """Any web page can post to a server that has no key, and so keep the model busy."""
        if origin is not None and not self._is_known(_host_name(origin)):
            raise ApiError(403, f"the Origin {origin!r} needs --api-key or --allowed-host")

    def _is_known(self, name: str) -> bool:
        return is_loopback(name) or name in self._names


def _check_key(headers: Headers, expected: bytes) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else "")
    # Digests have one length, so the time tells nothing about the key's either.
    matches = [hmac.compare_digest(_digest(key.encode("latin-1")), expected) for key in offered]
    if not any(matches):
        raise ApiError(401, "the API key is missing or wrong")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
