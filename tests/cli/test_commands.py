import json
import re
import signal
import subprocess
import sys

import pytest

from tests.commands import SMALL, fastload, finished, metric_lines, started
from tests.pictures import write_tree


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fastload", *arguments], capture_output=True, text=True
    )
    assert "Usage: fastload" in result.stdout
    assert re.search(r"\| +typer$", result.stderr, re.M)
    assert not re.search(r"\| +(torch|numba)$", result.stderr, re.M)


def test_convert_then_train_needs_no_paths(tmp_path):
    write_tree(
        tmp_path / "pets", [f"{split}/{kind}/{n}.jpg" for split in ("train", "val") for kind in "ab" for n in range(7)]
    )
    fastload("convert", "pets", cwd=tmp_path)
    fastload("train", *SMALL, "--epochs", 2, "--procs-per-node", 2, cwd=tmp_path)
    assert [line["step"] for line in metric_lines(tmp_path / "runs/pets") if "knn_top1" in line] == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["convert", "nowhere"], 1, "nowhere"),
        (["train"], 2, "Run `fastload convert"),
        (["train", "."], 1, "Convert it first"),
        (["train", "DATA", "--config", "tiny"], 2, "53 images"),
        (["train", "DATA", "--config", "tini"], 2, "Did you mean 'tiny'"),
        (["train", "DATA", "--nodes", "2"], 2, "needs --addr"),
        (["train", "DATA", *SMALL, "--out", "/dev/null/run"], 1, "Cannot write to"),
    ],
)
def test_mistakes_get_a_short_message(photos, tmp_path, arguments, status, message):
    output, error = fastload(*(photos if word == "DATA" else word for word in arguments), status=status, cwd=tmp_path)
    assert (output, message in error, error.count("\n")) == ("", True, 1), error


SIGNALLED_DEMO = """
import signal, sys
from fastload import cli
from fastload.converters import synthetic

def write_patterns(folder, counts):
    try:
        exec("signal.raise_signal(int(number))")
    except BaseException as error:
        raise ImportError("A library has made its own error of that.") from error

synthetic.write_patterns, number = write_patterns, sys.argv.pop()
cli.main()
"""


def test_a_signal_gives_any_command_its_status_and_lets_it_clean_up(tmp_path):
    command = [sys.executable, "-c", SIGNALLED_DEMO, "demo", int(signal.SIGTERM)]
    with started(command, env={"TMPDIR": str(tmp_path)}) as demo:
        assert "Traceback" not in finished(demo, 143)[0][1]
    assert not list(tmp_path.glob("fastload-*"))


def test_no_exception_is_raised_into_an_import_since_torchs_would_abort(tmp_path):
    (tmp_path / "fragile.py").write_text(
        "import os, signal\ntry:\n    signal.raise_signal(signal.SIGUSR1)\nfinally:\n    os._exit(134)\n"
    )
    fastload("train", "--method", "fragile:Method", status=138, cwd=tmp_path)


def test_bench_prints_one_json_object(photos):
    result = json.loads(fastload("bench", photos.parent, "--recipe", "center", "--seconds", 0.05, "--json")[0])
    assert min(result["images_per_s"], result["sweep"][0]["images_per_s"], *result["ms_per_image"].values()) > 0
    assert result["sweep"][0]["num_workers"] == 1
