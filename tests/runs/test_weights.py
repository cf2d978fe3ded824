"""Weights in and out, against real transformers and timm."""

import itertools
import json

import pytest
import torch

from fastload import FastloadError
from fastload.weights import layouts
from fastload.weights.export import export
from fastload.weights.reader import locate, read_weights
from tests.commands import fastload, final_state, metric_lines, settings
from tests.conftest import require
from tests.runs.backbones import random_weights, tokens

SHAPES = {
    "an MLP ratio of 2.5": {"mlp_ratio": 2.5},
    "registers and SwiGLU": {"registers": 4, "ffn": "swiglu", "position_offset": 0, "position_antialias": True},
    "a larger table and a narrow SwiGLU": {"position_grid": 9, "ffn": "swiglu", "mlp_ratio": 2.3},
    "a larger table and registers": {
        "position_grid": 9,
        "registers": 2,
        "position_offset": 0,
        "position_antialias": True,
    },
}


@pytest.mark.parametrize("name", SHAPES)
def test_exports_give_our_features_in_transformers_and_timm(tmp_path, name):
    transformers, timm = require("transformers"), require("timm")
    weights, images = random_weights(**SHAPES[name]), torch.randn(3, 3, 28, 28)
    expected = tokens(weights, images)
    export(weights, "huggingface", tmp_path / "hf")
    theirs, loading = transformers.AutoModel.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(theirs(images).last_hidden_state, expected, atol=1e-4, rtol=0)
    for path in (tmp_path / "timm", tmp_path / "timm.pth"):
        call = export(weights, "timm", path)[0].removeprefix("Load it with ").removesuffix(".")
        torch.testing.assert_close(
            eval(call, {"timm": timm}).eval().forward_features(images), expected, atol=1e-4, rtol=0
        )
    export(weights, "dinov2", tmp_path / "official.pth")
    export(weights, "timm", tmp_path / "timm.safetensors")
    for path in tmp_path.iterdir():
        read = read_weights(path)
        torch.testing.assert_close(tokens(read, images), expected, atol=1e-5, rtol=0)
        assert (read.image_size, read.short_side) == (28, 32)
    with pytest.raises(FastloadError, match="already exists"):
        export(weights, "huggingface", tmp_path / "hf")


@pytest.mark.parametrize("ffn", ["mlp", "swiglu"])
def test_the_mlp_ratio_is_read_off_any_hidden_width(ffn):
    for width, tenths in itertools.product((14, 49, 100), range(5, 60, 3)):
        tensors = random_weights(width=width, depth=1, heads=1, ffn=ffn, mlp_ratio=tenths / 10 + 0.01).tensors
        built = layouts.from_state(tensors, "the test", heads=1).build(torch.device("cpu"))
        assert all(built.get_parameter(name).shape == tensor.shape for name, tensor in tensors.items())


def test_released_weights_match_transformers():
    transformers = require("transformers")
    try:
        path = locate("facebook/dinov2-small")
    except FastloadError as error:
        pytest.skip(f"needs Hugging Face: {error}")
    weights, theirs = read_weights(path), transformers.AutoModel.from_pretrained(path)
    assert (weights.architecture.position_grid, weights.image_size) == (37, 224)
    torch.manual_seed(0)
    images = torch.randn(2, 3, 224, 224)
    ours, expected = tokens(weights, images), theirs(images).last_hidden_state
    assert (ours - expected).norm() < 1e-5 * expected.norm()
    torch.testing.assert_close(ours[:, 0], expected[:, 0], atol=1e-4, rtol=0)


def test_the_official_trainers_export_loads_and_a_stray_tensor_does_not(tmp_path):
    tensors = random_weights().tensors
    chunked = {"backbone." + name.replace("blocks.", "blocks.0."): tensor for name, tensor in tensors.items()}
    torch.save({"teacher": chunked | {"dino_head.mlp.0.weight": torch.ones(1)}}, tmp_path / "a.pth")
    assert read_weights(tmp_path / "a.pth", heads=3).tensors.keys() == tensors.keys()
    with pytest.raises(FastloadError, match="how many heads"):
        read_weights(tmp_path / "a.pth")
    for changed in (
        tensors | {"extra": torch.ones(1)},
        {name: t for name, t in tensors.items() if name != "norm.bias"},
    ):
        torch.save(changed, tmp_path / "a.pth")
        with pytest.raises(FastloadError, match=r"does not match the model in 1 tensor:\n  (extra|norm.bias)"):
            read_weights(tmp_path / "a.pth", heads=3)


@pytest.mark.slow
def test_continue_then_evaluate_and_export(tmp_path):
    from fastload import convert
    from fastload.converters.synthetic import write_patterns

    require("tensorboard"), require("wandb")
    write_patterns(tmp_path / "images", {"train": 20, "val": 6})
    convert(tmp_path / "images", out=tmp_path / "betons/<b>")
    export(weights := random_weights(registers=1), "huggingface", tmp_path / "start")
    small = settings(
        steps=10, head__prototypes=64, head__hidden=32, optim__freeze_backbone=0.5, trackers="[tensorboard, wandb]"
    )
    command = ["train", "--init", "start", *small, "--procs-per-node", 2, "--output-dir", "<run>", "--profile"]
    fastload(*command, "--stop-after", 5, cwd=tmp_path, env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    run = tmp_path / "<run>"
    assert torch.equal(
        final_state(run)["student.backbone.blocks.1.attn.qkv.weight"], weights.tensors["blocks.1.attn.qkv.weight"]
    )
    assert list(run.glob("tensorboard/events*"))
    assert list(run.glob("wandb/offline-run-*/*.wandb"))
    assert json.loads((run / "profile-rank0.json").read_text())["traceEvents"]
    report = (run / "report.html").read_text()
    assert ("<run>" in report, "<b>" in report, "http" in report.replace("http-equiv", "").partition("base64")[0]) == (
        False,
    ) * 3
    assert all(text in report for text in ("&lt;run&gt;", "Step 5 of 10", "k-NN accuracy", "data wait", "base64"))

    results = json.loads(fastload("eval", "<run>", "betons/<b>", "--linear", "--json", cwd=tmp_path)[0])
    assert results["knn_top1"] == pytest.approx(metric_lines(run)[0]["knn_top1"], abs=0.03)
    assert 0 < results["linear_top1"] <= 1
    fastload("export", "<run>", "--format", "dinov2", "--student", "--out", "student.pth", cwd=tmp_path)
    assert torch.equal(torch.load(tmp_path / "student.pth")["register_tokens"], weights.tensors["register_tokens"])
