"""Selections, against data sets that hold just the selected images."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fastload
from fastload import Beton, CenterCrop, FastloadError, Loader, Mixture, MultiCrop, convert
from fastload.data.finding import open_data
from fastload.data.selecting import in_classes, write_selection
from fastload.storage.cache import Cache
from fastload.storage.urls import location_of
from fastload.weights.export import export
from tests.converters.packing import files_in
from tests.pictures import encoded, picture, write_beton, write_tree
from tests.runs.backbones import random_weights
from tests.web import Site

RECIPE = MultiCrop(global_size=16, local_size=8, local_crops=1)
CLASSES = ["ant", "bee", "cat"]
IMAGES = [encoded(picture(seed, 24, 24)) for seed in range(60)]
KEPT = [number for number in range(60) if number % 5 in (0, 1, 3) and not 20 <= number < 33]


def select(base, indices, out, split=None, **options):
    data = open_data(base, Cache(limit_gb=0), split)
    write_selection(data, indices, location_of(out), split=split or "train", **options)
    return out


def beton_of(folder, numbers, name="train", classes=CLASSES):
    folder.mkdir(parents=True, exist_ok=True)
    labels = [classes.index(CLASSES[number % 3]) for number in numbers]
    write_beton(folder / f"{name}.beton", [IMAGES[number] for number in numbers], labels, classes)
    return folder


def assert_same_batches(loader, other):
    pairs = list(zip(loader, other, strict=True))
    assert pairs and loader.classes == other.classes
    for ours, theirs in pairs:
        assert (ours.indices.tolist(), ours.labels.tolist()) == (theirs.indices.tolist(), theirs.labels.tolist())
        assert all(map(torch.equal, ours.images, theirs.images))


def assert_same(data, other, **options):
    options = {"recipe": RECIPE, "batch_size": 2, "order": "random"} | options
    assert_same_batches(Loader(data, **options), Loader(other, **options))


def held(data, split=None):
    """Each sample's path and the name of its class, as the loader gives it."""
    loader = Loader(data, recipe=CenterCrop(size=4), split=split)
    labels = torch.cat([batch.labels for batch in loader]).tolist()
    return [(loader.beton.source(index), loader.classes[label]) for index, label in enumerate(labels)]


@pytest.fixture
def base(tmp_path):
    beton_of(tmp_path / "sets/base", range(50, 60), "val")
    return beton_of(tmp_path / "sets/base", range(60))


@pytest.fixture
def chosen(base):
    return select(base, KEPT[::-1], base.with_name("chosen"))


@pytest.fixture
def just_those(tmp_path):
    return beton_of(tmp_path / "just-those", KEPT)


@pytest.mark.parametrize("order", ["random", "paged", "sequential"])
def test_it_gives_the_batches_of_just_those_images(base, chosen, just_those, order):
    options = {"recipe": RECIPE, "batch_size": 2, "order": order, "rank": 1, "world_size": 2}
    options |= {"shuffle_window_mb": 0.01} if order == "paged" else {}
    loader, oracle = Loader(chosen, **options), Loader(just_those, **options)
    for each in (loader, oracle):
        next(iter(each))
        each.load_state_dict(each.state_dict())
    assert_same_batches(pickle.loads(pickle.dumps(loader)), oracle)
    assert np.array_equal(loader.beton[-2]["image"], Beton(just_those / "train.beton")[-2]["image"])
    with pytest.raises(FastloadError, match="saved with data"):
        Loader(base, **options).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("order", ["random", "paged"])
def test_it_mixes_like_just_those_images(base, chosen, just_those, order):
    assert_same(Mixture({base: 1, chosen: 3}), Mixture({base: 1, just_those: 3}), order=order, batch_size=8)


def test_the_other_splits_come_along_and_only_classes_thin_them(base, chosen, tmp_path):
    assert held(chosen, "val") == held(base, "val")
    assert open_data(chosen, Cache(), "val").fingerprint == open_data(base, Cache(), "val").fingerprint
    two = select(chosen, range(3, len(KEPT)), tmp_path / "two", classes=["cat", "ant"])
    shutil.rmtree(chosen)  # A selection of a selection needs only the base.
    oracle = tmp_path / "oracle"
    for split, numbers in {"train": KEPT[3:], "val": range(50, 60)}.items():
        beton_of(oracle, [number for number in numbers if number % 3 != 1], split, ["ant", "cat"])
        assert_same(two, oracle, split=split)
    assert_same([base, two], [base, oracle])
    assert_same([two, base], [oracle, base])
    ours, theirs = fastload.inspect(two, verify=True), fastload.inspect(oracle)
    assert all(ours[key] == theirs[key] for key in ("samples", "classes", "labels", "images"))
    assert (ours["problems"], len(ours["verified"]), ours["base"]["samples"]) == ([], 2, 60)
    assert held(select(two, [0], tmp_path / "one", "val"), "val") == held(two, "val")[:1]
    with pytest.raises(FastloadError, match="no class 'bee'"):
        in_classes(open_data(two, Cache()), ["bee"])


