"""A model gets the pixels that its own library would give it, or is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fastload
from fastload import FastloadError
from fastload.beton.pixels import RGB, Rgb8
from fastload.methods.dinov2.continuing import read_backbone
from fastload.weights.export import export
from tests.conftest import DATA, require
from tests.pictures import picture
from tests.runs.backbones import random_weights
from tests.weights.saving import NULL, SMALL_VIT, edit, saved_by_timm


def pictures_in(folder):
    return [Image.open(path) for path in sorted(folder.iterdir())]


def assert_sees(model, noise, expected, vectors):
    """Both the plain files and the loader must give the `expected` pixels."""
    folder, betons = noise
    found = fastload.embed(model, folder)["embeddings"]
    np.testing.assert_allclose(found, vectors.detach(), atol=2e-4 * float(vectors.detach().abs().max()))
    recipe, beton = fastload.load_model(model).recipe, fastload.Beton(betons / "train.beton")
    [batch] = fastload.Loader(beton, recipe=recipe, batch_size=8, num_workers=1)
    shapes = [each.size[::-1] for each in pictures_in(folder)]
    order = [shapes.index(beton[int(index)]["image"].shape[:2]) for index in batch.indices]
    # The loader resizes rows first and Pillow columns first, so they round and clip differently.
    assert ((batch.images - expected[order]).abs().mean((1, 2, 3)) * 255 * min(recipe.std)).max() < 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"do_rescale": False, "image_mean": [123.7, 116.3, 103.5], "image_std": [58.4, 57.1, 57.4]},
        {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0, "resample": 2},
        {"do_normalize": False, "size": {"height": 35, "width": 35}},
        {"do_center_crop": False, "size": {"height": 42, "width": 42}},
        {"size": 31, "crop_size": 28, "image_mean": None, "image_std": None, "image_processor_type": None},
        {"image_processor_type": "ViTImageProcessor", "size": 35, "resample": None, "do_center_crop": None},
        {"do_rescale": NULL, "rescale_factor": NULL, "image_mean": [120.0] * 3, "image_std": [58.0] * 3},
        {"do_normalize": NULL, "image_mean": NULL, "do_center_crop": NULL, "size": {"height": 35, "width": 35}},
    ],
)
def test_transformers_processor_is_honoured(exported, noise, changes):
    transformers = require("transformers")
    edit(exported / "preprocessor_config.json", changes)
    processor = transformers.AutoImageProcessor.from_pretrained(exported, backend="pil")
    expected = processor(pictures_in(noise[0]), return_tensors="pt").pixel_values
    assert_sees(exported, noise, expected, transformers.AutoModel.from_pretrained(exported)(expected).pooler_output)


@pytest.mark.parametrize("key", ["size", "resample", "rescale_factor", "image_mean", "image_std"])
def test_a_step_whose_value_is_null_is_refused(exported, key):
    edit(exported / "preprocessor_config.json", {key: NULL})
    with pytest.raises(FastloadError, match=f"has {key} = null"):
        fastload.load_model(exported)


def test_a_processor_inside_a_combined_file_wins(exported):
    own = json.loads((exported / "preprocessor_config.json").read_text())
    (exported / "processor_config.json").write_text(json.dumps({"image_processor": own | {"image_std": [0.1] * 3}}))
    theirs = require("transformers").AutoImageProcessor.from_pretrained(exported)
    assert fastload.load_model(exported).recipe.std == pytest.approx(theirs.image_std) == (0.1, 0.1, 0.1)


@pytest.mark.parametrize(
    "changes",
    [
        {"do_resize": False},
        {"do_resize": NULL},
        {"do_center_crop": False},
        {"resample": 1},
        {"crop_size": 35},
        {"crop_size": {"height": 28, "width": 14}},
        {"size": {"shortest_edge": 32, "longest_edge": 40}},
        {"pad_size": 56, "do_pad": True},
        {"keep_aspect_ratio": True, "image_processor_type": "DPTImageProcessor"},
    ],
)
def test_another_kind_of_view_needs_a_size(exported, noise, changes, capsys):
    edit(exported / "preprocessor_config.json", changes)
    with pytest.raises(FastloadError, match=f"has {next(iter(changes))} = .*size"):
        fastload.embed(exported, noise[0])
    assert fastload.embed(exported, noise[0], size=28)["embeddings"].shape == (6, 48)
    assert "centre of each image instead" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "arguments", "changes"),
    [
        ("test_resnet", {}, {"input_size": [3, 32, 32], "crop_pct": 0.95}),
        ("test_resnet", {}, {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": "squash"}),
        ("test_resnet", {}, {"input_size": [3, 32, 32], "interpolation": "bilinear", "crop_pct": None, "std": None}),
        ("vit_small_patch14_dinov2", SMALL_VIT, {"crop_pct": 0.9, "mean": [0.5, 0.5, 0.5]}),
        ("vit_small_patch14_dinov2", SMALL_VIT | {"global_pool": "avg", "act_layer": "relu"}, {}),
    ],
)
def test_timms_configuration_is_honoured(tmp_path, noise, name, arguments, changes):
    timm = require("timm")
    saved_by_timm(tmp_path / "model", name, **arguments)
    edit(tmp_path / "model/config.json", changes, "pretrained_cfg")
    theirs = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    expected = torch.stack([transform(each) for each in pictures_in(noise[0])])
    assert_sees(tmp_path / "model", noise, expected, theirs(expected))
    recipe = fastload.load_model(tmp_path / "model").recipe
    for out in (tmp_path / "again", tmp_path / "again.pth"):
        assert fastload.load_model(fastload.export(tmp_path / "model", format="timm", out=out)).recipe == recipe


def test_timm_resizes_an_export_to_our_short_side(tmp_path):
    timm = require("timm")
    for resize in (37, 50, 51):
        export(replace(random_weights(), resize=resize), "timm", out := tmp_path / str(resize))
        view = json.loads((out / "config.json").read_text())["pretrained_cfg"]
        assert timm.data.create_transform(**timm.data.resolve_data_config(view)).transforms[0].size == resize


def test_timms_released_dinov2_is_seen_at_518_and_trained_further_at_224(tmp_path):
    saved_by_timm(tmp_path, "vit_small_patch14_dinov2", embed_dim=12, depth=1)
    edit(tmp_path / "config.json", {"model_args": {"embed_dim": 12, "depth": 1}})
    model = fastload.load_model(tmp_path)
    assert (model.recipe.size, model.recipe.short_side, model.backbone.settings.heads) == (518, 518, 6)
    start = read_backbone(str(tmp_path), None)
    assert (start.image_size, start.short_side) == (224, 256)


def test_a_file_of_version_2_keeps_its_view():
    recipe = fastload.load_model(DATA / "stored/export-2.safetensors").recipe
    assert recipe == fastload.CenterCrop(size=8, resize=11, squash=True, interpolation="bilinear", rounding="down")


def deep_picture(seed, high):
    """It has sharp edges to black, beside which bicubic resizing goes below zero."""
    values = (np.asarray(picture(seed, 50, 40).convert("L"), float) * (high / 255)).astype(np.uint16)
    values[10:20, 15:30] = 0
    return values


def test_the_processor_of_a_model_of_scaled_images_scales_them(tmp_path):
    transformers = require("transformers")
    weights = replace(random_weights(), pixels=Rgb8(scaled={"16-bit": (-500, 9000)}))
    export(weights, "huggingface", out := tmp_path / "exported")
    assert fastload.load_model(out).recipe.mean == pytest.approx(weights.mean)
    assert fastload.load_model(out).recipe.std == pytest.approx(weights.std)
    (tmp_path / "images").mkdir()
    Image.fromarray(values := deep_picture(0, 8000)).save(tmp_path / "images/a.png")
    ours = fastload.embed(out, tmp_path / "images")["embeddings"]
    processor, model = (kind.from_pretrained(out) for kind in (transformers.AutoImageProcessor, transformers.AutoModel))
    for image in (Image.open(tmp_path / "images/a.png"), values[..., None], np.dstack([values] * 3)):
        theirs = model(**processor(image, return_tensors="pt")).pooler_output.detach()
        np.testing.assert_allclose(theirs, ours, atol=5e-3)


def test_a_model_of_photographs_and_deep_images_keeps_a_processor_for_photographs(tmp_path):
    mixed = Rgb8(scaled={"16-bit": (0, 9000), "8-bit": (0, 255)})
    for name, pixels in {"plain": RGB, "mixed": mixed}.items():
        export(replace(random_weights(), pixels=pixels), "huggingface", tmp_path / name)
    plain, mixed = ((tmp_path / name / "preprocessor_config.json").read_text() for name in ("plain", "mixed"))
    assert plain == mixed


@pytest.mark.parametrize("count", [1, 2, 13])
def test_the_processor_of_a_model_of_bands_takes_their_own_values(tmp_path, count):
    transformers, tifffile = require("transformers"), require("tifffile")
    values = np.dstack([deep_picture(band, 4000) for band in range(count)])
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images/a.tif", values.squeeze(), photometric="minisblack", planarconfig="contig")
    beton = fastload.convert(tmp_path / "images", out=tmp_path / "data", pixels="native", quiet=True)["train"]
    weights, pixels = random_weights(), fastload.Beton(beton).pixels
    tensors = weights.tensors | {"patch_embed.proj.weight": 0.2 * torch.randn(48, count, 7, 7)}
    weights = replace(weights, tensors=tensors, pixels=pixels, mean=pixels.mean, std=pixels.std)
    export(
        replace(weights, resizing={"interpolation": "bilinear"} if count == 2 else {}), "huggingface", tmp_path / "m"
    )
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path / "m")(values, return_tensors="pt").pixel_values
    [batch] = fastload.Loader(beton, recipe=fastload.load_model(tmp_path / "m").recipe, batch_size=1, num_workers=1)
    torch.testing.assert_close(batch.images, expected, atol=1e-4, rtol=0)
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "m")(expected).pooler_output.detach()
    np.testing.assert_allclose(fastload.embed(tmp_path / "m", tmp_path / "images")["embeddings"], theirs, atol=1e-4)


def test_a_deep_files_vector_depends_on_no_other_file(exported, tmp_path):
    for folder in ("alone", "both", "eight"):
        (tmp_path / folder).mkdir()
    values = deep_picture(0, 3000)
    for folder in ("alone", "both"):
        Image.fromarray(values).save(tmp_path / folder / "a.png")
    Image.fromarray(deep_picture(1, 60_000)).save(tmp_path / "both/b.png")
    low, high = np.percentile(values, [0.5, 99.5], method="nearest").tolist()
    levels = np.rint((values.astype(float) - low) * 255 / (high - low)).clip(0, 255)
    Image.fromarray(levels.astype(np.uint8)).save(tmp_path / "eight/a.png")
    alone, both, eight = (fastload.embed(exported, tmp_path / n)["embeddings"][0] for n in ("alone", "both", "eight"))
    np.testing.assert_allclose(both, alone, atol=1e-5)
    np.testing.assert_allclose(eight, alone, atol=1e-3)
