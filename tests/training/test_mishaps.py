"""What goes wrong around a run never costs its work, and never passes for success."""

import os
import pty
import select
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch

from fastload import Beton, RankAwareSampler
from fastload.runs import checkpoints
from tests.commands import (
    FASTLOAD,
    SMALL,
    fastload,
    final_state,
    finished,
    metric_lines,
    settings,
    started,
    wait_until,
)
from tests.pictures import picture, write_beton


@contextmanager
def in_own_session(arguments, output):
    with started(["setsid", *FASTLOAD, *arguments], output=output) as [process]:
        os.close(output)
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(("connect", "signals"), [(os.pipe, [signal.SIGINT]), (pty.openpty, [signal.SIGHUP] * 2)])
def test_a_closed_pipe_or_terminal_costs_no_save(photos, tmp_path, connect, signals):
    reader, writer = connect()
    with in_own_session(["train", photos, *SMALL, *settings(steps=10**6), "--out", tmp_path], writer) as process:

        def has_stepped():
            if select.select([reader], [], [], 0)[0]:
                os.read(reader, 1 << 16)
            return len(metric_lines(tmp_path)) > 3

        wait_until(has_stepped)
        os.close(reader)
        for number in signals:
            os.killpg(process.pid, number)
        assert process.wait(60) == 128 + signals[0]
    assert checkpoints.newest_intact(tmp_path).step == metric_lines(tmp_path)[-1]["step"]


@pytest.mark.slow
def test_a_stop_interrupts_evaluation(tmp_path):
    """Left alone, this evaluation takes many minutes."""
    images = [picture(0, 8, 8)] * 30_000
    write_beton(tmp_path / "train.beton", images), write_beton(tmp_path / "val.beton", images)
    large = settings(crops__global_size=448, eval__bank=30_000, eval__queries=30_000)
    with started(
        [*FASTLOAD, "train", tmp_path, *SMALL, *large, "--procs-per-node", 2, "--out", tmp_path / "run"]
    ) as run:
        assert any("evaluating: features of" in line for line in run[0].stderr)
        run[0].terminate()
        assert "Stopped at step 0" in finished(run, 143, timeout=30)[0][1]


@pytest.fixture
def data(photos, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(photos, tmp_path / "data/train.beton"), shutil.copy(photos, tmp_path / "data/val.beton")
    return tmp_path / "data"


@pytest.mark.slow
def test_data_that_is_deleted_or_replaced_in_mid_run_is_still_the_runs_data(data, tmp_path):
    run, frozen = tmp_path / "run", settings(steps=150, teacher__momentum="[1, 1]")
    with started([*FASTLOAD, "train", data, *SMALL, *frozen, "--out", run]) as process:
        wait_until(lambda: metric_lines(run))
        (data / "train.beton").unlink()
        write_beton(data / "val.beton", [picture(99)] * 9)
        finished(process)
    results = [(line["knn_top1"], line["effective_rank"]) for line in metric_lines(run) if "knn_top1" in line]
    assert results == [results[0]] * 4


@pytest.mark.slow
def test_a_failed_evaluation_is_reported_and_made_up_for(data, tmp_path):
    run = tmp_path / os.fsdecode(b"caf\xe9\n\x1b[1mrun")
    command = ["train", data, *SMALL, *settings(steps=4), "--out", run]
    fastload(*command, "--stop-after", 2)
    whole = (data / "val.beton").read_bytes()
    at = int(Beton(data / "val.beton").structure.rows["image"]["pointer"][5]) + 99
    (data / "val.beton").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    assert "fails its checksum" in fastload(*command, status=1)[1]
    report = (run / "report.html").read_text()
    assert all(text in report for text in ("The run failed", "fails its checksum", "Step 4 of 4", "base64"))
    assert checkpoints.newest_intact(run).step == 4

    (data / "val.beton").write_bytes(whole)
    _, log = fastload(*command)
    assert log.partition("Finished. See ")[2].splitlines()[0].endswith("caf\\udce9\\n\\x1b[1mrun/report.html")
    assert metric_lines(run)[-1].keys() >= {"step", "knn_top1"}
    assert "The run failed" not in (run / "report.html").read_text()
    fastload("export", run, "--format", "huggingface", "--out", run / "exported")
    fastload("eval", run / "exported", data)


@pytest.mark.parametrize(("steps", "problem"), [(16, "steps in a row were not finite"), (40, "20 steps in a row")])
def test_a_run_that_diverges_fails(photos, tmp_path, steps, problem):
    _, log = fastload("train", photos, *SMALL, *settings(steps=steps, optim__peak_lr=1e30), "--out", tmp_path, status=1)
    assert problem in log
    assert problem in (tmp_path / "report.html").read_text()
    assert ("Finished" in log, checkpoints.saved_steps(tmp_path)) == (False, [])


@pytest.mark.slow
def test_a_damaged_training_image_ends_the_run_with_its_work_saved(data, tmp_path):
    """Only one of the two ranks meets it. The step in which it does must leave no trace."""
    command = ["train", data / "train.beton", *SMALL, *settings(steps=4, eval__bank=1), "--procs-per-node", 2]
    fastload(*command, "--out", tmp_path / "unbroken")
    whole, beton = (data / "train.beton").read_bytes(), Beton(data / "train.beton")
    third_batch = list(RankAwareSampler(beton, batch_size=12))[24:36]
    index = next(index for index in third_batch if index not in (0, 17, 34, 52))  # The report shows those four.
    at = int(beton.structure.rows["image"]["pointer"][index]) + 99
    (data / "train.beton").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    _, log = fastload(*command, "--out", tmp_path / "run", status=1)
    assert f"Sample {index} " in log
    assert "Step 2 is saved" in log
    (data / "train.beton").write_bytes(whole)
    fastload(*command, "--out", tmp_path / "run")
    torch.testing.assert_close(final_state(tmp_path / "run"), final_state(tmp_path / "unbroken"), rtol=0, atol=0)
