import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastload import Beton, FastloadError
from fastload.beton.writer import BetonWriter, ImageInfo
from tests.pictures import write_beton


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=30))
def test_keeps_ffcv_page_and_pointer_rules(tmp_path_factory, sizes):
    images = [Image.new("RGB", size, (index, 2, 3)) for index, size in enumerate(sizes)]
    path = write_beton(tmp_path_factory.mktemp("w") / "a.beton", images, page_bytes=4096)
    content = path.read_bytes()  # parsed here without the reader
    version, fields, page, count, table = struct.unpack_from("<HHIQQ", content)
    entries = list(struct.iter_unpack("<QQQ", content[table:]))
    assert (version, fields, count, page.bit_count()) == (2, 2, len(sizes), 1)
    assert [sample for sample, _, _ in entries] == list(range(count))
    for index, pointer, length in entries:
        assert pointer // page == (pointer + length - 1) // page
        assert content[pointer : pointer + length] == images[index].tobytes()
        assert struct.unpack_from("<BHHQ3xq", content, 2106 + 24 * index) == (1, *sizes[index], pointer, index % 7)


def test_a_file_has_its_name_only_when_whole(tmp_path):
    path = tmp_path / "a.beton"
    with BetonWriter(path, 5, ["猫"]) as writer:
        writer.add(b"abc", ImageInfo.of(b"abc", 1, 1, 1), 0, "caf\udce9/猫.png")
        with pytest.raises(FastloadError, match="not a usable beton"):
            Beton(writer.partial_path)
        writer.finish()
        assert not path.exists()
        writer.partial_path.replace(path)
    beton = Beton(path)
    assert (len(beton), beton.classes, beton.source(0)) == (1, ["猫"], "caf\udce9/猫.png")
    assert list(tmp_path.iterdir()) == [path]


def test_fingerprint_follows_pixels_labels_and_classes(tmp_path):
    def fingerprint(level=0, label=0, name="a"):
        return Beton(write_beton(tmp_path / "a.beton", [Image.new("RGB", (2, 2), level)], [label], [name])).fingerprint

    assert fingerprint() == fingerprint()
    assert len({fingerprint(), fingerprint(level=1), fingerprint(label=1), fingerprint(name="b")}) == 4
