import hashlib
import json
import pickle

import numpy as np
import pytest

from fastload import Beton, FastloadError
from tests.conftest import DATA
from tests.pictures import mean_error


def expected(name):
    return json.loads((DATA / "betons" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["jpg_label", "raw_label"])
def test_reads_ffcv_images(ffcv_files, name):
    beton, facts = Beton(ffcv_files / f"{name}.beton"), expected(name)
    assert (len(beton), beton.classes, beton.source(0)) == (facts["num_samples"], [], None)
    for index, sample in enumerate(facts["samples"]):
        y, x = np.mgrid[: sample["height"], : sample["width"]]
        source = np.stack([150 + 100 * x // sample["width"], 40 + 100 * y // sample["height"], 0 * x + 5 * index], -1)
        assert beton[index]["label"] == sample["label"]
        assert mean_error(beton[index]["image"], source) <= facts.get("max_mean_abs_error_vs_source", 0)
        assert hashlib.sha256(beton.stored_bytes("image", index)).hexdigest() == sample["stored_sha256"]


def test_reads_every_ffcv_field_type(ffcv_files):
    beton = Beton(ffcv_files / "other_fields.beton")
    for index, sample in enumerate(expected("other_fields")["samples"]):
        found = beton[index]
        assert found.keys() == sample.keys()
        assert found["blob"] == bytes((k + index) % 251 for k in range(sample["blob"]["size"]))
        assert (found["array"].dtype, found["tensor"].dtype) == (np.float32, np.int16)
        for name in sample.keys() - {"blob"}:
            assert (found[name].tolist() if isinstance(found[name], np.ndarray) else found[name]) == sample[name]


def patched(content, offset, value, size=8):
    return content[:offset] + value.to_bytes(size, "little") + content[offset:][size:]


TABLE, ROWS = 16_777_216, 2106
DAMAGE = {
    "version is 3": lambda c: patched(c, 0, 3, 2),
    "not a power of two": lambda c: patched(c, 4, 3_000_000, 4),
    "never finished": lambda c: patched(c, 16, 0),
    "rows do not fit": lambda c: patched(c, 8, 2**62),
    "it is truncated:": lambda c: c[:-240],
    "it is truncated.": lambda c: c[:9_000_000],
    "empty or truncated": lambda c: b"",
    "too long": lambda c: c + bytes(7),
    "custom or unknown type": lambda c: patched(c, 24, 255, 1),
    "same name": lambda c: patched(c, 24 + 1041 + 1, int.from_bytes(b"image", "little")),
    "sample that does not exist": lambda c: patched(c, TABLE, 12),
    "sample 0 has no entry": lambda c: patched(c, TABLE, 1),
    "sample 1 has no entry": lambda c: patched(c, ROWS + 24 + 5, 8_388_609),
    "sample 11 lies outside": lambda c: patched(c, TABLE + 11 * 24 + 16, 2**64 - 1),
    "sample 0 lies outside": lambda c: patched(patched(c, TABLE + 8, 30), ROWS + 5, 30),
    "sample 2 does not match its shape": lambda c: patched(c, ROWS + 48 + 1, 41, 2),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_on_opening(ffcv_files, tmp_path, message):
    (tmp_path / "bad.beton").write_bytes(DAMAGE[message]((ffcv_files / "raw_label.beton").read_bytes()))
    with pytest.raises(FastloadError, match=rf"bad\.beton.*{message}"):
        Beton(tmp_path / "bad.beton")


def test_wrong_paths_name_the_fix(tmp_path):
    with pytest.raises(FastloadError, match="No such file"):
        Beton(tmp_path / "missing.beton")
    with pytest.raises(FastloadError, match="Convert it first"):
        Beton(tmp_path)


def test_behaves_as_a_picklable_sequence(photos):
    beton = pickle.loads(pickle.dumps(Beton(photos)))
    assert [sample["label"] for sample in beton] == [index % 7 for index in range(53)]
    assert beton.source(-1) == "folder/52.jpg"
    with pytest.raises(IndexError):
        beton[53]
