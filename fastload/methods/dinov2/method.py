"""DINOv2 as a Method. The student is `model`, and the teacher is `averaged`."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.resolving import resolve_recipe
from fastload.methods.dinov2 import continuing, cost, masking, network, schedule
from fastload.methods.dinov2.masking import Masks
from fastload.methods.dinov2.network import Network
from fastload.methods.dinov2.objective import MEASURES, TERMS, Crops, Objective, flat_views
from fastload.methods.dinov2.resolve_config import resolve_config
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.models import lora
from fastload.randomness import derive_key
from fastload.runs.charts import Chart
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions
from fastload.training.config.settings import Execution
from fastload.training.method import Cost, Group, MicroStep
from fastload.wording import option


class Dinov2(AdvancedMethod):
    Settings = Dinov2Settings
    settings: Dinov2Settings
    keeps_average = True
    average_has_own_buffers = True
    uses_autocast = False
    after_step_changes_weights = False
    allows_cuda_graph = True
    measure_names = MEASURES
    measure_charts: ClassVar = {
        "teacher_entropy": Chart("Teacher entropy, nats"),
        "prototypes_used": Chart("Prototypes in use, per micro-batch", from_zero=True),
    }

    def build(self) -> Network:
        settings = self.settings
        backbone: Any = settings.encoder.build(settings.init, self.pixel_format, settings)
        ibot_head = settings.ibot_head if settings.separate_ibot_head else None
        if settings.adapt == "lora":
            lora.apply(backbone, settings.lora_rank)
            # Frozen filters would never see the bands that RGB weights lack.
            backbone.patch_embed.requires_grad_(bool(settings.crops.bands))
        return Network(settings.encoder, backbone, settings.head, ibot_head)

    def initial_value(self, name: str, shape: torch.Size) -> Tensor:
        # Each given tensor is handed over once, so that the memory of --init is free when the run starts.
        given = self._given_tensors.pop(lora.plain_name(name), None)
        if given is not None:
            return given
        return network.initial_value(name, shape, self.settings.encoder, self.settings.seed)

    @cached_property
    def _given_tensors(self) -> dict[str, Tensor]:
        return continuing.initial_tensors(self.settings, self.build(), self.pixel_format) if self.settings.init else {}

    def origin_tensors(self) -> dict[str, Tensor] | None:
        if not self.settings.init:
            return None
        weights = continuing.weights_of(self.settings)
        return {**weights.tensors, **weights.head_tensors}

    def setup(self) -> None:
        prototypes = self.settings.head.prototypes, self.settings.patch_head.prototypes
        self.objective = Objective(self.settings.loss, prototypes, self.device, self.sum_over_ranks)
        for side in (self.model, self.averaged):
            side.encoder.setup(side.backbone, self.execution)

    def state(self) -> dict[str, Tensor]:
        return dict(zip(("centre.cls", "centre.patches"), self.objective.centres, strict=True))

    def stacks(self, model: Any) -> list[list[nn.Module]]:
        return [model.encoder.blocks(model.backbone), *([head] for head in model.heads)]

    def size_multiple(self) -> int:
        return self.settings.encoder.patch_size

    def prepare(self, batch: Any, micro_step: MicroStep) -> Crops:
        """A compiled step has fixed shapes, and micro-batches may differ by an image, so there it pads them.

        Blank images would count in batch norm's statistics, so a backbone with that is compiled for both lengths.
        """
        settings, (step, slots, longest, _) = self.settings, micro_step
        encoder, backbone = self.model.encoder, self.model.backbone
        padding = longest - len(slots) if self.execution.compiled and not encoder.has_batch_norm else 0
        global_crops, local_crops = (_padded(views, padding) for views in batch.images)
        crops = flat_views(global_crops, local_crops)
        masks = self._masks(global_crops, micro_step, padding) if encoder.has_tokens else Masks.empty(self.device)
        is_real = np.arange(len(slots) + padding) < len(slots)
        seed = derive_key(settings.seed, "drop path", step, slots.start)
        kept = encoder.draw_drop_path(backbone, crops, seed, is_real)
        temperature = torch.full((), self.schedule(step)["teacher_temperature"], device=self.device)
        # All ranks and micro-batches of a step draw the same scales.
        scales = encoder.draw_position_scales(backbone, crops, derive_key(settings.seed, "position scales", step))
        return Crops(global_crops, local_crops, masks, temperature, kept, padding, scales)

    def _masks(self, global_crops: Tensor, micro_step: MicroStep, padding: int) -> Masks:
        settings, (step, slots, longest, _) = self.settings, micro_step
        rows, columns = (side // self.model.encoder.patch_size for side in global_crops.shape[-2:])
        cells = masking.draw_masks(settings.masks, (rows, columns), settings.seed, step, settings.batch_size, slots)
        capacity = masking.capacity(settings.masks, (rows, columns), settings.batch_size, longest)
        return Masks.pack(_padded(cells, padding), capacity, self.device)

    def weighted_loss(self, batch: Crops, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
        return self.objective.loss(self.model, self.averaged, batch, micro_step.share)

    def group(self, name: str, shape: torch.Size) -> Group:
        return network.group_of(name, shape, self.settings.encoder, self.settings.optim)

    def schedule(self, step: int) -> dict[str, float]:
        settings = self.settings
        return schedule.values_at(step, self.lengths, settings.batch_size, settings.optim, settings.teacher)

    def after_step(self, statistics: Tensor) -> None:
        self.objective.move_centres(statistics)

    def describe(self) -> str:
        encoder, init = self.settings.encoder, self.settings.init
        origin = f" from {init}" if init else ""
        without = "" if encoder.has_tokens else ", and no patch loss since it has no tokens to mask"
        return f"{encoder}{origin}, with heads{without}"

    def summarise(self, measures: dict[str, float]) -> dict[str, float]:
        prototypes_used = math.exp(measures.pop("batch_entropy"))
        loss = sum(measures[term] for term in TERMS)
        if not self.settings.encoder.has_tokens:
            del measures["ibot"]
        return {"loss": loss, **measures, "prototypes_used": prototypes_used}

    def warnings(self, line: Mapping[str, Any]) -> dict[str, str]:
        """Looks for the two ways in which training collapses (Caron et al., 2021, arXiv 2104.14294, section 5.3)."""
        if line["step"] < 0.2 * self.total_steps:  # A new teacher is close to uniform.
            return {}
        settings = self.settings
        balancing = ", or set loss.centering=sinkhorn_knopp" if settings.loss.centering == "centering" else ""
        if line["teacher_entropy"] > 0.98 * math.log(settings.head.prototypes):
            fix = f"Lower teacher.temperature or, in a short run, teacher.momentum{balancing}."
            return {"uniform": f"The teacher's output is uniform, so the student has nothing to learn. {fix}"}
        if line["prototypes_used"] < 2 and settings.batch_size / line["world_size"] >= 8:
            fix = f"Raise teacher.temperature or lower the learning rate{balancing}."
            return {"one prototype": f"The teacher gives all images the same prototype. {fix}"}
        return {}

    def backbone(self) -> nn.Module:
        return self.averaged.backbone

    @staticmethod
    def is_implied_by(changes: Mapping[str, Any]) -> bool:
        return "init" in changes or "adapt" in changes

    def choose_settings(self, options: ConfigOptions) -> Dinov2Settings:
        return resolve_config(options)

    def cost(self, recipe: Recipe, execution: Execution) -> Cost:
        return cost.estimate(self.settings.changed({"crops": recipe}), execution)

    def regions(self) -> list[tuple[object, str]]:
        found: list[tuple[object, str]] = [(self.objective, name) for name in self.objective.REGIONS]
        for side in (self.model, self.averaged):
            modules = (*side.encoder.blocks(side.backbone), *side.heads)
            found += [*side.encoder.regions(side.backbone), *((module, "forward") for module in modules)]
        return found

    def stand_in(self) -> Dinov2Settings:
        """The run's own weights would prove little, since at first their branches count for almost nothing."""
        changes = {
            "init": None,
            **self.settings.encoder.stand_in(),
            "loss.koleo_weight": 1e-6,  # Its gradient jumps where rounding changes a nearest neighbour.
            "optim.freeze_backbone": 0.0,
            "optim.freeze_last_layer_steps": 0,
            "optim.backbone_lr_multiplier": 1.0,
            "teacher.temperature": (0.07, 0.1),  # It moves, so that a CUDA graph that froze it would show.
        }
        return self.settings.changed(changes)

    def smaller_models(self) -> Iterator[tuple[str, Dinov2Settings]]:
        if isinstance(self.settings.model, str):  # A preset would not replace a model of timm.
            return
        crops = {f"crops.{name}": getattr(self.settings.crops, name) for name in ("mean", "std", "bands")}
        for preset in ("vitl14", "vitb14", "vits14", "tiny"):
            smaller = Dinov2Settings(**config_files.read_config(preset)).changed(crops)
            yield (
                option("config", preset),
                smaller.changed({"crops": resolve_recipe(smaller.crops, self.pixel_format, ())}),
            )


def _padded(views: Tensor, images: int) -> Tensor:
    """(views, batch, ...) with that many images of zeros at the end of each view."""
    return F.pad(views, (0, 0) * (views.ndim - 2) + (0, images)) if images else views
