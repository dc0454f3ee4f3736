"""Several hosts on this machine, each in a network namespace, with a switch between them.

It needs root and iproute2. The switch is a process, since not every kernel has `netem`.
"""

import ctypes
import fcntl
import heapq
import os
import select
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SUBNET = "10.77.0"
_LARGEST_PACKET = 65_000  # as a network card takes them, which then cuts them up itself
_DESTINATION_BYTE = 19  # of an IPv4 header: the last of that address
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_CLONE_NEWNET = 0x40000000


@contextmanager
def lan(machines: int, bytes_s: float, delay_s: float) -> Iterator[list[str]]:
    """Gives the hosts' addresses. Meanwhile this thread, and those it starts, are on the first."""
    hosts = [f"{_SUBNET}.{number}" for number in range(1, machines + 1)]
    with ExitStack() as stack:
        ports = [stack.enter_context(_host(host)) for host in hosts]
        command = [sys.executable, __file__, *map(str, (bytes_s, delay_s, *ports))]
        switch = stack.enter_context(subprocess.Popen(command, pass_fds=ports))
        stack.callback(switch.kill)
        with _inside(hosts[0]):
            yield hosts


def command_on(host: str, command: list[str]) -> list[str]:
    return ["ip", "netns", "exec", _namespace(host), *command]


def _namespace(host: str) -> str:
    return f"colibri-{os.getpid()}-{host}"


@contextmanager
def _host(host: str) -> Iterator[int]:
    """Gives the descriptor through which its packets leave and arrive."""
    subprocess.run(["ip", "netns", "add", _namespace(host)], check=True)
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["ip", "netns", "delete", _namespace(host)], check=True)
        with _inside(host):
            port = stack.enter_context(Path("/dev/net/tun").open("r+b", buffering=0))
            fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH22x", b"lan", _IFF_TUN_NO_PI))
            subprocess.run(["ip", "address", "add", f"{host}/24", "dev", "lan"], check=True)
            for device in "lan", "lo":
                link = ["ip", "link", "set", device, "mtu", str(_LARGEST_PACKET), "up"]
                subprocess.run(link, check=True)
        yield port.fileno()


@contextmanager
def _inside(host: str) -> Iterator[None]:
    def enter(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

    own, named = Path("/proc/thread-self/ns/net"), Path("/run/netns", _namespace(host))
    with own.open() as home, named.open() as there:
        enter(there.fileno())
        try:
            yield
        finally:
            enter(home.fileno())


def _switch(bytes_s: float, delay_s: float, ports: list[int]) -> None:
    """Each port delivers one packet after another, at the link's speed."""
    by_number = dict(enumerate(ports, 1))
    free_at = dict.fromkeys(ports, 0.0)
    queue: list[tuple[float, int, bytes]] = []
    while True:
        patience_s = max(0, queue[0][0] - time.monotonic()) if queue else None
        for source in select.select(ports, [], [], patience_s)[0]:
            packet = os.read(source, _LARGEST_PACKET)
            if packet[0] >> 4 == 4 and (port := by_number.get(packet[_DESTINATION_BYTE])):
                free_at[port] = max(free_at[port], time.monotonic()) + len(packet) / bytes_s
                heapq.heappush(queue, (free_at[port] + delay_s, port, packet))
        while queue and queue[0][0] <= time.monotonic():
            os.write(*heapq.heappop(queue)[1:])


if __name__ == "__main__":
    _switch(float(sys.argv[1]), float(sys.argv[2]), [int(port) for port in sys.argv[3:]])
