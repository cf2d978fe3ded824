"""Whole images through windows, against a plain computation that holds everything at once."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError
from fastload.evaluation import whole_images, windows
from fastload.evaluation.whole_images import WholeImage
from fastload.loader.augment.recipes import CenterCrop
from fastload.models.convnet import ConvNetSettings
from fastload.models.heads import PixelHead, Predictor
from fastload.models.scale import Scale
from fastload.models.vit import ViTSettings

VIEW = CenterCrop()


class Pointwise(nn.Conv2d):
    """Its logits are the normalised colours, plus `offset` more for each window than for the one before."""

    def __init__(self, scale=None, window=(24, 16), offset=0.0):
        super().__init__(3, 3, 1)
        self.head_settings, self.offset, self.seen = head(scale=scale or Scale(), window=window), offset, 0

    def forward(self, images):
        assert images.shape[2:] == self.head_settings.window
        self.seen += len(images)
        return images + self.offset * torch.arange(self.seen - len(images), self.seen)[:, None, None, None]


def head(**fields):
    usual = {"classes": ("a", "b", "c"), "width": 8, "bands": 3, "decoder_widths": (4, 8, 8), "window": (16, 16)}
    return PixelHead(**usual | fields)


def picture(height, width):
    return WholeImage(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8), RGB, VIEW)


def logits_of(model, image):
    return torch.cat(list(windows.logit_strips(model, image)), 1)


@pytest.mark.parametrize("size", [(1, 1), (5, 70), (24, 16), (25, 17), (131, 47)])
@pytest.mark.parametrize("scale", [{}, {"zoom": 2.5}, {"zoom": 0.3}, {"short_side": 24}])
def test_strips_are_the_rows_of_the_whole_computation(size, scale, monkeypatch):
    monkeypatch.setattr(whole_images, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(windows, "_LOGITS_AT_ONCE", 1000)
    image, model = picture(*size), Pointwise(Scale(**scale))
    factor = scale.get("zoom") or scale.get("short_side", min(size)) / min(size)
    whole = torch.from_numpy((image.values / 255 - VIEW.mean) / VIEW.std).movedim(2, 0)[None]
    seen = F.interpolate(whole, [max(round(side * factor), 1) for side in size], mode="bicubic", antialias=True)
    expected = F.interpolate(seen, size, mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(logits_of(model, image), expected.float(), atol=1e-4, rtol=0)
    assert (windows.mask_of(model, image) == expected.argmax(0).numpy()).mean() > 0.999


def test_a_sliver_is_not_enlarged_without_bound():
    assert Scale(short_side=512).seen_size(1, 60_000) == (1, 32 * 512)


def test_windows_that_disagree_leave_no_seam():
    grey = WholeImage(np.zeros((96, 500, 3), np.uint8), RGB, VIEW)
    along = logits_of(Pointwise(window=(96, 96), offset=1.0), grey)[0, 0]
    # With even weights, the logits would jump by a half at the edge of each window.
    assert along[-1] - along[0] == pytest.approx(7)
    assert along.diff().abs().max() < 0.12


def test_rows_come_before_later_windows_are_computed():
    model = Pointwise()
    first = next(windows.mask_strips(model, picture(2000, 16)))
    assert (model.seen, first.shape, first.dtype) == (1, (16, 16), np.uint8)


def test_bands_are_chosen_by_name_and_missing_values_are_the_mean():
    pixels = PixelFormat.of(bands=("a", "b"), element="float32", ranges=((0, 9),) * 2, mean=(0, 0), std=(1, 1))
    values = np.array([[[1, 7], [1, -9], [1, np.nan], [1, np.inf]]], np.float32)
    image = WholeImage(values, pixels, CenterCrop(bands=("b",), mean=(3,), std=(2,)), no_data=-9)
    assert image.rows(range(1), torch.device("cpu")).tolist() == [[[2, 0, 0, 0]]]
    assert image.is_blank(range(1)).tolist() == [[False, True, True, True]]


def test_logits_that_are_not_finite_give_no_mask():
    with pytest.raises(FastloadError, match="not finite"):
        windows.mask_of(Pointwise(offset=torch.nan), picture(8, 8))


@pytest.mark.parametrize(
    "architecture",
    [ViTSettings(width=8, depth=1, heads=1, patch_size=14, position_grid=2), ConvNetSettings(widths=(4, 4), outputs=8)],
    ids=["vit", "convnet"],
)
def test_the_head_gives_logits_for_every_pixel_of_any_size(architecture):
    model = Predictor(architecture.build(5), head(bands=5))
    assert model(torch.zeros(2, 5, 31, 45)).shape == (2, 3, 31, 45)
    assert model(torch.zeros(1, 5, 28, 28))._base is None  # FSDP warns of a module that returns a view.
