"""torch's TCPStore: closed to hosts that have not joined, and without its complaint about those that have no name."""

import json
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.distributed import TCPStore

from fastload.cluster.rendezvous import firewall
from fastload.cluster.rendezvous.sockets import Address, own_ip_towards

HOSTS_KEY = "fastload/hosts"  # With several nodes, the store lists their IP addresses under this key.

# Every rank prints this where there is no reverse DNS. The name is only for torch's own logs.
_HARMLESS = b"hostname of the client socket cannot be retrieved"


def serve_store(ip: str, others: Sequence[str]) -> tuple[TCPStore, Address]:
    """Starts a store on that address of this host. Of all other hosts, it answers only those at `others`."""
    # Without a socket of ours, the store would listen on every interface.
    with socket.socket(Address(ip, 0).family) as listener:
        listener.bind((ip, 0))
        address = Address(ip, listener.getsockname()[1])
        hosts = [own_ip_towards(address), *others]
        if others or not address.is_loopback:
            firewall.admit_only(listener, hosts)
        listener.listen(1024)
        store = open_store(address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    if others:
        store.set(HOSTS_KEY, json.dumps(hosts))
    return store, address


def open_store(address: Address, **options: Any) -> TCPStore:
    with without_name_lookup_warning():
        return TCPStore(*address, **options)


@contextmanager
def without_name_lookup_warning() -> Iterator[None]:
    """torch's C++ writes straight to descriptor 2, so that is held back meanwhile. Other lines are passed on."""
    sys.stderr.flush()
    with os.fdopen(os.dup(2), "wb") as stderr, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if _HARMLESS not in line)
