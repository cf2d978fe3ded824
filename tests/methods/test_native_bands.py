"""Training on native bands, adapting RGB weights to them, and what the exports carry."""

import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import fastload
from benchmarks import hidden_classes
from fastload import FastloadError
from fastload.methods.distill.settings import DistillSettings
from fastload.methods.distill.teacher import Teacher
from tests import commands
from tests.conftest import require
from tests.methods.test_distill import saved_by_timm
from tests.rasters import scene

NAMES = ["nir", "blue", "green", "red", "swir"]
IMAGES = torch.randn(3, 5, 28, 28, generator=torch.Generator().manual_seed(0))
SHORT = {"steps": 2, "batch_size": 8, "head.prototypes": 16, "head.hidden": 16, "head.bottleneck": 8}
STILL = SHORT | {"optim.peak_lr": 0.0, "optim.final_lr": 0.0}


def converted(out, names=NAMES, **drawing):
    for split, seeds in (("val", range(16, 24)), ("train", range(16))):
        samples = [(scene(seed, bands=len(names), **drawing), seed % 2) for seed in seeds]
        path = fastload.convert(samples, out=out / split, pixels="native", band_names=names, quiet=True)["train"]
        path.rename(out / f"{split}.beton")
    return out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("bands"))


@pytest.fixture(scope="module")
def run(data, vit, tmp_path_factory):
    """Two steps need not improve the model, and then the run itself would stand for its starting weights."""
    folder = fastload.train(data, init=vit, adapt="lora", set=SHORT, out=tmp_path_factory.mktemp("run"))
    return f"{folder}@last"


@pytest.mark.slow
def test_step_0_equals_the_rgb_model(data, vit, tmp_path):
    rgb = fastload.load_model(vit)
    adapted = fastload.load_model(fastload.train(data, init=vit, set=STILL, out=tmp_path / "a"))
    torch.testing.assert_close(adapted(IMAGES), rgb(IMAGES[:, [3, 2, 1]]))
    changes = STILL | {"crops.bands": ["swir", "nir"], "data.rgb_bands": ["nir", "swir", "swir"]}
    adapted = fastload.load_model(fastload.train(data, init=vit, set=changes, out=tmp_path / "b"))
    torch.testing.assert_close(adapted(IMAGES[:, :2]), rgb(IMAGES[:, [1, 0, 0]]))
    results = fastload.evaluate(tmp_path / "b", data, against=vit)
    # transformers may place its crop a pixel from where a run does.
    assert results["against"]["effective_rank"] == pytest.approx(results["effective_rank"], rel=2e-3)
    assert results["against"]["notes"] == ["It is for RGB, and sees the bands nir, swir, swir as RGB."]


def test_further_bands_are_learnt_also_with_lora(run):
    assert fastload.load_model(run, student=True).backbone.patch_embed.proj.weight[:, 4].abs().max() > 0


def test_every_export_carries_the_bands_and_their_normalisation(run, data, tmp_path):
    ours, pixels = fastload.load_model(run), fastload.Beton(data / "train.beton").pixels
    for format, name in (("huggingface", "hf"), ("timm", "timm"), ("timm", "a.safetensors"), ("dinov2", "a.pth")):
        again = fastload.load_model(fastload.export(run, format=format, out=tmp_path / name))
        assert (again.pixels, again.recipe.bands) == (pixels, tuple(NAMES))
        assert (again.recipe.mean, again.recipe.std) == (pixels.mean, pixels.std)
        torch.testing.assert_close(again(IMAGES), ours(IMAGES), rtol=1e-4, atol=1e-4)
    transformers = require("transformers")
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "hf")(IMAGES).pooler_output
    torch.testing.assert_close(theirs, ours(IMAGES), rtol=1e-4, atol=1e-4)
    values = scene(0, 28, 28, 5).astype("f4")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "hf")
    prepared = processor(values, do_resize=False, input_data_format="channels_last", return_tensors="pt").pixel_values
    assert np.allclose(prepared[0].permute(1, 2, 0), (values - pixels.mean) / pixels.std, atol=1e-5)
    theirs = require("timm").create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    torch.testing.assert_close(theirs(IMAGES), ours(IMAGES), rtol=1e-4, atol=1e-4)
    assert tuple(theirs.pretrained_cfg["mean"]) == pixels.mean


def test_evaluation_matches_bands_by_name(run, data, tmp_path):
    for split in ("train", "val"):
        beton = fastload.Beton(data / f"{split}.beton")
        samples = [(beton[n]["image"][..., ::-1], beton[n]["label"]) for n in range(len(beton))]
        path = fastload.convert(samples, out=tmp_path / split, band_names=NAMES[::-1], quiet=True)["train"]
        path.rename(tmp_path / f"{split}.beton")
    results = [fastload.evaluate(run, each, linear_steps=1) for each in (data, tmp_path)]
    assert results[0]["effective_rank"] == pytest.approx(results[1]["effective_rank"], rel=1e-4)


