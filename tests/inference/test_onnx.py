import json
import shutil

import numpy as np
import pytest
import torch

import fastload
from fastload.models.timm_architecture import TimmArchitecture
from fastload.weights.export import export
from fastload.weights.weights import Weights
from tests.conftest import DATA, require
from tests.runs.backbones import random_weights


def student():
    architecture = TimmArchitecture(name="resnet10t", arguments={"num_classes": 0})
    return Weights(architecture, architecture.build(3).state_dict(), 28)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: random_weights(registers=1, ffn="swiglu", position_grid=3), student])
def test_onnxruntime_gives_our_features_at_any_batch_size(make, tmp_path):
    onnxruntime, weights = require("onnxruntime"), make()
    export(weights, "onnx", tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert fastload.__path__[0].encode() not in (tmp_path / "m.onnx").read_bytes()
    export(weights, "timm", tmp_path / "m.safetensors")
    session, ours = onnxruntime.InferenceSession(tmp_path / "m.onnx"), fastload.load_model(tmp_path / "m.safetensors")
    for images in (torch.randn(1, 3, 28, 28), torch.randn(7, 3, 28, 28)):
        [found] = session.run(["embeddings"], {"images": images.numpy()})
        np.testing.assert_allclose(found, ours(images).detach().numpy(), atol=1e-4)


def test_an_export_names_its_step_and_an_unfinished_run(tmp_path, capfd):
    run = shutil.copytree(DATA / "stored/run-1", tmp_path / "run")
    fastload.export(run, format="huggingface", out=tmp_path / "a")
    training = json.loads((tmp_path / "a/config.json").read_text())["training"]
    fastload.export(tmp_path / "a", format="dinov2", out=tmp_path / "b.pth")
    log = capfd.readouterr().err
    assert (training["step"], log.count("from step 2 of"), log.count("unfinished")) == (2, 2, 2)
