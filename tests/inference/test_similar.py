import csv
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import fastload
from fastload import Beton, FastloadError
from fastload.inference import neighbours
from fastload.inference.vectors import Rows
from fastload.weights.export import export
from tests import rasters
from tests.conftest import DATA, require
from tests.pictures import picture, write_tree
from tests.runs.backbones import random_weights


def stored(path, vectors):
    (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32).tofile(path)
    return Rows(path, vectors.shape[1:])


def converted_names(source, out, **options):
    files = fastload.convert(source, out=out, quiet=True, overwrite=True, **options)
    return {name for file in files.values() for name in Beton(file).sources()}


@pytest.mark.parametrize("is_one_set", [True, False])
@pytest.mark.parametrize("search", ["exact", "by cells"])
def test_the_pairs_are_those_of_scikit_learn(tmp_path, monkeypatch, search, is_one_set):
    for name, value in {"_QUERY_ROWS": {"cpu": 70}, "_BANK_ROWS": 130, "_BLOCK_BYTES": 500 * 4 * 32}.items():
        monkeypatch.setattr(neighbours, name, value)
    if search == "by cells":
        monkeypatch.setitem(neighbours.MOST_EXACT_COMPARISONS, "cpu", 0)
        monkeypatch.setitem(neighbours._FEWEST_COMPARISONS_BY_CELLS, "cpu", 0)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(600, 32))[random.integers(600, size=1800)] + 0.15 * random.normal(size=(1800, 32))
    first, second = (vectors, vectors) if is_one_set else (vectors[:1100], vectors[1100:])
    devices, others = [torch.device("cpu")] * 2, None if is_one_set else stored(tmp_path / "b", second)
    bank, queries = neighbours.prepared(stored(tmp_path / "a", first), others, devices)
    assert (bank.cells is None) == (search == "exact")
    results = neighbours.search(bank, queries, 0.97, devices)
    found = [(int(a), int(b), cosine) for _, pairs in results for a, b, cosine in zip(*pairs, strict=True)]
    cosines = require("sklearn.metrics.pairwise").cosine_similarity(first, second)
    expected = {
        (a, b) for a, b in np.argwhere(cosines >= 0.97 - neighbours.ROUNDING).tolist() if a < b or not is_one_set
    }
    assert len(expected) > 500
    assert sorted(pair[:2] for pair in found) == sorted(expected)
    assert max(abs(cosine - cosines[a, b]) for a, b, cosine in found) < 1e-5


def test_of_many_copies_all_but_the_first_are_listed_and_the_table_stays_small(tmp_path):
    copies = neighbours.Points.all_of(stored(tmp_path / "a", np.ones((300, 7))))
    [(_, pairs)] = neighbours.search(copies, copies, 1.0, [torch.device("cpu")])
    assert (set(pairs.second), np.bincount(pairs.second).max()) == (set(range(1, 300)), neighbours.MOST_PARTNERS)


def side_by_side(*seeds):
    return Image.fromarray(np.hstack([picture(seed, 160, 160) for seed in seeds]))


def saved(folder, images):
    folder.mkdir()
    for name, image in images.items():
        image.save(folder / name, exif=image.getexif())
    return folder


