import re
import shutil

import pytest
import torch
import yaml

from fastload.runs import checkpoints
from fastload.terminal import PROGRESS_COLUMNS
from tests.commands import FASTLOAD, SMALL, fastload, final_state, finished, metric_lines, settings, started
from tests.pictures import picture, write_beton

COMMAND = [
    *SMALL,
    "--procs-per-node",
    2,
    *settings(steps=7, model__drop_path=0.3, checkpoint_every=2, loss__centering="centering"),
]


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    _, log = fastload("train", photos, *COMMAND, "--out", run)
    return run, log


@pytest.mark.slow
def test_run_folder_and_output(unbroken):
    run, log = unbroken
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["order"] == "random"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        f"step-0000000{n}.safetensors" for n in (6, 7)
    ]
    last = metric_lines(run)[-1]
    assert (last["step"], last["global_batch"], last["world_size"]) == (7, 12, 2)
    assert last["images_per_s"] > 0 < last["loss"]
    assert all(text in log for text in ("global batch 12", "images/s", "data wait", "left"))
    assert max(len(line) for line in log.splitlines() if line.endswith(" left")) <= PROGRESS_COLUMNS
    assert (log.count("step 7/7"), "\x1b" in log) == (1, False)
    # A busy machine can make a rank a straggler, or have it wait for data. No other warning is in order.
    assert not re.findall(r"Warning(?!: Rank \d+ (?:waits for data|on node \d+ is a straggler)).*", log)


def test_resuming_past_a_damaged_checkpoint_is_bit_identical(photos, unbroken, tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    fastload("train", photos, *COMMAND, "--out", tmp_path, "--stop-after", 3)
    assert metric_lines(tmp_path)[-1]["step"] == 3
    newest = tmp_path / "checkpoints/step-00000003.safetensors"
    content = bytearray(newest.read_bytes())
    content[-5000] ^= 1
    newest.write_bytes(content)
    _, log = fastload("train", photos, "--procs-per-node", 2, "--out", tmp_path)  # settings from the folder
    assert "is damaged" in log
    assert (tmp_path / "checkpoints/damaged-step-00000003").exists()
    assert (tmp_path / "config.before-1.yaml").read_text() == "# mine"
    assert "resuming after step 2" in log
    expected = final_state(unbroken[0])
    assert all(torch.equal(tensor, expected[name]) for name, tensor in final_state(tmp_path).items())
    assert [line.get("loss") for line in metric_lines(tmp_path)] == [
        line.get("loss") for line in metric_lines(unbroken[0])
    ]


@pytest.mark.slow
def test_changed_settings_and_data_are_named(photos, unbroken, tmp_path):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    assert "seed: was 0, is now 1" in fastload("train", photos, *COMMAND, "--out", run, *settings(seed=1), status=2)[1]
    other = write_beton(tmp_path / "other.beton", [picture(seed) for seed in range(12)])
    assert "on other data" in fastload("train", other, *COMMAND, "--out", run, status=2)[1]
    assert metric_lines(run) == metric_lines(unbroken[0])


def test_the_flags_of_another_method_are_refused_as_such(photos, unbroken):
    _, log = fastload("train", photos, "--teacher", unbroken[0], "--out", unbroken[0], status=2)
    assert "holds a run of the method dinov2, not distill" in log


@pytest.mark.slow
def test_a_full_disk_during_a_save_leaves_the_one_before(photos, tmp_path):
    fastload("train", photos, *COMMAND, "--out", tmp_path, "--stop-after", 1)
    with started(["prlimit", "--fsize=200000", *FASTLOAD, "train", photos, *COMMAND, "--out", tmp_path]) as process:
        assert re.search("Cannot save a checkpoint .* File too large", finished(process, 1)[0][1])
    assert checkpoints.newest_intact(tmp_path).step == 1
