"""The operations and the further fields as settings of `train` and `inspect`."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

import fastload
from fastload import FastloadError
from tests import commands
from tests.commands import final_state, finished, metric_lines, started
from tests.methods.test_own_method import EXAMPLES
from tests.pictures import mean_error, picture, write_tree

EVERYTHING = {
    "crops.vertical_flip_probability": 0.5,
    "crops.rotate_probability": 0.5,
    "crops.rotate_degrees": 15,
    "crops.stain_probability": 0.5,
    "crops.randaugment": [2, 9],
    "crops.erase_probability": 0.25,
    "crops.mixup": 0.8,
    "crops.cutmix": 1.0,
}
SHORT = {"steps": 4, "batch_size": 10, "log_every": 1, "eval.queries": 8, "eval.bank": 8}


@pytest.mark.slow
def test_the_super_resolution_example_beats_bilinear_enlarging_on_two_ranks(tmp_path):
    write_tree(tmp_path / "photos", [f"{number}.jpg" for number in range(32)])
    with started([sys.executable, EXAMPLES / "super_resolution.py", "photos"], cwd=tmp_path) as process:
        [(output, log)] = finished(process)
    last = metric_lines(tmp_path / output.strip())[-5:]
    assert "2 = 1 node × 2" in log
    assert sum(line["loss"] for line in last) < 0.9 * sum(line["bilinear"] for line in last)


@pytest.mark.slow
def test_dinov2_takes_every_operation_and_crops_that_are_not_square(labelled, tmp_path):
    sizes = {"crops.global_size": [16, 32], "crops.local_size": [16, 8], "size_schedule": [[0, 16], [0.5, 32]]}
    options = {"config": "tiny", "set": SHORT | EVERYTHING | sizes | {"model.width": 32, "compute.micro_batch": 3}}
    whole = fastload.train(labelled, out=tmp_path / "whole", **options)
    fastload.train(labelled, out=tmp_path / "resumed", stop_after=3, **options)
    torch.testing.assert_close(
        final_state(fastload.train(labelled, out=tmp_path / "resumed")), final_state(whole), rtol=0, atol=0
    )
    assert fastload.load_model(whole).recipe.size == 32
    continued = fastload.train(labelled, init=whole, out=tmp_path / "continued", set=SHORT | {"steps": 1})
    assert "global_size: [16, 32]" in (continued / "config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("student", ["tiny", "test_resnet"])
def test_distillation_takes_them_too(labelled, vit, tmp_path, student):
    changes = SHORT | EVERYTHING | {"crops.size": [32, 16], "size_schedule": [[0.5, 24]]}
    run = fastload.train(labelled, method="distill", teacher=vit, student=student, set=changes, out=tmp_path)
    assert all(line["map"] > 0 for line in metric_lines(run)[1:])


def test_the_classifier_example_takes_the_usual_recipe(labelled, tmp_path):
    changes = SHORT | EVERYTHING | {"crops.size": [24, 32], "architecture": "test_resnet"}
    run = fastload.train(labelled, method=f"{EXAMPLES / 'classifier.py'}:Classifier", set=changes, out=tmp_path)
    assert metric_lines(run)[-1]["loss"] > 0 and "accuracy" not in metric_lines(run)[-1]


def test_classes_without_names_are_numbered(tmp_path):
    fastload.convert([(picture(n), n % 3) for n in range(20)], out=tmp_path, quiet=True)
    changes = SHORT | {"crops.size": 16, "crops.cutmix": 1, "architecture": "test_resnet"}
    method = f"{EXAMPLES / 'classifier.py'}:Classifier"
    run = fastload.train(tmp_path, method=method, set=changes, out=tmp_path / "run")
    assert fastload.load_model(run, method=method)(torch.zeros(1, 3, 16, 16)).shape == (1, 3)


def test_crops_settings_that_a_method_would_ignore_are_refused(photos, tmp_path):
    class Fixed(fastload.Method):
        def recipe(self):
            return fastload.Supervised(size=8)

    with pytest.raises(FastloadError, match="Fixed does not use the `crops` settings"):
        fastload.train(photos, method=Fixed(), set={"crops.mixup": 1}, out=tmp_path)


def test_the_preview_shows_the_settings_and_the_fields(tmp_path):
    image = picture(0, 144, 144)
    sample = {
        "image": image,
        "target": image.resize((288, 288), Image.NEAREST),
        "mask": np.asarray(image)[..., 0] > 128,
    }
    fastload.convert([sample], out=tmp_path, format="raw", quiet=True)
    changes = commands.settings(crops__size=144, crops__resize_crops=False, crops__flip_probability=0)
    changes += commands.settings(crops__vertical_flip_probability=1, crops__grey_probability=1)
    commands.fastload("inspect", tmp_path, "--preview", tmp_path / "a.png", "--recipe", "supervised", *changes)
    sheet, flipped = np.asarray(Image.open(tmp_path / "a.png")), image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    stored, crop, target, mask = (sheet[:, left : left + 144] for left in range(0, sheet.shape[1], 148))
    assert mean_error(stored, image) == 0 and mean_error(crop[..., 0], flipped.convert("L")) < 0.1
    assert mean_error(target, flipped) < 3 and np.array_equal(mask.any(2), sample["mask"][::-1])
    _, log = commands.fastload("inspect", tmp_path, "--preview", tmp_path / "a.png", "--set", "crops.size=9", status=2)
    assert "crops.size" in log and "--recipe" in log


def test_the_preview_draws_each_class_in_its_own_colour(tmp_path):
    colours = np.zeros((144, 144, 3), np.uint8)
    colours[:40], colours[100:, :50] = (0, 90, 200), (250, 120, 0)
    for kind, image in (("images", picture(0, 144, 144)), ("masks", Image.fromarray(colours))):
        (tmp_path / kind).mkdir()
        image.save(tmp_path / kind / "a.png")
    classes = "#000000=ground,#005ac8=sky,#fa7800=roof"
    commands.fastload(
        "convert",
        tmp_path / "images",
        "--masks",
        tmp_path / "masks",
        "--mask-classes",
        classes,
        "--out",
        tmp_path / "data",
    )
    changes = commands.settings(crops__size=144, crops__resize_crops=False, crops__flip_probability=0)
    commands.fastload("inspect", tmp_path / "data", "--preview", tmp_path / "a.png", "--recipe", "supervised", *changes)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "a.png"))[:, -144:], colours)
