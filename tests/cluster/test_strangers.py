"""A running job, and what may knock at its ports."""

import sys

from fastload.runs.checkpoints import saved_steps
from tests.cluster import ledger
from tests.commands import FASTLOAD, finished, host_commands, metric_lines, started, wait_until
from tests.hosts import ADDRESS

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


def test_strays_and_strangers_leave_a_job_alone_and_nothing_is_unpickled(hosts, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_UNPICKLING)
    run, env = tmp_path / "run", {"FASTLOAD_SECRET": "sesame", "PYTHONPATH": str(tmp_path)}
    with started(*host_commands(hosts, [*ledger.ARGUMENTS, "--balance"], [run] * 2), env=env) as nodes:
        wait_until(lambda: len(metric_lines(run)) > 2)
        with started(hosts.on(1, [sys.executable, "-c", STRAYS, *hosts.ports(0), *hosts.ports(1)])) as [strays]:
            assert strays.stdout.readline() == "\n"
            stranger = [*FASTLOAD, *ledger.ARGUMENTS, "--nodes", 2, "--addr", ADDRESS, "--out", tmp_path / "other"]
            with started(hosts.on(1, stranger), env={"FASTLOAD_SECRET": "barley"}) as others:
                assert "has another FASTLOAD_SECRET" in finished(others, 1)[0][1]
            reached = len(metric_lines(run))
            wait_until(lambda: len(metric_lines(run)) > reached + 10)
            nodes[1].terminate()
            finished(nodes)
    assert not list((tmp_path / "other").glob("[!.]*"))
    ledger.assert_each_sample_counted_once(run, saved_steps(run)[0])
