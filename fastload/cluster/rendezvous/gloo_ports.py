"""Keeping strangers out of gloo's groups.

Each group listens on a port of its own, and takes any caller at its word. The socket cannot be reached before the group
is connected. So the connections are checked then, before any carries data, and the port is closed to other hosts.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from fastload.cluster.rendezvous import firewall
from fastload.cluster.rendezvous.store import HOSTS_KEY
from fastload.terminal import warn

_job = SimpleNamespace(store=None, rounds=0)


@contextmanager
def trusting(store: dist.Store | None) -> Iterator[None]:
    """Names the job's store. Only one that is closed to strangers can say who belongs to the job."""
    _job.store, _job.rounds = store if store is not None and store.check([HOSTS_KEY]) else None, 0
    try:
        yield
    finally:
        _job.store = None


@contextmanager
def closed_to_strangers() -> Iterator[None]:
    """Covers the groups that are made inside. All ranks must enter this together."""
    if _job.store is None:
        yield
        return
    earlier = set(_open_sockets().values())
    yield
    with ExitStack() as cleanup:
        new = [cleanup.enter_context(each) for each in _tcp_sockets_besides(earlier)]
        hosts = _hosts_of_job({each.getsockname()[0] for each in new})
        listeners = [each for each in new if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
        ports = {listener.getsockname() for listener in listeners}
        for connection in new:
            with suppress(OSError):  # A listener has no peer, and neither has a connection that has ended.
                if connection.getsockname() in ports and (ip := connection.getpeername()[0]) not in hosts:
                    warn(f"Cut a connection from {ip}, which is no node of this job, to one of gloo's ports.")
                    connection.shutdown(socket.SHUT_RDWR)
        for listener in listeners:
            firewall.admit_only(listener, hosts)


def _hosts_of_job(own: set[str]) -> set[str]:
    """The addresses that node 0 has seen, and those that the ranks use. A node may have several networks."""
    _job.rounds += 1
    store, key = _job.store, f"fastload/gloo ports/{_job.rounds}"
    store.append(f"{key}/addresses", "".join(f"{ip} " for ip in own) or " ")
    if store.add(f"{key}/arrived", 1) == dist.get_world_size():
        everyone = {*json.loads(store.get(HOSTS_KEY)), *store.get(f"{key}/addresses").decode().split()}
        store.set(f"{key}/all", json.dumps(list(everyone)))
    return set(json.loads(store.get(f"{key}/all")))


def _open_sockets() -> dict[int, str]:
    """Gives the kernel's name of each socket of this process, by its descriptor."""
    names = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            names[int(link.name)] = str(link.readlink())
    return {descriptor: name for descriptor, name in names.items() if name.startswith("socket:")}


def _tcp_sockets_besides(earlier: set[str]) -> Iterator[socket.socket]:
    """Each has a descriptor of its own, which the caller closes."""
    for descriptor, name in _open_sockets().items():
        if name in earlier:
            continue
        try:
            # With this flag, Python leaves the socket's mode as it is, whatever its default timeout.
            found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(descriptor))
        except OSError:  # Another thread has closed it meanwhile.
            continue
        if found.proto == socket.IPPROTO_TCP:
            yield found
        else:
            found.close()
