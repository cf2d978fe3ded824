"""Features of a data set in the evaluation view, each rank taking its own part."""

from contextlib import closing
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fastload.dinov2.vit import ViT
from fastload.loader.image_set import ImageSet
from fastload.loader.order import RandomOrder, SequentialOrder
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import CenterCrop
from fastload.loader.requests import Request
from fastload.terminal import progress

_TOKENS_PER_BATCH = 16_384


class Features(NamedTuple):
    vectors: Tensor  # (images, width) of unit length, in the model's precision
    labels: Tensor  # on the CPU, so that choosing by them never waits for the device


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@torch.no_grad()
def extract(
    model: ViT,
    images: ImageSet,
    view: CenterCrop,
    most: int | None = None,
    decoder: str = "auto",
    visible: bool = False,
) -> Features:
    """CLS features of this rank's share of at most `most` images. Which images they are depends only on the data."""
    rank, world_size = rank_and_world_size()
    count = min(most or len(images), len(images))
    # Our own files are stored shuffled, so their start is a fair sample, and it reads fast.
    order = SequentialOrder() if count == len(images) or images.beton.structure.catalog else RandomOrder(len(images), 0)
    own = order.samples(0, rank * count // world_size, (rank + 1) * count // world_size)
    own.sort()
    batch_size = min(max(_TOKENS_PER_BATCH // (view.size // model.settings.patch_size) ** 2, 1), 512)
    like = model.cls_token
    pipeline = Pipeline(images, view, batch_size=batch_size, device=like.device, dtype=like.dtype, decoder=decoder)
    vectors, labels = like.new_empty(len(own), model.settings.width), torch.from_numpy(images.labels(own))
    starts = range(0, len(own), batch_size)
    requests = (Request(0, own[start : start + batch_size]) for start in starts)
    with closing(pipeline.batches(requests)) as batches, progress(len(own), visible=visible) as update:
        for start, batch in zip(starts, batches, strict=True):
            vectors[start : start + batch_size] = F.normalize(model([batch.images]).float(), dim=1)
            done = start + len(batch.indices)
            update(done, f"{images.beton.path.name}: features of {done:,}/{len(own):,} images")
    return Features(vectors, labels)
