"""The GPU path on a CPU: its kernels in Triton's interpreter, and compiled for real GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastload import CenterCrop, FastloadError, MultiCrop, Supervised, View, Views, convert, ops
from fastload.loader import log
from fastload.loader.pipeline import engine_choice, gpu_engine
from tests.conftest import require
from tests.loader.test_decoders import small
from tests.loader.views import empty_batch, worst_error
from tests.pictures import encoded, picture, write_beton
from tests.rasters import EVERY_BAND_OPERATION, scene
from tests.skipping import OTHER_HARDWARE

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason=f"{OTHER_HARDWARE}: beside a GPU, tests/gpu runs the real kernels"
)
TINY = Supervised(size=8)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    images = [encoded(picture(0, 90, 70)), picture(1, 33, 61), encoded(picture(2, 12, 9).convert("L"))]
    images += [encoded(picture(3, 70, 100), progressive=True), encoded(picture(4, 40, 40))]
    return write_beton(tmp_path_factory.mktemp("few") / "a.beton", images)


@pytest.fixture
def on_triton(monkeypatch):
    if require("triton").__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6, which torch 2.11 brings, needs NumPy below 2.4")
    monkeypatch.setattr(engine_choice, "_tuned", {})
    log.warn_once.cache_clear()

    def make(path, **options):
        with monkeypatch.context() as patch:
            patch.setenv("FASTLOAD_RENDERER", "triton")
            return small(path, **{"decoder": "cpu", **options})

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        MultiCrop(global_size=35, local_size=14, local_crops=5, solarize_probabilities=(0, 0.5, 0.3)),
        MultiCrop(global_size=6, local_crops=0),
        CenterCrop(size=33),
        CenterCrop(size=20, interpolation="bilinear", squash=True),
        MultiCrop(
            global_size=(20, 37),
            local_size=(34, 9),
            local_crops=2,
            vertical_flip_probability=0.5,
            rotate_probability=0.75,
        ),
    ],
)
def test_kernels_agree_with_the_numba_renderer(few, on_triton, recipe):
    assert worst_error(on_triton(few, recipe=recipe), small(few, recipe=recipe)) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    "operations",
    [
        [ops.RandAugment(layers=3, probability=1)],
        [ops.Rotate(fill=(1, 2, 3)), ops.StainJitter(scale=0.2, probability=1)],
        [ops.RandomErasing(probability=1), ops.RandomErasing(probability=0.5, noise=False)],
    ],
    ids=lambda operations: type(operations[0]).__name__,
)
def test_steps_agree_with_the_numba_renderer(tmp_path, on_triton, operations):
    """Nothing is resized here, since thresholds and equalising would magnify the resize's rounding."""
    path = write_beton(tmp_path / "a.beton", [picture(seed, 60, 50) for seed in range(3)])
    recipe = Views(View(size=(43, 49), count=8 if len(operations) == 1 else 2, ops=[ops.RandomCrop(), *operations]))
    assert worst_error(on_triton(path, recipe=recipe), small(path, recipe=recipe)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("count", "dtype"), [(3, torch.float32), (1, torch.bfloat16)])
def test_native_bands_agree_with_the_numba_renderer(tmp_path, on_triton, count, dtype):
    samples = [scene(seed, 50 + 9 * seed, 41, count) for seed in range(2)]
    path = convert(samples, out=tmp_path, pixels="native", quiet=True)["train"]
    recipe = Views(View(size=(19, 35), count=4, ops=EVERY_BAND_OPERATION))
    ours, theirs = (next(iter(make(path, recipe=recipe, dtype=dtype))).images[0] for make in (on_triton, small))
    assert ours.dtype == dtype
    # A pixel on the very edge of a turned crop, or of the solarising threshold, may fall on either side.
    assert ((ours - theirs).abs() > (1e-4 if dtype == torch.float32 else 0.04)).float().mean() < 1e-3
    bilinear = CenterCrop(size=19, interpolation="bilinear")
    ours, theirs = (next(iter(make(path, recipe=bilinear, dtype=dtype))).images for make in (on_triton, small))
    assert (ours - theirs).abs().max() < (1e-4 if dtype == torch.float32 else 0.04)


