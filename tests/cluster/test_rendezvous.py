import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastload import FastloadError
from fastload.cluster import outside, rendezvous, sockets
from tests.commands import free_address, wait_until


@pytest.fixture
def meet():
    address = sockets.resolve(free_address())
    with ThreadPoolExecutor(4) as threads:

        def start(nodes=2, rank=None, timeout_s=30, **facts):
            return threads.submit(rendezvous.meet, address, nodes, rank, facts, timeout_s, False)

        start.address = address
        yield start


def test_nodes_start_in_any_order_and_get_distinct_numbers(meet):
    meetings = [future.result() for future in [meet(4, 1), meet(4), meet(4), meet(4)]]
    assert (meetings[0].node, sorted(meeting.node for meeting in meetings)) == (1, [0, 1, 2, 3])
    assert len({meeting.store_address for meeting in meetings}) == 1
    latecomer, host = meet(4), min(meetings, key=lambda meeting: meeting.node)
    wait_until(lambda: host.turn_away_latecomers() or latecomer.done())
    assert "another job already runs there" in str(latecomer.exception())
    for meeting in meetings:
        meeting.close()


def test_a_difference_is_named_on_every_node(meet):
    for future in [meet(3, 0, seed=1), meet(3, 1, seed=1), meet(3, 2, seed=2)]:
        assert "seed: 1 on node 0, 2 on node 2" in str(future.exception())


def test_strays_are_turned_away_and_the_job_goes_on(meet):
    host = meet(2, 0)
    assert "that job has --nodes 2, not 3" in str(meet(3, 1).exception())
    with socket.create_connection(meet.address) as browser:
        browser.sendall(b"GET / HTTP/1.0\n\n")
    for future in (meet(2, 1), host):
        future.result().close()


def test_giving_up_says_who_is_missing(meet):
    for future in [meet(3, 0, timeout_s=2), meet(3, 2)]:
        assert "2 of 3 nodes have joined" in str(future.exception())
        assert "Missing: node 1" in str(future.exception())
    assert "node 0 is missing" in str(meet(2, 1, timeout_s=0.3).exception())


def test_a_port_in_use_is_named(meet, monkeypatch):
    monkeypatch.setattr(rendezvous, "_ANSWER_S", 0.3)
    with meet.address.listen():
        assert all("is in use" in str(meet(2, rank).exception()) for rank in (0, None))


@pytest.mark.parametrize("text", ["127.0.0.1:0", "127.0.0.1:http", ":5", "0.0.0.0"])
def test_wrong_addresses(text):
    with pytest.raises(FastloadError, match="--addr"):
        sockets.resolve(text)


SLURM = {"SLURM_PROCID": "9", "SLURM_NTASKS": "16", "SLURM_LOCALID": "1", "SLURM_NNODES": "2", "SLURM_JOB_ID": "4007"}
STEP = SLURM | {"SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_STEP_NODELIST": "gpu[03-04],big1"}
TORCHRUN = {
    "RANK": "1",
    "WORLD_SIZE": "2",
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "a",
    "MASTER_PORT": "5",
}


@pytest.mark.parametrize(
    ("environment", "task"),
    [
        (SLURM, None),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, None),
        (STEP, ("srun", 9, 16, 1, 8, "gpu03:29407")),
        (STEP | TORCHRUN, ("torchrun", 1, 2, 0, 1, "a:6")),
        (
            {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"},
            ("mpiexec", 3, 4, 1, 2, None),
        ),
    ],
)
def test_other_launchers_are_recognised(environment, task):
    assert outside.find_task(environment) == task
