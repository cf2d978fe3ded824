"""Exchanging files and orders with real FFCV. CI installs it, and there these tests do not skip."""

import importlib.util
import json
import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch

from fastload import Beton, Loader, RankAwareSampler, Supervised, convert
from tests.commands import SMALL, fastload, finished, metric_lines, settings, started
from tests.pictures import mean_error, picture, write_beton
from tests.rasters import scene

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ffcv"), reason="needs FFCV")]


def with_ffcv(*arguments):
    with started([sys.executable, "-m", "tests.ffcv_scripts", *arguments], cwd=Path(__file__).parent.parent) as run:
        finished(run, timeout=380)


def test_ffcv_reads_our_files_in_every_order_and_cache_mode(tmp_path):
    for number in range(23):
        (folder := tmp_path / f"in/{number:02}").mkdir(parents=True)
        mode, format = [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG")][number % 4]
        picture(number, 48, 48).convert(mode).save(folder / "image", format)
    paths = [str(convert(tmp_path / "in", out=tmp_path / "jpeg", format="jpeg")["train"])]
    # Raw, over several pages that grow on the way.
    raw = [picture(number, 48, 48) for number in range(23)]
    raw[11] = raw[11].resize((192, 192), 0)
    paths.append(str(write_beton(tmp_path / "raw.beton", raw, range(23), page_bytes=1 << 14)))
    with_ffcv("read_in_every_way", tmp_path / "read.pt", *paths)
    results = torch.load(tmp_path / "read.pt")
    assert len(results) == 12
    for path, images, labels in results:
        ours = {sample["label"]: sample["image"] for sample in Beton(path)}
        assert sorted(labels.tolist()) == list(range(23))
        for image, label in zip(images, labels.tolist(), strict=True):
            step = len(ours[label]) // 48
            assert mean_error(image.numpy(), ours[label][::step, ::step]) <= (0 if "raw" in path else 2.5)


def test_ffcv_reads_every_part(tmp_path):
    images = [(picture(number, 48, 48), number) for number in range(30)]
    files = [convert(images[:20], out=tmp_path, part=(number, 2))["train"] for number in (1, 2)]
    files.append(convert(images, out=tmp_path, append=True)["train"])
    with_ffcv("read", tmp_path / "read.pt", *files)
    crops, labels = map(torch.cat, zip(*torch.load(tmp_path / "read.pt"), strict=True))
    assert np.array_equal(crops[labels.argsort()], [np.asarray(image) for image, _ in images])


def test_ffcv_reads_several_labels_and_further_fields(tmp_path):
    samples = [
        {
            "image": picture(n, 12, 8),
            "label": [n, 9],
            "target": picture(n, 24, 16),
            "mask": np.arange(96, dtype=np.int16).reshape(8, 12) % (n + 1),
            "weight": n / 4,
            "a_rather_long_name_for_tags": np.float32([n, 1, 2]),
            "text": "猫" * n,
        }
        for n in range(9)
    ]
    file = convert(samples, out=tmp_path, multi_label=True)["train"]
    assert len(Beton(file).mask_format.classes) == 9
    with_ffcv("read_further", tmp_path / "read.pt", file)
    results = torch.load(tmp_path / "read.pt", weights_only=False)
    assert sorted(result["label"].argmax() for result in results) == sorted([*range(9)] * 2)
    for result in results:
        image, label, target, mask, weight, tags, text = (value[0] for value in result.values())
        sample = samples[label.argmax()]
        assert label.tolist() == [int(number in sample["label"]) for number in range(10)]
        assert mean_error(image, sample["image"]) == mean_error(target, sample["target"]) == 0
        assert zlib.decompressobj().decompress(mask[4:].tobytes()) == sample["mask"].tobytes()
        assert (weight.item(), tags.tolist()) == (sample["weight"], [label.argmax(), 1, 2])
        assert json.loads(text.tobytes().partition(b"\0")[0]) == sample["text"]


def test_we_read_and_train_from_ffcvs_files(tmp_path):
    with_ffcv("write", path := tmp_path / "theirs.beton")
    for index, sample in enumerate(Beton(path)):
        assert mean_error(sample.pop("photo"), picture(index)) < 12
        assert mean_error(sample.pop("thumb"), picture(index, 4, 4)) == 0
        assert (sample.pop("array").tolist(), sample.pop("tensor").tolist()) == ([[index] * 3] * 2, [index] * 2)
        assert sample == {
            "weight": index / 4,
            "category": index % 3,
            "blob": bytes([index] * (index % 4)),
            "doc": {"n": index},
        }
    assert "Choose with image_field" in fastload("train", path, *SMALL, status=2, cwd=tmp_path)[1]
    fastload("train", path, *SMALL, *settings(steps=2, data__image_field="photo", data__order="paged"), cwd=tmp_path)
    assert metric_lines(tmp_path / "runs/theirs")[-1]["step"] == 2


def test_a_stock_ffcv_loader_takes_our_orders_on_two_ranks(tmp_path):
    path = write_beton(tmp_path / "a.beton", [picture(0, 8, 8)] * 43, range(43), page_bytes=1024)
    with_ffcv("orders", tmp_path / "rank", path)
    for rank in range(2):
        theirs, options = (
            torch.load(tmp_path / f"rank{rank}"),
            {"batch_size": 4, "seed": 3, "rank": rank, "world_size": 2},
        )
        sampler = RankAwareSampler(range(43), drop_last=False, **options)
        loader = Loader(path, recipe=Supervised(size=4), order="paged", **options)
        assert theirs["random"] == [list(sampler) for _ in range(2)]
        assert theirs["paged"] == [torch.cat([labels for _, labels in loader]).tolist() for _ in range(2)]


def test_ffcv_reads_the_bytes_of_native_images(tmp_path):
    """They are unpacked here as docs/formats.md says."""
    samples = [(scene(number, 20 + number, 30, 5), number) for number in range(4)]
    with_ffcv("read_bytes", tmp_path / "read.pt", convert(samples, out=tmp_path, quiet=True)["train"])
    batches = torch.load(tmp_path / "read.pt", weights_only=False)
    assert len(batches) == 4
    for stored, label, sides in batches:
        expected, stored = samples[int(label)][0], np.asarray(stored).tobytes()
        height, width, bands, element, is_compressed, length = struct.unpack_from("<HHBB?xI", stored)
        assert (int(sides) & 0xFFFFFFFF, element, is_compressed) == (width + 65_536 * height, 2, 1)
        frame = stored[20 : 20 + length]
        low, high = (
            np.frombuffer(imagecodecs.zstd_decode(frame), np.uint8).reshape(bands, 2, height, width).swapaxes(0, 1)
        )
        folded = low + 256 * high.astype(int)
        values = np.where(folded % 2, -(folded + 1) // 2, folded // 2).cumsum(1) % 65_536
        assert np.array_equal(values.transpose(1, 2, 0), expected)
