"""Each built-in operation against torchvision, timm or scikit-image, on the same random choices."""

import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from timm.data import auto_augment

from fastload import Beton, CenterCrop, FastloadError, MultiCrop, Supervised, View, Views, ops
from fastload.loader.augment import plan as plans
from fastload.loader.augment.operations import randaugment
from tests.loader import reference
from tests.loader.reference import errors, plan_of
from tests.loader.views import pixels
from tests.pictures import mean_error, picture, write_beton

WIDTH, HEIGHT = 45, 37


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Images of one size. The last two have little contrast, and none."""
    images = [picture(seed, WIDTH, HEIGHT) for seed in range(14)]
    images += [images[0].point(lambda level: 100 + level // 8), Image.new("RGB", (WIDTH, HEIGHT), (0, 90, 255))]
    return Beton(write_beton(tmp_path_factory.mktemp("alike") / "a.beton", images))


def unresized(*operations, count=1):
    return Views(View(size=(HEIGHT, WIDTH), count=count, ops=operations))


def pairs(beton, recipe):
    """Each stored image, with its first crop and that crop's plan."""
    batch = next(iter(pixels(beton, recipe)))
    for index, crop, plan in zip(batch.indices, batch.images[0][0], plan_of(beton, recipe, batch.indices), strict=True):
        yield Image.fromarray(beton[index]["image"]), F.to_pil_image(crop), plan[0]


def test_flips_are_torchvisions(alike):
    for operation, flip in ((ops.HorizontalFlip, F.hflip), (ops.VerticalFlip, F.vflip)):
        assert all(crop == flip(image) for image, crop, _ in pairs(alike, unresized(operation(probability=1))))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_flips_and_quarter_turns_apply_in_their_order(tmp_path, order):
    beton = Beton(write_beton(tmp_path / "a.beton", [picture(seed, 35, 35) for seed in range(16)]))
    operations = [ops.QuarterTurns(probability=1), ops.HorizontalFlip(probability=1), ops.VerticalFlip(probability=0.5)]

    def crops(*chosen):
        return list(pairs(beton, Views(View(size=35, ops=chosen))))

    all_angles, results = set(), crops(*(operations[number] for number in order))
    for (image, turned, _), (_, flipped, _), (_, result, _) in zip(*map(crops, operations[::2]), results, strict=True):
        [angle] = [angle for angle in (90, 180, 270) if F.rotate(image, angle) == turned]
        all_angles.add(angle)
        changes = [lambda x, angle=angle: F.rotate(x, angle), F.hflip, F.vflip if flipped != image else lambda x: x]
        for number in order:
            image = changes[number](image)
        assert result == image
    assert len(all_angles) == 3


def test_rotation_is_torchvisions(alike):
    angles = []
    for image, crop, plan in pairs(alike, unresized(ops.Rotate(degrees=120))):
        matrix = plan["steps"][0]["values"]
        angles.append(float(np.degrees(np.arctan2(matrix[3], matrix[0]))))
        assert mean_error(crop, F.rotate(image, angles[-1], F.InterpolationMode.BICUBIC, fill=(124, 116, 104))) < 0.1
    assert -120 <= min(angles) < -60 and 60 < max(angles) <= 120


@pytest.mark.parametrize("magnitude", [0, 4.3, 9, 10])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_of_randaugments_changes_is_timms_at_the_same_magnitude(magnitude, sign, monkeypatch):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: sign * value)
    settings = {"img_mean": (1, 2, 3), "interpolation": Image.BICUBIC}
    theirs = auto_augment.rand_augment_ops(magnitude, 1.0, settings, auto_augment.rand_augment_choices("", True))
    ours, image = (
        randaugment.changes(np.array(magnitude / 10), np.array(sign), HEIGHT, WIDTH, 0x030201),
        picture(1, WIDTH, HEIGHT),
    )
    for (name, (kind, *values)), op in zip(ours.items(), theirs, strict=True):
        assert op.name.startswith(name)
        assert mean_error(reference.change(image, kind, list(map(float, values))), op(image)) < 0.01


def test_randaugment_is_rendered_as_pillow_renders_it(alike):
    recipe = unresized(ops.RandAugment(layers=1, magnitude=7, noise=2, probability=1), count=40)
    assert set(plan_of(alike, recipe, range(16))["steps"]["kind"].ravel()) == set(ops.RandAugment.kinds)
    found = errors(pixels(alike, recipe))
    assert found.mean() < 0.03 and found.max() < 1.01  # A flat image may round to the next level as a whole.


