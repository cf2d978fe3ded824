"""An exported classifier gives our logits in its library, and in fastload again."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fastload
from fastload import FastloadError
from fastload.inference.load_model import Model
from fastload.models.timm_architecture import TimmArchitecture
from fastload.weights.export import export
from fastload.weights.weights import Weights
from tests.conftest import DATA, require
from tests.inference.classifiers import CLASSES, with_random_head
from tests.pictures import picture
from tests.runs.backbones import random_weights
from tests.weights.saving import edit, randomised

PICTURES = [picture(0, 90, 40), picture(1, 50, 70)]


def of_timm(name, size, **arguments):
    architecture = TimmArchitecture(name=name, arguments={"num_classes": 0, **arguments})
    return Weights(architecture, randomised(architecture.build(3)).state_dict(), size)


MODELS = {
    "square": lambda: random_weights(depth=1),
    "wide": lambda: random_weights(depth=1).at_size((21, 49)).seeing_whole_images(),
    "tall, with registers": lambda: random_weights(depth=1, registers=2).at_size((42, 35)).seeing_whole_images(),
    "a ResNet": lambda: of_timm("test_resnet", (32, 64)).seeing_whole_images(),
    "two last layers": lambda: of_timm("deit_tiny_distilled_patch16_224", 32, img_size=32, depth=1, embed_dim=12),
}


@torch.no_grad()
def logits_of(model):
    return model(torch.stack([model.recipe(each) for each in PICTURES]))


def assert_alike(found, expected):
    assert (expected[0] - expected[1]).abs().max() > 1e-2
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_timm_gives_our_logits_and_names(name, tmp_path):
    timm, weights = require("timm"), with_random_head(MODELS[name](), is_multi_label=name == "wide")
    ours = Model(weights, torch.device("cpu"))
    for path in (tmp_path / "file.pth", tmp_path / "folder"):
        call = export(weights, "timm", path)[0].removeprefix("Load it with ").removesuffix(".")
        theirs, again = eval(call, {"timm": timm}).eval(), fastload.load_model(path)
        assert_alike(theirs(torch.stack([ours.recipe(each) for each in PICTURES])), logits_of(ours))
        assert_alike(logits_of(again), logits_of(ours))
        assert (again.classes, again.is_multi_label) == (list(CLASSES), name == "wide")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    assert_alike(theirs(torch.stack([transform(each) for each in PICTURES])), logits_of(ours))
    assert theirs.pretrained_cfg["label_names"] == list(CLASSES)


@pytest.mark.parametrize("name", list(MODELS)[:3])
def test_the_pipeline_of_transformers_gives_our_answers(name, tmp_path):
    transformers, weights = require("transformers"), with_random_head(MODELS[name](), is_multi_label=name == "wide")
    weights = replace(weights, resizing=weights.resizing | {"rounding": "down"})
    export(weights, "huggingface", out := tmp_path / "model")
    logits = logits_of(Model(weights, torch.device("cpu")))
    assert_alike(logits_of(fastload.load_model(out)), logits)
    processor = transformers.AutoImageProcessor.from_pretrained(out, backend="pil")
    model, loading = transformers.AutoModelForImageClassification.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    answers = transformers.ImageClassificationPipeline(model=model, image_processor=processor)(PICTURES)
    found = [[next(each["score"] for each in row if each["label"] == label) for label in CLASSES] for row in answers]
    np.testing.assert_allclose(found, logits.sigmoid() if name == "wide" else logits.softmax(1), atol=1e-4)


def test_renamed_classes_count_and_a_head_that_was_trained_further_is_left_out(tmp_path, capfd):
    export(with_random_head(random_weights(depth=1)), "huggingface", out := tmp_path / "model")
    edit(out / "config.json", {"id2label": dict(zip("3210", "dcba", strict=True))})
    assert fastload.load_model(out).classes == list("abcd")
    model = require("transformers").AutoModelForImageClassification.from_pretrained(out)
    model.classifier.weight.data += 0.1
    model.save_pretrained(tmp_path / "further")
    assert fastload.load_model(tmp_path / "further").classes == []
    assert "only its backbone is read" in capfd.readouterr().err


def test_what_a_format_cannot_hold_is_named(tmp_path):
    weights = with_random_head(random_weights(depth=1).at_size((14, 28)))
    assert "is left out" in export(weights, "dinov2", tmp_path / "a.pth")[-1]
    assert fastload.load_model(tmp_path / "a.pth").recipe.size == (14, 28)
    assert "stretches an image of another shape" in " ".join(export(weights, "huggingface", tmp_path / "b"))
    with pytest.raises(FastloadError, match='patches=True is for format="onnx"'):
        fastload.export(tmp_path / "b", format="timm", patches=True, out=tmp_path / "c")


def test_a_file_of_version_3_keeps_its_head_and_its_sides():
    model = fastload.load_model(DATA / "stored/export-3.safetensors")
    assert (model.classes, model.is_multi_label, model.recipe.size) == (list(CLASSES), True, (4, 8))
    found = model(torch.linspace(-1, 1, 96).view(1, 3, 4, 8)).detach()
    np.testing.assert_allclose(found, [[-0.0661, 0.8244, -0.0897, -0.2381]], atol=1e-3)
