"""Which images `--append` takes for ones that the data set has."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fastload import Beton, convert
from fastload.beton.writer import Blob
from fastload.converters.encode.digests import digest_of, with_fields
from tests.converters.packing import folder, zipped
from tests.converters.stored import names_in, samples_in
from tests.pictures import encoded, picture
from tests.rasters import tiff


def jpegs(names, first_seed=0):
    return {name: encoded(picture(seed, 16, 16)) for seed, name in enumerate(names, first_seed)}


def added(source, out, **options):
    files = convert(source, out=out, append=True, **options)
    return {split: sorted(Beton(file).sources()) for split, file in files.items()}


def test_digests_never_change():
    """Data sets have stored them."""
    values = np.arange(6, dtype="u1").reshape(2, 3)
    digests = [*map(digest_of, (values.tobytes(), values, Image.fromarray(values)))]
    digests.append(with_fields(bytes(16), {"a": Blob(b"x"), "b": 0.5, "c": 1}))
    assert [digest.hex()[:8] for digest in digests] == ["545f093d", "ddfa8350", "3605ebda", "aa5efa4f"]


def test_frames_that_differ_in_one_value_or_one_byte_are_new(tmp_path):
    frame = np.full((80, 80, 3), 90, np.uint8)
    first = {f"{n}.bmp": encoded(Image.fromarray(frame + n % 2), "BMP") for n in range(300)}
    first["copied.jpg"] = encoded(picture(0), comment=b"Monday")
    convert(folder(tmp_path, first), out=tmp_path / "out")
    frame[3, 3, 0] = 91
    second = {"278.bmp": encoded(Image.fromarray(frame), "BMP"), "copied.jpg": encoded(picture(0), comment=b"Friday")}
    assert added(folder(tmp_path, second), tmp_path / "out") == {"train": ["278.bmp", "copied.jpg"]}


def test_renamed_or_packed_files_are_held_and_another_class_is_reported(tmp_path, capsys):
    convert(folder(tmp_path, jpegs(["a/0.jpg", "a/1.jpg", "b/2.jpg"])), out=tmp_path / "out")
    (tmp_path / "all.zip").write_bytes(zipped(jpegs(["x/a/first.jpg", "x/b/1.jpg", "x/b/2.jpg"])))
    assert added(tmp_path / "all.zip", tmp_path / "out", quiet=True) == {}
    assert "1 image with another class: x/b/1.jpg" in capsys.readouterr().err


def test_duplicates_are_kept_as_a_whole_conversion_keeps_them(tmp_path):
    files = jpegs(["a/5.jpg", "b/6.jpg"])
    convert(folder(tmp_path, files | {"a/7.jpg": files["a/5.jpg"]}), out=tmp_path / "out")
    source = folder(tmp_path, dict.fromkeys(["a/0.jpg", "b/5.jpg"], files["a/5.jpg"]))
    assert added(source, tmp_path / "out") == {"train": ["a/0.jpg", "b/5.jpg"]}
    assert added(source, tmp_path / "out") == {}


def test_a_copy_joins_its_original_and_never_the_other_split(tmp_path):
    files = jpegs(["train/a/0.jpg", "train/b/0.jpg", "val/a/1.jpg"])
    convert(folder(tmp_path, files), out=tmp_path / "out")
    source = folder(tmp_path, {"train/a/copy.jpg": files["val/a/1.jpg"]} | jpegs(["train/a/1.jpg"], 9))
    assert added(source, tmp_path / "out") == {"train": ["train/a/1.jpg"], "val": ["train/a/copy.jpg"]}


@pytest.mark.parametrize("inner", ["set_test", "set_test/b", "test"])
def test_new_images_of_a_folder_from_elsewhere_get_the_split_and_class_of_its_name(tmp_path, inner):
    files = jpegs([f"set_{split}/{name}/0.jpg" for split in ("train", "test") for name in "ab"])
    convert(folder(tmp_path, files), out=tmp_path / "out")
    source = folder(tmp_path / "elsewhere", jpegs(["set_test/b/new.jpg", "test/b/new.jpg"], 9))
    [(split, file)] = convert(source / inner, out=tmp_path / "out", append=True).items()
    assert (split, [sample["label"] for sample in Beton(file)]) == ("test", [1])


@pytest.mark.parametrize("as_given", [np.asarray, lambda image: image], ids=["arrays", "pictures"])
def test_a_python_data_set_is_known_by_values_shapes_and_fields(tmp_path, as_given):
    def sample(size, text="a"):
        return {"image": as_given(Image.new("RGB", size, "red")), "text": text}

    convert([sample((2, 3)), sample((4, 4))], out=tmp_path)
    assert added([sample((4, 4)), sample((3, 2)), sample((2, 3), "b")], tmp_path) == {"train": ["1", "2"]}


def test_joined_bands_are_new_if_any_file_is(tmp_path):
    planes = {f"{n}_B{band}.tif": tiff(np.full((8, 8), 9 * n + band, "u2")) for n in range(3) for band in (1, 2)}
    convert(folder(tmp_path, planes), out=tmp_path / "out", bands="*_{band}.tif")
    source = folder(tmp_path, {"1_B2.tif": tiff(np.full((8, 8), 99, "u2"))})
    assert added(source, tmp_path / "out") == {"train": ["1.tif"]}


def test_a_renamed_scene_is_held_and_a_new_one_keeps_its_blank_tiles(tmp_path):
    def scene(seed):
        canvas = Image.new("RGB", (32, 16), "white")
        canvas.paste(picture(seed, 16, 16))
        return encoded(canvas, "PNG")

    convert(folder(tmp_path, {"a.png": scene(0)}), out=tmp_path / "out", tile=16, min_foreground=0)
    for name, seed, count in (("renamed.png", 0, 2), ("new.png", 1, 4)):
        shutil.rmtree(tmp_path / "in")
        convert(folder(tmp_path, {name: scene(seed)}), out=tmp_path / "out", append=True)
        assert len(samples_in(tmp_path / "out")) == count


def test_the_list_of_skipped_files_keeps_those_of_other_sources(tmp_path):
    source = folder(tmp_path, jpegs(["0.jpg", "1.jpg"]) | {"gone.jpg": b"", "mended.jpg": b""})
    convert(source, out=tmp_path / "out")
    (source / "gone.jpg").unlink()
    convert(folder(tmp_path, jpegs(["mended.jpg"], 5)), out=tmp_path / "out", append=True)
    assert (tmp_path / "out/skipped.txt").read_text() == "gone.jpg: the file is empty\n"
    assert names_in(tmp_path / "out") == {"train": ["0.jpg", "1.jpg", "mended.jpg"]}