@pytest.mark.parametrize(
    "operation", [ops.StainJitter(probability=1), ops.StainJitter(shift=0.3, scale=1, probability=1)]
)
def test_stain_jitter_is_scikit_images(alike, operation):
    assert errors(pixels(alike, unresized(operation, count=4))).max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_erasing_with_the_mean_colour_is_torchvisions(alike, dtype):
    recipe = unresized(ops.RandomErasing(probability=1, noise=False))
    plain, erased = (next(iter(pixels(alike, each, dtype=dtype))) for each in (unresized(), recipe))
    colour = torch.tensor([124, 116, 104] if dtype == torch.uint8 else [0, 0, 0]).view(3, 1, 1)
    for row, [crop] in enumerate(plan_of(alike, recipe, plain.indices)):
        left, top, right, bottom = map(int, crop["steps"][0]["values"][:4])
        expected = F.erase(plain.images[0][0, row], top, left, bottom - top, right - left, colour)
        assert right > left and torch.equal(erased.images[0][0, row], expected)


def test_erasings_noise_is_normal_and_independent(alike):
    recipes = unresized(count=8), unresized(ops.RandomErasing(probability=1), count=8)
    plain, erased = (next(iter(pixels(alike, recipe, dtype=torch.float32))).images[0] for recipe in recipes)
    is_erased = plain != erased
    assert stats.kstest(erased[is_erased], "norm").statistic < 0.01
    for axis in range(5):
        both = is_erased & is_erased.roll(1, axis)
        assert abs(np.corrcoef(erased[both], erased.roll(1, axis)[both])[0, 1]) < 0.03


@pytest.mark.parametrize("size", [(30, 17), (37, 45), 1])
def test_a_crop_without_resizing_is_an_exact_part(alike, size):
    corners = set()
    for image, crop, plan in pairs(alike, Views(View(size=size, ops=[ops.RandomCrop()]))):
        corners.add((plan["left"], plan["top"]))
        assert crop == F.crop(image, int(plan["top"]), int(plan["left"]), crop.height, crop.width)
    assert len(corners) > 10 or size == (HEIGHT, WIDTH)


@pytest.mark.parametrize("settings", [{"size": (38, 10)}, {"size": (10, 40), "rotate_probability": 0.1}])
def test_an_image_too_small_for_such_a_crop_is_named_at_once(alike, settings):
    with pytest.raises(FastloadError, match=r"Sample 0 \(folder/0.jpg\) .* 45 px wide and 37 px high"):
        pixels(alike, Supervised(resize_crops=False, **settings))


@pytest.mark.slow
@given(st.integers(1, 300), st.integers(1, 300), st.integers(5, 90), st.integers(5, 90))
def test_any_size_renders_right_with_turns(tmp_path_factory, width, height, rows, columns):
    path = write_beton(tmp_path_factory.mktemp("shape") / "a.beton", [picture(width, width, height)] * 6)
    recipe = Supervised(
        size=(rows, columns), vertical_flip_probability=0.5, rotate_probability=0.75, blur_probability=0.5
    )
    assert next(iter(pixels(path, recipe))).images.shape == (6, 3, rows, columns)
    assert errors(pixels(path, recipe)).max() < 1
    assert errors(pixels(path, CenterCrop(size=(rows, columns)))).max() < 1


def test_a_central_crop_that_is_not_square_is_timms(photos):
    from timm.data import create_transform

    theirs, loader = (
        create_transform((3, 28, 56), interpolation="bicubic", normalize=False),
        pixels(photos, CenterCrop(size=(28, 56))),
    )
    crops = torch.cat([batch.images for batch in loader])
    found = [mean_error(crop, theirs(Image.fromarray(s["image"]))) for crop, s in zip(crops, loader.beton, strict=True)]
    # timm rounds the longer side to the nearest pixel, where torchvision and we round it down.
    assert np.mean(np.array(found) < 0.6) > 0.35 and max(found) < 12


def test_everything_at_once_agrees(photos):
    settings = {
        "vertical_flip_probability": 0.5,
        "rotate_probability": 0.5,
        "rotate_degrees": 20,
        "stain_probability": 0.5,
    }
    recipe = MultiCrop(global_size=(64, 80), local_size=(40, 24), local_crops=2, randaugment=(2, 5), **settings)
    assert plans.STAINS in plan_of(Beton(photos), recipe, range(9))["steps"]["kind"]
    assert errors(pixels(photos, recipe)).median() < 0.5


@given(st.integers(1, 5), st.integers(1, 5))
def test_the_smallest_crops_survive_every_step(alike, height, width):
    operations = [ops.RandomCrop(), ops.RandAugment(layers=1, probability=1)]
    assert errors(pixels(alike, Views(View(size=(height, width), count=6, ops=operations)))).mean() < 0.5
