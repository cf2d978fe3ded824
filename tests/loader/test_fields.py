"""Further fields in batches."""

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as F
from PIL import Image

from fastload import Beton, CenterCrop, FastloadError, Loader, MultiCrop, Supervised, convert
from fastload.beton.inspection import find_damage
from fastload.loader.augment.plan import WARP
from tests.loader.reference import cut_out, plan_of
from tests.loader.views import pixels
from tests.pictures import mean_error, picture

TURNS = {"vertical_flip_probability": 0.5, "rotate_probability": 0.75}
COLOURS = {"jitter_probability": 1, "blur_probability": 1, "stain_probability": 1, "erase_probability": 1}


def sample(n):
    image = picture(n, 40 + 4 * n, 64)
    regions = np.random.default_rng(n).integers(0, 200, (9, 9), np.uint8)
    return {
        "image": image,
        "label": n,
        "mask": Image.fromarray(regions).resize(image.size, Image.NEAREST),
        "double": image.resize((2 * image.width, 128), Image.BICUBIC),
        "half": image.reduce(2),
        "any": image.resize((50 + 7 * n, 90 - n), Image.BICUBIC),
        "flow": torch.stack(torch.meshgrid(torch.arange(64.0), torch.arange(float(image.width)), indexing="ij")),
        "weight": n / 8,
        "tags": np.float32([n % 2, 1, n % 3 == 0]),
        "caption": f"猫 {n}",
    }


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return Beton(convert([sample(n) for n in range(16)], out=folder, format="raw", quiet=True)["train"])


def first(beton, recipe, *fields, **options):
    return next(iter(pixels(beton, recipe, fields=fields, **options)))


@pytest.mark.parametrize("recipe", [Supervised(size=(24, 34), **TURNS), CenterCrop(size=28)])
def test_pictures_and_masks_get_the_images_geometry(pairs, recipe):
    batch = first(pairs, recipe, "double", "mask")
    for row, [crop] in enumerate(plan_of(pairs, recipe, batch.indices)):
        given = sample(batch.labels[row].item())
        assert mean_error(batch.fields["double"][row], F.pil_to_tensor(cut_out(given["double"], crop, scale=2))) < 0.6
        expected = np.asarray(cut_out(given["mask"], crop, F.InterpolationMode.NEAREST))
        assert np.mean(batch.fields["mask"][row].numpy() != expected) < 0.05  # A centre on a border may go either way.
    assert batch.fields["mask"].dtype == torch.int64


def test_without_resizing_they_are_exact(pairs):
    recipe = Supervised(size=(24, 34), resize_crops=False, **TURNS)
    batch = first(pairs, recipe, "double", "mask", "flow")
    for row, [crop] in enumerate(plan_of(pairs, recipe, batch.indices)):
        given, (ys, xs) = sample(batch.labels[row].item()), batch.fields["flow"][row].long()
        assert torch.equal(batch.images[row], F.pil_to_tensor(given["image"])[:, ys, xs])
        assert torch.equal(batch.fields["mask"][row], F.pil_to_tensor(given["mask"])[0, ys, xs].long())
        assert torch.equal(batch.fields["double"][row], F.pil_to_tensor(cut_out(given["double"], crop, scale=2)))


@pytest.mark.parametrize(("name", "shape"), [("double", (48, 72)), ("half", (12, 18)), ("any", (24, 36))])
def test_pictures_of_any_scale_line_up_with_the_image_under_warps(pairs, name, shape):
    batch = first(pairs, Supervised(size=(24, 36), scale=(0.5, 1), rotate_degrees=40, **TURNS), name)
    assert batch.fields[name].shape == (16, 3, *shape)
    image, other = (F.resize(crops.float(), [12, 18]) for crops in (batch.images, batch.fields[name]))
    assert mean_error(image, other) < (6 if name == "half" else 2) < mean_error(image, other.roll(1, -1)) / 2


