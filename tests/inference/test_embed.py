import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

import fastload
from fastload import FastloadError
from fastload.inference import job
from tests import commands
from tests.conftest import require
from tests.pictures import picture, write_tree


def by_transformers(model, images):
    network = require("transformers").AutoModel.from_pretrained(model)
    with torch.no_grad():
        return network(pixel_values=images).last_hidden_state.numpy()


def processed(model, paths, **sizes):
    processor = require("transformers").AutoImageProcessor.from_pretrained(model, backend="pil", **sizes)
    return processor([ImageOps.exif_transpose(Image.open(path)) for path in paths], return_tensors="pt").pixel_values


def cosines(ours, theirs):
    return torch.cosine_similarity(torch.from_numpy(ours), torch.from_numpy(theirs))


@pytest.mark.slow
def test_a_folder_gives_the_features_of_transformers(model, folder, tmp_path):
    picture(50, 90, 40).save(folder / "cat/lossless.png")
    (folder / "cat/broken.jpg").write_bytes((folder / "cat/0.jpg").read_bytes()[:900])
    out = folder / "vectors.npz"
    _, log = commands.fastload("embed", model, folder, "--out", out, "--size", 56, "--patches")
    found = np.load(out)
    assert "cat/broken.jpg" in log
    assert found["sources"].tolist() == sorted(
        {str(p.relative_to(folder)) for p in folder.glob("*/*")} - {"cat/broken.jpg"}
    )
    assert found["classes"][found["labels"]].tolist() == [name.split("/")[0] for name in found["sources"]]
    paths = [folder / name for name in found["sources"]]
    expected = by_transformers(model, processed(model, paths, size=64, crop_size=56))
    np.testing.assert_allclose(found["embeddings"], expected[:, 0], atol=1e-4)
    np.testing.assert_allclose(found["patches"], expected[:, 3:].reshape(21, 8, 8, 48), atol=1e-4)
    assert not list(folder.glob(".*"))


@pytest.mark.slow
def test_a_data_set_as_parquet(model, folder, tmp_path):
    beton = fastload.convert(folder, out=tmp_path / "betons", quiet=True)["train"]
    table = require("pyarrow.parquet").read_table(fastload.embed(model, beton.parent, out=tmp_path / "a.parquet"))
    [batch] = fastload.Loader(beton, recipe=fastload.load_model(model).recipe, batch_size=20, order="sequential")
    found = np.array(table["embeddings"].to_pylist(), np.float32)
    np.testing.assert_allclose(found, by_transformers(model, batch.images)[:, 0], atol=1e-4)
    assert table["labels"].to_pylist() == batch.labels.tolist()
    unconverted = fastload.embed(model, folder)
    assert cosines(found[np.argsort(table["sources"].to_pylist())], unconverted["embeddings"]).min() > 0.999


def test_large_and_turned_photographs(model, tmp_path):
    for orientation in (1, 6):
        (exif := Image.Exif())[0x0112] = orientation
        picture(orientation, 1603, 1101).save(tmp_path / f"{orientation}.jpg", exif=exif)
    expected = by_transformers(model, processed(model, sorted(tmp_path.iterdir())))[:, 0]
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "1.jpg").read_bytes()[:-2000] + b"\xff\xd9")
    Image.new("RGB", (60_000, 1)).save(tmp_path / "thread.png")
    found = fastload.embed(model, tmp_path)
    assert found["sources"].tolist() == ["1.jpg", "6.jpg"]
    assert cosines(found["embeddings"], expected).min() > 0.999


@pytest.mark.slow
def test_native_bands_of_a_folder_equal_those_of_its_data_set(tmp_path):
    (tmp_path / "scenes").mkdir()
    for seed in range(12):
        values = np.dstack([np.asarray(picture(seed + n, 50, 40)) for n in (0, 99)])[..., :5].astype(np.uint16) * 20
        require("tifffile").imwrite(
            tmp_path / f"scenes/{seed:02}.tif", values, photometric="minisblack", planarconfig=1
        )
    fastload.convert(tmp_path / "scenes", out=tmp_path / "data", quiet=True)
    run = fastload.train(tmp_path / "data", config="tiny", batch_size=4, stop_after=1, out=tmp_path / "run")
    plain, stored = (fastload.embed(run, tmp_path / name) for name in ("scenes", "data"))
    np.testing.assert_allclose(plain["embeddings"], stored["embeddings"][np.argsort(stored["sources"])], atol=2e-3)


@pytest.mark.parametrize("changes", [False, True])
def test_it_resumes_on_other_devices_unless_the_images_have_changed(
    model, folder, tmp_path, monkeypatch, seen, changes
):
    (folder / "cat/00.jpg").write_bytes(b"")
    out = tmp_path / "a.npz"
    with pytest.raises(KeyboardInterrupt):
        fastload.embed(model, folder, out=out)
    with next(tmp_path.glob(".a.npz.unfinished/*/embeddings.f32")).open("ab") as file:
        file.write(b"a row that a kill cut short")
    if changes:
        picture(77).save(folder / "cat/0.jpg")
    monkeypatch.setattr(job, "inference_devices", lambda: [torch.device("cpu")] * 3)
    fastload.embed(model, folder, out=out)
    assert sum(seen[6:]) == (20 if changes else 12)
    expected = by_transformers(model, processed(model, [folder / name for name in np.load(out)["sources"]]))[:, 0]
    np.testing.assert_allclose(np.load(out)["embeddings"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "a.csv"}, r"\.npz or \.parquet"),
        ({"out": "images/cat/there.npz"}, "already exists"),
        ({"size": 30}, "size=28"),
        ({"split": "val"}, "Choose from: train"),
        ({"out": "a.parquet"}, "'parquet' extra"),
    ],
)
def test_mistakes_leave_nothing_behind(model, folder, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (folder / "cat/there.npz").touch()
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name != "pyarrow" and find_spec(name, *more))
    with pytest.raises(FastloadError, match=message):
        fastload.embed(model, folder, **{"out": "a.npz"} | options)
    assert list(tmp_path.iterdir()) == [folder]


def test_colour_profiles_are_applied_to_plain_files(model, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    for name in ("a.jpg", "b.png"):
        picture(0, 50, 40).save(tmp_path / name, icc_profile=swapped)
    as_stored = by_transformers(model, processed(model, sorted(tmp_path.iterdir())))[:, 0]
    assert (np.abs(fastload.embed(model, tmp_path)["embeddings"] - as_stored).max(1) > 1e-4).all()


def test_a_remark_that_names_an_option_of_convert_says_to_convert(model, tmp_path, capfd):
    Image.fromarray(np.arange(900, dtype=np.uint16).reshape(30, 30)).save(tmp_path / "deep.png")
    fastload.embed(model, tmp_path)
    assert "To use such an option, convert the images first." in capfd.readouterr().err


def test_several_labels_of_a_plain_folder_are_embedded_and_shown(model, tmp_path):
    folder = write_tree(tmp_path / "images", ["0.jpg", "1.jpg", "2.jpg"])
    (folder / "labels.csv").write_text("path,label\n0.jpg,ant|owl\n1.jpg,owl\n")
    found = fastload.embed(model, folder)
    assert (found["classes"].tolist(), found["labels"].tolist()) == (["ant", "owl"], [[1, 1], [0, 1], [-1, -1]])
    assert "0.jpg (ant|owl)" in fastload.show(model, folder, out=tmp_path / "page.html").read_text()