def test_it_stays_as_it_was_when_its_base_grows(tmp_path):
    names = [f"{split}/{name}/{number}.jpg" for split in ("train", "val") for name in "bd" for number in range(4)]
    base, later = tmp_path / "base", [f"{split}/{name}/9.jpg" for split in ("train", "val") for name in "abc"]
    convert(write_tree(tmp_path / "photos", names), out=base, quiet=True)
    early = select(base, [1, 2, 6], tmp_path / "early")
    before = held(early), held(early, "val"), fastload.inspect(early)["fingerprint"]
    convert(write_tree(tmp_path / "photos", names + later), out=base, append=True, quiet=True)
    assert (held(early), held(early, "val"), fastload.inspect(early)["fingerprint"]) == before
    assert Loader(early, batch_size=1).classes == ["b", "d"]
    # The first selection takes nothing of the first part, and the second takes classes of both parts.
    assert held(select(base, [8, 10], tmp_path / "late")) == held(base)[8::2]
    some = select(base, range(11), tmp_path / "some", classes=["a", "d"])
    for split in ("train", "val"):
        assert held(some, split) == [pair for pair in held(base, split) if pair[1] in "ad"]


def test_embed_names_and_labels_the_kept_images(chosen, just_those, tmp_path):
    export(random_weights(), "huggingface", model := tmp_path / "model")
    ours, theirs = (np.load(fastload.embed(model, data, out=f"{data}.npz")) for data in (chosen, just_those))
    assert ours["sources"].tolist() == [f"folder/{number}.jpg" for number in KEPT]
    assert all(np.array_equal(ours[name], theirs[name]) for name in ("embeddings", "labels"))


def test_classes_keep_their_columns_of_several_labels(tmp_path):
    write_tree(tmp_path / "photos", [f"{number}.jpg" for number in range(4)])
    (table := tmp_path / "table.csv").write_text("path,x,y,z\n0.jpg,1,0,\n1.jpg,0,1,0\n2.jpg,,1,1\n3.jpg,1,1,0\n")
    convert(tmp_path / "photos", out=tmp_path / "base", labels=table, label_columns="x,y,z", quiet=True)
    some = select(tmp_path / "base", range(4), tmp_path / "some", classes=["z", "x"])
    [batch] = loader = Loader(some, recipe=CenterCrop(size=4))
    labels = {loader.beton.source(index): label for index, label in enumerate(batch.labels.tolist())}
    assert (loader.classes, labels) == (["x", "z"], {"0.jpg": [1, -1], "2.jpg": [-1, 1], "3.jpg": [1, 0]})
    assert loader.beton[-1]["label"].tolist() == batch.labels[-1].tolist()


def test_masks_and_groups_are_those_of_the_kept_images(tmp_path):
    masks = np.random.default_rng(0).choice(np.array([0, 1, 2, 255], np.uint8), (6, 8, 8))
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for number, mask in enumerate(masks):
        picture(number, 8, 8).save(tmp_path / f"images/{number % 2}_{number}.png")
        Image.fromarray(mask).save(tmp_path / f"masks/{number % 2}_{number}.png")
    convert(tmp_path / "images", masks=tmp_path / "masks", group="{group}_*", out=tmp_path / "base", quiet=True)
    data = open_data(select(tmp_path / "base", [1, 2, 4, 5], tmp_path / "some"), Cache())
    numbers = np.array([int(data.source(index)[2]) for index in range(4)])
    assert data.mask_pixels.tolist() == np.unique(masks[numbers], return_counts=True)[1].tolist()
    groups = data.groups(np.arange(4))
    assert np.array_equal(groups[:, None] == groups, numbers[:, None] % 2 == numbers % 2)


def test_a_file_of_ffcv_can_be_the_base(ffcv_files, tmp_path):
    file = max(ffcv_files.glob("*.beton"), key=lambda file: len(Beton(file)))
    [name] = Beton(file).structure.image_fields[:1]
    options = {"recipe": CenterCrop(size=4), "batch_size": len(Beton(file)), "image_field": name}
    [whole] = Loader(file, **options)
    [batch] = Loader(select(file, [1, 2, 5], tmp_path), **options | {"order": "paged", "batch_size": 3})
    assert torch.equal(batch.images[batch.indices.argsort()], whole.images[[1, 2, 5]])


