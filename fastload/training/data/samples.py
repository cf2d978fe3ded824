"""What a run trains on: the images of betons, or a method's own data set."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastload.beton.pixels import RGB, PixelFormat
from fastload.data.classes import numbered
from fastload.data.data_set import DataSet
from fastload.data.finding import only_converted_set, open_data, require_samples
from fastload.data.mixture import checked_weights
from fastload.errors import FastloadError, UsageError
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.resolving import suited
from fastload.loader.batch import Batch
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.loader.pipeline.requests import Request
from fastload.storage.cache import Cache
from fastload.storage.urls import Url, location_of
from fastload.training.config.settings import RunSettings
from fastload.training.data.indexed import IndexedData, on_device
from fastload.training.method import Method

Name = str | os.PathLike[str] | Url
Data = DataSet | IndexedData  # Both have a length, a path, classes and a fingerprint.
Samples = ImageSet | IndexedData


def open_training_data(method: Method, names: Sequence[Name], cache: Cache) -> Data:
    own = open_own_data(method, names)
    return open_data(list(names) or only_converted_set(), cache) if own is None else own


def open_own_data(method: Method, names: Sequence[Name]) -> IndexedData | None:
    path = Path(names[0].with_secrets if isinstance(names[0], Url) else names[0]) if names else None
    shown = path and location_of(path)
    try:
        own = method.dataset(path)
    except OSError as error:
        name = shown if isinstance(shown, Url) else error.filename or shown
        raise FastloadError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None
    if own is not None and len(names) > 1:
        raise UsageError(f"{type(method).__name__} has a data set of its own, which takes one path. Name only one.")
    return None if own is None else IndexedData(own, method.collate, shown)


def samples_of(data: Data, settings: RunSettings) -> Samples:
    weights = settings.data.weights
    if isinstance(data, DataSet):
        if weights:
            require_samples(data.sources)
            data = data.mixed(checked_weights(weights, len(data.sources)))
        return images_of(data, settings, settings.data.fields)
    if weights:
        raise UsageError("--weights mixes converted data sets, and this method has a data set of its own.")
    if settings.data.fields:
        raise UsageError("data.fields names fields of a beton, and this method has a data set of its own.")
    if settings.size_schedule:
        raise UsageError("size_schedule resizes the crops of betons, and this method has a data set of its own.")
    data.seed = settings.seed
    return data


def images_of(data: DataSet, settings: RunSettings, fields: Sequence[str] = ()) -> ImageSet:
    """Our own files, such as --eval-data beside one of FFCV's, keep their own names where they lack the given ones."""
    names = [settings.data.image_field, settings.data.label_field]
    if not data.parts_without_checksums:
        names = [name if name in data.parts[0].facts.fields else None for name in names]
    return ImageSet(data, names[0], names[1], fields)


def classes_of(data: Data) -> list[str]:
    """Classes without names are named by their numbers."""
    if data.classes or not isinstance(data, DataSet) or data.parts_without_checksums:
        return data.classes
    return numbered(ImageSet(data).class_count - 1)


def pixels_of(data: Data, settings: RunSettings) -> PixelFormat:
    return data.pixels_of(settings.data.image_field) if isinstance(data, DataSet) else RGB


def is_remote(samples: Samples) -> bool:
    return isinstance(samples, ImageSet) and samples.data.is_remote


def noun_for(samples: Samples) -> str:
    return "images" if isinstance(samples, ImageSet) else "samples"


def example_batch(
    samples: Samples, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0
) -> Any:
    """A batch like the loader's, for measuring and checking."""
    if isinstance(samples, IndexedData):
        return on_device(samples.example(count), device)
    batch = random_images(suited(recipe, samples.pixels), count, device, dtype, seed)
    # Only the loader knows the shapes of such labels and fields.
    if isinstance(samples, ImageSet) and (recipe.mixing or samples.fields or samples.has_other_labels):
        pipeline = Pipeline(samples, recipe, batch_size=count, num_workers=1, dtype=dtype)
        with closing(pipeline.batches(iter([Request(0, np.arange(count) % len(samples))]))) as batches:
            real = next(batches)
        batch.labels, batch.fields = on_device((real.labels, real.fields), device)
    return batch


def random_images(recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Batch:
    """Each image is a colour with noise, so that their features differ."""
    generator = torch.Generator(device).manual_seed(seed)
    bands = len(recipe.mean)
    colours = torch.randn(count, bands, 1, 1, generator=generator, device=device)
    groups = [
        torch.randn(crops, count, bands, height, width, generator=generator, device=device).add_(colours).to(dtype)
        for crops, height, width in (view.group for view in recipe.views())
    ]
    images = groups[0][0] if recipe.gives_one_tensor else tuple(groups)
    return Batch(images, torch.zeros(count, dtype=torch.int64, device=device), torch.arange(count))
