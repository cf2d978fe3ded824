"""What a node says of itself when it joins a job, and what it knows once all have met."""

import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field
from torch.distributed import TCPStore

from fastload.cluster.rendezvous.sockets import Address, Peer
from fastload.cluster.rendezvous.store import serve_store
from fastload.errors import FastloadError
from fastload.hardware import budget, cgroups


def _this_machine() -> list[Any]:
    return [cgroups.read_text(Path("/proc/sys/kernel/random/boot_id")), sorted(budget.allowed_cpus())]


class Hello(BaseModel):
    nodes: int
    min_nodes: int | None = None  # If it is set, the job goes on while nodes leave and return.
    node: int | None = Field(default=None, ge=0)  # This is the number that the node asks for.
    facts: dict[str, Any]  # These must be equal on all nodes.
    run: str | None = None  # This names the run that the node's folder holds, if it holds one.
    host: str = Field(default_factory=socket.gethostname, max_length=255)
    ip: str = ""  # Node 0 fills this in.
    machine: list[Any] = Field(default_factory=_this_machine)  # It is equal for nodes that share their cores.
    launcher: str = Field(default_factory=lambda: secrets.token_hex(8))  # By this, node 0 knows a node again.

    @property
    def name(self) -> str:
        return f"{self.host}, {self.ip}" if self.ip else self.host

    def differences(self, other: Self, where: str) -> list[str]:
        """A line for each fact in which `other` differs from this hello of node 0."""
        return [
            f"  {key}: {self.facts.get(key)!r} on node 0, {other.facts.get(key)!r} on {where} ({other.name})"
            for key in self.facts | other.facts
            if self.facts.get(key) != other.facts.get(key)
        ]


def require_equal_facts(hellos: Sequence[Hello]) -> None:
    if lines := [line for node, hello in enumerate(hellos) for line in hellos[0].differences(hello, f"node {node}")]:
        advice = "Make them the same; or, if that node belongs to another job, give each job its own port."
        raise FastloadError("The nodes differ:", *lines[:20], advice)


@dataclass
class Membership:
    """What a node knows once all have met. It stays true until a node leaves or joins."""

    node: int
    nodes: int
    store_address: Address
    local_ip: str
    failed_starts: int  # This many times in a row, the ranks have failed before their first step.
    nodes_on_machine: int = 1  # This many nodes share this one's cores, as they do in tests.
    # Node 0 has a connection to every other node, and each of those has only one, to node 0.
    peers: list[Peer] = field(default_factory=list)
    gone: set[Peer] = field(default_factory=set)  # The next meeting need not wait for these.
    store: TCPStore | None = None

    @classmethod
    def on_node_0(cls, ip: str, others: Sequence[str], failed_starts: int) -> Self:
        """`others` has the IP address of each further node."""
        store, address = serve_store(ip, others)
        return cls(0, 1 + len(others), address, ip, failed_starts, store=store)

    def close(self) -> None:
        for peer in self.peers:
            peer.close()
        self.store = None