def test_masks_follow_warps_as_pillow_warps_them(pairs):
    recipe = Supervised(size=(30, 36), resize_crops=False, rotate_degrees=40, randaugment=(4, 9), mask_fill=255)
    batch = first(pairs, recipe, "mask")
    for row, [crop] in enumerate(plan_of(pairs, recipe, batch.indices)):
        mask = cut_out(sample(batch.labels[row].item())["mask"], crop, F.InterpolationMode.NEAREST)
        for step in crop["steps"][crop["steps"]["kind"] == WARP]:
            mask = mask.transform(mask.size, Image.AFFINE, step["values"][:6].tolist(), Image.NEAREST, fillcolor=255)
        assert np.mean(batch.fields["mask"][row].numpy() != np.asarray(mask)) < 0.005


def test_colour_changes_leave_both_alone(pairs):
    plain, changed = (first(pairs, Supervised(size=24, **more), "double", "mask") for more in ({}, COLOURS))
    assert mean_error(plain.images, changed.images) > 10
    assert all(torch.equal(plain.fields[name], changed.fields[name]) for name in ("double", "mask"))


def test_each_view_has_its_fields_and_other_values_come_as_they_are(pairs):
    recipe = MultiCrop(global_size=16, local_size=8, local_crops=3)
    batch = first(pairs, recipe, "mask", "double", "weight", "tags", "caption", dtype=torch.bfloat16, order="paged")
    assert [view.shape for view in batch.fields["mask"]] == [(2, 16, 16, 16), (3, 16, 8, 8)]
    assert [view.shape for view in batch.fields["double"]] == [(2, 16, 3, 32, 32), (3, 16, 3, 16, 16)]
    assert batch.fields["double"][0].dtype == torch.bfloat16
    given = [sample(n) for n in batch.labels.tolist()]
    assert batch.fields["weight"].tolist() == [each["weight"] for each in given]
    assert batch.fields["tags"].tolist() == [each["tags"].tolist() for each in given]
    assert batch.fields["caption"] == [each["caption"] for each in given]


def test_cutmix_pastes_the_same_box_into_all_and_mixes_a_multi_label_target(pairs):
    plain, mixed = (
        first(pairs, Supervised(size=24, cutmix=alpha), "double", "mask", label_field="tags") for alpha in (0, 1)
    )
    partners, is_pasted = torch.arange(16) ^ 1, (plain.images != mixed.images).any(1)
    assert torch.equal(
        mixed.fields["mask"], torch.where(is_pasted, plain.fields["mask"][partners], plain.fields["mask"])
    )
    doubled = is_pasted.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, None]
    assert torch.equal(
        mixed.fields["double"], torch.where(doubled, plain.fields["double"][partners], plain.fields["double"])
    )
    torch.testing.assert_close(
        mixed.labels, plain.labels.lerp(plain.labels[partners], is_pasted.float().mean((1, 2))[:, None])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["masks"]}, "no field 'masks'. Did you mean 'mask'"),
        ({"fields": "mask"}, "a list of names"),
        ({"fields": ["mask"], "recipe": Supervised(mixup=1)}, "Use cutmix alone"),
        ({"fields": ["mask"], "recipe": Supervised(mask_fill=-100)}, "holds uint8, which has no -100"),
    ],
)
def test_mistakes_are_named(pairs, options, message):
    with pytest.raises(FastloadError, match=message):
        Loader(pairs, batch_size=4, **options)


@pytest.mark.parametrize("name", ["mask", "double", "tags", "caption"])
def test_damage_in_any_field_is_noticed(pairs, tmp_path, name):
    content = bytearray(pairs.path.read_bytes())
    content[int(pairs.structure.rows[name]["pointer"][5]) + 2] ^= 1
    (tmp_path / "a.beton").write_bytes(content)
    assert ["Sample 5 " in problem for problem in find_damage(Beton(tmp_path / "a.beton"), int)] == [True]
    with pytest.raises(FastloadError, match=f"Sample 5 .* its '{name}' fails its checksum"):
        first(tmp_path / "a.beton", Supervised(size=8), name)
