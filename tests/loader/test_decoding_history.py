"""A sample's pixels never depend on what was decoded before it. Pillow, which starts afresh, is the oracle."""

import itertools
import re

import numpy as np
import pytest
import torch

from fastload import Beton, CenterCrop, FastloadError, Loader, MultiCrop, convert
from fastload.loader import log
from fastload.loader.native import loading, pool
from fastload.loader.native.jpeg import decoding, library
from fastload.loader.native.jpeg.completeness import mark_complete
from tests.conftest import require
from tests.loader.fences import fenced
from tests.pictures import decoded, encoded, picture, write_beton

HUFFMAN_TABLES, QUANTISERS, SCAN = b"\xff\xc4", b"\xff\xdb", b"\xff\xda"
SIDE = 48


def jpeg(seed, side=SIDE, **options):
    return encoded(picture(seed, side, side), **options)


def without(content, marker, kept=0):
    """The JPEG without those segments before its first scan, but for the first `kept` of them."""
    starts = [found.start() for found in re.finditer(marker, content[: content.index(SCAN)])]
    for start in reversed(starts[kept:]):
        content = content[:start] + content[start + 2 + int.from_bytes(content[start + 2 : start + 4]) :]
    return content


COMPLETE = [
    jpeg(0, progressive=True),
    jpeg(1, progressive=True, restart_marker_blocks=1, quality=30),
    jpeg(2, optimize=True, quality=20),
    jpeg(3, optimize=True, keep_rgb=True, restart_marker_blocks=2),
    jpeg(4, restart_marker_blocks=3, subsampling=1),
    encoded(picture(5, SIDE, SIDE).convert("L"), optimize=True),
    jpeg(6) + bytes(9),
]
FRAMES = [
    without(jpeg(7), HUFFMAN_TABLES),
    without(jpeg(8, subsampling=1, restart_marker_blocks=2), HUFFMAN_TABLES),
    without(jpeg(9), HUFFMAN_TABLES, kept=2),
]
BROKEN = [without(jpeg(10), QUANTISERS), without(jpeg(11), QUANTISERS, kept=1), jpeg(12)[:-300], COMPLETE[0][:-300]]


@pytest.mark.parametrize(
    ("is_unusual", "has_library", "variable", "warnings"),
    [(True, False, "", 1), (False, False, "", 0), (True, True, "", 0), (True, False, "simplejpeg", 0)],
)
def test_a_missing_turbojpeg_is_named_once_if_it_is_needed(
    tmp_path, monkeypatch, caplog, is_unusual, has_library, variable, warnings
):
    if not has_library:
        monkeypatch.setattr(library, "turbojpeg", lambda: None)
    elif not library.turbojpeg():
        pytest.skip("this machine has no TurboJPEG 3")
    monkeypatch.setenv("FASTLOAD_JPEG", variable)
    log.warn_once.cache_clear()
    loading.load([decoding.decode])
    path = write_beton(tmp_path / "a.beton", [encoded(picture(0), keep_rgb=is_unusual)] * 24)
    for _ in range(2):
        list(Loader(path, recipe=CenterCrop(size=8), batch_size=4))
    assert ["Install libjpeg-turbo 3" in text and "quality=95" in text for text in caplog.messages] == [True] * warnings


@pytest.fixture(params=["turbojpeg", "simplejpeg", "dali", "nvimgcodec"])
def decoder(request, monkeypatch):
    if request.param == "simplejpeg":
        monkeypatch.setattr(library, "turbojpeg", lambda: None)
    if request.param.endswith("jpeg"):
        return "cpu"
    require(f"nvidia.{request.param}")
    return request.param


def whole_pictures(path, decoder, batch_size=1):
    recipe = CenterCrop(size=SIDE, resize=SIDE)
    return Loader(path, recipe=recipe, batch_size=batch_size, num_workers=1, dtype=torch.uint8, decoder=decoder)


