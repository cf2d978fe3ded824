"""Contrastive learning as a Method. Every crop that it computes also gives a gradient, since it has no teacher."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.loader.batch import Batch
from fastload.methods import backbones
from fastload.methods.contrastive.loss import info_nce
from fastload.methods.contrastive.network import Network, architecture_for
from fastload.methods.contrastive.settings import ContrastiveSettings
from fastload.runs.charts import Chart
from fastload.training.advanced_method import AdvancedMethod, RunContext, bind
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions, combined, merged, settings_from
from fastload.training.method import Group, MicroStep
from fastload.wording import option

# A preset's values give way to these if the user names another model. The ConvNet ends in a projection of its own.
_FOR_THE_CONVNET = {"head": {"layers": 0}}
_FOR_OTHER_MODELS = {"head": {"layers": 2}, "crops": {"shrink": 1.0}}


class Contrastive(AdvancedMethod):
    Settings = ContrastiveSettings
    settings: ContrastiveSettings
    after_step_changes_weights = False
    allows_cuda_graph = True
    measure_names = ("loss", "matched")
    measure_charts: ClassVar = {"matched": Chart("Crops whose nearest one is of the same image", from_zero=True)}

    def build(self) -> Network:
        return Network(self.settings, len(self.pixel_format.bands))

    def size_multiple(self) -> int:
        return architecture_for(self.settings).size_multiple()

    def prepare(self, batch: Batch, micro_step: MicroStep) -> Tensor:
        """(crops, images, bands, height, width)"""
        return batch.images[0]

    def weighted_loss(self, batch: Tensor, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
        settings, slots = self.settings, micro_step.slots
        vectors = self.model(batch.flatten(0, 1)).unflatten(0, batch.shape[:2]).transpose(0, 1)
        with torch.autocast(self.device.type, enabled=False):
            terms = info_nce(vectors, slots, settings.batch_size, settings.loss.temperature, self.sum_over_ranks)
        share_of_an_image = micro_step.share / len(slots)
        return terms.loss * share_of_an_image, torch.stack(terms).detach() * share_of_an_image

    def group(self, name: str, shape: torch.Size) -> Group:
        return Group(decays=backbones.decays(name, shape))

    def describe(self) -> str:
        return f"{architecture_for(self.settings)}, contrasting {self.settings.crops.count} crops of each image"

    def backbone(self) -> nn.Module:
        return self.model.backbone

    def choose_settings(self, options: ConfigOptions) -> ContrastiveSettings:
        own = combined(self.Settings, options.file, options.changes)
        _refuse_what_is_not_used(own)
        preset = options.preset or _default_preset(options)
        if own.get("model", preset["model"]) != preset["model"]:
            preset = merged(preset, _FOR_THE_CONVNET if own["model"] == "convnet" else _FOR_OTHER_MODELS)
        settings = options.with_resolved_crops(settings_from(self.Settings, preset, own))
        if settings.model != "convnet" and settings.convnet != self.Settings().convnet:
            raise UsageError(f"The `convnet` settings do not shape {settings.model}. Leave them out.")
        pixels = options.pixels(settings)
        model: Any = bind(self, RunContext(settings, data_pixels=pixels)).build()  # This refuses what cannot work.
        backbones.require_exportable(model.backbone, settings.model, settings.crops)
        return settings


def _refuse_what_is_not_used(own: Mapping[str, Any]) -> None:
    if "init" in own or "adapt" in own:
        raise UsageError(
            f"The contrastive method starts from scratch, so it takes neither {option('init')} nor {option('adapt')}. "
            f"To make one of its runs longer, pass {option('extend', True)}. To adapt a ViT with DINOv2's method on "
            f"small images, pass {option('config', 'small-vit')}."
        )
    if isinstance(own.get("model"), dict):
        raise UsageError(
            "The settings under `model` are DINOv2's, and this run's method is contrastive. For DINOv2 on small "
            f"images, pass {option('config', 'small-vit')}."
        )


def _default_preset(options: ConfigOptions) -> dict[str, Any]:
    name = "resnet50-contrastive" if options.use_gpus and not options.has_small_images else "small-images"
    options.tell(f"No preset was named, so using {name}.")
    values = config_files.read_config(name)
    return values | {"batch_size": options.fitting_batch(values["batch_size"])}