def test_a_dropped_image_may_be_too_small(tmp_path):
    file = write_beton(tmp_path / "all.beton", [picture(0, 16, 16), picture(1, 4, 4), picture(2, 16, 16)])
    recipe = fastload.Views(fastload.View(size=8, ops=[fastload.ops.RandomCrop()]))
    assert len(list(Loader(select(file, [0, 2], tmp_path / "large"), recipe=recipe, batch_size=1))) == 2
    with pytest.raises(FastloadError, match="folder/1"):
        Loader(select(file, [1, 2], tmp_path / "small"), recipe=recipe, batch_size=1)


def test_its_base_is_found_after_a_move(base, chosen, just_those, tmp_path):
    alone = shutil.copytree(chosen, tmp_path / "alone")
    assert_same(alone, just_those)
    moved = base.parent.rename(tmp_path / "moved")
    assert_same(moved / "chosen", just_those)
    with pytest.raises(FastloadError, match=r'(?s)sets/base is missing.*"base" at the top of .*alone/fastload.json'):
        Loader(alone)
    file, stored = alone / "fastload.json", json.loads((alone / "fastload.json").read_text())
    file.write_text(json.dumps(stored | {"base": str(moved / "base")}), encoding="utf-8-sig")
    assert_same(alone, just_those)
    beton_of(moved / "base", range(59, -1, -1))
    with pytest.raises(FastloadError, match=r"(?s)has another train split.*select` again"):
        Loader(alone)
    stored["splits"]["train"]["classes"].reverse()
    for change, complaint in [({}, "checksum"), ({"version": 5}, "Upgrade")]:
        file.write_text(json.dumps(stored | change))
        with pytest.raises(FastloadError, match=complaint):
            Loader(alone)


def test_nothing_is_written_over(base, chosen, tmp_path):
    before = files_in(base), files_in(chosen)
    photos = write_tree(tmp_path / "photos", ["ant/0.jpg"])
    for options in ({}, {"append": True}, {"overwrite": True}, {"part": (1, 1), "overwrite": True}):
        with pytest.raises(FastloadError, match="holds a selection"):
            convert(photos, out=chosen, **options)
    for indices, out, overwrite, complaint in [
        ([0], base, True, "holds a converted data set"),
        ([0], base / "val.beton", True, "is a folder"),
        ([0], chosen, False, "overwrite=True"),
        ([], chosen, True, "No image"),
        ([60], chosen, True, "has 60 images"),
    ]:
        with pytest.raises(FastloadError, match=complaint):
            select(base, indices, out, overwrite=overwrite)
    assert (files_in(base), files_in(chosen)) == before
    assert held(select(chosen, [1], chosen, overwrite=True)) == held(base)[KEPT[1] : KEPT[1] + 1]


@pytest.mark.parametrize("is_served", [False, True], ids=["kept locally", "served with its base"])
def test_streaming_fetches_little_that_is_not_selected(tmp_path, is_served):
    images = [picture(seed, 96, 96) for seed in range(48)]
    (tmp_path / "base").mkdir()
    write_beton(tmp_path / "base/train.beton", images)
    oracle = write_beton(tmp_path / "oracle.beton", images[::4], [number % 7 for number in range(0, 48, 4)])
    with Site(tmp_path) as site:
        select(tmp_path / "base" if is_served else f"{site.url}/base", range(0, 48, 4), tmp_path / "some")
        if is_served:  # The base's absolute path must not be what finds it.
            shutil.move(tmp_path / "base", (root := tmp_path / "served") / "base")
            site.root = shutil.move(tmp_path / "some", root / "some").parent
        site.sent_bytes = 0
        data = f"{site.url}/some" if is_served else tmp_path / "some"
        assert_same(data, oracle, order="paged", shuffle_window_mb=0.2, cache_gb=0)
        assert 1 < site.sent_bytes / (12 * 96 * 96 * 3) < 1.1


def test_it_lies_in_a_bucket_beside_its_base(bucket, base, just_those):
    shutil.copytree(base, bucket.folder / "sets/base")
    chosen = select(f"{bucket.url}/sets/base", KEPT, f"{bucket.url}/chosen")
    assert_same(chosen, just_those, order="paged")
    assert_same(bucket.folder / "chosen", just_those)
