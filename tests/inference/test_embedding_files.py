"""The file of `embed`: knowing what it holds, adding to it, and reading it in the order of other data."""

import json
import os
import re
import shutil
from itertools import chain

import numpy as np
import pytest
from PIL import Image, ImageOps
from xxhash import xxh3_128_digest

import fastload
from fastload import FastloadError
from fastload.data.finding import open_data
from fastload.data.selecting import write_selection
from fastload.inference import vectors
from fastload.inference.embeddings import embedding, writing
from fastload.inference.embeddings.reading import EmbeddingFile
from fastload.inference.inputs import StoredInputs
from fastload.inference.job import ModelOptions
from fastload.storage.cache import Cache
from fastload.weights.export import export
from tests.conftest import DATA, require
from tests.pictures import picture, write_tree
from tests.runs.backbones import random_weights

STORED = DATA / "stored"
FORMATS = pytest.mark.parametrize("name", ["a.npz", "a.parquet"])


def arrays_in(path):
    """Reads the file as another program would."""
    if path.suffix == ".npz":
        return dict(np.load(path))
    table = require("pyarrow.parquet").read_table(path)
    columns = {name: np.array(table[name].to_pylist()) for name in table.column_names}
    return columns | {"classes": np.array(json.loads(table.schema.metadata[b"classes"]))}


def stored(data):
    return StoredInputs(open_data(data, Cache()), str(data))


@pytest.fixture
def computed(monkeypatch):
    """The sizes of the model's batches. Each command begins with one blank image."""
    features, sizes = vectors._features, []

    def counting(model, crops, **options):
        sizes.append(len(crops.images))
        return features(model, crops, **options)

    monkeypatch.setattr(vectors, "_features", counting)
    return sizes


@FORMATS
def test_appending_computes_only_what_is_new_and_keeps_the_rows_in_place(
    model, folder, tmp_path, computed, monkeypatch, name
):
    monkeypatch.setattr(writing, "_BLOCK_BYTES", 30_000)
    picture(90).save(folder / os.fsdecode(b"cat/\xff.jpg"))
    (folder / "cat/broken.jpg").write_bytes(b"\xff\xd8")
    before = arrays_in(out := fastload.embed(model, folder, out=tmp_path / name, patches=True, append=True))
    gone = before["sources"].tolist().index("cat/2.jpg")
    (folder / "ant").mkdir()
    picture(91).save(folder / "ant/a longer name than any.jpg")
    picture(92).save(folder / "cat/1.jpg")
    (folder / "cat/2.jpg").rename(folder / "ant/moved.jpg")
    computed.clear()
    after = arrays_in(fastload.embed(model, folder, out=out, patches=True, append=True))
    assert sum(computed[1:]) == 2
    assert after["sources"].tolist() == [*before["sources"], "ant/a longer name than any.jpg", "ant/moved.jpg"]
    assert after["classes"].tolist() == ["cat", "猫", "ant"]
    assert after["classes"][after["labels"]].tolist() == [source.split("/")[0] for source in after["sources"]]
    fresh = arrays_in(fastload.embed(model, folder, out=tmp_path / f"fresh-{name}", patches=True))
    rows = [after["sources"].tolist().index(source) for source in fresh["sources"]]
    for column in ("embeddings", "patches", "digests"):
        np.testing.assert_allclose(after[column][rows], fresh[column], atol=1e-5)
        np.testing.assert_array_equal(after[column][gone], before[column][gone])
    assert bytes(after["digests"][1].tolist()) == xxh3_128_digest((folder / "cat/1.jpg").read_bytes())
    inode = out.stat().st_ino
    fastload.embed(model, folder, out=out, patches=True, append=True)
    assert out.stat().st_ino == inode
    assert not list(tmp_path.glob(".*"))


