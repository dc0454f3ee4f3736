"""Clients that behave badly, as plain sockets to a test's own server."""

import json
import select
import socket
from contextlib import ExitStack, suppress

from tests.cli.command import TIMEOUT_S


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def whole_request(path, fields):
    body = json.dumps(fields).encode()
    return head(path, len(body)) + body


def is_answered(client):
    """Whether the server has said something, or has hung up."""
    poll = select.poll()
    poll.register(client, select.POLLIN)
    return bool(poll.poll(0))


def all_that_comes(client):
    """Up to the server's hanging up."""
    received = b""
    with suppress(ConnectionResetError):
        while chunk := client.recv(1 << 16):
            received += chunk
    return received


class Clients(ExitStack):
    def __init__(self, server):
        super().__init__()
        self._address = "127.0.0.1", server.http.base_url.port

    def send(self, data):
        """A new connection that has sent this much."""
        client = self.enter_context(socket.create_connection(self._address, TIMEOUT_S))
        with suppress(ConnectionError):
            client.sendall(data)
        return client
