"""Features of a data set in the evaluation view. In a process group, each rank takes its own part."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.cluster import exchange
from fastload.evaluation.devices import device_of, spread
from fastload.loader.augment.recipes import CenterCrop, Recipe
from fastload.loader.augment.views import sides_of
from fastload.loader.batch import Batch
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order.shuffle import RandomOrder
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.loader.pipeline.requests import Request
from fastload.models import outputs, pieces
from fastload.models.registry import architecture_of

# A CPU gains nothing from larger batches, and a request to stop has to wait for the current batch.
_TOKENS_PER_BATCH = {"cuda": 32_768, "cpu": 2048}
_NORMALISED_AT_ONCE = 1 << 16

# A watcher gets the fraction that is done and a text that describes it. Every rank calls it equally often, so it may
# communicate with the other ranks.
Watcher = Callable[[float, str], None]


class Chosen(NamedTuple):
    """Some images of a data set."""

    images: ImageSet
    indices: NDArray[np.int64]

    def labelled(self) -> "Chosen":
        labels = self.images.labels(self.indices)
        return Chosen(self.images, self.indices[(labels if labels.ndim == 1 else labels.max(1)) >= 0])


class Features(NamedTuple):
    vectors: Tensor  # The shape is (images, width). Rows have unit length and the model's precision.
    labels: Tensor  # They stay on the CPU, so that selecting by label never waits for the device.


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def joined(own: Tensor, dim: int = 0) -> Tensor:
    """Every rank's tensor, concatenated. They may differ in that dimension."""
    _, world_size = rank_and_world_size()
    if world_size == 1:
        return own
    own = own.movedim(dim, 0)
    lengths = list(torch.zeros(world_size, 1, dtype=torch.int64, device="cpu"))
    dist.all_gather(lengths, torch.tensor([len(own)], device="cpu"))
    padded = own.new_zeros(max(int(max(lengths)), 1), *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return torch.cat([part[: int(length)] for part, length in zip(parts, lengths, strict=True)]).movedim(0, dim)


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank's small value. Between ranks it travels as JSON."""
    return exchange.gather(value) if rank_and_world_size()[1] > 1 else [value]


def tuned_for_inference(model: nn.Module) -> nn.Module:
    """Changes the model itself, which can then no longer learn."""
    if device_of(model).type == "cpu":
        pieces.apply_for_inference(model)
    return model


def choose(images: ImageSet, most: int | None = None) -> Chosen:
    """A fair sample of at most `most` images. Which images they are depends only on the data."""
    count = min(most or len(images), len(images))
    if count < len(images) and images.data.parts_without_checksums:  # FFCV's files may be sorted by class.
        return Chosen(images, np.sort(RandomOrder(len(images), 0).samples(0, 0, count)))
    return Chosen(images, images.data.fair_sample(count))


def batch_size_for(model: nn.Module, view: CenterCrop) -> int:
    multiple = architecture_of(model).size_multiple()
    patch = multiple if multiple > 1 else 16
    tokens = math.prod(max(side // patch, 1) for side in sides_of(view.size))
    return min(max(_TOKENS_PER_BATCH[device_of(model).type] // tokens, 1), 512)


def blank_image(model: nn.Module, view: CenterCrop) -> Tensor:
    """Makes a batch of one blank image, with which to learn the shapes of the model's outputs."""
    return next(model.parameters()).new_zeros(1, len(view.mean), *sides_of(view.size))


def batches_for(
    model: nn.Module, images: ImageSet, recipe: Recipe, size: int, requests: Iterable[Request], decoder: str = "auto"
) -> Generator[Batch, None, None]:
    """Loads batches onto the model's device, in its precision. No request may have more than `size` images."""
    like = next(model.parameters())
    pipeline = Pipeline(images, recipe, batch_size=size, device=like.device, dtype=like.dtype, decoder=decoder)
    yield from pipeline.batches(iter(requests))


def extract(
    models: Sequence[nn.Module],
    chosen: Chosen,
    view: CenterCrop,
    decoder: str = "auto",
    watch: Watcher = lambda *_: None,
) -> Features:
    """The features of this rank's part of the images. `models` are copies of one model, each on its own device."""
    vectors = raw_vectors(models, chosen, view, decoder, watch)
    for rows in vectors.split(_NORMALISED_AT_ONCE):
        rows.copy_(F.normalize(rows.float(), dim=1))
    return Features(vectors, torch.from_numpy(chosen.images.labels(own_part(chosen.indices))))


def own_part(rows: NDArray[Any]) -> NDArray[Any]:
    rank, world_size = rank_and_world_size()
    return rows[rank * len(rows) // world_size : (rank + 1) * len(rows) // world_size]


@torch.no_grad()
def raw_vectors(
    models: Sequence[nn.Module],
    chosen: Chosen,
    view: CenterCrop,
    decoder: str = "auto",
    watch: Watcher = lambda *_: None,
) -> Tensor:
    """As for `extract`, but the vectors keep their lengths."""
    (_, world_size), (images, indices), own = rank_and_world_size(), chosen, own_part(chosen.indices)
    example, size = outputs.vectors(models[0], blank_image(models[0], view)), batch_size_for(models[0], view)
    vectors = next(models[0].parameters()).new_empty(len(own), example.shape[1])

    def work(place: int, starts: range) -> Generator[Tensor, None, None]:
        model, requests = models[place], (Request(0, own[start : start + size]) for start in starts)
        with closing(batches_for(model, images, view, size, requests, decoder)) as batches:
            for batch in batches:
                yield outputs.vectors(model, batch.images) if len(batch.indices) else example[:0]

    # The last batch may lie beyond this rank's part, and is then empty.
    starts = range(0, math.ceil(len(indices) / world_size), size)
    with closing(spread(work, starts, list(map(device_of, models)))) as results:
        for start, result in zip(starts, results, strict=True):
            vectors[start : start + size] = result
            done = min((start + size) * world_size, len(indices))
            watch(done / len(indices), f"features of {done:,}/{len(indices):,} images in {images.data.path.name}")
    return vectors
