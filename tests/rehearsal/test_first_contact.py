"""Machines that are broken as users' are: an old driver, no compiler, too little memory, NCCL that hangs or lies."""

import json
import re
import sys

import pytest

from tests.commands import SMALL, fastload, finished, metric_lines, settings, started
from tests.rehearsal.stand_in import environment
from tests.rehearsal.test_commands import EAGER

pytestmark = pytest.mark.slow

# The ranks import this file too, so they get the shorter deadline.
IMPATIENT = """
from fastload import cli
from fastload.cluster.supervision import collective_check
collective_check.DEADLINE_S = 12
if __name__ == "__main__":
    cli.main()
"""


@pytest.mark.parametrize(
    ("machine", "cause"), [({"driver": 12040}, "needs NVIDIA driver 580"), ({"sm": 70}, "no kernels for sm_70")]
)
def test_gpus_that_torch_cannot_use_never_change_the_preset_quietly(labelled, tmp_path, machine, cause):
    _, refusal = fastload("train", labelled, "--out", tmp_path, env=environment(**machine), status=1)
    assert not list(tmp_path.iterdir())
    _, log = fastload("train", labelled, *SMALL, *settings(steps=1), "--out", tmp_path, env=environment(**machine))
    for text, opening in ((refusal, "Error"), (log, "Warning: running on the CPU")):
        assert re.match(rf"{opening}.*{cause}.*\n  pip install torch==[\d.]+\+cu126 --index-url \S+/cu126\n", text)
    assert "on cpu, fp32" in log
    assert "UserWarning" not in log
    output, _ = fastload("doctor", labelled, "--json", env=environment(**machine), status=1)
    assert cause in json.loads(output)["findings"][0]["problem"]


def test_a_missing_compiler_is_named_once(labelled, tmp_path):
    broken = environment(gpus=2) | {"CC": "/no/such/gcc", "TRITON_CACHE_DIR": str(tmp_path / "empty")}
    _, log = fastload(
        "train", labelled, *SMALL, *settings(steps=2, eval__every=1), "--out", tmp_path / "run", env=broken
    )
    assert (log.count("Triton"), log.count("apt install gcc"), log.count(": k-NN accuracy")) == (1, 1, 3)
    assert "on cuda, bf16, eager" in log


def test_a_model_that_cannot_fit_is_refused(labelled, tmp_path):
    train = ["train", labelled, "--config", "vitg14", "--batch-size", 8, "--out", tmp_path]
    _, message = fastload(*train, env=environment(gb=22), status=2)
    assert re.fullmatch(r"Error: The model does not fit.*use 4 such GPUs.*--config vitl14\.\n", message)


def test_wrong_sums_stop_the_start(labelled, tmp_path):
    _, message = fastload("train", labelled, *EAGER, "--out", tmp_path, env=environment(gpus=2, reads=1), status=1)
    assert "wrong sums from an all-reduce" in message


def test_doctor_gives_its_findings_before_the_all_reduce_that_hangs(labelled, tmp_path):
    (tmp_path / "impatient.py").write_text(IMPATIENT)
    broken = environment(gpus=2, hangs_after=0) | {"NCCL_P2P_DISABLE": "1"}
    with started([sys.executable, tmp_path / "impatient.py", "doctor", labelled, *EAGER], env=broken) as processes:
        [(_, log)] = finished(processes, status=1)
    assert re.search(r"peer-to-peer transport is switched off.*The job hangs: the first all-reduce.*ACS", log, re.S)


def test_a_step_that_hangs_is_ended_with_each_ranks_place(labelled, tmp_path):
    train = ["train", labelled, *EAGER, *settings(steps=500, compute__hang_seconds=4), "--out", tmp_path]
    _, log = fastload(*train, env=environment(gpus=2, hangs_after=300), status=1)
    step = metric_lines(tmp_path)[-1]["step"] + 1
    assert re.search(rf"The job hangs: step {step} has not ended.*\n  ranks? 0.*: step {step}, .*\.py:\d+\)\n", log)
