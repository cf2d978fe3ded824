"""Features of a data set in the evaluation view, each rank taking its own part."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.loader.image_set import ImageSet
from fastload.loader.order import RandomOrder
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import CenterCrop
from fastload.loader.requests import Request
from fastload.loader.views import sides_of
from fastload.models import outputs, pieces
from fastload.models.vit import ViT

# A CPU gains nothing from larger batches, and a request to stop has to wait for the current batch.
_TOKENS_PER_BATCH = {"cuda": 16_384, "cpu": 2048}

# A watcher gets the share that is done and a text that describes it. Every rank calls it equally often, so it may
# communicate with the other ranks.
Watcher = Callable[[float, str], None]


class Features(NamedTuple):
    vectors: Tensor  # The shape is (images, width). Rows have unit length and the model's precision.
    labels: Tensor  # They stay on the CPU, so that selecting by label never waits for the device.


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def tuned_for_inference(model: nn.Module) -> nn.Module:
    """Changes the model itself, which can then no longer learn."""
    if isinstance(model, ViT) and model.cls_token.is_cpu:
        pieces.apply_for_inference(model)
    return model


@torch.no_grad()
def extract(
    model: nn.Module,
    images: ImageSet,
    view: CenterCrop,
    most: int | None = None,
    decoder: str = "auto",
    watch: Watcher = lambda *_: None,
) -> Features:
    """The vectors of this rank's share of at most `most` images. Which images they are depends only on the data."""
    rank, world_size = rank_and_world_size()
    count = min(most or len(images), len(images))
    data, share = images.data, slice(rank * count // world_size, (rank + 1) * count // world_size)
    if count < len(images) and data.parts_without_checksums:  # FFCV's files may be sorted by class.
        own = np.sort(RandomOrder(len(images), 0).samples(0, share.start, share.stop))
    else:
        own = data.fair_sample(count)[share]
    like, patch = next(model.parameters()), model.settings.patch_size if isinstance(model, ViT) else 16
    tokens = math.prod(max(side // patch, 1) for side in sides_of(view.size))
    width = outputs.vectors(model, like.new_zeros(1, len(view.mean), *sides_of(view.size))).shape[1]
    batch_size = min(max(_TOKENS_PER_BATCH[like.device.type] // tokens, 1), 512)
    pipeline = Pipeline(images, view, batch_size=batch_size, device=like.device, dtype=like.dtype, decoder=decoder)
    vectors, labels = like.new_empty(len(own), width), torch.from_numpy(images.labels(own))
    # The last batch may lie beyond this rank's share, and is then empty.
    starts = range(0, math.ceil(count / world_size), batch_size)
    requests = (Request(0, own[start : start + batch_size]) for start in starts)
    with closing(pipeline.batches(requests)) as batches:
        for start, batch in zip(starts, batches, strict=True):
            if len(batch.indices):
                vectors[start : start + batch_size] = F.normalize(outputs.vectors(model, batch.images).float(), dim=1)
            done = min((start + batch_size) * world_size, count)
            watch(done / count, f"features of {done:,}/{count:,} images in {data.path.name}")
    return Features(vectors, labels)