def model_of(tmp_path, **changed):
    """Its patches of 16 px do not divide the size at which `similar` shows it the images."""
    weights = random_weights(patch_size=16).at_size(64)
    for name, value in changed.items():
        weights.tensors[name].fill_(value)
    export(weights, "huggingface", tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("case", ["plain", "converted", "collapsed model"])
def test_copies_are_paired_with_their_larger_originals_and_near_misses_are_not(tmp_path, case):
    photo, wide, strip = picture(0, 400, 300), side_by_side(1, 2, 3), side_by_side(*range(10, 19))
    tall = side_by_side(4, 5, 6).transpose(Image.Transpose.TRANSPOSE)
    turned = ImageOps.contain(strip, (120, 120)).transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[ExifTags.Base.Orientation] = 6
    originals = {"photo.png": photo, "wide.png": wide, "tall.png": tall, "strip.png": strip}
    originals |= {f"{seed}.png": picture(seed, 200, 150) for seed in range(20, 40)}
    copies = {name: ImageOps.contain(originals[name], (120, 120)) for name in ("photo.png", "wide.png", "tall.png")}
    copies |= {"strip.png": turned, "37.png": ImageOps.mirror(originals["37.png"]).resize((100, 100))}
    copies |= {"38.png": originals["38.png"].crop((8, 0, 200, 144))}
    copies |= {"39.png": originals["39.png"].resize((160, 120)).point(lambda value: 0.9 * value + 5)}
    with_subject = photo.copy()
    with_subject.paste(picture(7, 50, 50), (10, 240))
    near_misses = [side_by_side(7, 2, 8), side_by_side(7, 5, 8).transpose(Image.Transpose.TRANSPOSE), with_subject]
    near_misses += [side_by_side(1, 2, 9), photo.crop((0, 0, 300, 300)), photo.crop((100, 0, 400, 300))]
    near_misses += [Image.new("RGB", (50, 50), colour) for colour in ("red", "blue", "#505050", "#606060")]
    images = originals | {f"!{name}.jpg": image for name, image in copies.items()}
    data = saved(tmp_path / "in", images | {f"near{number}.png": image for number, image in enumerate(near_misses)})
    if case == "converted":
        fastload.convert(data, out=(data := tmp_path / "out"), quiet=True)
    model = model_of(tmp_path, **{"norm.weight": 0} if case == "collapsed model" else {})
    assert {pair[:2] for pair in fastload.similar(model, data)} == {(name, f"!{name}.jpg") for name in copies}


def test_whole_images_of_other_bands_are_compared(tmp_path):
    parts = [np.dstack([picture(seed, 64, 64), picture(seed + 9, 64, 64)]).astype(np.uint16) * 9 for seed in range(5)]
    wide, near_miss = np.hstack(parts[:3]), np.hstack([parts[3], parts[1], parts[4]])
    half_size = wide.reshape(32, 2, 96, 2, 6).mean((1, 3)).astype(np.uint16)
    (folder := tmp_path / "in").mkdir()
    for name, values in {"a.tif": half_size, "b.tif": wide, "c.tif": near_miss}.items():
        (folder / name).write_bytes(rasters.tiff(values))
    fastload.convert(folder, out=tmp_path / "out", quiet=True)
    weights = random_weights()
    pixels = Beton(tmp_path / "out/train.beton").pixels
    weights.tensors["patch_embed.proj.weight"] = weights.tensors["patch_embed.proj.weight"].repeat(1, 2, 1, 1)
    export(replace(weights, pixels=pixels, mean=pixels.mean, std=pixels.std), "huggingface", tmp_path / "model")
    for data in (folder, tmp_path / "out"):
        assert [pair[:2] for pair in fastload.similar(tmp_path / "model", data)] == [("b.tif", "a.tif")]


def test_of_a_chain_only_the_copies_of_images_that_stay_are_left_out(model, tmp_path):
    """Each frame of a pan shares 93% with the next, and 86% with the one after that."""
    scene = side_by_side(0, 1)
    frames = {f"{number}.png": scene.crop((14 * number, 0, 14 * number + 200, 160)) for number in range(6)}
    table = fastload.similar(model, folder := saved(tmp_path / "in", frames), out=tmp_path / "pairs.csv")
    assert len(table.read_text().splitlines()) == 1 + 5
    assert converted_names(folder, tmp_path / "out", exclude=table) == {"0.png", "2.png", "4.png"}


def test_of_more_copies_than_an_image_has_partners_one_stays(model, tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "MOST_PARTNERS", 1)
    copies = {f"{number}.png": picture(0, 90, 90).resize((90 - 5 * number, 90)) for number in range(8)}
    table = fastload.similar(model, folder := saved(tmp_path / "in", copies), out=tmp_path / "pairs.csv")
    assert converted_names(folder, tmp_path / "out", exclude=table) == {"0.png"}


def test_names_stay_text_and_convert_leaves_out_the_copies(model, tmp_path):
    originals = [f"!{number}.jpg" for number in range(7)]
    copies = ["=1+1.jpg", "@a.jpg", "-2", "007", 'a,"b";\n.jpg', "猫.jpg", os.fsdecode(b"caf\xe9.jpg")]
    folder, table = write_tree(tmp_path / "images", originals), tmp_path / "pairs.csv"
    for original, copy in zip(originals, copies, strict=True):
        shutil.copy(folder / original, folder / copy)
    fastload.similar(model, folder, out=table, threshold=0.99999)
    with table.open(encoding="utf-8-sig", newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading == ["first", "second", "similarity"]
    assert [row[1] for row in rows] == ["./=1+1.jpg", "./@a.jpg", "./-2", "./007", *copies[4:6], "caf\\xe9.jpg"]
    assert converted_names(folder, tmp_path / "out", exclude=table) == set(originals)


def test_between_two_sets_with_the_same_names_each_loses_only_its_own_copy(model, tmp_path):
    write_tree(tmp_path, [f"{side}/cat/{number}.jpg" for side in "ab" for number in range(4)])
    shutil.copy(tmp_path / "a/cat/1.jpg", tmp_path / "b/cat/2.jpg")
    fastload.convert(tmp_path / "b", out=tmp_path / "betons/b", quiet=True)
    table = fastload.similar(model, tmp_path / "a", to=tmp_path / "betons/b", threshold=0.9995, out=tmp_path / "p.csv")
    everything = {f"cat/{number}.jpg" for number in range(4)}
    for side, copy in (("a", "cat/1.jpg"), ("b", "cat/2.jpg")):
        assert everything - converted_names(tmp_path / side, tmp_path / "out", exclude=table) == {copy}


def test_of_two_sets_whose_folders_have_one_name_each_loses_only_its_own_copy(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path, [f"{side}/{number}.jpg" for side in ("pics", "new/pics") for number in range(3)])
    shutil.copy("pics/0.jpg", "new/pics/2.jpg")
    table = fastload.similar(model, "new/pics", to="pics", threshold=0.99999, out="p.csv")
    assert converted_names("new/pics", tmp_path / "out", exclude=table) == {"0.jpg", "1.jpg"}
    assert converted_names("pics", tmp_path / "out", exclude=table) == {"1.jpg", "2.jpg"}
    with pytest.raises(FastloadError, match="both columns fit"):
        converted_names(shutil.copytree("pics", "moved/pics"), tmp_path / "out", exclude=table)


@pytest.mark.parametrize(
    "row",
    ["0.jpg,gone.jpg", "pics/0.jpg,pics/gone.jpg", "new/pics/0.jpg,pics/gone.jpg", "pics/0.jpg,old/pics/gone.jpg"],
)
def test_once_the_copies_are_deleted_their_originals_are_not_left_out_instead(tmp_path, row):
    folder = write_tree(tmp_path / "pics", ["0.jpg", "1.jpg"])
    (table := tmp_path / "t.csv").write_text(f"first,second\n{row}\n")
    with pytest.raises(FastloadError, match="delete the column 'second'"):
        converted_names(folder, tmp_path / "out", exclude=table)
    table.write_text(f"first\n{row.partition(',')[0]}\n")
    assert converted_names(folder, tmp_path / "out", exclude=table) == {"1.jpg"}


def test_a_file_that_is_in_both_sets_is_not_its_own_copy(model, folder):
    shutil.copy(folder / "cat/1.jpg", folder / "猫/copy.jpg")
    [inner_first] = fastload.similar(model, folder / "cat", to=folder, threshold=0.99999)
    [outer_first] = fastload.similar(model, folder, to=folder / "cat", threshold=0.99999)
    assert inner_first[:2] == outer_first[1::-1] == ("1.jpg", "猫/copy.jpg")


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: (DATA / "stored/pairs-1.csv").read_bytes(),
        lambda text: text.encode("utf-16"),
        lambda text: f"sep=;\n{text.replace(',', ';').replace('0.9', '0,9')};;\n".replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", "\t").replace("/", "\\").replace("second", " Second").encode(),
        lambda text: "cat/1.jpg\r\n\r\n./猫/2.jpg\r\n".encode("utf-8-sig"),
    ],
)
def test_tables_as_users_save_them(folder, tmp_path, as_saved):
    (table := tmp_path / "t.csv").write_bytes(
        as_saved("first,second,similarity\ncat/0.jpg,cat/1.jpg,1\ncat/3.jpg,猫/2.jpg,0.96\n")
    )
    names = converted_names(folder, tmp_path / "out", exclude=table)
    assert (len(names), names & {"cat/1.jpg", "猫/2.jpg"}) == (18, set())


@pytest.mark.parametrize(("text", "message"), [("1.jpg", "fits several"), ("dog/1.jpg", "None of the names")])
def test_a_table_that_does_not_fit_is_refused(folder, tmp_path, text, message):
    (table := tmp_path / "t.csv").write_text(text)
    with pytest.raises(FastloadError, match=message):
        converted_names(folder, tmp_path / "out", exclude=table)
