"""Two test hosts: network namespaces joined by one veth pair. Their addresses exist nowhere else."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

ADDRESS = "10.0.0.1"  # the first host's


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, names):
        self.names = names

    def on(self, host, command):
        return ["ip", "netns", "exec", self.names[host], *map(str, command)]

    def limit(self, mbit_per_s):
        burst = max(int(mbit_per_s * 1e6 / 8 / 250), 70_000)  # 4 ms of traffic, and more than one offloaded packet
        for name in self.names:
            shaping = ["tbf", "rate", f"{mbit_per_s}mbit", "burst", str(burst), "latency", "200ms"]
            _run("tc", "-n", name, "qdisc", "replace", "dev", "wire", "root", *shaping)

    def set_link(self, state):
        _run("ip", "-n", self.names[1], "link", "set", "wire", state)

    def sent_bytes(self):
        links = (json.loads(_run("ip", "-n", name, "-j", "-s", "link", "show", "wire"))[0] for name in self.names)
        return [link["stats64"]["tx"]["bytes"] for link in links]

    def pids(self):
        return [pid for name in self.names for pid in _run("ip", "netns", "pids", name).split()]

    def listening(self, host):
        """The local addresses of listening TCP sockets."""
        return {line.split()[3].rpartition(":")[0] for line in _run(*self.on(host, ["ss", "-Hltn"])).splitlines()}


@contextmanager
def two_hosts():
    """Needs root and iproute2."""
    names = [f"fastload-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            _run("ip", "netns", "add", name)
            cleanup.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            _run("ip", "-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _run("ip", "-n", name, "link", "set", device, "up")
        yield Hosts(names)
