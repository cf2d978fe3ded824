"""A job that may start its ranks again forks them from a server. To the user's code they are as spawned ones."""

import json
import os
import signal
import sys

import pytest

from fastload import train
from fastload.cluster.launcher import Launch
from fastload.loader.native import loading, worker
from fastload.loader.native.jpeg import decoding
from fastload.training.checks import compiled
from tests.commands import finished, fork_server_of, free_address, ranks_of, started, wait_until

LIBRARY = """
import os
loaded_in = None
def load():
    global loaded_in
    if os.environ["CASE"] == "crash":
        os._exit(1)
    loaded_in = os.getpid()
"""
SCRIPT = """
import atexit, json, multiprocessing, os, signal, sys, time
from pathlib import Path
import numpy.random, psutil, torch
import library
from fastload.cluster.launcher import Launch
from fastload.cluster.rank import Warming
from fastload.cluster.rendezvous import gathering

gathering._LISTENING_S = 0
ran_in, case = os.getpid(), os.environ["CASE"]

def fill_caches(_):
    Path("cache").touch()
    if case == "slow":
        time.sleep(600)
    raise ValueError("The ranks would report this.")

def compile_step(local_rank):
    time.sleep(0.5)
    Path(f"compiled-{local_rank}").touch()

def work():
    if case in ("endless", "elastic"):
        Path(f"running-{os.environ['RANK']}").touch()
        time.sleep(600)
    if case == "lose the server" and not Path("lost").exists():
        torch.distributed.barrier()
        if os.environ["RANK"] == "0":
            Path("lost").touch()
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    seen = {
        "is forked": library.loaded_in == os.getppid(),
        "ran the script": ran_in == os.getpid(),
        "variables": sorted(name for name in os.environ if name.startswith(("PYTHON", "FASTLOAD_FORK"))),
        "start method": multiprocessing.get_start_method(),
        "draws": [numpy.random.rand(), torch.rand(()).item()],
    }
    atexit.register(os.write, 1, json.dumps(seen).encode() + b"\\n")

if __name__ == "__main__":
    nodes = {"nodes": 2, "addr": sys.argv[1]} if sys.argv[1:] else {}
    job = Launch(procs_per_node=2, max_restarts=1, min_nodes=1 if case == "elastic" else None, **nodes)
    job.run(work, (), warming=Warming(["numpy.random"], library.load, fill_caches, compile_step))
    alive = [child for child in psutil.Process().children() if child.status() != "zombie"]
    assert not any("forkserver" in " ".join(child.cmdline()) for child in alive)
"""


@pytest.fixture
def start(tmp_path):
    """The current folder has a file that would hide a library, if the server looked there."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/library.py").write_text(LIBRARY)
    (script := tmp_path / "code/script.py").write_text(SCRIPT)
    (tmp_path / "library.py").write_text("raise SystemExit('This is the wrong module.')")

    def start(case, *arguments, fresh=False):
        return started(["setsid", sys.executable, script, *arguments], cwd=tmp_path, env={"CASE": case}, fresh=fresh)

    return start


@pytest.mark.slow
def test_forked_ranks_are_like_spawned_ones(start):
    with start("plain", fresh=True) as job:
        [(output, log)] = finished(job)
    first, second = map(json.loads, output.splitlines())
    assert all(ours != theirs for ours, theirs in zip(first.pop("draws"), second.pop("draws"), strict=True))
    variables = sorted(name for name in os.environ if name.startswith(("PYTHON", "FASTLOAD_FORK")))
    expected = {"is forked": True, "ran the script": True, "variables": variables, "start method": "spawn"}
    assert (first, second, log) == (expected, expected, "")


@pytest.mark.parametrize(
    ("case", "is_forked", "message"),
    [("lose the server", True, "Restart 1 of 1"), ("crash", False, "cannot be forked")],
)
def test_a_server_that_dies_is_replaced_and_one_that_cannot_start_is_done_without(start, case, is_forked, message):
    with start(case) as job:
        [(output, log)] = finished(job)
    assert [json.loads(line)["is forked"] for line in output.splitlines()] == [is_forked] * 2
    assert log.count(message) == 1, log


def test_even_frozen_ranks_die_with_their_launcher(start, tmp_path):
    with start("endless") as [launcher]:
        wait_until(lambda: len(list(tmp_path.glob("running-*"))) == 2)
        first, second = ranks_of(launcher)
        first.suspend(), second.suspend()
        launcher.kill()
        launcher.communicate(timeout=30)  # Its pipes close only when all that share them are gone.
    assert launcher.returncode == -signal.SIGKILL


def test_a_node_fills_its_caches_before_it_meets_the_others_and_a_signal_ends_that(start, tmp_path):
    with start("slow", free_address()) as job:
        wait_until((tmp_path / "cache").exists)
        os.killpg(job[0].pid, signal.SIGTERM)
        [(_, log)] = finished(job, 143, timeout=30)
    assert log == "Error: Stopped by SIGTERM before the ranks had started.\n"


def test_the_caches_that_are_filled_are_the_loaders(photos, tmp_path, monkeypatch):
    """A launcher passes over an error in this, so no other test would see one."""
    loaded, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda wanted, later=(): (loaded.extend(wanted), load(wanted, later)))
    monkeypatch.setattr(Launch, "run", lambda *_, warming, **__: warming.fill_caches(0))
    train(photos, config="tiny", batch_size=12, out=tmp_path)
    assert {worker.serve, decoding.decode} <= set(loaded)


def test_a_node_compiles_before_it_makes_a_running_job_pause_and_not_before_the_first_start(start, tmp_path):
    address = free_address()
    with start("elastic", address) as [first]:
        with start("elastic", address):
            wait_until(lambda: len(list(tmp_path.glob("running-*"))) == 4)
            assert not list(tmp_path.glob("compiled-*"))
        assert any("Training on 1 of 2" in line for line in first.stderr)
        with start("elastic", address):
            assert any("is joining" in line for line in first.stderr)
            assert sorted(path.name for path in tmp_path.glob("compiled-*")) == ["compiled-0", "compiled-1"]


def test_the_step_is_compiled_for_the_micro_batches_of_the_whole_job(photos, tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(compiled, "find_problem", lambda *given: sizes.append(list(map(len, given[-1].slots))))
    monkeypatch.setattr(Launch, "run", lambda *_, warming, **__: warming.compile_step(1))
    cluster = {"nodes": 3, "min_nodes": 2, "procs_per_node": 2, "addr": free_address()}
    train(
        photos,
        config="tiny",
        batch_size=48,
        set={"compute.compile": True, "compute.micro_batch": 5},
        out=tmp_path,
        **cluster,
    )
    assert sizes == [[4, 4]]


def test_ranks_are_spawned_if_the_server_dies_while_the_nodes_meet(start):
    address = free_address()
    with start("plain", address) as [first]:
        assert any("Waiting" in line for line in first.stderr)
        fork_server_of(first).kill()
        with start("plain", address) as [second]:
            outputs = [output for output, _ in finished([first, second])]
    assert [json.loads(output.splitlines()[0])["is forked"] for output in outputs] == [False, True]
