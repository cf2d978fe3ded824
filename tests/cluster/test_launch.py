"""A user's own loop, from the docs, under each launcher."""

import re
import shutil
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from fastload import FastloadError, launch
from tests.commands import FASTLOAD, SMALL, finished, free_address, metric_lines, settings, started

EXAMPLE = Path(__file__).parents[2] / "docs/examples/supervised.py"
REPORTER = """
import os, sys, time, torch.distributed as dist, fastload
from fastload.cluster.supervision import watchdog
watchdog.SILENCE_S = 3
def report(failing):
    if failing and dist.get_rank() == 1:
        time.sleep(4)  # slow is not frozen, with or without the GIL
        started = time.monotonic()
        while time.monotonic() - started < 1:
            sum(range(10**7))
        raise KeyError("mine")
    dist.barrier()
    how = "joined" if __name__ == "__main__" else "spawned"
    os.write(1, f"rank {dist.get_rank()}/{dist.get_world_size()} {how}\\n".encode())
if __name__ == "__main__":
    fastload.launch(report, args=("fail" in sys.argv,), procs_per_node=2)
"""


def torchrun(module, tasks):
    host, port = free_address().split(":")
    return [sys.executable, "-m", module, f"--nproc-per-node={tasks}", f"--master-addr={host}", f"--master-port={port}"]


@pytest.fixture
def reporter(tmp_path):
    (tmp_path / "reporter.py").write_text(REPORTER)
    return tmp_path / "reporter.py"


def reports(*commands, fresh=False):
    with started(*commands, fresh=fresh) as processes:
        return sorted(line for output, _ in finished(processes) for line in output.splitlines())


@pytest.mark.slow
def test_the_example_gives_the_same_result_under_launch_and_torchrun(photos):
    ours, theirs = (
        reports([sys.executable, EXAMPLE, photos, 2], fresh=True),  # No two of these ranks share a hash seed.
        reports([*torchrun("torch.distributed.run", 2), EXAMPLE, photos, 2]),
    )
    losses = [float(re.search(r"loss ([\d.]+)", line)[1]) for line in ours]
    assert ours == theirs
    assert len(losses) == 3
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_one_task_on_each_node_starts_its_ranks_though_the_port_after_torchruns_is_taken(reporter):
    launcher = torchrun("torch.distributed.run", 1)
    with ExitStack() as cleanup:
        with suppress(OSError):
            cleanup.enter_context(socket.create_server(("127.0.0.1", int(launcher[-1].partition("=")[2]) + 1)))
        commands = ([*launcher, "--nnodes=2", f"--node-rank={node}", reporter] for node in range(2))
        assert reports(*commands) == [f"rank {rank}/4 spawned" for rank in range(4)]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpiruns_tasks_are_joined_and_never_spawn_again(hosts, reporter):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable, reporter]
    assert reports(hosts.on(0, mpirun)) == ["rank 0/2 joined", "rank 1/2 joined"]


@pytest.mark.slow
def test_tasks_that_are_not_told_how_many_share_a_node_count_themselves(photos, tmp_path):
    """These are AzureML's variables. Task 0 first takes itself for its node's only one, which would start 12 ranks."""
    job = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_address().split(':')[1]} WORLD_SIZE=3"
    places = [f"{job} RANK={rank} NODE_RANK={rank // 2} LOCAL_RANK={rank % 2}".split() for rank in range(3)]
    train = [*FASTLOAD, "train", photos, *SMALL, *settings(steps=1), "--out", tmp_path, "--procs-per-node", 12]
    with started(*(["env", *place, *train] for place in places)) as tasks:
        lines = [re.findall("3 ranks on 2 nodes. This node has (.)", log) for _, log in finished(tasks)]
    assert (lines, metric_lines(tmp_path)[-1]["world_size"]) == ([["2"], [], ["1"]], 3)


@pytest.mark.slow
def test_a_ranks_child_process_does_not_take_itself_for_that_rank(tmp_path):
    (script := tmp_path / "nested.py").write_text(
        "import os, sys, fastload\n"
        "CHILD = 'from fastload.cluster import environments; print(environments.find_launcher().size)'\n"
        "def work():\n"
        "    os.spawnl(os.P_WAIT, sys.executable, sys.executable, '-c', CHILD)\n"
        "if __name__ == '__main__':\n"
        "    fastload.launch(work, procs_per_node=2)\n"
    )
    assert reports([sys.executable, script]) == ["1", "1"]


@pytest.mark.slow
def test_train_under_the_old_launcher(photos, tmp_path):
    command = ["-m", "fastload", "train", photos, *SMALL, *settings(steps=2), "--out", tmp_path, "--procs-per-node", 2]
    with started([*torchrun("torch.distributed.launch", 2), *command]) as processes:
        assert finished(processes)[0][1].count("global batch 12 in") == 1
    assert metric_lines(tmp_path)[-1]["world_size"] == 2


@pytest.mark.slow
def test_an_exception_is_reported_with_its_rank(reporter):
    with started([sys.executable, reporter, "fail"]) as processes:
        assert re.search(r"Rank 1 on node 0 .* failed:.*KeyError: 'mine'", finished(processes, 1)[0][1], re.S)


def test_a_crash_in_native_code_shows_where_the_rank_was(tmp_path):
    (script := tmp_path / "crashing.py").write_text(
        "import ctypes, resource, fastload\n"
        "def read_nowhere():\n"
        "    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "    ctypes.string_at(0)\n"
        "if __name__ == '__main__':\n"
        "    fastload.launch(read_nowhere)\n"
    )
    with started([sys.executable, script]) as processes:
        assert re.search(r"line 4 in read_nowhere.*Rank 0 .* was killed by SIGSEGV", finished(processes, 1)[0][1], re.S)


def test_an_abort_while_python_shuts_down_does_not_fail_a_finished_job(tmp_path):
    (script := tmp_path / "late.py").write_text(
        "import atexit, os, resource, fastload\n"
        "def work():\n"
        "    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "    atexit.register(os.abort)\n"
        "if __name__ == '__main__':\n"
        "    fastload.launch(work)\n"
        "    print('ended well')\n"
    )
    assert reports([sys.executable, script]) == ["ended well"]


def test_a_function_that_cannot_be_imported_is_refused():
    with pytest.raises(FastloadError, match=r"top level of a \.py file"):
        launch(lambda: None, procs_per_node=2)
