"""A DINOv3 under each method, and in the fast step."""

import pytest
import torch

import fastload
from fastload.weights.reader import read_weights
from tests import commands
from tests.commands import final_state
from tests.conftest import require
from tests.runs.backbones import tokens
from tests.training.test_layouts import assert_same_run
from tests.weights.saving import IMAGES, dinov3_of_transformers

pytestmark = pytest.mark.slow

SHORT = {"steps": 3, "batch_size": 8, "log_every": 1, "optim.peak_lr": 0.05, "loss.koleo_weight": 0}
SHORT |= {"head.prototypes": 32, "head.hidden": 16, "optim.freeze_backbone": 0, "crops.local_crops": 2}
SHORT |= {"loss.centering": "centering"}  # Sinkhorn-Knopp would balance each micro-batch by itself.


@pytest.fixture(scope="module")
def dinov3(tmp_path_factory):
    dinov3_of_transformers(folder := tmp_path_factory.mktemp("dinov3"))
    return folder


def test_continuing_does_not_depend_on_ranks_or_micro_batches_but_on_the_scales(photos, dinov3, tmp_path):
    run = fastload.train(photos, init=dinov3, set=SHORT, out=tmp_path / "run")
    split = commands.settings(**SHORT, compute__micro_batch=2)
    commands.fastload("train", photos, "--init", dinov3, *split, "--procs-per-node", 2, "--out", tmp_path / "sharded")
    assert_same_run(tmp_path / "sharded", run, tolerance=2e-3)
    unscaled = fastload.train(photos, init=dinov3, set=SHORT | {"model.rotary_rescale": 1}, out=tmp_path / "unscaled")
    with pytest.raises(AssertionError):
        assert_same_run(unscaled, run, tolerance=2e-3)


def test_an_adapted_model_goes_back_to_transformers_without_a_key_bias(photos, dinov3, tmp_path):
    run = fastload.train(photos, init=dinov3, adapt="lora", set=SHORT | {"lora_rank": 2}, out=tmp_path / "run")
    assert final_state(run)["student.backbone.blocks.0.attn.qkv.lora_query_up"].any()
    exported = fastload.export(run, format="huggingface", out=tmp_path / "exported")
    theirs = require("transformers").AutoModel.from_pretrained(exported)
    assert all(layer.attention.k_proj.bias is None for layer in theirs.model.layer)
    torch.testing.assert_close(theirs(IMAGES).last_hidden_state, tokens(read_weights(run), IMAGES), atol=1e-4, rtol=0)
    assert not torch.allclose(theirs(IMAGES).last_hidden_state, tokens(read_weights(dinov3), IMAGES), atol=1e-3)


def test_a_classifier_keeps_its_head_in_timm_and_is_read_back(labelled, dinov3, tmp_path):
    short = {"steps": 2, "batch_size": 8}
    run = fastload.train(labelled, method="classify", init=dinov3, set=short, out=tmp_path / "run")
    expected = fastload.load_model(run)(IMAGES)
    exported = fastload.export(run, format="timm", out=tmp_path / "timm")
    theirs = require("timm").create_model(f"local-dir:{exported}", pretrained=True).eval()
    for model in (theirs, fastload.load_model(exported)):
        torch.testing.assert_close(model(IMAGES), expected, atol=1e-4, rtol=0)
    headless = fastload.export(run, format="huggingface", out=tmp_path / "transformers")
    assert read_weights(headless).head is None
