"""benchmarks/gpu_check.py: its schedule, and that its comparisons can fail."""

import json
import os
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import save_file

from benchmarks import gpu_schedule
from benchmarks.gpu_kit import ROOT
from benchmarks.gpu_runs import require_identical
from benchmarks.gpu_schedule import Job, Report
from fastload.runs import checkpoints
from tests.commands import finished, started, wait_until
from tests.gpu import checks

# This part leaves a child in a group of its own, and an orphan. It then ignores requests to end, and hangs.
HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], process_group=0).pid
orphan = int(subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True))
print("about to hang")
record("pids", [os.getpid(), child, orphan])
time.sleep(600)
"""


def job(name, code="", limit_s=300, needs_quiet=True):
    start = "import os, sys\nfrom benchmarks.gpu_schedule import record\n"
    return Job(name, [sys.executable, "-c", start + code], limit_s, needs_quiet)


def saved(report):
    return json.loads(report.path.read_text())["parts"]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return Report(tmp_path / "out", "gpu", {})


@pytest.mark.parametrize(("leap_s", "after_it"), [(400, "passed"), (2000, "not reached")], ids=["limit", "deadline"])
def test_a_hung_part_is_cut_with_all_its_processes_and_keeps_its_findings(report, monkeypatch, leap_s, after_it):
    """The schedule's clock stands still until the part's finding is on disk, and then leaps."""

    class Clock:
        sleep = staticmethod(gpu_schedule.time.sleep)
        monotonic = staticmethod(lambda: leap_s if report.path.exists() and "pids" in report.path.read_text() else 0)

    monkeypatch.setattr(gpu_schedule, "time", Clock)
    jobs = [job("fails", "1 / 0"), job("hangs", HANGS), job("last")]
    assert gpu_schedule.run(jobs, report, 1000) == {"fails": "failed", "hangs": "cut", "last": after_it}
    parts = saved(report)
    assert "ZeroDivisionError" in parts["fails"]["last_lines"][-1]
    assert "about to hang" in report.log.read_text()
    wait_until(lambda: not any(map(is_alive, parts["hangs"]["findings"]["pids"])))
    assert sorted(path.name for path in report.path.parent.iterdir()) == ["gpu.json", "gpu.log"]


def test_a_second_command_goes_on_with_the_rest(report, capsys):
    stops = job("stops", "import time\nos.kill(os.getppid(), 15)\ntime.sleep(600)")
    first, unfit = job("first", "record('a', 1)"), job("unfit", f"sys.exit({gpu_schedule.EXIT_IF_LEFT_OUT})")
    with pytest.raises(SystemExit) as ending:
        gpu_schedule.conclude(gpu_schedule.run([first, stops, unfit], report, 300))
    assert ending.value.code == 1
    assert "--parts unfit,stops\n" in capsys.readouterr().out
    with pytest.raises(SystemExit) as ending:
        gpu_schedule.conclude(gpu_schedule.run([unfit, job("stops")], Report(report.path.parent, "gpu", {}), 300))
    assert ending.value.code == 0
    found = {name: (part["status"], part["findings"]) for name, part in saved(report).items()}
    assert found == {"first": ("passed", {"a": 1}), "stops": ("passed", {}), "unfit": ("left out", {})}


def test_only_parts_that_measure_nothing_run_side_by_side(report, capsys):
    jobs = [job(name, needs_quiet=name == "quiet") for name in ("a", "b", "quiet", "c")]
    gpu_schedule.run(jobs, report, 300, side_by_side=4)
    events = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert events == ["started", "started", "passed", "passed", "started", "passed", "started", "passed"]


def test_replicas_must_agree_in_every_bit(tmp_path):
    def save(run, weight, moment=0.0):
        (path := checkpoints.path_of(tmp_path / run, 4)).parent.mkdir(parents=True, exist_ok=True)
        save_file({"student.w": torch.tensor([weight]), "adam_mean.w": torch.tensor([moment])}, path)
        return tmp_path / run

    assert require_identical(save("a", 1.0), save("b", 1.0, 2.0), ("adam",)) == {"step": 4, "identical_tensors": 1}
    with pytest.raises(AssertionError, match="differ in 1 of 2"):
        require_identical(save("a", 1.0), save("b", 1 + 2**-23))
    with pytest.raises(AssertionError, match="not finite"):
        require_identical(save("a", torch.nan), save("b", torch.nan))


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("0, 9000\n{pid}, 5\n", (5 << 20, "the driver")),
        ("0, 6\n", (6 << 20, "the driver")),
        ("0, 9000\n0, 6\n", (7, "torch's allocator")),
        ("{pid}, [N/A]\n", (7, "torch's allocator")),
    ],
)
def test_other_processes_do_not_count_as_the_loaders_memory(tmp_path, monkeypatch, listed, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listed.format(pid=os.getpid())}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 7)
    assert checks.own_gpu_memory() == expected


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_part_passes_its_rehearsal_on_the_cpu(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--device", "cpu", "--seconds", "1700"]
    with started([*command, "--out", tmp_path]) as check:
        finished(check, timeout=1750)
    parts = json.loads((tmp_path / "gpu-rehearsal.json").read_text())["parts"]
    assert all(part["status"] == "passed" for name, part in parts.items() if not name.startswith("step-")), parts
