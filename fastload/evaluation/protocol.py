"""`fastload eval`: the official protocols on one device."""

from typing import Any

import torch

from fastload.data.finding import open_for_evaluation
from fastload.errors import FastloadError
from fastload.evaluation.features import extract, tuned_for_inference
from fastload.evaluation.knn import effective_rank, knn_accuracy
from fastload.evaluation.linear import linear_probe
from fastload.hardware.torch_build import usable_gpus
from fastload.loader.image_set import ImageSet
from fastload.runs import models
from fastload.runs.backbones import AnyWeights, view_of
from fastload.storage.cache import Cache
from fastload.storage.urls import Location
from fastload.terminal import progress, warn


def evaluate(
    name: str,
    data: Location,
    cache: Cache,
    *,
    linear: bool,
    linear_steps: int | None,
    bank: int | None,
    heads: int | None = None,
) -> dict[str, Any]:
    voters, queries = open_for_evaluation(data, cache)
    train, validation = ImageSet(voters), ImageSet(queries.numbered_after(voters.classes))
    for images in (train, validation):
        if not images.has_class_labels():
            raise FastloadError(
                f"{images.data} has no class labels. Convert class folders, or pass --labels to convert."
            )
    weights = models.read_weights(models.locate(name), heads=heads)
    for images in (train, validation):
        images.pixels.require_fit_for(weights.pixels, name, images.data)
    gpus, gpu_problem = usable_gpus()
    if gpu_problem:
        warn(*f"running on the CPU. {gpu_problem}".splitlines())
    device = torch.device("cuda" if gpus else "cpu")
    precision_before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    try:
        return _measure(weights, train, validation, device, bank, linear or bool(linear_steps), linear_steps)
    finally:
        torch.set_float32_matmul_precision(precision_before)


def _measure(
    weights: AnyWeights,
    train: ImageSet,
    validation: ImageSet,
    device: torch.device,
    bank: int | None,
    linear: bool,
    linear_steps: int | None,
) -> dict[str, Any]:
    model = tuned_for_inference(weights.build(device))
    view = view_of(weights)
    with progress(100, passing=True) as show:

        def watch(share: float, text: str) -> None:
            show(round(100 * share), text)

        voters, queries = extract(model, train, view, bank, watch=watch), extract(model, validation, view, watch=watch)
        accuracies = knn_accuracy(voters, queries, (10, 20, 100, 200), watch)
    results = {
        "knn_top1": accuracies[20][0],
        "knn_top5": accuracies[20][1],
        "knn": {str(k): {"top1": top1, "top5": top5} for k, (top1, top5) in accuracies.items()},
        "effective_rank": effective_rank(queries.vectors),
        "bank": int((voters.labels >= 0).sum()),
        "queries": int((queries.labels >= 0).sum()),
        "image_size": view.size,
    }
    return results | (linear_probe(model, train, validation, view, linear_steps) if linear else {})
