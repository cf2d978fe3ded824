"""How nodes find each other: the one that can listen on the address is node 0, and the others connect to it."""

import errno
import select
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore

from fastload.cluster.sockets import Address, Message, Peer
from fastload.cluster.store import open_store
from fastload.errors import FastloadError
from fastload.hardware import budget, cgroups
from fastload.terminal import format_duration, say, warn

_ANSWER_S = 10.0


class _NotAdmittedError(FastloadError):
    pass


@dataclass
class Meeting:
    node: int
    store_address: Address
    local_ip: str
    # This is the node's index and the count among the nodes that share the same cores, as they do in tests.
    place_on_machine: tuple[int, int] = (0, 1)
    # Node 0 has a connection to every other node, and each of those has only one, to node 0.
    peers: list[Peer] = field(default_factory=list)
    listener: socket.socket | None = None
    store: TCPStore | None = None

    def turn_away_latecomers(self) -> None:
        while self.listener and select.select([self.listener], [], [], 0)[0]:
            peer = Peer(self.listener.accept()[0], "")
            select.select([peer], [], [], 0.2)
            peer.send(
                "refused", reason="another job already runs there with all its nodes. Use another port: HOST:PORT."
            )
            peer.close()

    def close(self) -> None:
        for peer in self.peers:
            peer.close()
        if self.listener:
            self.listener.close()
        self.store = None


def alone() -> Meeting:
    return _host_store("127.0.0.1")


