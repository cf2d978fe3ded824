"""Addresses, and the JSON-lines connections between the nodes' launchers.

These are plain sockets because a TCPStore call can block far beyond its timeout on a dead peer.
"""

import ipaddress
import json
import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from fastload.errors import FastloadError, UsageError
from fastload.wording import option

DEFAULT_PORT = 29400
_LONGEST_MESSAGE = 1 << 20

Message = dict[str, Any]


class Address(NamedTuple):
    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.ip else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    def listen(self) -> socket.socket:
        return socket.create_server(self, family=self.family, backlog=1024)


def resolve(text: str) -> Address:
    """HOST, HOST:PORT or [IPv6]:PORT."""
    host, port = text, str(DEFAULT_PORT)
    if text.count(":") == 1 or "]:" in text:
        host, port = text.rsplit(":", 1)
    host = host.strip("[]")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"{option('addr')} must be HOST or HOST:PORT, with a port from 1 to 65535, not {text!r}.")
    try:
        found = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
    except (OSError, UnicodeError):
        raise FastloadError(
            f"The name {host!r} in {option('addr')} is unknown here. Give the first node's IP address."
        ) from None
    ip = ipaddress.ip_address(found[4][0])
    if ip.is_unspecified:
        raise UsageError(f"{option('addr', host)} names no node. Give the first node's own IP address.")
    if ip.is_loopback and host not in ("localhost", str(ip)):
        raise FastloadError(
            f"{host!r} means {ip} here, which other nodes cannot reach. Give {option('addr')} an IP address."
        )
    return Address(str(ip), int(port))


def interface_of(ip: str) -> str | None:
    """The network interface that has this local address."""
    wanted = "127.0.0.1" if ip.startswith("127.") else ip
    found = (name for name, entries in psutil.net_if_addrs().items() if wanted in (e.address for e in entries))
    return next(found, None)


def own_ip_towards(address: Address) -> str:
    """The address from which this host would call that one. Connecting a UDP socket sends nothing."""
    with socket.socket(address.family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def interface_towards(text: str | None) -> str | None:
    """The interface of the route to HOST:PORT, or None if unknown."""
    try:
        return interface_of(own_ip_towards(resolve(text or "")))
    except (OSError, FastloadError):
        return None


class Peer:
    """Never raises and never blocks for long: a broken connection only sets `closed`."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.connection, self.name = connection, name
        self.closed = False
        self._received = b""
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, kind: str, **content: Any) -> None:
        with suppress(OSError):  # `receive` notices a broken connection, after it has read the peer's last messages.
            self.connection.settimeout(2)
            self.connection.sendall(json.dumps({"fastload": kind, **content}).encode() + b"\n")

    def receive(self) -> list[Message]:
        try:
            self.connection.setblocking(False)
            data = self.connection.recv(1 << 16)
            *lines, self._received = (self._received + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
            if (
                data
                and len(self._received) < _LONGEST_MESSAGE
                and all(type(m) is dict and "fastload" in m for m in messages)
            ):
                return messages
        except BlockingIOError:
            return []
        except (OSError, ValueError, RecursionError):
            pass
        self.closed = True
        return []

    def close(self) -> None:
        self.receive()  # Closing with unread data resets the connection, which may drop what was just sent.
        self.closed = True
        self.connection.close()


def wait_for_any(connections: Iterable[socket.socket | Peer], timeout_s: float) -> bool:
    """Whether one can be read within that time. Unlike `select`, this works with any number of open files."""
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    return bool(poll.poll(max(1000 * timeout_s, 0)))