def test_each_kind_of_jpeg_after_each_other_kind(tmp_path, decoder):
    files = [content for pair in itertools.product(COMPLETE + FRAMES, repeat=2) for content in pair]
    loader = whole_pictures(write_beton(tmp_path / "a.beton", files), decoder, batch_size=50)
    ours = torch.cat([batch.images for batch in loader]).permute(0, 2, 3, 1).numpy()
    assert np.array_equal(ours, np.stack([decoded(content) for content in files]))


def test_a_broken_jpeg_borrows_neither_tables_nor_pixels(tmp_path, decoder):
    for number, content in enumerate(BROKEN):
        with pytest.raises(OSError, match=r"broken data|truncated"):
            decoded(content)
        with pytest.raises(FastloadError, match=r"Sample 4 .* is damaged"):
            list(whole_pictures(write_beton(tmp_path / f"{number}.beton", [*COMPLETE[:4], content]), decoder))


def test_converting_and_reading_single_samples(tmp_path):
    files = {f"{number}.jpg": content for number, content in enumerate([*COMPLETE[:3], *FRAMES])}
    (tmp_path / "in").mkdir()
    for name, content in (files | {"9.jpg": BROKEN[0]}).items():
        (tmp_path / "in" / name).write_bytes(content)
    for format in (None, "raw"):
        beton = Beton(convert(tmp_path / "in", out=tmp_path / str(format), format=format, workers=1)["train"])
        assert sorted(map(beton.source, range(len(beton)))) == sorted(files)
        assert all(np.array_equal(beton[n]["image"], decoded(files[beton.source(n)])) for n in range(len(beton)))


def test_crops_depend_on_neither_the_order_nor_what_memory_held(tmp_path, monkeypatch):
    """Only a region of each image is decoded, and large ones at a reduced scale."""
    kinds = [{}, {"progressive": True}, {"subsampling": 1, "restart_marker_blocks": 3}, {"keep_rgb": True}]
    files = [jpeg(side, side, **options) for side in (37, 90, 700) for options in kinds]
    path = write_beton(tmp_path / "a.beton", [*files, *(without(content, HUFFMAN_TABLES) for content in files[::4])])
    recipe, allocate = (
        MultiCrop(global_size=32, local_size=32, local_crops=0, global_scale=(0.05, 1)),
        pool.aligned_bytes,
    )

    def crops(order, filling):
        def filled(count):
            (block := allocate(count)).fill(filling)
            return block

        monkeypatch.setattr(pool, "aligned_bytes", filled)
        loader = Loader(path, recipe=recipe, batch_size=15, order=order, num_workers=1, dtype=torch.uint8)
        return torch.cat([batch.images[0][:, batch.indices.argsort()] for _ in range(4) for batch in loader])

    assert torch.equal(crops("sequential", 0), crops("random", 255))


def is_complete(content):
    loading.load([mark_complete])
    stored, ends, flag = fenced(len(content)), np.array([len(content)]), np.zeros(1, np.bool_)
    stored[:] = np.frombuffer(content, np.uint8)
    mark_complete(stored.ctypes.data, ends.ctypes.data, 1, flag.ctypes.data)
    return bool(flag[0])


def test_outside_decoders_get_only_jpegs_that_are_complete(tmp_path, monkeypatch):
    """What a GPU's decoder keeps between images cannot be seen on a CPU, so it must not matter."""
    kind, offered = require("fastload.loader.decoders.nvimgcodec").Decoder, set()
    decode = kind.decode

    def noting(self, jpegs, stream):
        offered.update(map(bytes, jpegs))
        return decode(self, jpegs, stream)

    monkeypatch.setattr(kind, "decode", noting)
    list(whole_pictures(write_beton(tmp_path / "a.beton", FRAMES + COMPLETE), "nvimgcodec", batch_size=2))
    assert offered == set(COMPLETE)
    of_luma = SCAN + bytes([0, 8, 1, 1])  # Such a scan's next byte names its tables. The first scan is of another kind.
    assert not any(map(is_complete, [*BROKEN, COMPLETE[0].replace(of_luma + b"\0", of_luma + b"\2")]))
    assert not any(is_complete(content[:end]) for content in COMPLETE[:3] for end in range(1, len(content)))
