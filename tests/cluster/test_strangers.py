"""A running job, and what may connect to its ports."""

import socket
import sys
from contextlib import ExitStack

import pytest

from fastload import Beton
from fastload.cluster.rendezvous import firewall
from tests.commands import FASTLOAD, SMALL, finished, host_commands, metric_lines, settings, started, wait_until
from tests.hosts import ADDRESS, joined_hosts
from tests.pictures import picture, write_beton

# Every process of the job runs this first. torch turns received bytes into objects only in this one function.
NO_UNPICKLING = """
import torch.distributed.distributed_c10d as c10d
assert callable(c10d._tensor_to_object)
c10d._tensor_to_object = None
"""
STRAYS = """
import socket, sys, time
held = []
for place in sys.argv[1:]:
    ip, port = place.split(":")
    for text in (b"", b"GET /health HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n", bytes(range(256)) * 4, b"x"):
        for hangs_up in (True, False):
            held.append(socket.create_connection((ip, int(port))))
            held[-1].sendall(text)
            if hangs_up:
                held.pop().close()
held += [socket.create_connection(("10.0.0.1", 29400)) for _ in range(300)]
print(flush=True)
time.sleep(600)
"""
OPEN_PORTS = """
import socket, sys, time
callers = {place: socket.socket() for place in sys.argv[1:]}
for place, caller in callers.items():
    caller.setblocking(False)
    caller.connect_ex((place.split(":")[0], int(place.split(":")[1])))
time.sleep(1)
is_connected = lambda caller: caller.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\\x01"
print(*(place for place, caller in callers.items() if is_connected(caller)))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("hosts")
def test_without_a_secret_a_job_is_closed_to_strangers_and_nothing_is_unpickled(photos, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_UNPICKLING)
    run, options = tmp_path / "run", [*SMALL, *settings(steps=100_000), "--balance"]
    other_data = write_beton(tmp_path / "other.beton", [picture(seed) for seed in range(12)])
    stranger = [*FASTLOAD, "train", other_data, *options, "--nodes", 2, "--addr", ADDRESS, "--out", tmp_path / "other"]
    with joined_hosts(3) as hosts, ExitStack() as cleanup:
        commands = host_commands(hosts, ["train", photos, *options], [run] * 2)
        nodes = cleanup.enter_context(started(*commands, env={"PYTHONPATH": str(tmp_path)}))
        with started(hosts.on(2, stranger)) as strangers:
            [(_, refusal)] = finished(strangers, 1)
        wait_until(lambda: len(metric_lines(run)) > 2)
        ports = [*hosts.ports(0), *hosts.ports(1)]
        with started(*(hosts.on(host, [sys.executable, "-c", OPEN_PORTS, *ports]) for host in (1, 2))) as scans:
            assert [output.split() for output, _ in finished(scans)] == [ports, [f"{ADDRESS}:29400"]]
        [strays] = cleanup.enter_context(started(hosts.on(1, [sys.executable, "-c", STRAYS, *ports])))
        assert strays.stdout.readline() == "\n"
        reached = len(metric_lines(run))
        wait_until(lambda: len(metric_lines(run)) > reached + 3)
        nodes[1].terminate()
        (_, log), _ = finished(nodes, 143)
    assert "Turned away a node (10.0.0.3): that job has other data" in log
    assert ("that job has other data" in refusal, Beton(photos).fingerprint in refusal) == (True, False)
    assert not list((tmp_path / "other").glob("[!.]*"))


WITHOUT_DATA = """
import os, fastload

def attempt(start, **variables):
    os.environ.update(variables)
    try:
        start()
    except fastload.FastloadError as error:
        print(str(error).split(" to ")[0])

attempt(lambda: fastload.launch(print, nodes=2, addr="10.0.0.1", join_timeout_s=1))
attempt(lambda: fastload.doctor(nodes=2, addr="10.0.0.1", join_timeout=1))
srun = dict(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NTASKS="2", SLURM_STEP_ID="0", SLURM_STEP_TASKS_PER_NODE="1(x2)")
attempt(lambda: fastload.launch(print, join_timeout_s=1), MASTER_ADDR="10.0.0.1", **srun)
attempt(lambda: fastload.launch(print), RANK="0", WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
"""


def test_a_job_without_data_needs_a_secret_beyond_loopback_under_any_launcher(hosts, tmp_path):
    with started(hosts.on(0, [sys.executable, "-c", WITHOUT_DATA]), cwd=tmp_path) as script:
        assert finished(script)[0][0].splitlines() == ["Set FASTLOAD_SECRET"] * 4


# The caller at 127.0.0.9 gets in while gloo connects its group, which is the only time that its port is open.
EARLY_CALLER = """
import psutil, socket, torch, torch.distributed as dist, fastload
from fastload.cluster.rendezvous import gloo_ports

def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

def work():
    earlier, caller = listening(), socket.socket()
    caller.settimeout(60)
    caller.bind(("127.0.0.9", 0))
    with gloo_ports.closed_to_strangers():
        group = dist.new_group(backend="gloo")
        [port] = listening() - earlier
        caller.connect(port)
        while not any(each.raddr == caller.getsockname() for each in psutil.Process().net_connections()):
            pass
    dist.all_reduce(ranks := torch.ones(()), group=group)
    print(caller.recv(1), int(ranks))

if __name__ == "__main__":
    fastload.launch(work, nodes=2, addr="127.0.0.1")
"""


def test_a_stranger_that_reached_gloo_before_its_port_was_closed_is_cut_off(hosts, tmp_path):
    (script := tmp_path / "early.py").write_text(EARLY_CALLER)
    with started(*[hosts.on(0, [sys.executable, script])] * 2) as nodes:
        for output, log in finished(nodes):
            assert (output, "Cut a connection from 127.0.0.9" in log) == ("b'' 2\n", True)


@pytest.mark.parametrize(
    ("family", "own", "others"),
    [
        (socket.AF_INET, "127.0.0.1", [f"127.200.{n // 200}.{n % 200}" for n in range(511)]),
        (socket.AF_INET6, "::1", [f"::{n + 1:x}:0:1" for n in range(255)] + [f"::{n + 2:x}" for n in range(256)]),
    ],
    ids=["IPv4", "IPv6"],
)
def test_the_filter_tells_512_hosts_from_any_other(family, own, others):
    """A datagram on loopback is filtered before `sendto` returns, so no waiting is needed."""
    with socket.socket(family, socket.SOCK_DGRAM) as receiver:
        try:
            receiver.bind((own, 0))
        except OSError:
            pytest.skip(f"this machine lacks {own}")
        for text, admitted in ((b"stranger", others), (b"node", [*others, own])):
            firewall.admit_only(receiver, admitted)
            receiver.sendto(text, receiver.getsockname())
        receiver.settimeout(60)
        assert receiver.recv(100) == b"node"
