"""DALI and nvImageCodec, for real, on their CPU backends."""

import io
import math
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from fastload import CenterCrop, FastloadError, Loader, MultiCrop
from fastload.loader.decoders import Decoded, DecoderOptions, guard, tuning
from fastload.loader.pipeline import engine_choice, gpu_engine
from tests.commands import SMALL, finished, metric_lines, settings, started
from tests.conftest import require
from tests.loader.views import empty_batch, worst_error
from tests.pictures import encoded, picture, write_beton

RECIPE = MultiCrop(global_size=40, local_size=20, local_crops=2)


@pytest.fixture(params=["dali", "nvimgcodec"])
def decoder(request):
    require(f"nvidia.{request.param}")
    return request.param


def small(path, **options):
    return Loader(path, **{"recipe": RECIPE, "batch_size": 13, "drop_last": False, "dtype": torch.uint8, **options})


def test_agrees_with_libjpeg_turbo_on_every_kind_of_sample(photos, decoder, monkeypatch):
    monkeypatch.setattr(gpu_engine, "CHUNK_BYTES", 100_000)  # several chunks a batch, and some images above a chunk
    loader, threads = small(photos, decoder=decoder), threading.active_count()
    assert worst_error(loader, small(photos)) < 0.5
    assert (loader.stats()["decoder"], loader.stats()["decoder_fallbacks"]) == (decoder, 0)
    assert threading.active_count() == threads
    assert empty_batch(loader).images[0].shape == (2, 0, 3, 40, 40)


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


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(guard, "_remarks_made", set())
    monkeypatch.setattr(
        "fastload.loader.pipeline.prefetch._STARVED_FOR_S", math.inf
    )  # A slow CPU must not add a warning.


def spoil(monkeypatch, decoder, fault):
    """`fault(jpegs)` raises, or says which images to refuse. The result has an entry for each new decoder."""
    kind, made = require(f"fastload.loader.decoders.{decoder}").Decoder, []
    make, decode = kind.__init__, kind.decode

    def spoilt(self, jpegs, stream):
        refused = np.array(fault(jpegs))
        pictures, memory = decode(self, jpegs, stream)
        return Decoded(pictures * ~refused[:, None], memory)

    monkeypatch.setattr(kind, "__init__", lambda *arguments: made.append(make(*arguments)))
    monkeypatch.setattr(kind, "decode", spoilt)
    return made


def progressive(jpegs):
    return ["progressive" in Image.open(io.BytesIO(jpeg)).info for jpeg in jpegs]


def raises_for_progressive(jpegs):
    if any(progressive(jpegs)):
        raise RuntimeError("failure #4")
    return progressive(jpegs)


def out_of_memory(jpegs):
    """One small image still fits, so that trying just one would pass this off as a refusal."""
    if sum(math.prod(Image.open(io.BytesIO(jpeg)).size) for jpeg in jpegs) > 64 * 64:
        raise RuntimeError("Can't allocate 268435456 bytes")
    return [False] * len(jpegs)


def out_of_host_memory(jpegs):
    raise MemoryError("std::bad_alloc")


FAILURES = [
    (out_of_memory, "Can't allocate 268435456 bytes"),
    (out_of_host_memory, "std::bad_alloc"),
    (lambda jpegs: [True] * len(jpegs), "refuses JPEGs that are known to be good"),
]


def test_refused_images_fall_back_and_a_notable_share_is_said_once(photos, decoder, monkeypatch, caplog):
    loader = small(photos, decoder=decoder)
    spoil(monkeypatch, decoder, progressive)
    assert worst_error(loader, small(photos)) < 0.5
    assert (loader.stats()["decoder_fallbacks"], caplog.messages) == (9, [])
    monkeypatch.setattr(guard, "_ENOUGH_IMAGES", 45)
    list(loader), list(small(photos, decoder=decoder))
    [warning] = caplog.messages
    assert re.search(rf"the {decoder} decoder on cpu has refused \d\d% of the JPEGs", warning)
    assert loader.stats()["decoder"] == decoder


def test_a_few_refused_images_are_not_worth_a_warning(caplog):
    health = guard.DecoderHealth("dali", torch.device("cpu"), None)
    health.trust(may_fall_back=True)
    for _ in range(100):
        health.note_call(256, 2, "")
    assert (health.refused, caplog.messages) == (200, [])


def test_a_real_bad_image_is_not_taken_for_a_failure(decoder):
    kind, cpu = require(f"fastload.loader.decoders.{decoder}").Decoder, torch.device("cpu")
    health = guard.DecoderHealth(decoder, cpu, lambda: kind(cpu, DecoderOptions(1)))
    guarded, sides = guard.GuardedDecoder(health, None), np.full((2, 2), 50)
    good = np.frombuffer(encoded(picture(0, 50, 50)), np.uint8).copy()
    assert guarded.decode([good, np.zeros_like(good)], sides)[0][1] == 0
    assert guarded.decode([good, good], sides)[0].all()
    assert health.refused == {"dali": 2, "nvimgcodec": 1}[decoder]


