"""From rendered crops to a Batch: a user's own operations, mixing, labels and further fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastload.errors import UsageError
from fastload.loader.augment import custom_operations, mixup
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.batch import Batch
from fastload.loader.io.image_set import ImageSet, values
from fastload.loader.outputs.base import Output
from fastload.loader.outputs.masks import MaskOutput
from fastload.loader.pipeline.requests import Needed, Ready, Request
from fastload.transfer import upload

_MOST_MIXED_CLASSES = 1_000_000


class Collator:
    def __init__(
        self, images: ImageSet, recipe: Recipe, outputs: Sequence[Output], planner: Planner, seed: int
    ) -> None:
        self._images, self._outputs, self._planner, self._seed = images, outputs, planner, seed
        self._views, self._mixing = recipe.views(), recipe.mixing
        self._unwraps = recipe.gives_one_tensor
        self._has_own_operations = any(view.own for view in self._views)
        if self._mixing:
            self._require_mixable(self._mixing.mixup > 0)

    def needed_for(self, request: Request) -> Needed:
        return request.in_whole_pairs(len(self._images)) if self._mixing else request.alone()

    def batch(self, ready: Ready, rendered: list[list[Tensor]], device: torch.device) -> Batch:
        """`rendered` has, for each output, a tensor for each view."""
        (epoch, indices, sample_keys, own, _), located = ready
        if self._has_own_operations:
            keys = np.split(self._planner.keys(epoch, sample_keys), np.cumsum([view.count for view in self._views]), 1)
            parts = zip(self._views, rendered[0], keys, strict=False)
            rendered[0] = [custom_operations.apply(view.own, crops, its_keys) for view, crops, its_keys in parts]
        labels = upload(torch.from_numpy(self._images.labels_in(located)), device)
        if self._mixing:
            mix = mixup.draw(self._mixing, self._seed, epoch, sample_keys, self._outputs[0].groups[0])
            for crops in (crops for of_output in rendered for crops in of_output):
                mixup.mix_crops(crops, mix)
            if self._images.is_multi_label:
                is_unknown = mixup.mix_labels((labels < 0).float(), 0, mix) > 0
                labels = mixup.mix_labels(labels, 0, mix).masked_fill(is_unknown, -1)
            elif self._images.class_count or self._images.has_other_labels:
                labels = mixup.mix_labels(labels, self._images.class_count, mix)
        images, *others = (self._packed(of_output, own) for of_output in rendered)
        by_field = {output.column.field: crops for output, crops in zip(self._outputs[1:], others, strict=True)}
        fields = {
            name: by_field[name] if name in by_field else _on_device(values(column, located[own]), device)
            for name, column in self._images.fields.items()
        }
        return Batch(images, labels[own], torch.from_numpy(indices[own]), fields)

    def _packed(self, groups: list[Tensor], own: slice) -> Any:
        if self._mixing:
            groups = [crops[:, own].contiguous() for crops in groups]
        return groups[0][0] if self._unwraps else tuple(groups)

    def _require_mixable(self, blends: bool) -> None:
        if blends and (masks := [output.column.field for output in self._outputs if isinstance(output, MaskOutput)]):
            raise UsageError(f"mixup blends two images, which the mask {masks[0]!r} cannot follow. Use cutmix alone.")
        if self._images.class_count > _MOST_MIXED_CLASSES:
            raise UsageError(
                f"Mixed labels have a column for each class, up to {_MOST_MIXED_CLASSES:,}, and the labels of "
                f"{self._images.data} reach {self._images.class_count - 1:,}. Number the classes from 0."
            )


def _on_device(stacked: NDArray[Any] | list[Any], device: torch.device) -> Any:
    return stacked if isinstance(stacked, list) else upload(torch.from_numpy(stacked), device)
