"""Training across a real link between two network namespaces: what crosses it, and what faults do."""

import json
import re
import signal
import sys
import time

import psutil
import pytest
import torch

from tests.commands import (
    FASTLOAD,
    SMALL,
    fastload,
    final_state,
    finished,
    host_commands,
    metric_lines,
    ranks_of,
    settings,
    started,
    wait_until,
)
from tests.hosts import ADDRESS

pytestmark = pytest.mark.slow

ENDLESS = [*SMALL, *settings(steps=100_000, checkpoint_every=5)]


def steps_done(run):
    return max((line["step"] for line in metric_lines(run)), default=0)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        (["--procs-per-node", 2, *settings(compute__micro_batch=2)], 0.49, 0.55),
        (["--procs-per-node", 2, "--sharding", "none"], 0.49, 0.55),
        (["--sync-every", 8], 0.06, 0.1),
    ],
)
def test_bytes_on_the_link(hosts, photos, tmp_path, options, least, most):
    """Start-up and evaluation are counted too. Timing the link sends up to one and a half times the student."""
    arguments = ["train", photos, *SMALL, *settings(steps=16, head__hidden=1024, loss__centering="centering"), *options]
    with started(*reversed(host_commands(hosts, arguments, [tmp_path / "a", tmp_path / "b"]))) as nodes:
        for _, log in finished(nodes):  # no library's warning, no escape code, and one plan however many ranks
            assert (re.findall(r"^\[.*|.*\wWarning.*|\x1b", log, re.M), log.count("\nmodel ")) == ([], 1), log
    first, second = final_state(tmp_path / "a"), final_state(tmp_path / "b")
    assert all(torch.equal(first[name], second[name]) for name in first if not name.startswith("adam"))
    student_bytes = sum(tensor.nbytes for name, tensor in first.items() if name.startswith("student"))
    students = [sent / student_bytes for sent in hosts.sent_bytes()]
    assert all(16 * least <= sent <= 16 * most + 1.5 for sent in students), students


IMPATIENT = """
from fastload import cli
from fastload.cluster.supervision import watchdog
watchdog.SILENCE_S = 6
cli.main()
"""
FAULTS = {
    "Rank 1 on node 1 .* was killed by SIGKILL": lambda hosts, nodes: ranks_of(nodes[1])[0].kill(),
    "Rank 1 on node 1 .* is frozen": lambda hosts, nodes: ranks_of(nodes[1])[0].suspend(),
    "Lost node 1 .* its launcher ended": lambda hosts, nodes: nodes[1].kill(),
    "Lost node . .* silent": lambda hosts, nodes: hosts.set_link("down"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_ends_every_process_and_names_the_culprit(hosts, photos, tmp_path, message):
    cluster = ["--nodes", 2, "--addr", ADDRESS, "--out", tmp_path]
    command = [sys.executable, "-c", IMPATIENT, "train", photos, *ENDLESS, *cluster]
    with started(hosts.on(0, command), hosts.on(1, command)) as nodes:
        wait_until(lambda: steps_done(tmp_path) > 2)
        assert (hosts.listening(0), hosts.listening(1)) == ({ADDRESS}, {"10.0.0.2"})
        FAULTS[message](hosts, nodes)
        wait_until(lambda: not hosts.pids(), timeout=60)
        for _, log in finished(nodes[:1] if "launcher" in message else nodes, 1):
            assert re.search(f"Error: {message}", log), log


def suspended_between_merges(rank, run):
    """Leaves the rank suspended if the step that it is taking is the second of three.

    A rank that dies within a merge may leave only one node with that step. The other then takes its optimiser's state.
    """
    rank.suspend()
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    if not (is_between := steps_done(run) % 3 == 1):
        rank.resume()
    return is_between


@pytest.mark.parametrize("options", [[], ["--sync-every", 3]], ids=["exact", "local steps"])
def test_restarts_and_a_stop_leave_the_unbroken_runs_weights(hosts, photos, tmp_path, options):
    arguments = ["train", photos, *ENDLESS, *options, "--max-restarts", 1, *settings(optim__warmup_steps=0)]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    with started(*host_commands(hosts, arguments, [broken] * 2)) as nodes:
        wait_until(lambda: steps_done(broken) > 12)
        victim = ranks_of(nodes[0])[0]
        if options:
            wait_until(lambda: suspended_between_merges(victim, broken))
            time.sleep(0.5)  # The other node may be behind, and must have kept the last merge too.
        victim.kill()
        victim.wait(60)
        reached = steps_done(broken)
        wait_until(lambda: steps_done(broken) > reached + 2)
        nodes[1].send_signal(signal.SIGTERM)
        for _, log in finished(nodes, 143):
            assert all(text in log for text in ("Restart 1 of 1", "resuming after step", "the same command resumes")), (
                log
            )
    assert steps_done(broken) % (3 if options else 1) == 0
    with started(*host_commands(hosts, [*arguments, "--stop-after", steps_done(broken)], [unbroken] * 2)) as nodes:
        finished(nodes)
    expected = final_state(unbroken)
    assert all(torch.equal(tensor, expected[name]) for name, tensor in final_state(broken).items())
    if options:
        fastload("train", photos, "--out", broken, "--stop-after", steps_done(unbroken) + 1)  # on one host
        assert metric_lines(broken)[-1]["world_size"] == 1


def test_one_node_listens_on_loopback_only_and_keeps_a_second_job_out(hosts, photos, tmp_path):
    command = hosts.on(0, [*FASTLOAD, "train", photos, *ENDLESS, "--out", tmp_path])
    with started(command) as [first]:
        wait_until(lambda: steps_done(tmp_path) > 0)
        assert hosts.listening(0) == {"127.0.0.1"}
        with started(command) as second:
            assert "Another training job is writing" in finished(second, 1)[0][1]
        for process in (psutil.Process(first.pid), ranks_of(first)[0]):  # as Ctrl-C does
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in finished([first], 130)[0][1]
    assert (tmp_path / f"checkpoints/step-{steps_done(tmp_path):08}.safetensors").exists()


def test_doctor_finds_a_slow_link(hosts, photos):
    hosts.limit(20)
    doctor = ["doctor", photos, *SMALL, *settings(head__hidden=1024), "--json", "--nodes", 2, "--addr", ADDRESS]
    command = [sys.executable, "-m", "tests.doctor.known_speed", *doctor]
    with started(hosts.on(0, command), hosts.on(1, command)) as nodes:
        first, second = (json.loads(output) for output, _ in finished(nodes))
    assert first["predictions"] == second["predictions"]
    assert first["links"]["across"]["gbit_per_s"] < 0.025
    assert (first["bottleneck"], "--sync-every 8 gives" in first["advice"]) == ("link", True)
    rates = {row["choice"]: row["images_per_s"] for row in first["predictions"] if row["nodes"] == 2}
    assert rates["full"] < rates["hybrid"] < rates["sync-every 8"]
