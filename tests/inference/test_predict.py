import csv

import numpy as np
import pytest
import torch
from PIL import Image

import fastload
from fastload import FastloadError
from fastload.beton.pixels import PixelFormat
from fastload.inference import job
from fastload.inference.model_recipe import ModelRecipe
from fastload.weights.export import export
from tests import rasters
from tests.conftest import require
from tests.inference.classifiers import CLASSES, with_random_head
from tests.pictures import picture
from tests.runs.backbones import random_weights


def written(path, is_multi_label=False):
    weights = random_weights(depth=1, position_offset=0.0)
    export(with_random_head(weights, is_multi_label), "huggingface", path)
    return path


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return written(tmp_path_factory.mktemp("models") / "classifier")


@torch.no_grad()
def by_transformers(model, paths, **sizes):
    transformers = require("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil", **sizes)
    images = processor([Image.open(path) for path in paths], return_tensors="pt")
    return transformers.AutoModelForImageClassification.from_pretrained(model)(**images).logits


def test_the_table_resumes_names_a_damaged_file_and_stays_text(classifier, folder, tmp_path, monkeypatch, seen, capfd):
    (folder / "cat/00.jpg").write_bytes(b"")
    picture(5).save(folder / "cat/lossless.png")
    out = tmp_path / "labels.csv"
    with pytest.raises(KeyboardInterrupt):
        fastload.predict(classifier, folder, out=out)
    monkeypatch.setattr(job, "inference_devices", lambda: [torch.device("cpu")] * 2)
    fastload.predict(classifier, folder, out=out, top=4)
    assert (sum(seen[6:]), "cat/00.jpg" in capfd.readouterr().err) == (13, True)

    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    sources = sorted({str(path.relative_to(folder)) for path in folder.glob("*/*")} - {"cat/00.jpg"})
    probabilities, numbers = by_transformers(classifier, [folder / name for name in sources]).softmax(1).sort(1, True)
    assert [row["source"] for row in rows] == np.repeat(sources, 4).tolist()
    assert [row["label"] for row in rows] == [("cat", "'=1+1", "007", "猫")[n] for n in numbers.flatten()]
    np.testing.assert_allclose([float(row["probability"]) for row in rows], probabilities.flatten(), atol=1e-4)


def test_several_labels_go_by_the_threshold_and_an_image_with_none_stays(folder, tmp_path):
    model, paths = written(tmp_path / "model", is_multi_label=True), sorted(folder.glob("*/*"))
    probabilities = by_transformers(model, paths).sigmoid()
    high = float(probabilities.amax(1).median()) + 1e-3
    for threshold in (None, high):
        found = {}
        for source, label, _ in fastload.predict(model, folder, threshold=threshold):
            found.setdefault(folder / source, set()).add(label)
        given = (probabilities >= (threshold or 0.5)).numpy()
        assert found == {path: set(np.array(CLASSES)[row]) or {None} for path, row in zip(paths, given, strict=True)}
    assert {None} in found.values()


def test_one_file_converted_data_and_the_recipe_agree_on_a_whole_oblong_image(classifier, tmp_path):
    (tmp_path / "images").mkdir()
    (image := picture(3, 60, 37)).save(path := tmp_path / "images/a.png")
    expected = by_transformers(classifier, [path], size={"height": 14, "width": 42}, do_center_crop=False)
    model = fastload.load_model(classifier, size=(14, 42), whole=True)
    for given in (path, str(path), path.read_bytes(), image, np.asarray(image)):
        torch.testing.assert_close(model(model.recipe(given)[None]), expected, atol=1e-4, rtol=0)
    with pytest.raises(FastloadError, match=r"ndarray of \(3, 37, 60\)"):
        model.recipe(np.asarray(image).transpose(2, 0, 1))

    beton = fastload.convert(path.parent, out=tmp_path / "data", quiet=True)["train"]
    [batch] = fastload.Loader(beton, recipe=model.recipe, batch_size=1, num_workers=1)
    assert (batch.images[0] - model.recipe(path)).abs().mean() * 255 * min(model.recipe.std) < 0.5
    for data, tolerance in ((path, 1e-4), (beton, 0.02)):
        probability = pytest.approx(float(expected.softmax(1).max()), abs=tolerance)
        assert fastload.predict(classifier, data, size="14x42", whole=True) == [
            ("a.png", CLASSES[expected.argmax()], probability)
        ]
    found = fastload.embed(classifier, path, size="14x42", whole=True)["embeddings"]
    np.testing.assert_allclose(found, model.vectors(model.recipe(path)[None]).detach(), atol=1e-5)


def test_the_recipe_picks_the_models_bands_from_a_file_that_has_more(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(rasters.tiff(values := rasters.scene(0, bands=5)))
    pixels = PixelFormat.of(bands=("4", "2"), element="uint16", ranges=((0, 9),) * 2, mean=(5, 7), std=(20, 30))
    sides = values.shape[:2]
    view = fastload.CenterCrop(size=sides, resize=min(sides), mean=pixels.mean, std=pixels.std, bands=pixels.bands)
    recipe = ModelRecipe.of(view, pixels)
    np.testing.assert_allclose(recipe(path).movedim(0, 2), (values[..., [3, 1]] - [5, 7]) / [20, 30], atol=1e-3)
    with pytest.raises(FastloadError, match=r"takes 2 bands .* it has 3 bands"):
        recipe(picture(0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "a.npz"}, r"a \.csv file"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"size": "28x30"}, "Pass size=28"),
        ({"size": "15x28"}, 'Pass size="14x28"'),
        ({"size": "28,56"}, "a height and a width"),
        ({"is_bare": True}, r'has no head .* method="classify"'),
    ],
)
def test_mistakes_leave_nothing_behind(classifier, model, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    options = {"out": "a.csv"} | options
    with pytest.raises(FastloadError, match=message):
        fastload.predict(model if options.pop("is_bare", False) else classifier, "images", **options)
    assert not list(tmp_path.iterdir())
