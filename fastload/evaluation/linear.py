"""DINOv2's linear probe (Oquab et al., 2023, arXiv 2304.07193, appendix B.3).

Up to 52 classifiers on a frozen backbone are trained at once. The best on validation is reported.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.loader.image_set import ImageSet
from fastload.loader.order import RandomOrder
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import CenterCrop, Recipe, Supervised
from fastload.loader.requests import Request
from fastload.loader.views import sides_of
from fastload.models import outputs
from fastload.models.vit import ViT
from fastload.terminal import progress

# These learning rates are for a batch of 256.
RATES = (*(digit * 10.0**power for power in range(-5, -1) for digit in (1, 2, 5)), 0.1)
# Each input joins the CLS tokens of that many last blocks, with or without the mean of the patch tokens.
INPUTS = ((1, False), (1, True), (4, False), (4, True))
_OFFICIAL_STEPS, _OFFICIAL_BATCH, _FORWARD_IMAGES = 12_500, 1024, 64


def _inputs(model: nn.Module, images: Tensor) -> list[Tensor]:
    """One for each of INPUTS. Of any other model than our ViT, there is only its vector."""
    if not isinstance(model, ViT):
        return [outputs.vectors(model, images).float()]
    layers = model.last_layers(images, 4)
    mean_patch = layers[-1][:, 1 + model.settings.registers :].mean(1)
    inputs = []
    for blocks, has_mean_patch in INPUTS:
        tokens = [layer[:, 0] for layer in layers[-blocks:]]
        inputs.append(torch.cat([*tokens, mean_patch] if has_mean_patch else tokens, 1).float())
    return inputs


def _features(
    model: nn.Module, images: ImageSet, recipe: Recipe, batch_size: int, requests: Iterator[Request], classes: Tensor
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Labels come as positions in `classes`, and -1 for any other."""
    pipeline = Pipeline(
        images, recipe, batch_size=batch_size, device=classes.device, dtype=next(model.parameters()).dtype
    )
    with closing(pipeline.batches(requests)) as batches:
        for crops, labels in batches:
            parts = [_inputs(model, part) for part in crops.split(_FORWARD_IMAGES)]
            places = torch.searchsorted(classes, labels).clamp(max=len(classes) - 1)
            yield (
                [torch.cat(column) for column in zip(*parts, strict=True)],
                torch.where(classes[places] == labels, places, -1),
            )


@torch.no_grad()
def linear_probe(
    model: nn.Module, train: ImageSet, validation: ImageSet, view: CenterCrop, steps: int | None
) -> dict[str, Any]:
    """The official 12,500 steps of 1,024 images are ten passes over ImageNet. Smaller sets get ten passes too."""
    device, everything = next(model.parameters()).device, np.arange(len(train))
    labelled = everything[train.labels(everything) >= 0]
    classes = torch.from_numpy(np.unique(train.labels(labelled))).to(device)
    batch_size = min(_OFFICIAL_BATCH, max(len(labelled) // 50, 32), len(labelled))
    steps = steps or min(_OFFICIAL_STEPS, 10 * (len(labelled) // batch_size))
    order, starts = RandomOrder(len(labelled), 0), range(0, len(labelled) - batch_size + 1, batch_size)
    requests = (Request(e, labelled[order.samples(e, start, start + batch_size)]) for e in count() for start in starts)
    rates = torch.tensor(RATES, device=device)[:, None, None] * batch_size / 256

    # Each input's weights have the shape (rates, width + 1, classes), and their last row is the bias.
    generator, weights = torch.Generator().manual_seed(0), []
    for example in _inputs(model, torch.zeros(1, len(view.mean), *sides_of(view.size), device=device)):
        start = 0.01 * torch.randn(len(RATES), example.shape[1], len(classes), generator=generator)
        weights.append(F.pad(start, (0, 0, 0, 1)).to(device))
    momenta = [torch.zeros_like(weight) for weight in weights]
    recipe = Supervised(size=view.size, mean=view.mean, std=view.std, bands=view.bands)
    with progress(steps) as update:
        for step, (inputs, labels) in enumerate(
            _features(model, train, recipe, batch_size, islice(requests, steps), classes)
        ):
            targets = F.one_hot(labels, len(classes))
            for x, weight, momentum in zip(map(_with_one, inputs), weights, momenta, strict=True):
                momentum.mul_(0.9).add_(x.T @ ((x @ weight).softmax(-1) - targets) / len(x))
                weight -= rates * (1 + math.cos(math.pi * step / steps)) / 2 * momentum
            update(step + 1, f"linear probe: step {step + 1:,}/{steps:,}")

    everything = np.arange(len(validation))
    judged = everything[validation.labels(everything) >= 0]
    parts = (Request(0, judged[start : start + 256]) for start in range(0, len(judged), 256))
    correct = torch.zeros(len(weights), len(RATES), device=device)
    for inputs, labels in _features(model, validation, view, 256, parts, classes):
        correct += torch.stack(
            [((_with_one(x) @ w).argmax(-1) == labels).sum(1) for x, w in zip(inputs, weights, strict=True)]
        )
    best_input, best_rate = divmod(int(correct.argmax()), len(RATES))
    blocks, pooled = INPUTS[best_input]
    how = {"blocks": blocks, "mean_patch": pooled, "rate": RATES[best_rate], "steps": steps, "batch_size": batch_size}
    return {"linear_top1": float(correct.max()) / len(judged), "linear": how}


def _with_one(x: Tensor) -> Tensor:
    return F.pad(x, (0, 1), value=1.0)
