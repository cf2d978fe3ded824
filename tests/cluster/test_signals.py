"""A job that a signal stops saves, and exits with 128 and the signal's number on every node."""

import os
import signal
import sys
import time

import pytest

import fastload
from fastload.cluster.signals import Interrupts
from fastload.runs.checkpoints import saved_steps
from tests.cluster.signalling import ARGUMENTS, Signalling
from tests.commands import (
    FASTLOAD,
    finished,
    free_address,
    metric_lines,
    node_commands,
    ranks_of,
    settings,
    started,
    wait_until,
)

ENDLESS = [*ARGUMENTS, *settings(steps=100_000)]


def assert_last_step_is_saved(run):
    assert saved_steps(run)[0] == metric_lines(run)[-1]["step"] > 2


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_script_ends_with_the_signals_status_once_the_run_is_saved(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNAL", name)
    with pytest.raises(SystemExit) as ending:
        fastload.train(method=Signalling(), out=tmp_path)
    assert ending.value.code == 128 + signal.Signals[name]
    assert_last_step_is_saved(tmp_path)


def test_a_scripts_own_handler_runs_after_the_save_and_cannot_make_the_run_pass_for_finished(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGUSR2")
    seen = []
    earlier = signal.signal(signal.SIGUSR2, lambda *_: seen.append(saved_steps(tmp_path)[0]))
    try:
        with pytest.raises(SystemExit, match="140"):
            fastload.train(method=Signalling(), out=tmp_path)
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert seen == [metric_lines(tmp_path)[-1]["step"]]


@pytest.mark.parametrize(
    ("names", "ends_at_once"),
    [("SIGINT SIGINT", True), ("SIGTERM SIGTERM", True), ("SIGUSR1 SIGTERM", False), ("SIGXCPU SIGXCPU", False)],
)
def test_only_asking_twice_gives_up_the_save(names, ends_at_once, monkeypatch):
    interrupts = Interrupts()
    for second, name in enumerate(names.split(), 1):
        monkeypatch.setattr(time, "monotonic", lambda second=second: second)
        interrupts.receive(signal.Signals[name])
    assert (interrupts.number, interrupts.is_insistent) == (signal.Signals[names.split()[0]], ends_at_once)


def test_a_signal_to_one_rank_stops_every_node_and_is_not_a_fault_to_restart_after(tmp_path):
    folders = [tmp_path / "0", tmp_path / "1"]
    with started(*node_commands([*ENDLESS, "--max-restarts", 1], folders), env={"SIGNAL": "SIGUSR1"}) as nodes:
        finished(nodes, 138)
    for folder in folders:
        assert_last_step_is_saved(folder)


def test_signals_to_every_process_spare_the_helpers_until_the_run_is_saved(tmp_path):
    """Slurm does this. The helpers are a DataLoader's workers and multiprocessing's resource tracker."""
    command = ["setsid", *FASTLOAD, *ENDLESS, *settings(data__num_workers=1), "--out", tmp_path]
    with started(command) as job:
        wait_until(lambda: len(metric_lines(tmp_path)) > 2)
        for number in (signal.SIGUSR1, signal.SIGTERM):
            os.killpg(job[0].pid, number)
        # Two signals that are sent at once may be handled in either order, and the first gives the status.
        [(_, log)] = finished(job, job[0].wait(240))
        assert job[0].returncode == (138 if "Stopping on SIGUSR1" in log else 143), log
    assert not any(word in log for word in ("Error", "Traceback", "resource_tracker")), log
    assert_last_step_is_saved(tmp_path)


def test_ranks_of_another_launcher_all_exit_with_the_signal_that_one_received(tmp_path):
    srun = f"SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2 MASTER_PORT={free_address().split(':')[1]}"
    places = (f"{srun} SLURM_PROCID={rank} SLURM_LOCALID={rank}".split() for rank in range(2))
    commands = (["env", *place, *FASTLOAD, *ENDLESS, "--out", tmp_path] for place in places)
    with started(*commands, env={"SIGNAL": "SIGTERM"}) as ranks:
        finished(ranks, 143)
    assert_last_step_is_saved(tmp_path)


def test_a_run_that_reaches_its_end_in_spite_of_a_signal_is_done(tmp_path):
    with started([*FASTLOAD, *ARGUMENTS, "--out", tmp_path], env={"SIGNAL": "SIGTERM", "STEP": "6"}) as job:
        [(_, log)] = finished(job)
    assert all(text in log for text in ("Stopping on SIGTERM", "Finished")), log


@pytest.mark.slow
def test_a_rank_that_is_still_importing_is_not_killed(tmp_path):
    with started([*FASTLOAD, *ENDLESS, "--out", tmp_path], fresh=True) as job:
        wait_until(lambda: ranks_of(job[0]))
        ranks_of(job[0])[0].send_signal(signal.SIGUSR2)
        assert "the same command resumes" in finished(job, 140)[0][1]


def test_nodes_that_wait_for_a_third_end_with_node_0(tmp_path):
    first, second, _ = node_commands(ENDLESS, [tmp_path] * 3)
    with started([*first, "--node-rank", 0], [*second, "--node-rank", 1]) as nodes:
        assert any("2 of 3 nodes have joined" in line for line in nodes[1].stderr)
        nodes[0].terminate()
        assert all("Stopped by SIGTERM" in log and "Traceback" not in log for _, log in finished(nodes, 143))


def test_launch_ends_the_script_around_it(tmp_path):
    (script := tmp_path / "loop.py").write_text(
        "import os, signal, time, fastload\n"
        "def work():\n"
        "    os.kill(os.getppid(), signal.SIGUSR1)\n"
        "    time.sleep(600)\n"
        "if __name__ == '__main__':\n"
        "    fastload.launch(work, max_restarts=1)\n"
    )
    with started([sys.executable, script]) as job:
        assert finished(job, 138)[0][1].splitlines()[-1] == "Error: Stopped by SIGUSR1 on node 0."
