import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image

import fastload
from fastload import FastloadError
from fastload.beton.pixels import RGB
from fastload.evaluation.whole_images import WholeImage, resized_rows
from fastload.loader.augment.planner import Planner
from fastload.methods.segment import losses
from fastload.methods.segment.crops import Windows
from fastload.methods.segment.method import Segment
from fastload.methods.segment.settings import SegmentSettings
from fastload.models.scale import Scale
from fastload.storage.cache import Cache
from fastload.training.advanced_method import RunContext, bind
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions
from fastload.training.data.opening import open_training_data
from fastload.weights import reader
from tests.commands import metric_lines
from tests.conftest import require

STORED = Path(__file__).parents[1] / "data/stored"
NARROW = {"convnet.widths": [8, 8], "convnet.outputs": 8, "decoder.widths": [8, 8], "crops.size": 16}
COLOURS = np.array([(40, 40, 40), (200, 40, 40), (40, 40, 200)])


def scene(seed, height=24, width=24):
    """A red box and a blue line of one pixel, and their mask."""
    random, mask = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    top, left = random.integers(0, 12, 2)
    mask[top : top + 8, left : left + 8] = 1
    mask[random.integers(height)] = 2
    return (COLOURS[mask] + random.integers(-20, 20, (height, width, 3))).astype(np.uint8), mask


def converted(folder, sizes, save=lambda path, image: Image.fromarray(image).save(path), **options):
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number, size in enumerate(sizes):
        image, mask = scene(number, *size)
        mask[:2, :2] = 255
        save(folder / f"images/{number}.png", image)
        Image.fromarray(mask).save(folder / f"masks/{number}.png")
    fastload.convert(folder / "images", masks=folder / "masks", out=folder / "betons", quiet=True, **options)
    return folder / "betons"


def as_bands(path, image):
    tifffile.imwrite(path.with_suffix(".tif"), np.dstack([image, image[..., :2]]) * np.uint16(9), planarconfig="contig")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("scenes"), [(24, 24)] * 16)


def chosen(data, preset=None, **changes):
    """The settings that a run on a CPU would have."""
    betons = open_training_data(Segment(), [data], Cache()).betons
    options = ConfigOptions(None, preset or {}, {}, changes, None, len(betons), betons, 1, False, print)
    return Segment().choose_settings(options)


def test_the_loss_is_torchs_cross_entropy_and_the_dice_loss_of_each_images_classes():
    require("sklearn")
    from sklearn.metrics import f1_score

    generator = torch.Generator().manual_seed(0)
    logits, masks = torch.randn(3, 4, 9, 9, generator=generator), torch.randint(3, (3, 9, 9), generator=generator)
    masks[0, :5], masks[2] = 255, 255
    expected = sum(F.cross_entropy(logits[n, None], masks[n, None], ignore_index=255) for n in (0, 1)) / 3
    torch.testing.assert_close(losses.for_pixels(logits, masks, 0)[0], expected)
    # For certain answers, the Dice coefficient is the F1 score.
    pairs = [(mask[mask < 4], own.argmax(0)[mask < 4]) for mask, own in zip(masks[:2], logits, strict=False)]
    expected = sum(1 - f1_score(*pair, labels=[0, 1, 2], average="macro") for pair in pairs) / 3
    assert losses.for_pixels(1e4 * logits, masks, 1)[1]["dice_loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("size", "scale"),
    [((16, 16), {"zoom": 1}), ((80, 80), {"short_side": 16}), ((12, 16), {"zoom": 1}), ((24, 14), {"zoom": 0.5})],
)
def test_training_sees_an_image_as_prediction_does(tmp_path, size, scale):
    """These images have one window. Each is smooth, so that the loader's filters give nearly the same."""
    coarse = np.random.default_rng(0).integers(60, 200, (2, 2, 3), np.uint8)
    image = np.array(Image.fromarray(coarse).resize(size[::-1], Image.BILINEAR))
    fastload.convert([{"image": image, "mask": np.ones(size, np.uint8)}] * 8, out=tmp_path, format="raw", quiet=True)
    recipe = Windows(size=16, resize_crops=False, flip_probability=0, mask_fill=255, **scale)
    batch = next(iter(fastload.Loader(tmp_path, recipe=recipe, batch_size=8, fields=["mask"], device="cpu")))
    height, width = seen = tuple(map(int, Scale(**scale).seen_size(*size)))
    whole = WholeImage(image, RGB, recipe)
    window = resized_rows(lambda rows: whole.rows(rows, "cpu"), range(height), size, seen, "bicubic")
    padding = 0, 16 - width, 0, 16 - height
    torch.testing.assert_close(batch.images[0], F.pad(window, padding), atol=0.08, rtol=0)
    assert batch.fields["mask"][0].tolist() == F.pad(torch.ones(seen), padding, value=255).tolist()
    turned = recipe.model_copy(update={"rotate_probability": 1.0})
    masks = next(iter(fastload.Loader(tmp_path, recipe=turned, batch_size=8, fields=["mask"]))).fields["mask"]
    assert {tuple((mask == 1).nonzero().amax(0).add(1).tolist()) for mask in masks} == {seen, seen[::-1]}


