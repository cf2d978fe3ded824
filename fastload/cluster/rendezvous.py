"""How nodes find each other: the one that can listen on the address is node 0, and the others connect to it."""

import errno
import select
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore

from fastload.cluster.links import Address, Link, Message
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
    place_on_machine: tuple[int, int] = (0, 1)  # among the nodes that share these very cores, as in tests
    links: list[Link] = field(default_factory=list)  # node 0 has one to every other node, and each of those one to it
    listener: socket.socket | None = None
    store: TCPStore | None = None

    def turn_away_latecomers(self) -> None:
        while self.listener and select.select([self.listener], [], [], 0)[0]:
            link = Link(self.listener.accept()[0], "")
            select.select([link], [], [], 0.2)
            link.send(
                "refused", reason="another job already runs there with all its nodes. Use another port: HOST:PORT."
            )
            link.close()

    def close(self) -> None:
        for link in self.links:
            link.close()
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
    listener = Address(ip, 0).listen()  # left to itself, the store would listen on every interface
    address = Address(ip, listener.getsockname()[1])
    store = open_store(address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return Meeting(0, address, ip, store=store)


class _Host:
    def __init__(self, listener: socket.socket, address: Address, hello: Message) -> None:
        self._listener, self._address = listener, address
        self._hello: Message = hello | {"node": 0, "name": f"{hello['host']}, {address.ip}"}
        self._connected: list[Link] = []
        self._joined: dict[Link, Message] = {}

    def gather(self, timeout_s: float) -> Meeting:
        try:
            self._wait_for_all(timeout_s)
            free = (n for n in range(1, self._hello["nodes"]) if n not in [h["node"] for h in self._joined.values()])
            # By address, not by arrival, so that numbers stay the same after a restart.
            links = sorted(self._joined, key=lambda link: self._joined[link]["name"])
            numbers = {link: self._joined[link]["node"] or next(free) for link in links}
            links.sort(key=numbers.__getitem__)
            hellos = [self._hello, *(self._joined[link] for link in links)]
            require_equal_facts(hellos)
        except BaseException as error:
            for link in self._connected:
                link.send("failed", reason=str(error) or "Node 0 was interrupted.")
                link.close()
            self._listener.close()
            raise
        machines = [hello["machine"] for hello in hellos]
        places = [(machines[:node].count(machine), machines.count(machine)) for node, machine in enumerate(machines)]
        meeting = _host_store(self._address.ip)
        meeting.links, meeting.listener, meeting.place_on_machine = links, self._listener, places[0]
        for node, link in enumerate(links, 1):
            link.name = f"node {node} ({hellos[node]['name']})"
            link.send("start", node=node, port=meeting.store_address.port, place=places[node], host=self._hello["name"])
        for link in set(self._connected) - set(links):
            link.close()
        return meeting

    def _wait_for_all(self, timeout_s: float) -> None:
        deadline, shown = time.monotonic() + timeout_s, ""
        while len(self._joined) + 1 < self._hello["nodes"]:
            if (status := self._status()) != shown:
                shown = status
                say(f"Waiting on {self._address} for up to {format_duration(deadline - time.monotonic())}. {status}")
                for link in self._joined:
                    link.send("waiting", status=status)
            if time.monotonic() > deadline:
                raise FastloadError(
                    f"Gave up after {format_duration(timeout_s)}. {status} Start the same command on every node, "
                    f"and check that they can reach {self._address}."
                )
            readable: list[Any] = [self._listener, *self._connected]
            for ready in select.select(readable, [], [], 1)[0]:
                if ready is self._listener:
                    connection, (ip, *_) = self._listener.accept()
                    self._connected.append(Link(connection, ip))
                else:
                    self._hear(ready)
            for link in self._joined:
                link.send("beat")

    def _hear(self, link: Link) -> None:
        for hello in link.receive():
            if hello["fastload"] != "hello" or not hello.keys() >= {"nodes", "node", "facts", "host", "machine"}:
                continue
            hello["name"], reason = f"{hello['host']}, {link.name}", None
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
                link.send("refused", reason=reason)
                link.closed = True
            else:
                self._joined[link] = hello
        if link.closed:
            self._connected.remove(link)
            self._joined.pop(link, None)
            link.close()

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
    link = Link(_connect(address, timeout_s), f"node 0 ({address.ip})")
    try:
        link.send("hello", **hello)
        answered = False
        while not link.closed and select.select([link], [], [], _ANSWER_S)[0]:
            for message in link.receive():
                answered, kind = True, message["fastload"]
                if kind == "waiting":
                    say(message["status"])
                elif kind == "refused":
                    raise _NotAdmittedError(f"Turned away by {address}: {message['reason']}")
                elif kind == "failed":
                    raise FastloadError(*message["reason"].split("\n"))
                elif kind == "start":
                    link.name, local_ip = f"node 0 ({message['host']})", link.connection.getsockname()[0]
                    store = Address(address.ip, message["port"])
                    return Meeting(message["node"], store, local_ip, tuple(message["place"]), [link])
        if answered:
            raise FastloadError(f"Lost node 0 ({address}) while waiting for the other nodes. Start it again.")
        raise _NotAdmittedError(
            f"{address} is in use by another program. Choose another port on all nodes: --addr HOST:PORT."
        )
    except BaseException:
        link.close()
        raise


def _connect(address: Address, timeout_s: float) -> socket.socket:
    deadline, announced = time.monotonic() + timeout_s, False
    while True:
        try:
            connection = socket.create_connection(address, timeout=3)
            if connection.getsockname()[:2] != address:  # on loopback, a socket can connect to itself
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