def meet(
    address: Address, nodes: int, node_rank: int | None, facts: dict[str, Any], timeout_s: float, again: bool
) -> Meeting:
    """Returns when all have joined with equal `facts`. When meeting `again`, node 0 may not have seen the fault yet."""
    machine = [cgroups.read_text(Path("/proc/sys/kernel/random/boot_id")), sorted(budget.allowed_cpus())]
    hello = {"nodes": nodes, "node": node_rank, "facts": facts, "host": socket.gethostname(), "machine": machine}
    if not node_rank:
        try:
            listener = address.listen()
        except OSError as error:
            if error.errno == errno.EADDRINUSE and node_rank == 0:
                raise FastloadError(
                    f"{address} is in use. Choose another port on all nodes: --addr HOST:PORT."
                ) from None
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL) or node_rank == 0:
                raise FastloadError(f"Node 0 cannot listen on {address}: {error.strerror}. Check --addr.") from None
        else:
            return _Host(listener, address, hello).gather(timeout_s)
    deadline = time.monotonic() + (timeout_s if again else 0)
    while True:
        try:
            return _join(address, hello, timeout_s)
        except _NotAdmittedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _host_store(ip: str) -> Meeting:
    listener = Address(ip, 0).listen()  # Without a socket of ours, the store would listen on every interface.
    address = Address(ip, listener.getsockname()[1])
    store = open_store(address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return Meeting(0, address, ip, store=store)


class _Host:
    def __init__(self, listener: socket.socket, address: Address, hello: Message) -> None:
        self._listener, self._address = listener, address
        self._hello: Message = hello | {"node": 0, "name": f"{hello['host']}, {address.ip}"}
        self._connected: list[Peer] = []
        self._joined: dict[Peer, Message] = {}

    def gather(self, timeout_s: float) -> Meeting:
        try:
            self._wait_for_all(timeout_s)
            free = (n for n in range(1, self._hello["nodes"]) if n not in [h["node"] for h in self._joined.values()])
            # Nodes are numbered by name, not by arrival, so that their numbers stay the same after a restart.
            peers = sorted(self._joined, key=lambda peer: self._joined[peer]["name"])
            numbers = {peer: self._joined[peer]["node"] or next(free) for peer in peers}
            peers.sort(key=numbers.__getitem__)
            hellos = [self._hello, *(self._joined[peer] for peer in peers)]
            require_equal_facts(hellos)
        except BaseException as error:
            for peer in self._connected:
                peer.send("failed", reason=str(error) or "Node 0 was interrupted.")
                peer.close()
            self._listener.close()
            raise
        machines = [hello["machine"] for hello in hellos]
        places = [(machines[:node].count(machine), machines.count(machine)) for node, machine in enumerate(machines)]
        meeting = _host_store(self._address.ip)
        meeting.peers, meeting.listener, meeting.place_on_machine = peers, self._listener, places[0]
        for node, peer in enumerate(peers, 1):
            peer.name = f"node {node} ({hellos[node]['name']})"
            peer.send("start", node=node, port=meeting.store_address.port, place=places[node], host=self._hello["name"])
        for peer in set(self._connected) - set(peers):
            peer.close()
        return meeting

    def _wait_for_all(self, timeout_s: float) -> None:
        deadline, shown = time.monotonic() + timeout_s, ""
        while len(self._joined) + 1 < self._hello["nodes"]:
            if (status := self._status()) != shown:
                shown = status
                say(f"Waiting on {self._address} for up to {format_duration(deadline - time.monotonic())}. {status}")
                for peer in self._joined:
                    peer.send("waiting", status=status)
            if time.monotonic() > deadline:
                raise FastloadError(
                    f"Gave up after {format_duration(timeout_s)}. {status} Start the same command on every node, "
                    f"and check that they can reach {self._address}."
                )
            readable: list[Any] = [self._listener, *self._connected]
            for ready in select.select(readable, [], [], 1)[0]:
                if ready is self._listener:
                    connection, (ip, *_) = self._listener.accept()
                    self._connected.append(Peer(connection, ip))
                else:
                    self._hear(ready)
            for peer in self._joined:
                peer.send("beat")

    def _hear(self, peer: Peer) -> None:
        for hello in peer.receive():
            if hello["fastload"] != "hello" or not hello.keys() >= {"nodes", "node", "facts", "host", "machine"}:
                continue
            hello["name"], reason = f"{hello['host']}, {peer.name}", None
            if hello["nodes"] != self._hello["nodes"]:
                reason = (
                    f"that job has --nodes {self._hello['nodes']}, not {hello['nodes']}. Use the same, or another port."
                )
            elif hello["node"] and hello["node"] in [other["node"] for other in self._joined.values()]:
                reason = f"--node-rank {hello['node']} is taken. Give each node its own, or leave it out."
            elif len(self._joined) + 1 == self._hello["nodes"]:
                reason = "that job already has all its nodes. Use another port: HOST:PORT."
            if reason:
                warn(f"Turned away a node ({hello['name']}): {reason}")
                peer.send("refused", reason=reason)
                peer.closed = True
            else:
                self._joined[peer] = hello
        if peer.closed:
            self._connected.remove(peer)
            self._joined.pop(peer, None)
            peer.close()

    def _status(self) -> str:
        hellos, nodes = [self._hello, *self._joined.values()], self._hello["nodes"]
        missing = [node for node in range(nodes) if node not in [hello["node"] for hello in hellos]]
        who = (
            f"node {', '.join(map(str, missing))}"
            if len(missing) + len(hellos) == nodes
            else f"{nodes - len(hellos)} more"
        )
        return f"{len(hellos)} of {nodes} nodes have joined ({'; '.join(h['name'] for h in hellos)}). Missing: {who}."


def require_equal_facts(hellos: list[Message]) -> None:
    ours = hellos[0]["facts"]
    differences = [
        f"  {key}: {ours.get(key)!r} on node 0, {hello['facts'].get(key)!r} on node {node} ({hello['name']})"
        for node, hello in enumerate(hellos)
        for key in ours | hello["facts"]
        if ours.get(key) != hello["facts"].get(key)
    ]
    if differences:
        advice = "Make them the same; or, if that node belongs to another job, give each job its own port."
        raise FastloadError("The nodes differ:", *differences[:20], advice)


def _join(address: Address, hello: Message, timeout_s: float) -> Meeting:
    peer = Peer(_connect(address, timeout_s), f"node 0 ({address.ip})")
    try:
        peer.send("hello", **hello)
        answered = False
        while not peer.closed and select.select([peer], [], [], _ANSWER_S)[0]:
            for message in peer.receive():
                answered, kind = True, message["fastload"]
                if kind == "waiting":
                    say(message["status"])
                elif kind == "refused":
                    raise _NotAdmittedError(f"Turned away by {address}: {message['reason']}")
                elif kind == "failed":
                    raise FastloadError(*message["reason"].split("\n"))
                elif kind == "start":
                    peer.name, local_ip = f"node 0 ({message['host']})", peer.connection.getsockname()[0]
                    store = Address(address.ip, message["port"])
                    return Meeting(message["node"], store, local_ip, tuple(message["place"]), [peer])
        if answered:
            raise FastloadError(f"Lost node 0 ({address}) while waiting for the other nodes. Start it again.")
        raise _NotAdmittedError(
            f"{address} is in use by another program. Choose another port on all nodes: --addr HOST:PORT."
        )
    except BaseException:
        peer.close()
        raise


def _connect(address: Address, timeout_s: float) -> socket.socket:
    deadline, announced = time.monotonic() + timeout_s, False
    while True:
        try:
            connection = socket.create_connection(address, timeout=3)
            if connection.getsockname()[:2] != address:  # On loopback, a socket can connect to itself.
                return connection
            connection.close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise FastloadError(
                    f"Gave up after {format_duration(timeout_s)}: node 0 is missing at {address} "
                    f"({error.strerror or error}). "
                    "Start the same command on the node that has this address, and check the firewall."
                ) from None
        if not announced:
            say(f"Waiting for node 0 at {address} for up to {format_duration(timeout_s)}.")
            announced = True
        time.sleep(0.25)
