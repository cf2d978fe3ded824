"""`select` as users call it."""

import csv
import shutil

import pytest
from PIL import Image

import fastload
from fastload import Beton, FastloadError
from fastload.data.finding import open_data
from fastload.inference import job, vectors
from fastload.storage.cache import Cache
from fastload.weights.export import export
from tests import rasters
from tests.pictures import picture, write_tree
from tests.runs.backbones import random_weights

SAME = 0.9999  # The model is random, so only images with the same pixels, or an enlargement's, are this close.


def write_model(path, scale=1):
    weights = random_weights()
    # Without these constants the vectors differ from image to image.
    for name, tensor in weights.tensors.items():
        tensor.mul_(0 if name.endswith(("bias", "cls_token", "pos_embed")) else scale)
    export(weights, "huggingface", path)
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Of 26 training images, three are one colour in three sizes, and one also lies in each of val and test."""
    root = tmp_path_factory.mktemp("made")
    names = [f"train/{kind}/{n}.jpg" for kind in ("cat", "dog", "a, b") for n in range(7)]
    images = write_tree(root / "images", [*names, "val/cat/0.jpg", "val/dog/0.jpg", "test/cat/0.jpg"])
    for side in (40, 90, 60):
        Image.new("RGB", (side, side), "teal").save(images / f"train/dog/teal-{side}.png")
    for seed, split in enumerate(("val", "test")):
        for level, name in enumerate((f"train/cat/in-{split}.png", f"{split}/cat/leaked.png")):
            picture(100 + seed).save(images / name, compress_level=level)
    fastload.convert(images, out=root / "data", quiet=True)
    fastload.embed(write_model(root / "model"), root / "data", out=root / "vectors.npz")
    return root


def table(out):
    with (out / "selection.csv").open(encoding="utf-8-sig") as file:
        return {row["source"]: row for row in csv.DictReader(file)}


def dropped(out):
    return {name: (row["reason"], row["resembles"]) for name, row in table(out).items() if row["fate"] == "dropped"}


def names_in(out, split="train"):
    data = open_data(out, Cache(None, None), split)
    return [data.source(index) for index in range(len(data))]


def test_all_steps_together_and_the_table_agrees_with_the_data_set(made, tmp_path):
    (tmp_path / "drop.txt").write_text("train/cat/1.jpg\n")
    options = {"dedupe": SAME, "not_like": made / "data", "likeness": SAME, "balance": 9, "drop": tmp_path / "drop.txt"}
    out = fastload.select(made / "data", out=tmp_path / "a", model=made / "model", classes="cat, dog", **options)
    fates = dropped(out)
    assert {name: fate for name, fate in fates.items() if fate[0] not in ("balance", "classes")} == {
        "train/cat/1.jpg": ("drop", ""),
        "train/dog/teal-40.png": ("dedupe", "train/dog/teal-90.png"),
        "train/dog/teal-60.png": ("dedupe", "train/dog/teal-90.png"),
        "train/cat/in-val.png": ("not-like", f"{made / 'data'} (val): val/cat/leaked.png"),
        "train/cat/in-test.png": ("not-like", f"{made / 'data'} (test): test/cat/leaked.png"),
    }
    assert {name for name, fate in fates.items() if fate[0] == "classes"} == {f"train/a, b/{n}.jpg" for n in range(7)}
    assert list(table(out)) == list(Beton(made / "data/train.beton").sources())
    assert names_in(out) == [name for name in table(out) if name not in fates]
    assert (len(names_in(out)), len(names_in(out, "val"))) == (9, 3)
    assert sorted(path.name for path in out.iterdir()) == ["fastload.json", "selection.csv", "selection.html"]
    again = fastload.select(made / "data", out=tmp_path / "b", model=made / "model", classes=["cat", "dog"], **options)
    assert all((again / name).read_bytes() == (out / name).read_bytes() for name in ("selection.csv", "selection.html"))


def test_vectors_are_computed_once_also_after_an_interruption(made, tmp_path, monkeypatch):
    features, seen = vectors._features, []

    def counting(model, crops, **options):
        if crops.images.any():  # A blank image only finds the vectors' width.
            if len(seen) == 2:
                seen.append(0)
                raise KeyboardInterrupt
            seen.append(len(crops.images))
        return features(model, crops, **options)

    monkeypatch.setattr(job, "batch_size_for", lambda *_: 8)
    monkeypatch.setattr(vectors, "_features", counting)
    with pytest.raises(KeyboardInterrupt):
        fastload.select(made / "data", out=tmp_path / "a", model=made / "model", dedupe=SAME)
    assert not (tmp_path / "a").exists()
    first = fastload.select(made / "data", out=tmp_path / "a", model=made / "model", dedupe=SAME)
    second = fastload.select(first, out=tmp_path / "b", model=made / "model", balance=5)
    assert sum(seen) == 26
    assert (len(names_in(first)), len(names_in(second))) == (24, 5)
    assert set(names_in(second)) < set(names_in(first))
    fastload.select(made / "data", out=tmp_path / "c", model=write_model(tmp_path / "other", 0.9), balance=5)
    assert sum(seen) == 52


@pytest.mark.parametrize("kind", ["folder", "beton", "file of embed"])
def test_images_to_avoid_come_in_any_form(made, tmp_path, kind):
    other, model = {"folder": made / "images/val"}.get(kind, made / "data/val.beton"), made / "model"
    if kind == "file of embed":
        other, model = fastload.embed(model, other, out=tmp_path / "val.npz"), None
    options = {"vectors": made / "vectors.npz", "model": model, "not_like": [other], "likeness": SAME}
    [(name, (reason, partner))] = dropped(fastload.select(made / "data", out=tmp_path / "a", **options)).items()
    assert (name, reason, partner.endswith("cat/leaked.png")) == ("train/cat/in-val.png", "not-like", True)


def test_lists_and_tables_name_images_as_for_convert(made, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("first;second\r\ncat/0.jpg;cat/1.jpg\r\ncat/0.jpg;teal-40.png\r\n")
    out, named = tmp_path / "a", {"train/cat/1.jpg", "train/dog/teal-40.png"}
    assert set(dropped(fastload.select(made / "data", out=out, drop=pairs))) == named
    with pytest.raises(FastloadError, match="overwrite=True"):
        fastload.select(made / "data", out=out, keep=pairs)
    assert set(names_in(fastload.select(made / "data", out=out, keep=pairs, overwrite=True))) == named
    assert len(names_in(fastload.select(made / "data", out=out, classes="a, b", overwrite=True))) == 7


def test_mistakes_are_named_and_write_nothing(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.txt").write_text("train/cat/1.jpg\ntrain/cat/77.jpg\n")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "selection.csv").write_text("source,fate,reason\ntrain/cat/1.jpg,dropped,balance\n")
    fastload.embed(write_model(tmp_path / "other", 0.9), made / "data/val.beton", out="other.npz")
    file, before = made / "vectors.npz", set(tmp_path.iterdir())
    for options, message in [
        ({}, "Say what to select by"),
        ({"dedupe": 0.9}, "needs vectors"),
        ({"dedupe": 95, "vectors": file}, "a cosine above 0"),
        ({"dedupe": 0.9, "likeness": 0.8, "vectors": file}, "is for `not_like`"),
        ({"classes": "cat,dgo"}, "Did you mean 'dog'"),
        ({"classes": ""}, "names no class"),
        ({"drop": "typo.txt"}, "fits 1 name in typo.txt: 'train/cat/77.jpg'"),
        ({"keep": "absent.txt"}, 'keep="absent.txt" is not a file'),
        ({"keep": "selection.csv"}, "kept and dropped images alike"),
        ({"balance": 3, "model": file}, "holds vectors, and is no model"),
        ({"keep": "empty.txt"}, "leaves no image"),
        ({"balance": 3, "vectors": "other.npz"}, "no vector for 26 of 26"),
        ({"balance": 3, "vectors": file, "model": "other"}, "other weights"),
        ({"not_like": "other.npz", "vectors": file}, "other weights"),
        ({"not_like": made / "data", "vectors": file}, "need vectors too"),
        ({"not_like": made / "data/train.beton", "model": made / "model"}, "no other images to avoid"),
        ({"not_like": file, "vectors": file}, "leaves no image"),
    ]:
        with pytest.raises(FastloadError, match=message):
            fastload.select(made / "data", out="a", **options)
        assert set(tmp_path.iterdir()) == before
    with pytest.raises(FastloadError, match="holds a converted data set"):
        fastload.select(made / "data", out=shutil.copytree(made / "data", "copy"), classes="cat", overwrite=True)


def test_the_page_draws_native_bands(tmp_path):
    for number in range(4):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.tif").write_bytes(rasters.tiff(rasters.scene(number, bands=5)))
    fastload.convert(tmp_path / "images", out=tmp_path / "data", quiet=True)
    out = fastload.select(tmp_path / "data", out=tmp_path / "a", classes="a")
    assert (out / "selection.html").read_text().count("<img") == len(table(out))