def test_another_folder_with_the_same_names_replaces_nothing(model, tmp_path, capfd):
    first, second = write_tree(tmp_path / "first", ["0.jpg", "1.jpg"]), write_tree(tmp_path / "second", ["0.jpg"])
    picture(50).save(second / "0.jpg")
    (second / "labels.csv").write_text("path,label\n0.jpg,ant|owl\n")
    (first / "labels.csv").write_text("path,label\n0.jpg,owl\n1.jpg,bee\n")
    for data in (first, second, second):
        found = np.load(fastload.embed(model, data, out=tmp_path / "a.npz", append=True))
    assert found["sources"].tolist() == ["0.jpg", "1.jpg", "0.jpg"]
    assert found["classes"].tolist() == ["bee", "owl", "ant"]
    assert found["labels"].tolist() == [[0, 1, -1], [1, 0, -1], [-1, 1, 1]]
    assert capfd.readouterr().err.count("other content under 1 name") == 1


def test_an_interrupted_append_keeps_the_old_file_and_resumes(model, folder, tmp_path, request, monkeypatch):
    (folder / "猫").rename(tmp_path / "later")
    for number in range(4):
        picture(60 + number).save(tmp_path / f"later/more-{number}.jpg")
    before = (out := fastload.embed(model, folder, out=tmp_path / "a.npz")).read_bytes()
    (tmp_path / "later").rename(folder / "猫")
    seen = request.getfixturevalue("seen")
    with pytest.raises(KeyboardInterrupt):
        fastload.embed(model, folder, out=out, append=True)

    def dying(path, *_):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(writing, "_write_npz", dying)
        fastload.embed(model, folder, out=out, append=True)
    assert out.read_bytes() == before
    fastload.embed(model, folder, out=out, append=True)
    assert seen[5:] == [1, 3, 2, 1]
    np.testing.assert_allclose(np.load(out)["embeddings"], fastload.embed(model, folder)["embeddings"], atol=1e-5)


@pytest.mark.slow
def test_appending_refuses_vectors_of_another_kind(model, folder, tmp_path):
    before = (out := fastload.embed(model, folder, out=tmp_path / "a.npz")).read_bytes()
    export(random_weights(), "huggingface", tmp_path / "other")
    config = shutil.copytree(model, tmp_path / "one-head") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 1}))
    fastload.convert(folder, out=tmp_path / "betons", quiet=True)
    for options, message in [
        ({"model": tmp_path / "other"}, "other weights"),
        ({"model": tmp_path / "one-head"}, "in place of 1"),
        ({"size": 56}, "size 28 in place of 56"),
        ({"whole": True}, "squash False in place of True"),
        ({"precision": "bf16"}, "fp32.*not bf16"),
        ({"patches": True}, "no features of patches"),
        ({"data": tmp_path / "betons"}, "'plain files' in place of 'betons'"),
        ({"out": None}, "adds to a file"),
    ]:
        with pytest.raises(FastloadError, match=message):
            fastload.embed(**{"model": model, "data": folder, "out": out, "append": True} | options)
    assert out.read_bytes() == before
    fastload.embed(shutil.copytree(model, tmp_path / "moved"), folder, out=out, append=True, size=28)
    np.savez(out, **dict(np.load(out)), notes=np.arange(20))
    with pytest.raises(FastloadError, match="has added notes"):
        fastload.embed(model, folder, out=out, append=True)


@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "compressed.npz"])
def test_a_plain_folders_file_gives_the_vectors_of_converted_data_in_its_order(model, folder, tmp_path, name):
    picture(70).convert("L").convert("I;16").save(folder / "cat/deep.png")
    found = arrays_in(out := fastload.embed(model, folder, out=tmp_path / name))
    if name == "compressed.npz":
        np.savez_compressed(out, **found)
    fastload.convert(folder, out=tmp_path / "betons", val_fraction=0.3, pixels="rgb8", quiet=True)
    inputs = stored(tmp_path / "betons")
    expected = found["embeddings"][[found["sources"].tolist().index(source) for source in inputs.sources()]]
    assert "cat/deep.png" in inputs.sources()
    rows = EmbeddingFile(out, tmp_path).vectors_of(inputs, unit=True).arrays["embeddings"]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(np.concatenate(list(rows.in_blocks(4))), expected, atol=1e-6)
    np.testing.assert_allclose(rows.take(np.array([5, 0, 1, 1])), expected[[5, 0, 1, 1]], atol=1e-6)


