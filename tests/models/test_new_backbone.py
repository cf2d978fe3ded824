"""The manual's example of a backbone needs one line in the registry, and then works wherever a backbone does."""

import json
import runpy
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastload
from fastload import FastloadError
from fastload.beton.pixels import PixelFormat
from fastload.models import outputs
from fastload.models.architecture import Architecture, Translation
from fastload.models.registry import BACKBONES
from fastload.weights.export import export
from fastload.weights.reader import read_named
from fastload.weights.weights import Weights
from tests.commands import final_state, metric_lines
from tests.conftest import require
from tests.runs.backbones import random_weights

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/conv_mixer.py"))
ConvMixerSettings = EXAMPLE["ConvMixerSettings"]
IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SHORT = {"steps": 2, "batch_size": 8, "crops.size": 16}


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "conv_mixer", ConvMixerSettings)
        yield


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    export(random_weights(), "dinov2", path := tmp_path_factory.mktemp("teacher") / "vit.pth")
    return path


@pytest.fixture(scope="module")
def run(_registered, photos, teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("distilled") / "run"
    return fastload.train(photos, teacher=teacher, student="conv_mixer", set=SHORT, out=out)


def saved_module(run, prefix="student.backbone.", **fields):
    """It is filled straight from the checkpoint's tensors."""
    module = EXAMPLE["ConvMixer"](ConvMixerSettings(**fields), 3).eval().requires_grad_(False)
    state = final_state(run)
    module.load_state_dict({name: state[prefix + name] for name in module.state_dict()})
    return module


def test_a_student_of_that_name_is_loaded_evaluated_embedded_and_shown(run, photos, tmp_path):
    module, loaded = saved_module(run), fastload.load_model(run)
    assert module.stem[2].num_batches_tracked > 0
    torch.testing.assert_close(loaded(IMAGES), module(IMAGES).mean((2, 3)))

    arrays = fastload.embed(run, photos, patches=True)
    batch = next(iter(fastload.Loader(photos, recipe=loaded.recipe, batch_size=4)))
    expected = module(batch.images).permute(0, 2, 3, 1)
    np.testing.assert_allclose(arrays["patches"][batch.indices], expected, atol=1e-4)
    np.testing.assert_allclose(arrays["embeddings"][batch.indices], expected.mean((1, 2)), atol=1e-4)

    for split in ("train", "val"):
        (tmp_path / f"{split}.beton").symlink_to(photos)
    results = fastload.evaluate(run, tmp_path, linear_steps=1)
    assert (results["queries"], results["image_size"], results["linear"]["blocks"]) == (53, 16, 1)
    page = fastload.show(run, photos, out=tmp_path / "page.html", count=2, sample=4).read_text()
    assert (page.count("<figcaption>Components"), page.count("<figcaption>Attention")) == (2, 0)


@pytest.mark.slow
def test_onnx_is_written_and_other_formats_are_refused(run, tmp_path):
    path = fastload.export(run, format="onnx", normalised=True, out=tmp_path / "m.onnx")
    session = require("onnxruntime").InferenceSession(path)
    [found] = session.run(["embeddings"], {"images": IMAGES.numpy()})
    np.testing.assert_allclose(found, saved_module(run)(IMAGES).mean((2, 3)), atol=1e-4)
    for format in ("timm", "huggingface", "dinov2"):
        with pytest.raises(FastloadError, match=f'has no names in {format}. Pass format="onnx".$'):
            fastload.export(run, format=format, out=tmp_path / "other")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_its_run_can_teach_and_be_taught_further(run, photos, tmp_path):
    still = SHORT | {"steps": 1, "optim.peak_lr": 0, "optim.final_lr": 0}
    again = fastload.train(photos, teacher=run, student=run, set=still, out=tmp_path / "again")
    assert torch.equal(saved_module(again).stem[0].weight, saved_module(run).stem[0].weight)


def test_its_filters_for_rgb_are_adapted_to_other_bands(run):
    weights, ones = read_named(str(run)), (1.0,) * 4
    pixels = PixelFormat.of(bands=("blue", "nir", "red", "green"), ranges=((0, 1),) * 4, mean=ones, std=ones)
    module = weights.architecture.load(4, weights.tensors_for(pixels, ())).eval()
    bands = torch.stack([IMAGES[:, 2], torch.randn(3, 16, 16), IMAGES[:, 0], IMAGES[:, 1]], 1)
    torch.testing.assert_close(module(bands), saved_module(run)(IMAGES), atol=1e-4, rtol=0)
    with pytest.raises(FastloadError, match="names no first convolution"):
        replace(weights, architecture=Architecture()).tensors_for(pixels, ())


class Classifier(fastload.Method):
    defaults: ClassVar = SHORT

    def build(self):
        return nn.ModuleDict({"body": ConvMixerSettings(width=8, depth=1).build(3), "head": nn.Linear(8, 7)})

    def loss(self, batch):
        return F.cross_entropy(self.model.head(self.model.body(batch.images).mean((2, 3))), batch.labels)

    def backbone(self):
        return self.model.body


def test_a_method_returns_it_in_any_shape(photos, tmp_path):
    run = fastload.train(photos, method=Classifier(), out=tmp_path / "run")
    assert 1 <= metric_lines(run)[-1]["effective_rank"] <= 8
    expected = saved_module(run, "student.body.", width=8, depth=1)(IMAGES).mean((2, 3))
    torch.testing.assert_close(fastload.load_model(run)(IMAGES), expected)


def test_a_run_is_refused_where_its_backbone_has_changed_or_is_unknown(run, monkeypatch):
    class Deeper(ConvMixerSettings):
        def build(self, bands):
            return ConvMixerSettings(depth=self.depth + 1).build(bands)

    monkeypatch.setitem(BACKBONES, "conv_mixer", Deeper)
    with pytest.raises(FastloadError, match=r"do not fit Deeper.*Missing key"):
        fastload.load_model(run)
    monkeypatch.delitem(BACKBONES, "conv_mixer")
    with pytest.raises(FastloadError, match="backbone of the kind 'conv_mixer'"):
        fastload.load_model(run)


class Forgetful(Architecture):
    def build(self, bands):
        return nn.Conv2d(bands, 8, 4)


@pytest.mark.parametrize(
    ("student", "size", "message"),
    [
        ("forgetful", 16, "keep that object as its `settings`"),
        ("conv_mixer", 18, "patches of 4 px.*nearest is size=16"),
    ],
)
def test_mistakes_are_refused_before_training(photos, teacher, tmp_path, monkeypatch, student, size, message):
    monkeypatch.setitem(BACKBONES, "forgetful", Forgetful)
    with pytest.raises(FastloadError, match=message):
        fastload.train(photos, teacher=teacher, student=student, set=SHORT | {"crops.size": size}, out=tmp_path / "r")


class OfOneSize(Architecture):
    """It has no grid, so the defaults say how to run it."""

    size: int = 224

    def build(self, bands):
        module = nn.Sequential(nn.Flatten(), nn.Linear(bands * self.size**2, 8))
        module.settings = self
        return module

    def has_fixed_size(self):
        return True

    def at_size(self, size):
        return self.model_copy(update={"size": size})


def test_a_backbone_of_one_size_is_built_for_the_crops_and_keeps_that_size(photos, teacher, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "one_size", OfOneSize)
    changes = SHORT | {"loss.map_weight": 0}
    run = fastload.train(photos, teacher=teacher, student="one_size", set=changes, out=tmp_path / "run")
    state = final_state(run)
    expected = F.linear(IMAGES.flatten(1), state["student.backbone.1.weight"], state["student.backbone.1.bias"])
    torch.testing.assert_close(fastload.load_model(run)(IMAGES), expected)
    with pytest.raises(FastloadError, match=r"do not fit OfOneSize\(size=20\)"):
        fastload.embed(run, photos, size=20)


class Renamed(Architecture):
    """A ResNet of timm, under other names."""

    def build(self, bands):
        module = nn.Sequential(require("timm").create_model("test_resnet", num_classes=0))
        module.settings = self
        return module

    def translate(self, library, tensors):
        config = (
            {"name": "test_resnet", "arguments": {"num_classes": 0}} if library == "timm" else {"model_type": "own"}
        )
        return Translation({name.removeprefix("0."): tensor for name, tensor in tensors.items()}, config)


def test_a_backbone_that_gives_names_is_written_for_that_library(tmp_path):
    module = Renamed().build(3).eval()
    weights, expected = Weights(Renamed(), module.state_dict(), 16), outputs.vectors(module, IMAGES)
    for path in (tmp_path / "folder", tmp_path / "file.safetensors"):
        call = export(weights, "timm", path)[0].removeprefix("Load it with ").removesuffix(".")
        torch.testing.assert_close(eval(call, {"timm": require("timm")}).eval()(IMAGES), expected)
        torch.testing.assert_close(fastload.load_model(path)(IMAGES), expected)
    export(weights, "huggingface", tmp_path / "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text()) == {"model_type": "own"}
    with pytest.raises(FastloadError, match="has no names in dinov2"):
        export(weights, "dinov2", tmp_path / "official.pth")


@pytest.mark.parametrize(
    "spoil",
    [lambda v, _: v, lambda v, grid: (v, grid.flatten(1, 2)), lambda v, grid: (v, grid.permute(0, 3, 1, 2))],
    ids=["only vectors", "a list of tokens", "the width first"],
)
def test_features_of_another_form_are_refused(photos, teacher, tmp_path, monkeypatch, spoil):
    features = ConvMixerSettings.features
    monkeypatch.setattr(ConvMixerSettings, "features", lambda *arguments: spoil(*features(*arguments)))
    with pytest.raises(FastloadError, match=r"ConvMixerSettings\.features must give a pair"):
        fastload.train(photos, teacher=teacher, student="conv_mixer", set=SHORT, out=tmp_path / "run")


def test_a_setting_inside_the_student_is_refused(photos, teacher, tmp_path):
    with pytest.raises(FastloadError, match=r"there is no setting 'student\.width'"):
        fastload.train(photos, teacher=teacher, student="conv_mixer", set={"student.width": 8}, out=tmp_path / "run")
