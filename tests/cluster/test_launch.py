"""A user's own loop, from the docs, under each launcher."""

import re
import sys
from pathlib import Path

import pytest

from fastload import FastloadError, launch
from tests.commands import SMALL, finished, free_address, metric_lines, settings, started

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
def test_one_task_on_a_node_starts_all_of_its_ranks(reporter):
    assert reports([*torchrun("torch.distributed.run", 1), reporter]) == ["rank 0/2 spawned", "rank 1/2 spawned"]


def test_tasks_are_joined_and_never_spawn_again(reporter):
    variables = (
        "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_LOCAL_RANK={0} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2"
    )
    port = f"MASTER_PORT={free_address().split(':')[1]}"
    commands = (["env", port, *variables.format(rank).split(), sys.executable, reporter] for rank in range(2))
    assert reports(*commands) == ["rank 0/2 joined", "rank 1/2 joined"]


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
