"""Node 0's listening socket. Anything may connect to it, so nothing here waits, raises, or grows without bound.

    with a key                      node: knock, with a challenge      node 0: challenge
                                    node: proof                        node 0: proof
                                    node: hello
    without one, on loopback only   node: hello

A node proves itself first, so a stranger gets nothing to try guesses against. It sends its settings last, so a
stranger that poses as node 0 does not get them. Both proofs cover node 0's IP address, so that stranger cannot pass
them on to a true node 0 either.
"""

import socket
import time
from dataclasses import dataclass, field

from pydantic import ValidationError

from fastload.cluster.rendezvous.auth import Secret, challenge, refusal
from fastload.cluster.rendezvous.membership import Hello
from fastload.cluster.rendezvous.sockets import Message, Peer
from fastload.terminal import warn
from fastload.wording import option

_MOST_CALLERS = 128  # More wait in the system's queue, where they cost no file descriptors.
_PATIENCE_S, _PATIENCE_IN_A_CROWD_S = 10.0, 1.0
_MOST_WARNINGS = 20


@dataclass
class _Caller:
    arrived_at: float = field(default_factory=time.monotonic)
    context: tuple[str, object, str] | None = None  # Both proofs cover this: node 0's address and the two challenges.
    is_proved: bool = False


class Door:
    def __init__(self, listener: socket.socket, secret: Secret | None) -> None:
        listener.setblocking(False)
        self._listener, self._secret = listener, secret
        self._ip: str = listener.getsockname()[0]
        self._callers: dict[Peer, _Caller] = {}
        self._warnings: set[str] = set()

    def sockets(self) -> list[socket.socket | Peer]:
        """`admitted` has work when one of these can be read."""
        return [*self._callers, *([self._listener] if len(self._callers) < _MOST_CALLERS else [])]

    def admitted(self) -> list[tuple[Peer, Hello]]:
        """The nodes that have said hello since the last call."""
        self._accept()
        patience_s = _PATIENCE_S if len(self._callers) < _MOST_CALLERS else _PATIENCE_IN_A_CROWD_S
        nodes = []
        for peer, caller in list(self._callers.items()):
            # A node sends one message and then waits for the answer, so any further ones are a stray's.
            messages = peer.receive()
            if messages and (hello := self._hear(peer, caller, messages[0])):
                nodes.append((peer, hello))
                del self._callers[peer]
            elif peer.closed or time.monotonic() - caller.arrived_at > patience_s:
                peer.close()
                del self._callers[peer]
        return nodes

    def turn_away(self, peer: Peer, name: str, *reason: str, for_good: bool = False) -> None:
        """Refuses a node. Unless that is `for_good`, the node may ask again."""
        if name + reason[0] not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(name + reason[0])
            warn(f"Turned away a node ({name}): {reason[0]}", *reason[1:])
        peer.send("refused", reason="\n".join(reason), for_good=for_good)
        peer.close()

    def close(self) -> None:
        for peer in self._callers:
            peer.close()
        self._listener.close()

    def _accept(self) -> None:
        while len(self._callers) < _MOST_CALLERS:
            try:
                connection, (ip, *_) = self._listener.accept()
            except OSError:  # Nobody is waiting, or the caller has hung up already.
                return
            self._callers[Peer(connection, ip)] = _Caller()

    def _hear(self, peer: Peer, caller: _Caller, message: Message) -> Hello | None:
        kind, secret, reason = message["fastload"], self._secret, None
        source = secret.source if secret else None
        if kind == "hello" and (caller.is_proved or not secret):
            try:
                return Hello.model_validate(message | {"ip": peer.name})
            except ValidationError:
                reason = "that job runs another version of fastload. Install the same on all nodes."
        elif kind == "hello":
            reason = refusal(source, None)
        elif kind == "knock" and not (source and source == message.get("source")):
            reason = refusal(source, message.get("source"))
        elif kind == "knock" and message.get("ip") != self._ip:
            reason = (
                f"{option('addr')} leads there through a proxy or NAT. Give all nodes the address that node 0 itself "
                "has."
            )
        elif kind == "knock" and not caller.context:
            caller.context = self._ip, message.get("challenge"), challenge()
            peer.closed = not isinstance(caller.context[1], str)
            peer.send("challenge", challenge=caller.context[2])
        elif kind == "proof" and secret and caller.context and not caller.is_proved:
            caller.is_proved = secret.accepts(message.get("proof"), "node", *caller.context)
            if caller.is_proved:
                peer.send("proof", proof=secret.proof("node 0", *caller.context))
            else:
                reason = refusal(source, source)
        else:
            peer.closed = True
        if reason:
            self.turn_away(peer, peer.name, reason, for_good=True)
        return None
