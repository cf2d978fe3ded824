"""DINOv2's linear probe (Oquab et al., 2023, arXiv 2304.07193, appendix B.3).

Up to 52 classifiers on a frozen backbone are trained at once. The best on validation is reported.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.evaluation.devices import device_of, spread
from fastload.evaluation.features import Chosen, batches_for, blank_image
from fastload.loader.augment.recipes import CenterCrop, Recipe, Supervised
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order.shuffle import RandomOrder
from fastload.loader.pipeline.requests import Request
from fastload.models import outputs
from fastload.models.registry import architecture_of
from fastload.terminal import progress

# These learning rates are for a batch of 256.
RATES = (*(digit * 10.0**power for power in range(-5, -1) for digit in (1, 2, 5)), 0.1)
# Each input joins the CLS tokens of that many last blocks, with or without the mean of the patch tokens.
INPUTS = ((1, False), (1, True), (4, False), (4, True))
_OFFICIAL_STEPS, _OFFICIAL_BATCH, _FORWARD_IMAGES, _JUDGED_AT_ONCE = 12_500, 1024, 64, 256


def _inputs(model: nn.Module, images: Tensor) -> list[Tensor]:
    """Makes the classifiers' inputs, one for each of INPUTS. A model without `last_blocks` gives only its vector."""
    if not (last := architecture_of(model).last_blocks(model, images, 4)):
        return [outputs.vectors(model, images).float()]
    mean_patch = last[-1][1].flatten(1, 2).mean(1)
    inputs = []
    for blocks, has_mean_patch in INPUTS:
        tokens = [vectors for vectors, _ in last[-blocks:]]
        inputs.append(torch.cat([*tokens, mean_patch] if has_mean_patch else tokens, 1).float())
    return inputs


def _features(
    models: Sequence[nn.Module],
    images: ImageSet,
    recipe: Recipe,
    request: Callable[[int], Request],
    jobs: range,
    classes: Tensor,
) -> Generator[tuple[list[Tensor], Tensor], None, None]:
    """A batch for each job, on the device of `classes`. Labels come as positions in `classes`, and -1 for any other."""
    size = len(request(jobs[0]).indices)

    def work(place: int, own_jobs: range) -> Generator[tuple[list[Tensor], Tensor], None, None]:
        with closing(batches_for(models[place], images, recipe, size, map(request, own_jobs))) as batches:
            for batch in batches:
                parts = [_inputs(models[place], part) for part in batch.images.split(_FORWARD_IMAGES)]
                labels = batch.labels.to(classes.device)
                places = torch.searchsorted(classes, labels).clamp(max=len(classes) - 1)
                yield (
                    [torch.cat(column).to(classes.device) for column in zip(*parts, strict=True)],
                    torch.where(classes[places] == labels, places, -1),
                )

    return spread(work, jobs, list(map(device_of, models)))


@torch.no_grad()
def linear_probe(
    models: Sequence[nn.Module], train: Chosen, validation: Chosen, view: CenterCrop, steps: int | None
) -> tuple[NDArray[np.bool_], dict[str, Any]]:
    """Which queries the best classifier gets right, and how it was trained. All the images must have labels.

    The official 12,500 steps of 1,024 images are ten passes over ImageNet. Smaller sets get ten passes too.
    """
    device, count = device_of(models[0]), len(train.indices)
    classes = torch.from_numpy(np.unique(train.images.labels(train.indices))).to(device)
    batch_size, order = min(_OFFICIAL_BATCH, max(count // 50, 32), count), RandomOrder(count, 0)
    steps = steps or min(_OFFICIAL_STEPS, 10 * (count // batch_size))
    rates = torch.tensor(RATES, device=device)[:, None, None] * batch_size / 256

    def training_batch(step: int) -> Request:
        epoch, number = divmod(step, count // batch_size)
        return Request(epoch, train.indices[order.samples(epoch, number * batch_size, (number + 1) * batch_size)])

    def validation_batch(start: int) -> Request:
        return Request(0, validation.indices[start : start + _JUDGED_AT_ONCE])

    # Each input's weights have the shape (rates, width + 1, classes), and their last row is the bias.
    generator, weights = torch.Generator().manual_seed(0), []
    for example in _inputs(models[0], blank_image(models[0], view)):
        start = 0.01 * torch.randn(len(RATES), example.shape[1], len(classes), generator=generator)
        weights.append(F.pad(start, (0, 0, 0, 1)).to(device))
    momenta = [torch.zeros_like(weight) for weight in weights]
    recipe = Supervised(size=view.size, mean=view.mean, std=view.std, bands=view.bands)
    batches = _features(models, train.images, recipe, training_batch, range(steps), classes)
    with progress(steps) as update, closing(batches):
        for step, (inputs, labels) in enumerate(batches):
            targets = F.one_hot(labels, len(classes))
            for x, weight, momentum in zip(map(_with_one, inputs), weights, momenta, strict=True):
                momentum.mul_(0.9).add_(x.T @ ((x @ weight).softmax(-1) - targets) / len(x))
                weight -= rates * (1 + math.cos(math.pi * step / steps)) / 2 * momentum
            update(step + 1, f"linear probe: step {step + 1:,}/{steps:,}")

    starts, parts = range(0, len(validation.indices), _JUDGED_AT_ONCE), []
    for inputs, labels in _features(models, validation.images, view, validation_batch, starts, classes):
        parts.append(torch.cat([(_with_one(x) @ w).argmax(-1) == labels for x, w in zip(inputs, weights, strict=True)]))
    answers = torch.cat(parts, 1).cpu().numpy()  # The shape is (inputs × rates, queries).
    best = int(answers.sum(1).argmax())
    (blocks, pooled), rate = INPUTS[best // len(RATES)], RATES[best % len(RATES)]
    return answers[best], {
        "blocks": blocks,
        "mean_patch": pooled,
        "rate": rate,
        "steps": steps,
        "batch_size": batch_size,
    }


def _with_one(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)
