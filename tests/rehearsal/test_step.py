"""What a step and the loader ask of a GPU, counted on the stand-in."""

import json
import sys

import pytest

from tests.commands import finished, started
from tests.rehearsal import stand_in

pytestmark = pytest.mark.slow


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
def test_the_fast_step_is_few_launches_gathers_once_and_needs_little_memory():
    kinds = [(False, False), (True, False), (True, True)]  # Each is (compiled, captured).
    found = probe(
        "steps", json.dumps([["vits14", [], 64, shards, "bf16", *kind] for shards in (1, 8) for kind in kinds])
    )
    for eager, compiled, captured in (found[:3], found[3:]):
        for counts in (compiled, captured):
            assert_lean(counts)
            assert 0 < counts["update"]["launches"] <= 40
            assert counts["peak"] <= 1.15 * eager["peak"]
            assert counts["two_micro_batches"]["collectives"] == counts["step"]["collectives"]
        assert 150 < compiled["step"]["launches"] <= 1000
        assert compiled["step"]["cudnn_calls"] > 0  # The stand-in is an H100, which takes cuDNN's attention.
        for key in ("step", "two_micro_batches"):
            assert (captured[key]["graphs"], captured[key]["collectives"]) == (1, compiled[key]["collectives"])
            assert captured[key]["launches"] <= 150
            # The graph holds all the work that is no longer launched.
            assert captured[key]["nodes"] + captured[key]["launches"] >= compiled[key]["launches"]
        assert captured["reserved"] <= captured["estimate"]
    assert found[-1]["step"]["collectives"] > 0


def test_eager_steps_never_wait_and_keep_within_the_estimate():
    cases = [
        ["vitb16", [], 32, 1, "fp16", False],
        ["vits16-rotary", [], 32, 8, "bf16", False],
        ["vitl14-reg", [], 16, 8, "bf16", False],
        ["vitl16", ["compute.activation_checkpointing=true"], 64, 8, "bf16", False],
        ["vitg14", [], 2, 1, "bf16", False],
        ["vits16", [], 32, 8, "fp32", False],
        ["vits16", ["model=resnet18"], 64, 8, "bf16", False, True],
        ["vits16", ["model=convnextv2_atto", "head.prototypes=256"], 128, 1, "bf16", False],
        ["vits16", ["model=vit_small_patch16_224", "timm.depth=8"], 64, 8, "bf16", False, True],
        ["vits16", ["optim.name=muon"], 32, 4, "bf16", False],
    ]
    for counts in (found := probe("steps", json.dumps(cases))):
        assert_lean(counts)
    # Muon takes 51 matrices there, with 15 products each. It has two all-to-alls, which count once for each message.
    update = found[-1]["update"]
    assert 0 < update["products"] <= 60 and 0 < update["collectives"] <= 2 * 8


def test_every_operation_and_field_reaches_the_gpu_without_a_wait(tmp_path):
    assert probe("everything", tmp_path) == {"renderer": "triton", "devices": ["cuda"], "waits": 0}


def test_the_loader_launches_per_batch_and_never_makes_its_consumer_wait(labelled):
    for epoch in probe("loader", labelled / "train.beton"):
        assert (epoch["renderer"], epoch["waits"]) == ("triton", 0)
        assert epoch["kernels"] == 6 * epoch["batches"]  # There are three for each view.
