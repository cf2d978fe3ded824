"""What a step and the loader ask of a GPU, counted on the stand-in."""

import json
import sys

import pytest

from tests.commands import finished, started
from tests.rehearsal import stand_in


def probe(*arguments):
    with started([sys.executable, "-m", "tests.rehearsal.probe", *arguments], env=stand_in.environment()) as processes:
        return json.loads(finished(processes, timeout=800)[0][0].splitlines()[-1])


def assert_lean(counts):
    assert (counts["reading_a_value"]["waits"], counts["step"]["waits"], counts["two_micro_batches"]["waits"]) == (
        1,
        0,
        0,
    )
    assert 0.65 * counts["estimate"] < counts["peak"] <= counts["estimate"]
    assert counts["peak_of_two"] <= counts["estimate"] + counts["holding"]


@pytest.mark.timeout(900)
def test_the_compiled_step_is_few_launches_and_gathers_once():
    alone, sharded = probe("steps", json.dumps([["vits14", [], 64, shards, "bf16", True] for shards in (1, 8)]))
    for counts in (alone, sharded):
        assert_lean(counts)
        assert 0 < counts["update"]["launches"] <= 40 < counts["step"]["launches"] <= 1000
    assert sharded["two_micro_batches"]["collectives"] == sharded["step"]["collectives"] > 0


def test_eager_steps_never_wait_and_keep_within_the_estimate():
    cases = [
        ["vitb16", [], 32, 1, "fp16", False],
        ["vitl14-reg", [], 16, 8, "bf16", False],
        ["vitl16", ["compute.activation_checkpointing=true"], 64, 8, "bf16", False],
        ["vitg14", [], 2, 1, "bf16", False],
        ["vits16", [], 32, 8, "fp32", False],
    ]
    for counts in probe("steps", json.dumps(cases)):
        assert_lean(counts)


def test_every_operation_and_field_reaches_the_gpu_without_a_wait(tmp_path):
    assert probe("everything", tmp_path) == {"renderer": "triton", "devices": ["cuda"], "waits": 0}


def test_the_loader_launches_per_batch_and_never_makes_its_consumer_wait(labelled):
    for epoch in probe("loader", labelled / "train.beton"):
        assert (epoch["renderer"], epoch["waits"]) == ("triton", 0)
        assert epoch["kernels"] == 6 * epoch["batches"]  # There are three for each view.
