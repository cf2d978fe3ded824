import os
import subprocess
import sys

import pytest
import torch
import torchvision.transforms as T
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastload import Beton, CenterCrop, Loader, MultiCrop, Supervised
from fastload.loader.native.vectors import CPU_FEATURES
from tests.loader.fences import fenced
from tests.loader.reference import errors
from tests.loader.views import crops_of, pixels
from tests.pictures import encoded, picture, write_beton
from tests.skipping import OTHER_HARDWARE

PLAIN = {
    "jitter_probability": 0,
    "grey_probability": 0,
    "blur_probabilities": (0, 0, 0),
    "solarize_probabilities": (0, 0, 0),
}


@pytest.mark.parametrize("recipe", [Supervised(), Supervised(size=33), Supervised(size=7), CenterCrop(size=50)])
def test_resizing_agrees_with_torchvision(photos, recipe):
    assert errors(pixels(photos, recipe)).max() < 0.6


def test_whole_chain_agrees_with_torchvision(photos):
    found = errors(pixels(photos, MultiCrop(local_size=98, local_crops=4)))
    assert found.mean() < 0.4
    assert found.max() < 1.2


@pytest.mark.parametrize(
    "effect",
    [
        {"jitter_probability": 1, "brightness": 3, "contrast": 3, "saturation": 3, "hue": 0},
        {"jitter_probability": 1, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0.5},
        {"grey_probability": 1},
        {"blur_probabilities": (1, 1, 1)},
        {"solarize_probabilities": (1, 1, 1)},
    ],
)
def test_each_effect_agrees_when_nothing_is_resized(tmp_path, effect):
    path = write_beton(tmp_path / "a.beton", [picture(seed, 37, 37) for seed in range(24)])
    recipe = MultiCrop(global_size=37, global_scale=(1, 1), ratio=(1, 1), local_crops=0, **PLAIN | effect)
    assert errors(pixels(path, recipe)).max() < 0.3


@given(st.integers(1, 700), st.integers(1, 700), st.integers(5, 70), st.booleans())
def test_any_shape_renders_right(tmp_path_factory, width, height, size, raw):
    image = picture(width, width, height)
    path = write_beton(tmp_path_factory.mktemp("shape") / "a.beton", [image if raw else encoded(image)] * 2)
    recipe = MultiCrop(
        global_size=size, local_size=size + 3, local_crops=2, **PLAIN | {"blur_probabilities": (1, 0, 0)}
    )
    assert errors(pixels(path, recipe)).max() < 1


@pytest.mark.parametrize("shape", [(3001, 2203), (20_000, 3), (2, 20_000)])
def test_large_images_render_right(tmp_path, shape):
    path = write_beton(tmp_path / "a.beton", [encoded(picture(1, *shape), quality=90)] * 3)
    assert errors(pixels(path, MultiCrop(global_size=96, local_size=64, local_crops=2))).mean() < 1
    assert errors(pixels(path, Supervised(size=64, scale=(0.5, 1)))).max() < 1
    assert errors(pixels(path, Supervised(size=2))).max() < 1


def test_center_crop_is_the_evaluation_transform(photos):
    official = T.Compose([T.Resize(256, T.InterpolationMode.BICUBIC), T.CenterCrop(224), T.ToTensor()])
    normalise = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    ours = torch.cat([images for images, _ in Loader(photos, recipe=CenterCrop())])
    theirs = torch.stack([normalise(official(Image.fromarray(sample["image"]))) for sample in Beton(photos)])
    assert (ours - theirs).abs().mean((1, 2, 3)).max() < 0.5 / 255 / 0.229


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats_are_the_normalised_pixels(photos, dtype):
    recipe = Supervised(size=19, mean=(0.1, 0.2, 0.3), std=(0.5, 1, 2))
    plain, floats = (next(iter(pixels(photos, recipe, dtype=kind))).images for kind in (torch.uint8, dtype))
    torch.testing.assert_close(floats, T.Normalize(recipe.mean, recipe.std)(plain / 255).to(dtype))


def test_decoding_only_a_crops_region_changes_no_pixel(photos, tmp_path):
    raw = write_beton(tmp_path / "raw.beton", [Image.fromarray(sample["image"]) for sample in Beton(photos)])
    loaders = [pixels(path, Supervised(size=64)) for path in (photos, raw)]
    for _ in range(5):
        assert all(torch.equal(ours.images, whole.images) for ours, whole in zip(*loaders, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx,+avx2"])
def test_other_vectors_and_simplejpeg_give_the_same_bits(photos, tmp_path, features):
    """The first is what a machine without AVX2 or TurboJPEG runs, as on Arm."""
    if features and "+avx512bw" not in CPU_FEATURES:
        pytest.skip(f"{OTHER_HARDWARE}: wider vectors, to compare with those of AVX2")
    recipe = MultiCrop(randaugment=(2, 9), rotate_probability=0.5, stain_probability=0.5, erase_probability=0.3)
    torch.save(loader := Loader(photos, recipe=recipe, batch_size=53), tmp_path / "loader.pt")
    script = (
        "import torch; from fastload.loader.native.jpeg.library import turbojpeg; assert not turbojpeg();"
        "from fastload.loader.native import loading, jpeg, simd; loading.load([jpeg.decoding.decode]);"
        "assert simd.LANES == 8;"
        "torch.save(next(iter(torch.load('loader.pt', weights_only=False))).images, 'out.pt')"
    )
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": features,
        "FASTLOAD_JPEG": "simplejpeg",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, cwd=tmp_path)
    theirs = [view for group in torch.load(tmp_path / "out.pt") for view in group]
    assert all(map(torch.equal, crops_of(next(iter(loader))), theirs))


SIDES = st.one_of(st.integers(1, 70), st.sampled_from([1, 2, 127, 128, 129, 900]))


@pytest.mark.slow
@settings(max_examples=150)
@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from([0, 1, 2, "raw"]), st.sampled_from([torch.uint8, torch.float32]))
def test_no_operation_leaves_its_memory(tmp_path_factory, width, height, rows, columns, chroma, dtype):
    image = picture(0, width, height)
    stored = image if chroma == "raw" else encoded(image, subsampling=chroma)
    path = write_beton(tmp_path_factory.mktemp("fenced") / "a.beton", [stored] * 4)
    chances = ("rotate_probability", "stain_probability", "jitter_probability", "blur_probability", "erase_probability")
    recipe = Supervised(size=(rows, columns), randaugment=(6, 9), **dict.fromkeys(chances, 0.7))
    expected = next(iter(pixels(path, recipe, dtype=dtype))).images
    with pytest.MonkeyPatch.context() as patch:
        for module in ("native.pool", "pipeline.buffers"):
            patch.setattr(f"fastload.loader.{module}.aligned_bytes", fenced)
        assert torch.equal(next(iter(pixels(path, recipe, dtype=dtype))).images, expected)