def test_a_decoder_that_keeps_raising_for_images_is_not_made_anew_for_ever(photos, monkeypatch, caplog):
    require("nvidia.dali")
    loader = small(photos, decoder="dali", order="sequential")
    made = spoil(monkeypatch, "dali", raises_for_progressive)
    assert worst_error(loader, small(photos, order="sequential")) < 0.5
    assert (loader.stats()["decoder"], len(caplog.messages)) == ("dali", 1)
    for _ in range(4):
        list(loader)
    assert loader.stats()["decoder"] == "cpu"
    assert len(made) <= 8 + gpu_engine.STREAMS  # The other stream makes its first, and may be in a call at the end.
    first, second = caplog.messages
    assert re.search("stays in use.*failure #4", first)
    assert re.search("the CPU has taken over.*failure #4", second)


@pytest.mark.parametrize(("fault", "cause"), FAILURES)
def test_a_named_decoder_that_stops_working_raises(photos, decoder, monkeypatch, fault, cause):
    loader = small(photos, decoder=decoder)
    spoil(monkeypatch, decoder, fault)
    with pytest.raises(FastloadError, match=rf"{decoder} decoder on cpu has stopped working: .*{cause}.*\n.*lower the"):
        list(loader)
    with pytest.raises(FastloadError, match=rf"failed its check: .*{cause}"):
        small(photos, decoder=decoder)


def test_the_cpu_takes_over_from_a_decoder_that_was_not_named_and_any_rank_says_so(tmp_path, monkeypatch, caplog):
    require("nvidia.dali"), require("triton")
    monkeypatch.setenv("FASTLOAD_RENDERER", "triton")
    monkeypatch.setattr(tuning, "search", lambda *_: DecoderOptions(1))
    monkeypatch.setattr(engine_choice, "_tuned", {})
    path = write_beton(tmp_path / "a.beton", [encoded(picture(seed, 70, 70)) for seed in range(10)])
    options = {"recipe": CenterCrop(size=16), "batch_size": 1, "rank": 1, "world_size": 2}
    loader = small(path, **options)
    made = spoil(monkeypatch, "dali", out_of_memory)
    monkeypatch.delenv("FASTLOAD_RENDERER")
    assert worst_error(loader, small(path, **options)) < 0.5
    [warning] = caplog.messages
    assert re.search("dali decoder on cpu has stopped working, so the CPU has taken over.*Can't allocate", warning)
    assert loader.stats()["decoder"] == "cpu"
    assert len(made) <= gpu_engine.STREAMS + 1  # The start-up check had made only the first stream's.


def test_a_broken_device_is_a_fault_that_a_restart_may_overcome(caplog):
    def fail(*_):
        raise RuntimeError("an illegal memory access")

    health = guard.DecoderHealth("dali", torch.device("cuda", 0), fail)
    health.trust(may_fall_back=True)
    guarded = guard.GuardedDecoder(health, SimpleNamespace(cuda_stream=1, synchronize=fail))
    with pytest.raises(RuntimeError, match=r"The GPU failed under the dali decoder on cuda:0: an illegal.*\n.*Xid"):
        guarded.decode([np.zeros(9, np.uint8)], np.full((1, 2), 50))
    assert not caplog.messages


def test_the_mixed_pipeline_is_accepted_by_dali():
    require("nvidia.dali")
    from fastload.loader.decoders.dali import define_pipeline

    assert define_pipeline(torch.device("cuda", 0), DecoderOptions(2, 0.5))._graph_out[0].device == "gpu"


# The ranks import this file too. On rank 1, DALI raises once, and some steps later the loader lacks memory.
FAILING = """
import itertools, os, torch
from fastload import cli
from fastload.loader.pipeline import prefetch
from fastload.loader.decoders import dali

def failing(function, call, error):
    numbers = itertools.count(1)
    def wrapper(*arguments):
        if os.environ["RANK"] == "1" and next(numbers) == call:
            raise error
        return function(*arguments)
    return wrapper

dali.Decoder.decode = failing(dali.Decoder.decode, 4, RuntimeError("failure #4"))
prefetch.Pipeline._finish = failing(prefetch.Pipeline._finish, 7, torch.OutOfMemoryError())
if __name__ == "__main__":
    cli.main()
"""


@pytest.mark.slow
def test_training_with_dali_says_what_fails_on_any_rank_and_saves(photos, tmp_path):
    require("nvidia.dali")
    (tmp_path / "failing.py").write_text(FAILING)
    train = ["train", photos, *SMALL, *settings(steps=9, data__decoder="dali", eval__every=9), "--procs-per-node", 2]
    with started([sys.executable, tmp_path / "failing.py", *train, "--out", tmp_path / "run"]) as processes:
        [(_, log)] = finished(processes, status=1)
    assert "dali decoder, numba renderer" in log
    assert len(re.findall("Warning: the dali decoder of rank 1 on cpu failed.*the CPU decoded.*failure #4", log)) == 1
    saved = int(re.search(r"out of memory while loading a batch.*\nStep (\d) is saved", log)[1])
    assert 4 < saved == metric_lines(tmp_path / "run")[-1]["step"]
    assert (tmp_path / f"run/checkpoints/step-{saved:08}.safetensors").exists()


def test_a_missing_decoder_names_the_install_command(photos, monkeypatch):
    monkeypatch.setattr(engine_choice, "is_installed", lambda name: name == "cpu")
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
