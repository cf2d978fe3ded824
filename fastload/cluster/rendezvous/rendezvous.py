"""How nodes find each other: the one that can listen on the address is node 0, and the others connect to it."""

import errno
from collections.abc import Callable

from fastload.cluster.rendezvous.auth import Secret
from fastload.cluster.rendezvous.client import join
from fastload.cluster.rendezvous.membership import Hello, Meeting
from fastload.cluster.rendezvous.server import Host
from fastload.cluster.rendezvous.sockets import Address
from fastload.errors import FastloadError
from fastload.wording import option


class Rendezvous:
    """It lasts for the whole job, through all its meetings. Without an address, the node is alone."""

    def __init__(
        self,
        address: Address | None,
        hello: Hello,
        secret: Secret | None,
        timeout_s: float,
        run_in_folder: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._address, self._hello, self._secret, self._timeout_s = address, hello, secret, timeout_s
        self._run_in_folder = run_in_folder
        self._host: Host | None = None
        self.has_met = False

    def meet(self, setbacks: int = 0) -> Meeting:
        """Returns when enough nodes have joined with equal facts. All get node 0's count of `setbacks`."""
        if self._address is None:
            meeting = Meeting.hosted("127.0.0.1")
            meeting.setbacks = setbacks
            return meeting
        self._hello.run = self._run_in_folder()
        if not self.has_met and not self._hello.node:
            self._host = self._try_to_host(self._address)
        if self._host:
            self._host.hello.run = self._hello.run
            meeting = self._host.gather(self._timeout_s, setbacks)
        else:
            meeting = join(self._address, self._hello, self._secret, self._timeout_s, again=self.has_met)
        if not self._hello.min_nodes:  # Where the nodes stay the same, so do their numbers.
            self._hello.node = meeting.node
        self.has_met = True
        return meeting

    def answer_latecomers(self) -> str | None:
        """Answers nodes that call while the job runs. Returns the name of one that the job should take in."""
        if self._host and self._hello.min_nodes and not self._host.hello.run:
            self._host.hello.run = self._run_in_folder()
        return self._host.answer_latecomers() if self._host else None

    def close(self) -> None:
        if self._host:
            self._host.close()

    def _try_to_host(self, address: Address) -> Host | None:
        try:
            return Host(address.listen(), address, self._hello, self._secret)
        except OSError as error:
            must_host = self._hello.node == 0
            if error.errno == errno.EADDRINUSE and must_host:
                raise FastloadError(
                    f"{address} is in use. Choose another port on all nodes: {option('addr', 'HOST:PORT')}."
                ) from None
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL) or must_host:
                raise FastloadError(
                    f"Node 0 cannot listen on {address}: {error.strerror}. Check {option('addr')}."
                ) from None
            return None
