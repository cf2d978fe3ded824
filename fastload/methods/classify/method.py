"""Classifying as a Method."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.loader.augment.recipes import CenterCrop, Recipe, Supervised
from fastload.loader.augment.resolving import resolve_recipe
from fastload.loader.batch import Batch
from fastload.loader.io.image_set import ImageSet
from fastload.methods.classify import defaults, losses
from fastload.methods.classify.settings import ClassifySettings
from fastload.methods.supervised import backbone
from fastload.methods.supervised.method import SupervisedMethod
from fastload.models.architecture import VectorsAndGrid
from fastload.models.heads import ClassHead, Predictor
from fastload.runs.charts import Chart
from fastload.training.advanced_method import LabelCounts
from fastload.training.config.config_files import ConfigOptions, combined, has_key
from fastload.training.method import MicroStep
from fastload.weights.weights import Weights
from fastload.wording import option

_CALIBRATION_IMAGES = 128
_OF_THE_VIEW = ("size", "mean", "std", "bands")  # Of the `crops` settings, only these reach the evaluation view.
_OF_THE_BACKBONE = ("head_lr", "freeze_backbone", "freeze_backbone_steps", "layerwise_decay")


class Classify(SupervisedMethod):
    Settings = ClassifySettings
    settings: ClassifySettings
    needs_labels = True
    measure_charts: ClassVar = {"accuracy": Chart("Accuracy on the training crops", in_percent=True)}

    @property
    def _counts(self) -> LabelCounts:
        """Before there is a run, the classes count as equally common."""
        classes = len(self.classes)
        return self.run_context.label_counts or LabelCounts([1.0] * classes, [classes] * classes)

    # ---- The model

    def head_for(self, features: VectorsAndGrid) -> ClassHead:
        width = features[0].shape[1]
        return ClassHead(classes=tuple(self.classes), width=width, is_multi_label=self._counts.is_multi_label)

    @torch.no_grad()
    def build(self) -> Predictor:
        """A new head starts by giving every image the answer that the classes' frequencies alone suggest."""
        model = super().build()
        if not self.keeps_head:
            linear: Any = model.head.linear
            if self.settings.init:
                linear.weight.zero_()
                self.calibration_images = _CALIBRATION_IMAGES
            linear.bias.copy_(self._first_logits())
        return model

    def _first_logits(self) -> Tensor:
        having, known = torch.tensor(self._counts.having), torch.tensor(self._counts.known)
        if self._counts.is_multi_label:
            return ((having + 0.5) / (known + 1)).logit()
        rest = (1 - self.settings.loss.balance) * having.clamp(min=1).log()
        return rest - rest.mean()

    def calibrate(self, vectors: Tensor) -> None:
        for model in filter(None, (self.model, self.averaged)):
            model.head.standardise_for(vectors)

    def frozen_width(self) -> int | None:
        if self.settings.adapt != "head":
            return None
        module = backbone.build(self.settings, self.pixel_format)
        return backbone.blank_features(module, self.settings, len(self.pixel_format.bands))[0].shape[1]

    def stacks(self, model: nn.Module) -> list[list[nn.Module]]:
        """No step calls a frozen backbone."""
        return [] if self.settings.adapt == "head" else super().stacks(model)

    # ---- A step

    def recipe(self) -> Recipe:
        crops = self.settings.crops
        if self.settings.adapt != "head":
            return crops
        square: dict[str, Any] = {key: getattr(crops, key) for key in _OF_THE_VIEW} | {"size": crops.largest_size}
        return self.in_shape_of_crops(CenterCrop(resize=self.settings.eval.resize, **square))

    def setup(self) -> None:
        super().setup()
        having = torch.tensor(self._counts.having, device=self.device)
        self._log_priors = (self.settings.loss.balance * having.clamp(min=1).log()).log_softmax(0)

    def prepare(self, batch: Batch, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
        return batch.images, batch.labels

    def loss(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        images, labels = batch
        if self._counts.is_multi_label:
            loss, accuracy = losses.several_classes(self.model(images), labels)
        else:
            loss, accuracy = losses.one_class(
                self.model(images), labels, self._log_priors, self.settings.loss.smoothing
            )
        return loss, {"accuracy": accuracy}

    # ---- Settings

    @staticmethod
    def is_implied_by(changes: Mapping[str, Any]) -> bool:
        return changes.get("adapt") == "head"

    def default_preset(self, options: ConfigOptions, own: Mapping[str, Any]) -> dict[str, Any]:
        return defaults.preset_for(options, own, _is_multi_label(options))

    def for_weights(self, weights: Weights, adapt: str) -> dict[str, Any]:
        return defaults.for_weights(weights, adapt)

    def choose_settings(self, options: ConfigOptions) -> ClassifySettings:
        settings = super().choose_settings(options)
        assert isinstance(settings, ClassifySettings)
        if _is_multi_label(options) and (settings.crops.mixing or settings.loss != ClassifySettings().loss):
            raise UsageError(
                f"An image of {options.data} may have several classes, and mixup, CutMix and the `loss` settings are "
                "for one. Leave them out."
            )
        return _for_a_frozen_backbone(settings, options) if settings.adapt == "head" else settings


def _is_multi_label(options: ConfigOptions) -> bool:
    data = options.data
    return data is not None and not data.parts_without_checksums and ImageSet(data).is_multi_label


def _for_a_frozen_backbone(settings: ClassifySettings, options: ConfigOptions) -> ClassifySettings:
    """Drops a preset's augmentation, and refuses the user's. The plain values of a run's config.yaml pass."""
    view = {key: getattr(settings.crops, key) for key in _OF_THE_VIEW}
    crops = resolve_recipe(Supervised(**view), options.pixels(settings), view)
    optim = ClassifySettings().optim
    plain = settings.changed(
        {"crops": crops, "size_schedule": (), **{f"optim.{key}": getattr(optim, key) for key in _OF_THE_BACKBONE}}
    )
    own, asked = combined(ClassifySettings, options.file, options.changes), settings.flat()
    for key, value in plain.flat().items():
        if value != asked[key] and has_key(own, key):
            raise UsageError(
                f"With {option('adapt', 'head')}, the backbone sees each image once, as in evaluation, so {key} has no "
                f"effect. Leave it out, or pass {option('adapt', 'full')}."
            )
    return plain
