import csv
import os
import shutil

import numpy as np
import pytest
import torch

import fastload
from fastload import Beton, FastloadError
from fastload.inference import neighbours
from fastload.inference.vectors import Rows
from tests import commands
from tests.conftest import DATA, require
from tests.pictures import write_tree


def stored(path, vectors):
    (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32).tofile(path)
    return Rows(path, vectors.shape[1:])


def converted_names(source, out, **options):
    files = fastload.convert(source, out=out, quiet=True, overwrite=True, **options)
    return {name for file in files.values() for name in Beton(file).sources()}


@pytest.mark.parametrize("is_one_set", [True, False])
@pytest.mark.parametrize("search", ["exact", "indexed"])
def test_the_pairs_are_those_of_scikit_learn(tmp_path, monkeypatch, search, is_one_set):
    require("faiss")
    for name, value in {"_QUERY_ROWS": {"cpu": 170}, "_BANK_ROWS": 130, "_INDEX_BYTES": 500 * 32}.items():
        monkeypatch.setattr(neighbours, name, value)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(600, 32))[random.integers(600, size=1800)] + 0.15 * random.normal(size=(1800, 32))
    first, second = (vectors, vectors) if is_one_set else (vectors[:1100], vectors[1100:])
    bank = stored(tmp_path / "a", first)
    arguments = bank, bank if is_one_set else stored(tmp_path / "b", second), 0.97
    results = getattr(neighbours, search)(*arguments, *[[torch.device("cpu")] * 2] * (search == "exact"))
    found = [(int(a), int(b), cosine) for _, pairs in results for a, b, cosine in zip(*pairs, strict=True)]
    cosines = require("sklearn.metrics.pairwise").cosine_similarity(first, second)
    expected = {(a, b) for a, b in np.argwhere(cosines >= 0.97 - 1e-6).tolist() if a < b or not is_one_set}
    assert len(expected) > 500
    assert sorted(pair[:2] for pair in found) == sorted(expected)
    assert max(abs(cosine - cosines[a, b]) for a, b, cosine in found) < 1e-5


def test_of_many_copies_all_but_the_first_are_listed_and_the_table_stays_small(tmp_path):
    copies = stored(tmp_path / "a", np.ones((300, 7)))
    [(_, pairs)] = neighbours.exact(copies, copies, 1.0, [torch.device("cpu")])
    assert (set(pairs.second), np.bincount(pairs.second).max()) == (set(range(1, 300)), neighbours.MOST_PARTNERS)


def test_names_stay_text_and_convert_leaves_out_the_copies(model, tmp_path):
    originals = [f"!{number}.jpg" for number in range(7)]
    copies = ["=1+1.jpg", "@a.jpg", "-2", "007", 'a,"b";\n.jpg', "猫.jpg", os.fsdecode(b"caf\xe9.jpg")]
    folder, table = write_tree(tmp_path / "images", originals), tmp_path / "pairs.csv"
    for original, copy in zip(originals, copies, strict=True):
        shutil.copy(folder / original, folder / copy)
    commands.fastload("similar", model, folder, "--out", table, "--threshold", 0.99999)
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


def test_a_file_that_is_in_both_sets_is_not_its_own_copy(model, folder):
    shutil.copy(folder / "cat/1.jpg", folder / "猫/copy.jpg")
    [inner_first] = fastload.similar(model, folder / "cat", to=folder, threshold=0.99999)
    [outer_first] = fastload.similar(model, folder, to=folder / "cat", threshold=0.99999)
    assert inner_first[:2] == outer_first[1::-1] == ("1.jpg", "猫/copy.jpg")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: (DATA / "stored/pairs-1.csv").read_bytes(),
        lambda text: text.encode("utf-16"),
        lambda text: f"sep=;\n{text.replace(',', ';').replace('0.9', '0,9')};;\n".replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", "\t").replace("/", "\\").replace("second", " Second").encode(),
        lambda text: "cat/1.jpg\r\n\r\n./猫/2.jpg\r\n".encode("utf-8-sig"),
    ],
)
def test_tables_as_users_save_them(folder, tmp_path, saved):
    (table := tmp_path / "t.csv").write_bytes(
        saved("first,second,similarity\ncat/0.jpg,cat/1.jpg,1\ncat/3.jpg,猫/2.jpg,0.96\n")
    )
    names = converted_names(folder, tmp_path / "out", exclude=table)
    assert (len(names), names & {"cat/1.jpg", "猫/2.jpg"}) == (18, set())


@pytest.mark.parametrize(("text", "message"), [("1.jpg", "fits several"), ("dog/1.jpg", "None of the names")])
def test_a_table_that_does_not_fit_is_refused(folder, tmp_path, text, message):
    (table := tmp_path / "t.csv").write_text(text)
    with pytest.raises(FastloadError, match=message):
        converted_names(folder, tmp_path / "out", exclude=table)