def test_further_fields_and_mixing(tmp_path, on_triton):
    samples = [
        {
            "image": picture(n, 30, 20),
            "label": n,
            "target": picture(n, 45, 30),
            "mask": np.asarray(picture(n, 30, 20))[..., 0],
        }
        for n in range(4)
    ]
    path = convert(samples, out=tmp_path, quiet=True)["train"]
    options = {"recipe": Supervised(size=(8, 12), rotate_degrees=30, cutmix=1), "fields": ["target", "mask"]}
    ours, theirs = next(iter(on_triton(path, **options))), next(iter(small(path, **options)))
    assert torch.equal(ours.labels, theirs.labels) and torch.equal(ours.fields["mask"], theirs.fields["mask"])
    assert (ours.fields["target"].float() - theirs.fields["target"]).abs().mean() < 0.6


def test_an_image_decoded_at_reduced_scale(tmp_path, on_triton):
    path, recipe = (
        write_beton(tmp_path / "a.beton", [encoded(picture(0, 451, 443))]),
        Supervised(size=64, scale=(0.9, 1)),
    )
    assert worst_error(on_triton(path, recipe=recipe), small(path, recipe=recipe)) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_normalised_outputs(few, on_triton, dtype):
    assert worst_error(on_triton(few, recipe=TINY, dtype=dtype), small(few, recipe=TINY, dtype=dtype)) < 1 / 58


@pytest.mark.parametrize("decoder", ["cpu", "dali", "nvimgcodec"])
def test_each_decoder_in_chunks_with_an_oversized_image_and_an_empty_batch(few, on_triton, decoder, monkeypatch):
    require("fastload" if decoder == "cpu" else f"nvidia.{decoder}")
    monkeypatch.setattr(gpu_engine, "CHUNK_BYTES", 20_000)
    loader = on_triton(few, recipe=TINY, decoder=decoder)
    assert worst_error(loader, small(few, recipe=TINY)) < 0.5
    assert [loader.stats()[key] for key in ("decoder", "renderer", "decoder_fallbacks")] == [decoder, "triton", 0]
    assert empty_batch(loader).images.shape == (0, 3, 8, 8)


def test_a_decoder_that_fails_is_passed_over_with_a_warning(few, on_triton, monkeypatch, caplog):
    monkeypatch.setattr(require("fastload.loader.decoders.dali"), "define_pipeline", lambda *_: 1 / 0)
    assert on_triton(few, recipe=TINY, decoder="auto").stats()["decoder"] == "nvimgcodec"
    assert "the dali decoder with the Triton renderer failed its check: division by zero" in caplog.text


def test_wrong_kernels_are_caught_at_start_up(few, on_triton, monkeypatch, caplog):
    canvas = require("fastload.loader.gpu.canvas").Canvas
    finish = canvas.finish
    monkeypatch.setattr(canvas, "finish", lambda self: [group.flip(2) for group in finish(self)])
    with pytest.raises(FastloadError, match="differ from the CPU's by"):
        on_triton(few, recipe=TINY)
    loader = on_triton(few, recipe=TINY, decoder="auto")
    assert "Using the cpu decoder and the numba renderer" in caplog.text
    assert worst_error(loader, small(few, recipe=TINY)) == 0


COMPILE = """
import json, sys
from benchmarks.gpu_kernels import resources, variants
architecture, size = map(int, sys.argv[1:])
print(json.dumps({variant.name: resources(variant, architecture, size)._asdict() for variant in variants()}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "size"), [(75, 98), (80, 98), (90, 224)])
def test_kernels_compile_and_spill_little(architecture, size, tmp_path):
    require("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE, str(architecture), str(size)]
    found = json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))
    assert all(0 < each["registers"] <= 255 and each["spilled_bytes"] <= 128 for each in found.values()), found
    assert all(each["shared_bytes"] <= 48 << 10 for each in found.values()), found
    # Triton uses tensor cores only from sm_80 on, and the products of bands need more bits than those keep.
    on_tensor_cores = [name for name, each in found.items() if each["uses_tensor_cores"]]
    assert on_tensor_cores == (["RGB, resize"] if architecture >= 80 else [])


def test_the_compiled_kernels_are_all_that_the_canvas_launches():
    variants = require("benchmarks.gpu_kernels").variants()
    source = Path(require("fastload.loader.gpu.canvas").__file__).read_text()
    names = {f"{each.kernel.fn.__module__.rpartition('.')[2]}.{each.kernel.fn.__name__}" for each in variants}
    assert names == set(re.findall(r"\b((?:kernels|steps)\.\w+)\[", source))
