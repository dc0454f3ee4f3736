"""The server's settings. This imports nothing heavy, since `--help` shows the defaults."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from colibri_py.options import NOT_EMPTY, PARALLEL, Rule, check_options, option

MEGABYTE = 10**6

# An empty key is likely an unset shell variable, and must not turn the check off.
_KEY = Rule(
    "printable ASCII, not empty, with no outer spaces",
    lambda key: NOT_EMPTY.holds(key) and key.isascii() and key.isprintable() and key == key.strip(),
)
_ORIGIN = Rule(
    "a scheme and a host with no path, such as http://localhost:3000, or *",
    lambda text: bool(re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", text, re.ASCII)),
)


@dataclass(frozen=True)
class ServerOptions:
    """The options of `colibri serve`."""

    host: str = option("127.0.0.1", metavar="ADDRESS", help="The address to listen on.")
    port: int = option(8000, le=65535, help="0 takes a free one.")
    api_keys: Sequence[str] = option(
        (),
        rule=_KEY,
        secret=True,
        flags="--api-key",
        metavar="KEY",
        variable="COLI_API_KEY",
        help="A key that clients must send. Give each user their own, to keep them apart.",
    )
    allow_no_key: bool = option(False, help="Serve other machines without a key.")
    allowed_hosts: Sequence[str] = option(
        (),
        flags="--allowed-host",
        metavar="NAME",
        help="Another name that clients reach this server by.",
    )
    allowed_origins: Sequence[str] = option(
        (),
        rule=_ORIGIN,
        flags="--allow-origin",
        metavar="ORIGIN",
        help="A site or an extension that may call this server from a browser.",
    )
    model_id: str | None = option(
        None, rule=NOT_EMPTY, metavar="NAME", help="The model's name in replies."
    )
    parallel: int = option(PARALLEL, ge=1, help="The most requests that decode together.")
    max_queue: int = option(32, help="The most requests that may wait.")
    max_body: int = option(16, ge=1, metavar="MB", help="The largest request.")
    keep_alive: float = option(
        10.0, ge=0.01, metavar="SECONDS", help="The longest silence in a stream."
    )
    client_timeout: float = option(
        20.0,
        ge=0.01,
        metavar="SECONDS",
        help="The longest wait for a client to send its request, or to read on.",
    )

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def most_bytes(self) -> int:
        """What connections and bodies can take at their limits."""
        return (60 + 10 * self.max_body) * MEGABYTE
