"""A failure of a user's data, or of the link between nodes that take local steps, keeps what was learnt."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastload
from fastload import FastloadError
from fastload.runs import checkpoints
from tests.commands import final_state, finished, metric_lines, node_commands, settings, started, wait_until
from tests.methods.own import Own, Points

LOCAL_STEPS = ["--sync-every", 3, "--sync-overlap", 1, "--wire", "int8"]


class Fragile(Own):
    """While the file in $BROKEN exists, the last rank's reading for the 8th step fails, or takes long."""

    def dataset(self, path):
        return FragilePoints()

    def prepare(self, batch, micro_step):
        FragilePoints.last_step = micro_step.step + 1
        return batch


class FragilePoints(Points):
    last_step = 0

    def __getitem__(self, index):
        if self.last_step == 7 and dist.get_rank() == dist.get_world_size() - 1 and Path(os.environ["BROKEN"]).exists():
            FragilePoints.last_step = 0
            if not os.environ.get("STALL_S"):
                raise ValueError("the disk has gone")
            time.sleep(float(os.environ["STALL_S"]))
        return super().__getitem__(index)


@pytest.fixture
def broken(tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN", str(tmp_path / "broken"))
    (tmp_path / "broken").touch()
    return tmp_path / "broken"


def numbered_nodes(folders, *options):
    arguments = ["train", "--method", "tests.training.test_saving_on_faults:Fragile", *LOCAL_STEPS, *options]
    return [[*command, "--node-rank", node] for node, command in enumerate(node_commands(arguments, folders))]


def run_nodes(folders, *options, status=0):
    with started(*numbered_nodes(folders, *settings(steps=10), *options)) as nodes:
        return finished(nodes, status)


def test_any_error_in_a_users_data_set_saves_the_step_before(broken, tmp_path):
    with pytest.raises(FastloadError, match=r"(?s)in __getitem__.*ValueError: the disk has gone.*Step 7 is saved"):
        fastload.train(method=Fragile(), set={"steps": 10}, out=tmp_path / "run")
    assert checkpoints.saved_steps(tmp_path / "run") == [7]


@pytest.mark.slow
def test_under_local_steps_failing_data_saves_the_last_merge_and_a_stall_is_no_hang(broken, tmp_path, monkeypatch):
    shared, unbroken = [tmp_path / "shared"] * 2, [tmp_path / "0", tmp_path / "1"]
    for _, log in run_nodes(shared, "--mirror", tmp_path / "mirror", status=1):
        assert "the disk has gone" in log
        assert "Step 6 is saved" in log
    assert checkpoints.saved_steps(shared[0]) == checkpoints.saved_steps(tmp_path / "mirror") == [6]
    monkeypatch.setenv("STALL_S", "8")
    run_nodes(unbroken, *settings(compute__hang_seconds=3))
    broken.unlink()
    run_nodes(shared)
    torch.testing.assert_close(final_state(shared[0]), final_state(unbroken[0]), rtol=0, atol=0)


def test_under_local_steps_a_lost_node_saves_the_last_merge(broken, tmp_path):
    broken.unlink()
    folders = [tmp_path / "0", tmp_path / "1"]
    with started(*numbered_nodes(folders, *settings(steps=10**5), "--mirror", tmp_path / "mirror")) as nodes:
        wait_until(lambda: len(metric_lines(folders[0])) > 10)
        nodes[1].send_signal(signal.SIGKILL)
        log = finished(nodes[:1], status=1)[0][1]
    saved = checkpoints.kept(tmp_path / "mirror", "last").step
    assert f"Step {saved:,} is saved" in log
    assert saved % 3 == 0
    assert saved >= metric_lines(folders[0])[-1]["step"] - 3