@pytest.mark.slow
def test_appended_data_is_named_until_it_is_embedded(model, folder, tmp_path, computed):
    betons, out = tmp_path / "betons", tmp_path / "a.npz"
    fastload.convert(folder, out=betons, quiet=True)
    embedding.keep_embedded(ModelOptions(model, None, None), open_data(betons, Cache()), out)
    first = EmbeddingFile(out, tmp_path).vectors_of(stored(betons)).arrays["embeddings"]
    picture(80).save(folder / "cat/new.jpg")
    fastload.convert(folder, out=betons, append=True, quiet=True)
    with pytest.raises(FastloadError, match=r"no vector for 1 of 21 images.*cat/new\.jpg.*append=True"):
        EmbeddingFile(out, tmp_path).vectors_of(stored(betons))
    computed.clear()
    embedding.keep_embedded(ModelOptions(model, None, None), open_data(betons, Cache()), out)
    assert computed == [1, 1]
    expected = fastload.embed(model, betons)["embeddings"]
    rows = EmbeddingFile(out, tmp_path).vectors_of(stored(betons)).arrays["embeddings"]
    out.unlink()
    np.testing.assert_allclose(rows.read(0, 99), expected, atol=1e-5)
    np.testing.assert_allclose(first.read(0, 99), expected[:20], atol=1e-5)


def test_a_selection_finds_its_rows_in_the_file_of_its_base(model, folder, tmp_path):
    fastload.convert(folder, out=tmp_path / "betons", quiet=True)
    whole = np.load(out := fastload.embed(model, tmp_path / "betons", out=tmp_path / "a.npz"))
    for name, kept in {"scattered": [1, 2, 7, 19], "adjacent": [4, 5, 6]}.items():
        write_selection(open_data(tmp_path / "betons", Cache()), np.array(kept), tmp_path / name)
        inputs, arrays = EmbeddingFile(out, tmp_path).vectors_of(stored(tmp_path / name))
        assert list(inputs.sources()) == whole["sources"][kept].tolist()
        np.testing.assert_array_equal(arrays["embeddings"].read(0, 99), whole["embeddings"][kept])


@pytest.mark.slow
def test_similar_takes_a_file_in_place_of_the_model(model, folder, tmp_path, computed):
    other = tmp_path / "other"
    other.mkdir()
    ImageOps.mirror(Image.open(folder / "cat/3.jpg")).save(other / "mirrored.png")
    shutil.copy(folder / "猫/1.jpg", folder / "猫/copy.jpg")
    (folder / "cat/broken.jpg").write_bytes(b"\xff\xd8")
    out = fastload.embed(model, folder, out=tmp_path / "a.npz")
    with pytest.raises(FastloadError, match=r"no vector for 1 of 1 image in .*other, such as mirrored\.png"):
        fastload.similar(out, folder, to=other)
    with pytest.raises(FastloadError, match="size=56 is for a model"):
        fastload.similar(out, folder, size=56)
    fastload.embed(model, other, out=out, append=True)
    computed.clear()
    assert [pair[:2] for pair in fastload.similar(out, folder)] == [("猫/1.jpg", "猫/copy.jpg")]
    assert [pair[:2] for pair in fastload.similar(out, folder, to=other)] == [("cat/3.jpg", "mirrored.png")]
    assert not computed


def test_show_finds_the_same_neighbours_in_a_file_as_with_the_model(model, folder, tmp_path):
    (folder / "cat/broken.jpg").write_bytes(b"\xff\xd8")
    saved = fastload.embed(model, folder, out=tmp_path / "vectors.npz")
    pages = [fastload.show(each, folder, out=tmp_path / f"{each.stem}.html").read_text() for each in (model, saved)]
    neighbours = [re.findall(r'title="([^"]+)"><figcaption>(-?[\d.]+)<', page) for page in pages]
    assert len(neighbours[0]) == 20 * 5
    assert neighbours[0] == neighbours[1]
    assert (pages[1].count("<figure>"), pages[1].count("<circle")) == (20 * 6, 20)


