"""The server's settings. This imports nothing heavy, since `--help` shows the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, field

MEGABYTE = 10**6


@dataclass(frozen=True)
class ServerOptions:
    """The options of `colibri serve`, under the same names."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allow_no_key: bool = False
    allowed_hosts: Sequence[str] = ()
    model_id: str | None = None
    max_queue: int = 8
    max_body: int = 16  # MB
    keep_alive: float = 10.0  # seconds
    client_timeout: float = 20.0  # seconds

    @property
    def most_bytes(self) -> int:
        """What connections and bodies can take at their limits."""
        return (60 + 10 * self.max_body) * MEGABYTE
