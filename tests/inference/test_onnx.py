import json
import shutil

import numpy as np
import pytest
import torch

import fastload
from fastload.beton.pixels import PixelFormat
from fastload.inference.load_model import Model
from fastload.models import outputs
from fastload.models.timm_architecture import TimmArchitecture
from fastload.weights.export import export
from fastload.weights.onnx_graph import Interface
from fastload.weights.weights import Weights
from tests.conftest import DATA, require
from tests.inference.classifiers import CLASSES, with_random_head
from tests.runs.backbones import random_weights


def classifier_of_bands():
    pixels = PixelFormat.of(bands=("a", "b"), element="uint16", ranges=((0, 900),) * 2, mean=(400, 300), std=(90, 70))
    architecture = TimmArchitecture(name="test_resnet", arguments={"num_classes": 0}).for_bands(2)
    weights = Weights(architecture, architecture.build(2).state_dict(), 32, None, pixels.mean, pixels.std, pixels)
    return with_random_head(weights, is_multi_label=True)


def oblong_classifier():
    return with_random_head(random_weights(registers=1, ffn="swiglu", position_grid=3, depth=1).at_size((14, 28)))


def rotary_classifier():
    weights = random_weights(registers=1, positions="rotary", position_grid=None, depth=1)
    return with_random_head(weights.at_size((14, 28)))


@pytest.mark.slow
@pytest.mark.parametrize("make", [oblong_classifier, rotary_classifier, classifier_of_bands])
def test_onnxruntime_gives_our_answers_for_raw_pixels_at_any_batch_size(make, tmp_path):
    onnxruntime, weights = require("onnxruntime"), make().seeing_whole_images()
    export(weights, "onnx", tmp_path / "m.onnx", Interface(patches=True))
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert fastload.__path__[0].encode() not in (tmp_path / "m.onnx").read_bytes()
    session, ours = onnxruntime.InferenceSession(tmp_path / "m.onnx"), Model(weights, torch.device("cpu"))
    metadata, has_bands = session.get_modelmeta().custom_metadata_map, len(weights.mean) == 2
    assert [json.loads(metadata[key]) for key in ("classes", "is_multi_label")] == [list(CLASSES), has_bands]

    pixels = np.random.default_rng(0).integers(0, 256, (7, *weights.sides, len(weights.mean)), np.uint8)
    if has_bands:
        pixels = np.where(pixels == 7, np.nan, 3.0 * pixels).astype(np.float32)
    images = torch.stack([ours.recipe(each) for each in pixels])
    logits, (vectors, grid) = ours(images), outputs.features(ours.backbone, images)
    expected = logits, logits.sigmoid() if has_bands else logits.softmax(1), vectors, grid
    found = session.run(["logits", "probabilities", "embeddings", "patches"], {"pixels": pixels})
    for theirs, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(theirs, wanted.detach(), atol=1e-4)
    for name in ("images", "pixels"):  # A program that normalises must not get an answer.
        with pytest.raises(Exception, match=r"pixels|data type"):
            session.run(None, {name: images.numpy()})


def test_an_export_names_its_step_and_an_unfinished_run(tmp_path, capfd):
    run = shutil.copytree(DATA / "stored/run-1", tmp_path / "run")
    fastload.export(run, format="huggingface", out=tmp_path / "a")
    training = json.loads((tmp_path / "a/config.json").read_text())["training"]
    fastload.export(tmp_path / "a", format="dinov2", out=tmp_path / "b.pth")
    log = capfd.readouterr().err
    assert (training["step"], log.count("from step 2 of"), log.count("unfinished")) == (2, 2, 2)