def test_windows_vary_within_their_range_and_stay_inside():

    recipe, count = Windows(size=32, short_side=40, ratio=(1, 1)), np.arange(500)
    plan = Planner(recipe.views(), recipe.mean, 0).draw(0, count, np.full(500, 6000), np.full(500, 4000))
    sides = plan["bottom"] - plan["top"]
    assert (sides.min(), sides.max()) == (pytest.approx(3200 * 0.5**0.5, rel=0.02), 4000)
    assert (plan["right"] - plan["left"] == sides).all() and not plan["steps"]["kind"].any()
    assert plan["left"].min() < 100 and 5900 < plan["right"].max() <= 6000 and plan["bottom"].max() == 4000


def test_what_a_rotation_shows_is_ignored(scenes):
    settings = SegmentSettings(model="convnet", crops={"size": 16, "rotate_degrees": 45})
    data = open_training_data(Segment(), [scenes], Cache()).with_settings(settings)
    recipe = bind(Segment(), RunContext(settings, label_counts=data.label_counts)).recipe()
    masks = data.example_batch(recipe, 8, torch.device("cpu"), torch.float32).fields["mask"]
    assert (masks[:, -1, 0] == 255).float().mean() > 0.5


@pytest.mark.slow
def test_from_scratch_it_draws_thin_lines_in_images_of_another_size(scenes, tmp_path):
    changes = NARROW | {"steps": 40, "batch_size": 8, "crops.zoom": 1, "optim.peak_lr": 0.03, "crops.cutmix": 1}
    run = fastload.train(scenes, method="segment", set=changes, out=tmp_path / "run")
    image, mask = scene(99, 37, 50)
    Image.fromarray(image).save(tmp_path / "new.png")
    [(_, predicted)] = fastload.predict(run, tmp_path / "new.png")
    assert (predicted != mask).sum() < 10
    assert fastload.load_model(run)(torch.zeros(2, 3, 19, 30)).shape == (2, 3, 19, 30)

    still = {"steps": 1, "optim.head_lr": 0, "optim.final_lr": 0}
    later = fastload.train(scenes, method="segment", init=run, size=20, lr=0, set=still, out=tmp_path / "later")
    before, after = (reader.read_named(str(each)) for each in (run, later))
    torch.testing.assert_close(after.head_tensors, before.head_tensors)
    assert (after.head.window, after.head.scale) == ((20, 20), before.head.scale)


@pytest.mark.slow
def test_a_step_does_not_depend_on_how_its_batch_is_split(scenes, vit, tmp_path):
    def losses_with(micro_batch):
        changes = {"steps": 3, "batch_size": 7, "log_every": 1, "compute.micro_batch": micro_batch}
        changes |= {"crops.rotate_degrees": 45, "decoder.widths": [4, 8]}
        run = fastload.train(
            scenes, method="segment", init=vit, adapt="lora", set=changes, out=tmp_path / str(micro_batch)
        )
        return [line["loss"] for line in metric_lines(run) if "loss" in line]

    assert losses_with(2) == pytest.approx(losses_with(7), rel=1e-4)


def test_a_decoder_alone_learns_on_other_bands(vit, tmp_path):
    data = converted(tmp_path, [(30, 40)] * 4, as_bands, pixels="native")
    changes = {"steps": 2, "decoder.widths": [4, 8]}
    run = fastload.train(data, method="segment", init=vit, adapt="head", set=changes, out=tmp_path / "run")
    ours, theirs = reader.read_named(f"{run}@last"), reader.read_named(str(vit))
    assert torch.equal(ours.tensors["norm.weight"], theirs.tensors["norm.weight"])
    assert ours.head.bands == 5 and ours.head.scale == Scale() and ours.head_tensors["head.token_logits.weight"].any()
    plain, stored = dict(fastload.predict(run, tmp_path / "images")), dict(fastload.predict(run, data))
    np.testing.assert_equal(plain, stored)


