"""What segmenting does where the user has not said. docs/segmenting.md lists these values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastload.data.data_set import DataSet
from fastload.loader.augment.views import sides_of
from fastload.loader.io.image_set import ImageSet
from fastload.methods.segment.settings import SegmentSettings
from fastload.methods.supervised import backbone, fine_tuning
from fastload.methods.supervised.fine_tuning import RELEASED
from fastload.models.heads import PixelHead
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions
from fastload.weights import reader
from fastload.weights.weights import Weights
from fastload.wording import option

_SMALL_SIDE = 128
_LARGEST_WINDOW, _LARGEST_WINDOW_ON_CPUS = 512, 224
_MOST_GROWTH = 2.3  # A backbone is shown windows of up to this many times the side that it was trained at.
_USUAL_STRIDE = 32
_LONGEST_RESIZE = 16_384
_FROM_SCRATCH: dict[str, Any] = {
    "epochs": 100,
    "min_steps": 2000,
    "optim": {"name": "muon", "peak_lr": 2e-3, "clip_grad": 1.0},
}
_FINE_TUNING: dict[str, Any] = {"epochs": 30, "min_steps": 500}
_DECODER_LR = 1e-3
_FIELDS_WITH_A_PIXEL_SIZE = ("satellite", "microscopy", "pathology")


class Survey(NamedTuple):
    """What some of the images are like. They are of each source's first part, so appending changes nothing here."""

    heights: Any
    widths: Any
    are_tiffs: bool

    @classmethod
    def of(cls, data: DataSet) -> "Survey":
        first_parts = data.as_it_was([source.fingerprints[0] for source in data.sources]) or data
        images = ImageSet(first_parts)
        widths, heights = images.sizes(images.locate(first_parts.fair_sample(1000)))
        are_tiffs = ".tif" in (first_parts.source(0) or "").lower()
        return cls(heights.astype(np.int64), widths.astype(np.int64), are_tiffs)

    @property
    def short_side(self) -> int:
        return int(np.median(np.minimum(self.heights, self.widths)))

    @property
    def are_small(self) -> bool:
        return self.short_side <= _SMALL_SIDE

    @property
    def are_tiles(self) -> bool:
        return len(np.union1d(self.heights, self.widths)) == 1


def preset_for(options: ConfigOptions, own: Mapping[str, Any], survey: Survey) -> dict[str, Any]:
    batch_size = 16 if options.use_gpus else 4
    largest = _LARGEST_WINDOW if options.use_gpus else _LARGEST_WINDOW_ON_CPUS
    values: dict[str, Any]
    if own.get("init") or not (own.get("model") or (survey.are_small and "adapt" not in own)):
        name = "the defaults for fine-tuning" + ("" if own.get("init") else f", with {option('init', RELEASED)}")
        weights = reader.read_once(str(own.get("init") or RELEASED)).as_trained()
        size = max(min(survey.short_side, largest, round(_MOST_GROWTH * weights.image_size)), weights.image_size)
        crops = {} if isinstance(weights.head, PixelHead) else {"size": size}
        values = _FINE_TUNING | {"init": RELEASED, "batch_size": batch_size, "crops": crops}
    elif survey.are_small and own.get("model", "convnet") == "convnet":
        name, values = "the preset segment-small", config_files.read_config("segment-small")
    else:
        name = "the defaults for training from scratch"
        patch = backbone.architecture_for(SegmentSettings(model=own["model"])).size_multiple()
        multiple = patch if patch > 1 else _USUAL_STRIDE
        size = max(round(min(survey.short_side, largest) / multiple), 2) * multiple
        values = _FROM_SCRATCH | {"batch_size": 2 * batch_size, "crops": {"size": size}}
    options.tell(f"No preset was named, so using {name}.")
    return values | {"batch_size": options.fitting_batch(values["batch_size"])}


def for_weights(weights: Weights, adapt: str) -> dict[str, Any]:
    """A segmenter's decoder keeps its shape, so that it can go on learning."""
    decoder = {"decoder": {"widths": weights.head.decoder_widths}} if isinstance(weights.head, PixelHead) else {}
    if adapt == "head":
        return decoder | {"optim": fine_tuning.rates("adamw", _DECODER_LR) | {"clip_grad": 1.0}}
    return decoder | {"optim": fine_tuning.optim_for(weights, adapt, _DECODER_LR)}


def with_scale(settings: SegmentSettings, options: ConfigOptions, survey: Survey) -> SegmentSettings:
    """Settles how large images are seen, unless that was given. A segmenter that goes on learning keeps its own."""
    crops = settings.crops
    if crops.short_side or crops.zoom:
        return settings
    window, head = min(sides_of(crops.size)), reader.read_once(settings.init).head if settings.init else None
    if isinstance(head, PixelHead):
        short_side, zoom, reason = head.scale.short_side, head.scale.zoom, f"as for {settings.init}"
    elif sign := _sign_of_a_pixel_size(settings, options, survey):
        short_side, zoom, reason = None, max(window / survey.short_side, 1.0), f"since {sign}"
    else:
        short_side, zoom, reason = min(max(survey.short_side, window), 2 * window), 1.0, "as suits photographs"
    settings = settings.changed({"crops.short_side": short_side} if short_side else {"crops.zoom": zoom})
    other_kind, other = (
        ("cover more ground when they are larger, as maps do", {"crops.zoom": 1})
        if short_side
        else (
            "show the same things at any size, as photographs do",
            {"crops.short_side": max(survey.short_side, window)},
        )
    )
    options.tell(
        f"The model sees all images {settings.crops.image_scale}, {reason}. If yours {other_kind}, pass "
        f"{option('set', other)}."
    )
    return settings


def _sign_of_a_pixel_size(settings: SegmentSettings, options: ConfigOptions, survey: Survey) -> str | None:
    if field := settings.crops.augment:
        return f"that is usual in {field} data" if field in _FIELDS_WITH_A_PIXEL_SIZE else None
    if options.pixels(settings).is_native or survey.are_tiffs:
        return "these are scientific images"
    return "these are square tiles of one size" if survey.are_tiles else None


def resize_for_view(settings: SegmentSettings, survey: Survey) -> int:
    """With this eval.resize, the central crop that `embed` and `model.recipe` take is a typical image's window."""
    shorter, longer = sorted(sides_of(settings.crops.size))
    seen, _ = settings.crops.image_scale.seen_size(survey.short_side, survey.short_side)
    return min(max(round(seen * longer / shorter), longer), _LONGEST_RESIZE)


def windows_in_an_image(settings: SegmentSettings, survey: Survey) -> float:
    """An epoch has only one window of each image, so large images need that many times as many epochs."""
    heights, widths = settings.crops.image_scale.seen_size(survey.heights, survey.widths)
    return max(float(np.mean(heights * widths) / np.prod(sides_of(settings.crops.size))), 1.0)
