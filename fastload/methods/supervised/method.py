"""The base of the methods whose model is a `Predictor`: its backbone, its rates and its average."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.augment.views import sides_of
from fastload.methods import backbones
from fastload.methods.supervised import backbone
from fastload.methods.supervised.settings import SupervisedSettings
from fastload.models import bands, lora
from fastload.models.architecture import VectorsAndGrid
from fastload.models.heads import Head, Predictor
from fastload.training.advanced_method import AdvancedMethod, RunContext, bind
from fastload.training.config.config_files import ConfigOptions, combined, given_crop_size, settings_from
from fastload.training.method import Group
from fastload.training.optim import schedule
from fastload.weights import reader
from fastload.weights.weights import Weights

_HIGHEST_MOMENTUM = 0.9998


class SupervisedMethod(AdvancedMethod):
    """A subclass writes `head_for`, `loss`, `default_preset` and `for_weights`."""

    settings: SupervisedSettings
    after_step_changes_weights = False
    allows_cuda_graph = True

    def head_for(self, features: VectorsAndGrid) -> Head:
        """`features` are the backbone's, of one blank image."""
        raise NotImplementedError

    def default_preset(self, options: ConfigOptions, own: Mapping[str, Any]) -> dict[str, Any]:
        """Serves where no preset was named. `own` has the user's values. It must lead to a `model` or an `init`."""
        raise NotImplementedError

    def for_weights(self, weights: Weights, adapt: str) -> dict[str, Any]:
        """The values for a run that starts from these weights. They replace a preset's, and give way to the user's."""
        raise NotImplementedError

    # ---- The model

    def join_run(self, run: RunContext) -> None:
        super().join_run(run)
        self.keeps_average = self.settings.average

    def build(self) -> Predictor:
        module = backbone.build(self.settings, self.pixel_format)
        model = Predictor(
            module, self.head_for(backbone.blank_features(module, self.settings, len(self.pixel_format.bands)))
        )
        if self.settings.init:
            weights = reader.read_once(self.settings.init)
            self.keeps_head = model.head_settings.takes_weights_of(weights.head)
            if self.keeps_head:
                model.head.load_state_dict(weights.tensors_of_head)
        return model

    def origin_tensors(self) -> dict[str, Tensor] | None:
        if not self.settings.init:
            return None
        weights = reader.read_once(self.settings.init)
        return weights.tensors | (weights.head_tensors if weights.head else {})

    def size_multiple(self) -> int:
        return backbone.architecture_for(self.settings).size_multiple()

    def backbone(self) -> nn.Module:
        return (self.averaged or self.model).backbone

    def evaluation_view(self) -> CenterCrop:
        return self.in_shape_of_crops(super().evaluation_view())

    def in_shape_of_crops(self, square: CenterCrop) -> CenterCrop:
        """`square` has the crops' longer side, with which eval.resize goes. A view's `resize` goes with its shorter."""
        shorter, longer = sorted(sides := sides_of(self.settings.crops.size))
        if shorter == longer:
            return square
        return square.model_copy(
            update={"size": sides, "resize": square.resize and round(square.resize * shorter / longer)}
        )

    def describe(self) -> str:
        settings = self.settings
        if not settings.init:
            return f"{backbone.architecture_for(settings)}, from scratch"
        what = {"full": "all weights learn", "lora": "adapted with LoRA", "head": "only its head learns"}
        return f"{settings.init} with {'its own' if self.keeps_head else 'a new'} head; {what[settings.adapt]}"

    # ---- Rates

    def setup(self) -> None:
        self._blocks_above = backbone.blocks_above(self.model.backbone)

    def group(self, name: str, shape: torch.Size) -> Group:
        decays = backbones.decays(name, shape)
        if not name.startswith("backbone."):
            return Group(decays=decays, rate="head_lr")
        inner = name.removeprefix("backbone.")
        is_first = inner.rpartition(".")[0] in self.model.backbone.settings.first_convolutions()
        multiplier = self.settings.optim.layerwise_decay ** self._blocks_above[inner]
        if is_first and self.settings.init and self.pixel_format.is_native:
            multiplier = 1.0  # It may have further bands to learn from nothing.
        return Group(
            lr_multiplier=multiplier, decays=decays, hidden=False if is_first or lora.is_low_rank(name) else None
        )

    def schedule(self, step: int) -> dict[str, float]:
        """A new head learns first, since the gradients that a poor one sends would distort good features."""
        optim, batch_size = self.settings.optim, self.settings.batch_size
        frozen = schedule.length_of(optim.freeze_backbone_steps, optim.freeze_backbone, self.lengths[0])
        of_head = optim if optim.head_lr is None else optim.model_copy(update={"peak_lr": optim.head_lr})
        cooldown = schedule.linear if optim.cooldown == "linear" else schedule.cosine
        later_lengths = tuple(length - frozen for length in self.lengths)
        return {
            "lr": schedule.learning_rate(step - frozen, later_lengths, batch_size, optim, cooldown)
            if step >= frozen
            else 0.0,
            "head_lr": schedule.learning_rate(step, self.lengths, batch_size, of_head, cooldown),
            # The average then reaches back over the last step^(2/3) steps, which suits a run of any length.
            "momentum": min(1 - (1 + step) ** (-2 / 3), _HIGHEST_MOMENTUM),
        }

    # ---- Settings

    def choose_settings(self, options: ConfigOptions) -> SupervisedSettings:
        own = combined(self.Settings, options.file, options.changes)
        preset = options.preset or self.default_preset(options, own)
        weights, suited = None, {}
        if init := own.get("init") or (None if own.get("model") else preset.get("init")):
            weights = reader.read_once(str(init)).as_trained()
            suited = {"model": None, **_view_of(weights, preset, own), "init": init}
            suited = combined(self.Settings, suited, self.for_weights(weights, own.get("adapt", "full")))
        elif own.get("model"):
            suited = {"init": None}
        if init or own.get("model", "convnet") != "convnet":  # A preset's ConvNet has then been replaced.
            preset = {key: value for key, value in preset.items() if key != "convnet"}
        settings: Any = settings_from(self.Settings, preset, suited, own)
        pixels = options.pixels(settings)
        if weights:
            weights.require_trainable_on(pixels, settings.crops.bands, init, options.data)
            options.advise_on_optimizer(settings, weights, str(init))
            if weights.pixels.adapts_to(pixels):
                seen = bands.describe_mix(pixels.only(settings.crops.bands), settings.data.rgb_bands)
                options.tell(f"{init} is for RGB. At first it sees {seen}.")
        settings = options.with_resolved_crops(settings)
        # Building refuses what cannot work. The classes change only the head's size.
        model: Any = bind(self, RunContext(settings, classes=("0", "1"), data_pixels=pixels)).build()
        backbones.require_exportable(model.backbone, settings.model or settings.init, settings.crops)
        return settings


def _view_of(weights: Weights, preset: Mapping[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The weights keep their normalisation and their share of the image. A preset's size wins over theirs."""
    of_preset = given_crop_size(dict(preset))
    size = weights.nearest_size(of_preset) if of_preset else weights.size
    values: dict[str, Any] = {"crops": {"size": size, **weights.normalisation}}
    if not of_preset:
        values["eval"] = {"resize": weights.eval_resize_at(weights.image_size)}
    return values