def test_data_of_the_wrong_format_is_refused_naming_both(run, data, vit, labelled, tmp_path):
    bands, rgb = r"5 bands of uint16 \(nir, blue, green, red, swir\)", "8-bit RGB"
    floats = converted(tmp_path, dtype="f4", white=1)
    attempts = [
        (lambda: fastload.evaluate(vit, data), rgb, bands),
        (lambda: fastload.evaluate(run, labelled), bands, rgb),
        (lambda: fastload.evaluate(run, floats), bands, "5 bands of float32"),
        (lambda: fastload.train(labelled, init=run, out=tmp_path / "a"), bands, rgb),
        (lambda: fastload.train(labelled, teacher=run, student="tiny", out=tmp_path / "a"), bands, rgb),
        (lambda: fastload.train(data, set=SHORT, eval_data=labelled, out=tmp_path / "a"), bands, rgb),
        (lambda: fastload.load_model(vit)(IMAGES), rgb, r"5 bands"),
    ]
    for attempt, model, given in attempts:
        with pytest.raises(FastloadError, match=f"takes {model}, and .*{given}"):
            attempt()


def test_an_rgb_teacher_sees_red_green_and_blue(data, vit):
    pixels = fastload.Beton(data / "train.beton").pixels
    settings = DistillSettings(teacher=str(vit), crops={"size": 28, "mean": pixels.mean, "std": pixels.std})
    torch.testing.assert_close(Teacher(settings, pixels)(IMAGES)[0], fastload.load_model(vit)(IMAGES[:, [3, 2, 1]]))


@pytest.mark.parametrize("student", ["tiny", "test_resnet", "pretrained"])
def test_students_take_all_bands(data, vit, tmp_path, student):
    rgb = saved_by_timm("test_resnet", tmp_path / "rgb") if student == "pretrained" else None
    changes = {"steps": 1, "batch_size": 8, "crops.size": 32, "optim.peak_lr": 0.0, "optim.final_lr": 0.0}
    run = fastload.train(
        data, teacher=vit, student=tmp_path / "rgb" if rgb else student, set=changes, out=tmp_path / "run"
    )
    assert "knn_top1_teacher" in commands.metric_lines(run)[-1]
    images, folder = torch.randn(2, 5, 32, 32), fastload.export(run, format="timm", out=tmp_path / "exported")
    theirs = require("timm").create_model(f"local-dir:{folder}", pretrained=True).eval()
    for path in (run, folder):
        torch.testing.assert_close(fastload.load_model(path)(images), theirs(images), rtol=1e-4, atol=1e-4)
    if rgb:
        torch.testing.assert_close(theirs.conv1[0](images), rgb.conv1[0](images[:, [3, 2, 1]]))


class Own(fastload.Method):
    def build(self):
        return nn.Sequential(nn.Conv2d(len(self.pixel_format.bands), 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch.images), batch.labels)

    def backbone(self):
        return self.model


def test_a_method_of_ones_own_learns_the_number_of_bands(data, tmp_path):
    run = fastload.train(data, method=Own(), set={"steps": 2, "batch_size": 8, "crops.size": 8}, out=tmp_path)
    assert fastload.load_model(run, method=Own())(IMAGES).shape == (3, 2)


@pytest.mark.slow
def test_the_commands_say_what_they_leave_out_and_resume(data, tmp_path):
    train = ["train", data, "--config", "tiny", *commands.settings(steps=4, batch_size=8), "--out", tmp_path / "run"]
    _, log = commands.fastload(*train, "--stop-after", 2, "--procs-per-node", 2)
    assert "normalised by the stored statistics; left out: hue, saturation, grey, solarising" in log
    with pytest.raises(FastloadError, match=r"crops\.augment: was None, is now xray"):
        fastload.train(data, out=tmp_path / "run", augment="xray")
    assert commands.metric_lines(fastload.train(data, out=tmp_path / "run"))[-1]["step"] == 4
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["crops"]["bands"] == NAMES
    output, _ = commands.fastload("inspect", data, "--json", "--augment", "satellite", "--preview", tmp_path / "a.png")
    assert json.loads(output)["pixels"]["bands"] == NAMES
    # The first cell shows the first sample's red, green and blue, each over its range.
    beton, cell = fastload.Beton(data / "train.beton"), np.asarray(Image.open(tmp_path / "a.png"))[16:128, :144]
    low, high = np.array(beton.pixels.ranges).T
    expected = (255 * (beton[0]["image"] - low) / (high - low)).mean((0, 1))[[3, 2, 1]]
    assert np.abs(cell.mean((0, 1)) - expected).max() < 3


@pytest.mark.parametrize("name", hidden_classes.SETS)
@pytest.mark.slow
def test_knn_finds_the_classes_that_rgb8_would_lose(tmp_path, name):
    first, last = hidden_classes.accuracies(name, "native", tmp_path)
    assert last > 0.98
    assert last > first or first == 1