@FORMATS
def test_pooling_gives_each_groups_mean_count_and_label(model, tmp_path, capfd, monkeypatch, name):
    monkeypatch.setattr(writing, "_BLOCK_BYTES", 2500)
    members = {
        "alone.jpg": ["ill/alone.jpg"],
        "ann": ["ill/ann_0.jpg", "ill/ann_1.jpg", "ill/ann_2.jpg"],
        "bob": ["ill/bob_0.jpg", "well/bob_1.jpg"],
        "cy": ["well/cy_0.jpg"],
    }
    folder, pattern = write_tree(tmp_path / "scans", [*chain(*members.values())]), "{group}_*.jpg"
    (folder / "well/cy_broken.jpg").write_bytes(b"\xff\xd8")
    single = arrays_in(saved := fastload.embed(model, folder, out=tmp_path / "single.npz"))
    vector_of = dict(zip(single["sources"], single["embeddings"], strict=True))
    means = [np.mean([vector_of[path] for path in members[key]], 0) for key in ("ann", "bob", "cy", "alone.jpg")]
    fastload.convert(folder, out=tmp_path / "betons", group=pattern, quiet=True)
    for pooled in (
        arrays_in(fastload.embed(model, folder, out=tmp_path / name, pool=True, group=pattern)),
        fastload.embed(saved, tmp_path / "betons", pool=True),
    ):
        assert pooled["sources"].tolist() == ["ann", "bob", "cy", "ill/alone.jpg"]
        assert (pooled["counts"].tolist(), pooled["labels"].tolist()) == ([3, 2, 1, 1], [0, -1, 1, 0])
        np.testing.assert_allclose(pooled["embeddings"], means, atol=1e-6)
    log = capfd.readouterr().err
    assert (log.count("so those get none: bob"), log.count("each gets a row: ill/alone.jpg")) == (2, 2)
    with pytest.raises(FastloadError, match="a row for each group"):
        fastload.similar(tmp_path / name, folder)


def test_a_group_has_every_label_of_its_images(model, tmp_path):
    folder = write_tree(tmp_path / "images", ["a_0.jpg", "a_1.jpg", "a_2.jpg", "b_0.jpg"])
    (folder / "labels.csv").write_text("path,label\na_0.jpg,ant|owl\na_1.jpg,bee\nb_0.jpg,owl\n")
    assert fastload.embed(model, folder, pool=True, group="{group}_*")["labels"].tolist() == [[1, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": True}, "No image has a group"),
        ({"pool": True, "group": "{group}.png"}, "fits the end of no path"),
        ({"pool": True, "group": "patient"}, "pass it to convert"),
        ({"pool": True, "append": True}, "cannot be combined"),
        ({"group": "{group}/*"}, "is for pool=True"),
    ],
)
def test_mistakes_in_pooling_show_before_anything_is_computed(model, folder, tmp_path, computed, options, message):
    with pytest.raises(FastloadError, match=message):
        fastload.embed(model, folder, out=tmp_path / "a.npz", **options)
    assert (computed, list(tmp_path.iterdir())) == ([], [folder])


@FORMATS
def test_files_that_cannot_be_trusted_are_refused(model, folder, tmp_path, monkeypatch, name):
    content = bytearray((out := fastload.embed(model, folder, out=tmp_path / name)).read_bytes())
    flipped = content.copy()
    flipped[2001] ^= 1
    for other, message in [
        (flipped, "is damaged"),
        (content[:-50], "is damaged"),
        (b"", "is damaged"),
        ((STORED / f"embeddings-1{out.suffix}").read_bytes(), "An earlier fastload"),
    ]:
        out.write_bytes(other)
        with pytest.raises(FastloadError, match=message):
            fastload.embed(model, folder, out=out, append=True)
        assert out.read_bytes() == other
    out.write_bytes(content)
    monkeypatch.setattr("fastload.inference.embeddings.reading.VERSION", 1)
    with pytest.raises(FastloadError, match="Upgrade fastload"):
        EmbeddingFile(out, tmp_path)
