"""Segmenting as a Method."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastload.beton.mask_format import MASK_FIELD, MaskFormat
from fastload.errors import UsageError
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.views import sides_of
from fastload.loader.batch import Batch
from fastload.methods.segment import defaults, losses
from fastload.methods.segment.defaults import Survey
from fastload.methods.segment.settings import SegmentSettings
from fastload.methods.supervised.method import SupervisedMethod
from fastload.models.architecture import VectorsAndGrid
from fastload.models.heads import PixelHead, Predictor
from fastload.runs.charts import Chart
from fastload.training.config.config_files import ConfigOptions, has_key, merged
from fastload.training.method import Group, MicroStep
from fastload.weights.weights import Weights

_OUTER_LAYERS = ("head.stem.", "head.token_logits.", "head.pixel_logits.")
_LENGTHS = {"epochs", "steps", "minutes"}


class Segment(SupervisedMethod):
    Settings = SegmentSettings
    settings: SegmentSettings
    needs_masks = True
    measure_charts: ClassVar = {"cross_entropy": Chart("Cross-entropy of a pixel"), "dice_loss": Chart("Dice loss")}

    @property
    def _mask_format(self) -> MaskFormat | None:
        """It is not known before there is a run."""
        counts = self.run_context.label_counts
        return counts.mask_format if counts else None

    # ---- The model

    def head_for(self, features: VectorsAndGrid) -> PixelHead:
        settings, grid, masks = self.settings, features[1], self._mask_format
        if grid is None:
            raise UsageError(
                f"{settings.model or settings.init} gives no grid of tokens, so it cannot say where things are. Choose "
                "another model."
            )
        return PixelHead(
            classes=tuple(self.classes),
            width=grid.shape[-1],
            bands=len(self.pixel_format.bands),
            decoder_widths=settings.decoder.widths,
            window=sides_of(settings.crops.size),
            scale=settings.crops.image_scale,
            colours=masks.colours if masks else (),
        )

    @torch.no_grad()
    def build(self) -> Predictor:
        """A new decoder starts by giving every pixel the classes' frequencies."""
        model = super().build()
        if not self.keeps_head and (counts := self.run_context.label_counts):
            log_pixels = torch.tensor(counts.having).clamp(min=1).log()
            model.head.get_parameter("pixel_logits.bias").copy_(log_pixels - log_pixels.mean())
        return model

    def group(self, name: str, shape: torch.Size) -> Group:
        group = super().group(name, shape)
        return group._replace(hidden=False) if name.startswith(_OUTER_LAYERS) else group

    def describe(self) -> str:
        height, width = sides_of(self.settings.crops.size)
        return f"{super().describe()}; windows of {width}×{height} px on images {self.settings.crops.image_scale}"

    # ---- A step

    def recipe(self) -> Recipe:
        masks = self._mask_format
        return self.settings.crops.model_copy(update={"mask_fill": masks.ignored} if masks else {})

    def prepare(self, batch: Batch, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
        return batch.images, batch.fields[MASK_FIELD]

    def loss(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        images, masks = batch
        return losses.for_pixels(self.model(images), masks, self.settings.loss.dice)

    # ---- Settings

    def default_preset(self, options: ConfigOptions, own: Mapping[str, Any]) -> dict[str, Any]:
        assert options.data is not None
        return defaults.preset_for(options, own, Survey.of(options.data))

    def for_weights(self, weights: Weights, adapt: str) -> dict[str, Any]:
        return defaults.for_weights(weights, adapt)

    def choose_settings(self, options: ConfigOptions) -> SegmentSettings:
        settings = super().choose_settings(options)
        assert isinstance(settings, SegmentSettings) and options.data is not None
        survey, own = Survey.of(options.data), merged(options.file, options.changes)
        settings = defaults.with_scale(settings, options, survey)
        if not has_key(own, "eval.resize"):
            settings = settings.changed({"eval.resize": defaults.resize_for_view(settings, survey)})
        if options.preset or survey.are_small or not _LENGTHS.isdisjoint(own):
            return settings
        epochs = round(settings.epochs * defaults.windows_in_an_image(settings, survey))
        return settings.changed({"epochs": float(epochs)})
