"""Distillation as a Method. The student is `model`, and the teacher is `frozen`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.augment.views import sides_of
from fastload.loader.batch import Batch
from fastload.methods import backbones
from fastload.methods.distill import checking, losses, student
from fastload.methods.distill.settings import DistillSettings
from fastload.methods.distill.student import Student
from fastload.methods.distill.teacher import Teacher, suitable_size
from fastload.models import bands
from fastload.training.advanced_method import AdvancedMethod, RunContext, bind
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions, combined, merged, settings_from
from fastload.training.method import Group, MicroStep
from fastload.weights import reader
from fastload.weights.weights import Weights
from fastload.wording import option


class Distill(AdvancedMethod):
    Settings = DistillSettings
    settings: DistillSettings
    after_step_changes_weights = False
    allows_cuda_graph = True
    measure_names = ("vector", "map")

    def build(self) -> Student:
        backbone = student.build_backbone(self.settings, self.pixel_format)
        return Student(backbone, *checking.widths(backbone, self.build_frozen(), self.settings)).train()

    def build_frozen(self) -> Teacher:
        return Teacher(self.settings, self.pixel_format)

    def origin_tensors(self) -> dict[str, Tensor] | None:
        weights = student.pretrained_weights(self.settings.student)
        return None if weights is None else dict(weights.tensors)

    def size_multiple(self) -> int:
        return student.architecture_for(self.settings).size_multiple()

    def setup(self) -> None:
        settings = self.settings
        self._queue = losses.Queue(settings.loss.queue, self.model.teacher_width, settings.batch_size, self.device)

    def state(self) -> dict[str, Tensor]:
        return {"queue": self._queue.vectors}

    def prepare(self, batch: Batch, micro_step: MicroStep) -> Batch:
        """The step's number is noted here, since a CUDA graph replays the loss without calling it."""
        self._step = micro_step.step
        return replace(batch, fields={})

    def weighted_loss(self, batch: Batch, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
        settings = self.settings.loss
        vectors, features = self.model(batch.images)
        with torch.autocast(self.device.type, enabled=False):  # The teacher is in 16 bits, and the losses need fp32.
            with torch.no_grad():
                target_vectors, target_map = self.frozen(batch.images)
            ours, theirs = losses.unit(vectors), losses.unit(target_vectors)
            of_vectors = losses.between_images(ours, theirs, self._queue.vectors, settings.temperature)
            of_maps = torch.zeros_like(of_vectors)
            if features is not None:
                of_maps = losses.between_patches(features, target_map, settings.temperature)
        terms = torch.stack([settings.vector_weight * of_vectors, settings.map_weight * of_maps]) * micro_step.share
        return terms.sum(), torch.cat([terms.detach(), self._queue.offer(theirs, micro_step.slots)])

    def after_step(self, statistics: Tensor) -> None:
        self._queue.take(statistics[len(self.measure_names) :], self._step)

    def summarise(self, measures: dict[str, float]) -> dict[str, float]:
        return {"loss": sum(measures.values()), **measures}

    def group(self, name: str, shape: torch.Size) -> Group:
        """Both heads are output layers, and a backbone may have several layers that see the image."""
        first_layers = tuple(f"backbone.{layer}." for layer in self.model.backbone.settings.first_convolutions())
        is_inner = name.startswith("backbone.") and not name.startswith(first_layers)
        return Group(decays=backbones.decays(name, shape), hidden=None if is_inner else False)

    def describe(self) -> str:
        return f"{self.settings.student}, learning from {self.settings.teacher}"

    def backbone(self) -> nn.Module:
        return self.model.backbone

    def baselines(self) -> dict[str, tuple[nn.Module, CenterCrop]]:
        return {"teacher": self.frozen.as_baseline(self.evaluation_view())}

    @staticmethod
    def is_implied_by(changes: Mapping[str, Any]) -> bool:
        return "student" in changes or isinstance(changes.get("teacher"), str)  # DINOv2's `teacher` is a section.

    def choose_settings(self, options: ConfigOptions) -> DistillSettings:
        preset, own = options.preset, combined(self.Settings, options.file, options.changes)
        if "init" in own:
            raise UsageError(
                f"{option('init')} is for DINOv2. To distil into a pretrained student, name its weights as "
                f"{option('student')}."
            )
        if options.config is None:
            preset = _default_preset(options)
        settings = settings_from(self.Settings, preset, own)
        if not options.preset and (pretrained := student.pretrained_weights(settings.student)):
            preset = _at_students_size(preset, pretrained.as_trained(), options.saved)
            settings = settings_from(self.Settings, preset, own)
        settings = settings_from(self.Settings, preset, _suited_to_models(settings), own)
        pixels = options.pixels(settings)
        if pretrained := student.pretrained_weights(settings.student):
            pretrained.require_trainable_on(pixels, settings.crops.bands, settings.student, options.data)
            options.advise_on_optimizer(settings, pretrained, settings.student)
            options.mention_other_size(settings.crops.largest_size, pretrained, settings.student)
        settings = options.with_resolved_crops(settings)
        method = bind(self, RunContext(settings, data_pixels=pixels))
        model: Any = method.build()  # This refuses a teacher or a student that cannot be used.
        backbones.require_exportable(model.backbone, settings.student, settings.crops)
        if reader.read_once(settings.teacher).pixels.adapts_to(pixels):
            options.tell(f"The teacher sees {bands.describe_mix(method.pixel_format, settings.data.rgb_bands)}.")
        return settings


def _at_students_size(preset: dict[str, Any], weights: Weights, saved: dict[str, Any] | None) -> dict[str, Any]:
    """At another size a student would start worse than it is, and a run could gain on that start and still lose.

    A run keeps the size that it began with.
    """
    own = weights.image_size, weights.resize and weights.eval_resize_at(weights.image_size)
    size, resize = (saved["crops"]["size"], saved["eval"]["resize"]) if saved else own
    values = merged(preset, {"crops": {"size": size}, "eval": {"resize": resize}})
    if preset.get("teacher_size", 0) < max(sides_of(size)):
        values.pop("teacher_size", None)
    return values


def _suited_to_models(settings: DistillSettings) -> dict[str, Any]:
    """A preset's values give way to these, and these to the user's own."""
    teacher = reader.read_once(settings.teacher)
    values: dict[str, Any] = {
        "teacher_size": suitable_size(teacher, settings.teacher_size or settings.crops.largest_size)
    }
    if weights := student.pretrained_weights(settings.student):
        values |= {"crops": weights.normalisation, "optim": {"name": "adamw"}}
    return values


def _default_preset(options: ConfigOptions) -> dict[str, Any]:
    if options.has_small_images:
        options.tell(f"No {option('config')} was given, so using the preset distill-small, for these small images.")
        values = config_files.read_config("distill-small")
    else:
        options.tell(f"No {option('config')} was given, so using the defaults for distilling.")
        values = {"batch_size": DistillSettings().batch_size if options.use_gpus else 32}
    return values | {"batch_size": options.fitting_batch(values["batch_size"])}
