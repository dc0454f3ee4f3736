"""Where the server listens, and whether it may."""

import ipaddress
import socket

from colibri_py.errors import InputError
from colibri_py.server.options import ServerOptions


def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = parse_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def check_exposure(options: ServerOptions) -> None:
    if not (is_loopback(options.host) or options.api_keys or options.allow_no_key):
        raise InputError(
            f"other machines could use the model at {options.host!r}: "
            "set --api-key, or pass --allow-no-key if that is what you want"
        )


def bind(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so that nobody hangs on it while the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit this. Without it, a token can wait for the last one's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