def test_the_scale_suits_the_data_and_outlasts_appending(scenes, vit, tmp_path, capsys):
    tiles = chosen(scenes)
    assert (tiles.crops.size, tiles.crops.zoom, tiles.crops.short_side) == (64, 64 / 24, None)
    assert "since these are square tiles" in capsys.readouterr().out
    assert chosen(scenes, crops={"augment": "xray"}).crops.short_side == 64
    photos = converted(tmp_path / "photos", [(150, 200), (200, 150)])
    settings = chosen(photos, init=str(vit))
    assert (settings.crops.size, settings.crops.short_side, settings.crops.zoom) == (63, 126, None)
    assert settings.epochs == 30 * 126 * 168 // 63**2 and chosen(photos, init=str(vit), epochs=2).epochs == 2
    assert chosen(photos, model="convnet", crops={"zoom": 0.5}).crops.image_scale == Scale(zoom=0.5)
    for kind, content in zip(("images", "masks"), scene(0), strict=True):
        for name in "abc":
            Image.fromarray(np.roll(content, ord(name), 0)).save(tmp_path / f"photos/{kind}/{name}.png")
    fastload.convert(tmp_path / "photos/images", masks=tmp_path / "photos/masks", out=photos, append=True, quiet=True)
    assert chosen(photos, init=str(vit)).crops == settings.crops and settings.eval.resize == 126


def test_the_small_preset_takes_another_backbone(scenes, vit):
    preset = config_files.read_config("segment-small")
    assert chosen(scenes, preset, init=str(vit)).crops.size == 63
    assert chosen(scenes, preset, model="tiny").decoder.widths == tuple(preset["decoder"]["widths"])


@pytest.mark.slow
def test_a_run_cannot_gain_a_class(tmp_path):
    data, run = converted(tmp_path, [(24, 24)] * 4), tmp_path / "run"
    fastload.train(data, method="segment", set=NARROW | {"steps": 3}, stop_after=1, out=run)
    image, mask = scene(9)
    Image.fromarray(image).save(tmp_path / "images/new.png")
    Image.fromarray(mask + 1).save(tmp_path / "masks/new.png")
    fastload.convert(tmp_path / "images", masks=tmp_path / "masks", out=data, append=True, quiet=True)
    with pytest.raises(FastloadError, match="has gained 1 class"):
        fastload.train(data, add_new_data=True, out=run)
    assert reader.read_named(str(fastload.train(data, out=run))).step == 3


def test_a_stored_segmenter_gives_the_same_logits(tmp_path):
    with tarfile.open(STORED / "segmenter-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    stored = np.load(tmp_path / "logits.npz")
    logits = fastload.load_model(tmp_path / "run")(torch.from_numpy(stored["images"]))
    torch.testing.assert_close(logits, torch.from_numpy(stored["logits"]), rtol=1e-4, atol=1e-4)
    head = reader.read_named(str(tmp_path / "run")).head
    assert (head.window, head.scale) == ((16, 16), Scale(short_side=20))


@pytest.mark.slow
def test_a_segmenter_in_onnx_gives_the_same_logits(tmp_path):
    onnxruntime = require("onnxruntime")
    with tarfile.open(STORED / "segmenter-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    fastload.export(tmp_path / "run", format="onnx", out=tmp_path / "model.onnx")
    image, model = scene(0, 20, 20)[0][:16, :16], fastload.load_model(tmp_path / "run")
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"pixels": image[None]})
    normalised = (image / 255 - model.recipe.mean) / model.recipe.std
    expected = model(torch.from_numpy(normalised).float().permute(2, 0, 1)[None])
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("crops", "message"),
    [
        ({"mixup": 0.2}, "cannot be blended"),
        ({"mask_fill": 1}, "always ignored"),
        ({"zoom": 1, "short_side": 9}, "null"),
    ],
)
def test_crops_that_cannot_work_are_refused(scenes, crops, message):
    with pytest.raises(FastloadError, match=message):
        chosen(scenes, crops=crops)


def test_data_without_masks_is_refused_with_the_fix(photos, tmp_path):
    with pytest.raises(FastloadError, match=r"has no masks of classes.*Convert the images with `masks`"):
        fastload.train(photos, method="segment", out=tmp_path)
