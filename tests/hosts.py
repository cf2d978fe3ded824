"""Test hosts: network namespaces, joined by a bridge in a further one. Their addresses exist nowhere else."""

import fcntl
import json
import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests import fork_server

ADDRESS = "10.0.0.1"  # the first host's


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, names, switch):
        self.names, self._switch = names, switch

    def on(self, host, command):
        return ["ip", "netns", "exec", self.names[host], *map(str, command)]

    def limit(self, mbit_per_s):
        burst = max(int(mbit_per_s * 1e6 / 8 / 250), 70_000)  # 4 ms of traffic, and more than one offloaded packet
        for name in self.names:
            shaping = ["tbf", "rate", f"{mbit_per_s}mbit", "burst", str(burst), "latency", "200ms"]
            _run("tc", "-n", name, "qdisc", "replace", "dev", "wire", "root", *shaping)

    def set_link(self, state, host=1):
        _run("ip", "-n", self.names[host], "link", "set", "wire", state)

    def cut_off(self, *hosts):
        """These then reach only each other. With none, the network is whole again."""
        for host in range(len(self.names)):
            _run(
                "ip", "-n", self._switch, "link", "set", f"port{host}", "master", "island" if host in hosts else "main"
            )

    def sent_bytes(self):
        links = (json.loads(_run("ip", "-n", name, "-j", "-s", "link", "show", "wire"))[0] for name in self.names)
        return [link["stats64"]["tx"]["bytes"] for link in links]

    def pids(self):
        """Those of the jobs' own processes, which the templates of the fork server are not."""
        pids = {int(pid) for name in self.names for pid in _run("ip", "netns", "pids", name).split()}
        return pids - {each.pid for each in psutil.process_iter(["name"]) if each.info["name"] == fork_server.NAME}

    def listening(self, host):
        """The local addresses of listening TCP sockets."""
        return {place.rpartition(":")[0] for place in self.ports(host)}

    def ports(self, host):
        return [line.split()[3] for line in _run(*self.on(host, ["ss", "-Hltn"])).splitlines()]


@contextmanager
def joined_hosts(count=2, delay_ms=0):
    """Needs root and iproute2. A delay, which is one way from host to host, also needs vde2 and vde-wirefilter."""
    switch, *names = (f"fastload-{secrets.token_hex(4)}" for _ in range(count + 1))
    with ExitStack() as cleanup:
        for name in (switch, *names):
            _run("ip", "netns", "add", name)
            cleanup.callback(_run, "ip", "netns", "delete", name)
        for bridge in ("main", "island"):
            _run("ip", "-n", switch, "link", "add", bridge, "up", "type", "bridge")
        for number, name in enumerate(names):
            end, port = f"end{number}", f"port{number}"
            if delay_ms:
                cleanup.enter_context(_slow_cable(switch, end, port, delay_ms / 2))
            else:
                _run("ip", "-n", switch, "link", "add", end, "type", "veth", "peer", "name", port)
            _run("ip", "-n", switch, "link", "set", end, "down")
            _run("ip", "-n", switch, "link", "set", end, "netns", name, "name", "wire")
            _run("ip", "-n", switch, "link", "set", port, "master", "main", "up")
            _run("ip", "-n", name, "address", "add", f"10.0.0.{number + 1}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _run("ip", "-n", name, "link", "set", device, "up")
        yield Hosts(names, switch)


@contextmanager
def _slow_cable(switch, first, second, delay_ms):
    """Between two tap devices."""
    for device in (first, second):
        _run("ip", "-n", switch, "tuntap", "add", device, "mode", "tap")
        _run("ip", "-n", switch, "link", "set", device, "up")
    chain = f"dpipe vde_plug tap://{first} = wirefilter -d {delay_ms} = vde_plug tap://{second}"
    with subprocess.Popen(["ip", "netns", "exec", switch, *chain.split()], process_group=0) as cable:
        try:
            while any("NO-CARRIER" in _run("ip", "-n", switch, "link", "show", device) for device in (first, second)):
                assert cable.poll() is None, "The cable's programs have ended."
            for program in [psutil.Process(cable.pid), *psutil.Process(cable.pid).children(recursive=True)]:
                _widen_pipes(program.pid)
            yield
        finally:
            os.killpg(cable.pid, signal.SIGKILL)


def _widen_pipes(pid):
    """The cable's programs wait for each other for good if a burst fills their pipes in both directions."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if path.name != "2" and path.is_fifo():
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)
            os.close(descriptor)
