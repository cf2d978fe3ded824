"""DALI and nvImageCodec, for real, on their CPU backends."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image

from fastload import FastloadError, Loader, MultiCrop
from fastload.loader import selection, staged
from fastload.loader.decoders import Decoded, DecoderOptions, tuning
from tests.commands import SMALL, fastload, metric_lines, settings
from tests.conftest import require
from tests.loader.views import worst_error
from tests.pictures import encoded, picture, write_beton

RECIPE = MultiCrop(global_size=40, local_size=20, local_crops=2)


@pytest.fixture(params=["dali", "nvimgcodec"])
def decoder(request):
    require(f"nvidia.{request.param}")
    return request.param


def small(path, **options):
    return Loader(path, **{"recipe": RECIPE, "batch_size": 13, "drop_last": False, "dtype": torch.uint8, **options})


def test_agrees_with_libjpeg_turbo_on_every_kind_of_sample(photos, decoder, monkeypatch):
    monkeypatch.setattr(staged, "CHUNK_BYTES", 100_000)  # several chunks a batch, and some images above a chunk
    loader, threads = small(photos, decoder=decoder), threading.active_count()
    assert worst_error(loader, small(photos)) < 0.5
    assert (loader.stats()["decoder"], loader.stats()["decoder_fallbacks"]) == (decoder, 0)
    assert threading.active_count() == threads
    assert list(small(photos, decoder=decoder, rank=1, world_size=2))[-1].images[0].shape == (2, 0, 3, 40, 40)


def test_exif_orientation_is_ignored_alike(tmp_path, decoder):
    tags = [Image.Exif() for _ in range(8)]
    for orientation, exif in enumerate(tags, 1):
        exif[0x0112] = orientation
    path = write_beton(tmp_path / "a.beton", [encoded(picture(1, 50, 50), exif=exif) for exif in tags])
    assert worst_error(small(path, decoder=decoder), small(path)) < 0.5


def test_a_damaged_sample_is_named_and_the_next_loop_works(tmp_path, decoder):
    images = [encoded(picture(seed)) for seed in range(26)]
    path = write_beton(tmp_path / "a.beton", images)
    loader = small(path, decoder=decoder, order="sequential")
    with path.open("r+b") as file:
        file.seek(int(loader.beton.structure.rows["image"]["pointer"][20]))
        file.write(bytes(200))
    for _ in range(2):
        with pytest.raises(FastloadError, match=r"Sample 20 \(folder/20.jpg\)"):
            list(loader)
    assert loader.stats()["batches"] == 2


def test_a_refused_image_falls_back_and_is_counted(photos, decoder, monkeypatch):
    loader, kind = small(photos, decoder=decoder), require(f"fastload.loader.decoders.{decoder}").Decoder
    decode = kind.decode

    def refuse_the_first(self, jpegs, stream):
        pictures, memory = decode(self, jpegs, stream)
        return Decoded(pictures * (np.arange(len(jpegs)) > 0)[:, None], memory)

    monkeypatch.setattr(kind, "decode", refuse_the_first)
    assert worst_error(loader, small(photos)) < 0.5
    assert loader.stats()["decoder_fallbacks"] in (4, 5)  # the last batch's one sample may be raw


def test_the_mixed_pipeline_is_accepted_by_dali():
    require("nvidia.dali")
    from fastload.loader.decoders.dali import define_pipeline

    assert define_pipeline(torch.device("cuda", 0), DecoderOptions(2, 0.5))._graph_out[0].device == "gpu"


def test_training_with_dali(photos, tmp_path):
    require("nvidia.dali")
    _, log = fastload("train", photos, *SMALL, *settings(steps=6, data__decoder="dali"), "--out", tmp_path)
    assert "dali decoder" in log
    assert metric_lines(tmp_path)[-1]["step"] == 6


def test_a_missing_decoder_names_the_install_command(photos, monkeypatch):
    monkeypatch.setattr(selection, "is_installed", lambda name: name == "cpu")
    with pytest.raises(FastloadError, match=r'pip install "\.\[dali(-cu12)?\]"'):
        small(photos, decoder="dali")


def test_a_missing_gpu_is_named(photos):
    with pytest.raises(FastloadError, match="torch sees"):
        small(photos, device="cuda:99")


@pytest.mark.parametrize(("hardware", "expected"), [(0, (8, 0.0)), (4000, (8, 0.5)), (50_000, (1, 1.0))])
def test_tuning_balances_hardware_and_threads(hardware, expected):
    def rate(options):
        hardware_s = options.hardware_load / hardware if hardware else 0.0
        on_threads = 1 - options.hardware_load if hardware else 1 + options.hardware_load
        return 1 / max(hardware_s, on_threads / (500 * options.threads))

    assert tuning.search(rate, 8, tune_threads=True) == expected
    assert tuning.search(rate, 8, tune_threads=False).threads == 8
    assert tuning.search(lambda _: 0.0, 8, tune_threads=True) == DecoderOptions(8)
