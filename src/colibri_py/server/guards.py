"""Who may ask: the checks of Host, Origin and key that come before any route."""

import hashlib
import hmac
import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from colibri_py.server.errors import ApiError
from colibri_py.server.listening import is_loopback, parse_address
from colibri_py.server.options import ServerOptions
from colibri_py.server.page import is_page

_PATHS_WITHOUT_KEY = ("/", "/health")
_OWNER = "colibri.owner"  # in a request's scope


def owners_of_keys(keys: Sequence[str]) -> dict[bytes, str]:
    """The owner for each key's digest. A lone key's is "", as on a server that has no key."""
    digests = {_digest(key.encode()) for key in keys}
    return {digest: digest.hex() if len(digests) > 1 else "" for digest in digests}


def owner_of(scope: Scope) -> str:
    """Whose request this is, once the guards have passed it."""
    return str(scope.get(_OWNER, ""))


def allow_browsers(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """ASGI middleware around the guards, since a preflight has no key and a 401 must be read."""
    return CORSMiddleware(
        app,
        allow_origins=_allowed_origins(options),
        allow_methods=("GET", "HEAD", "POST"),
        allow_headers=("*",),  # Each SDK sends some of its own.
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )


class Guards:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._is_exposed = not is_loopback(options.host)
        names = (options.host, *options.allowed_hosts)
        self._names = {_host_name(f"//{name}") for name in names} - {""}
        # A page on another port of this machine is another site, unless its name was given.
        self._sites = {_host_name(f"//{name}") for name in options.allowed_hosts} - {""}
        self._origins = _allowed_origins(options)
        self._owners = owners_of_keys(options.api_keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        try:
            self._check_host(request.headers.get("host", ""))
            if not self._owners:
                self._check_origin(request.headers.get("origin"), request.headers.get("host"))
            elif scope["path"] not in _PATHS_WITHOUT_KEY and not is_page(scope["path"]):
                scope[_OWNER] = _authenticate(request.headers, self._owners)
        except ApiError as error:
            await error.response(request)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """A web page can point its own name at this machine, but cannot do so with an address."""
        name = _host_name(f"//{host}")
        if not self._is_known(name) and not (self._is_exposed and parse_address(name)):
            raise ApiError(403, f"the Host {host!r} is not allowed: see --allowed-host")

    def _check_origin(self, origin: str | None, host: str | None) -> None:
        """Any web page can post to a server that has no key, and so keep the model busy."""
        if origin is None or origin == f"http://{host}":  # The latter is the page at /ui.
            return
        if self._origins.isdisjoint((origin, "*")) and _host_name(origin) not in self._sites:
            raise ApiError(403, f"the Origin {origin!r} is not allowed: see --allow-origin")

    def _is_known(self, name: str) -> bool:
        return is_loopback(name) or name in self._names


def _allowed_origins(options: ServerOptions) -> set[str]:
    """As browsers spell them: in lower case, with no last slash and no default port."""
    origins = (origin.lower().removesuffix("/") for origin in options.allowed_origins)
    return {re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", origin) for origin in origins}


def _authenticate(headers: Headers, owners: Mapping[bytes, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for key in token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
        # Digests have one length, so the time tells nothing about the key's either.
        offered = _digest(key.encode("latin-1"))
        for digest, owner in owners.items():
            if hmac.compare_digest(offered, digest):
                return owner
    raise ApiError(401, "the API key is missing or wrong")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
