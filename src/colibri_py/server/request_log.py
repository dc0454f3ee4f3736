"""One line for each request. It holds nothing that a client wrote."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPMethod

from starlette.applications import Starlette
from starlette.routing import Match, Route
from starlette.types import Message, Receive, Scope, Send

from colibri_py.generate.result import Stats

# Monitors and the page ask for these again and again, so only their failures get a line.
_POLLED = ("/health", "/metrics", "/ui/{name}")


class LogRequests:
    """ASGI middleware around the whole app, so that it sees refusals and crashes too."""

    def __init__(self, app: Starlette, write: Callable[[str], None]) -> None:
        self._app = app
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500

        async def note_and_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, note_and_send)
        finally:
            self._log(scope, status, time.monotonic() - started)

    def _log(self, scope: Scope, status: int, seconds: float) -> None:
        route = self._route_of(scope)
        if route in _POLLED and status == 200:
            return
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "(other)"
        words = [time.strftime("%Y-%m-%d %H:%M:%S"), method, route, str(status), f"{seconds:.2f}s"]
        words += describe_work(scope["state"].get("stats", ()))
        if outcome := scope["state"].get("outcome"):
            words.append(f"outcome={outcome}")
        with suppress(OSError):  # A closed stderr must not fail the request.
            self._write(" ".join(words))

    def _route_of(self, scope: Scope) -> str:
        """The pattern and not the path, which may hold a model's name or any other text."""
        for route in self._app.routes:
            if isinstance(route, Route) and route.matches(scope)[0] is not Match.NONE:
                return route.path_format
        return "(other)"


def describe_work(replies: Sequence[Stats]) -> list[str]:
    """Tokens add up over a request's replies. The speed is that of one reply, on average."""
    begun = [stats for stats in replies if stats.generated_tokens]
    if not begun:
        return []
    generated = sum(stats.generated_tokens for stats in begun)
    words = [
        f"prompt={sum(stats.prompt_tokens for stats in begun)}",
        f"cached={sum(stats.cached_tokens for stats in begun)}",
        f"generated={generated}",
    ]
    if drafted := sum(stats.drafted_tokens for stats in begun):
        words += [f"drafted={drafted}", f"accepted={sum(each.accepted_tokens for each in begun)}"]
    words.append(f"first_token={min(stats.ttft_s for stats in begun):.2f}s")
    if decode_s := sum(stats.decode_s for stats in begun):
        words.append(f"tok/s={(generated - len(begun)) / decode_s:.2f}")
    return words
