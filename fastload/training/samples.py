"""What a run trains on: the images of a beton, or a method's own data set."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastload.beton.reader import Beton
from fastload.errors import FastloadError, UsageError
from fastload.loader.batch import Batch
from fastload.loader.image_set import ImageSet
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import Recipe
from fastload.loader.requests import Request
from fastload.runs import data_files
from fastload.training.indexed_data import IndexedData, on_device
from fastload.training.method import Method
from fastload.training.settings import RunSettings

Source = Beton | IndexedData  # Both have a length, a path, classes and a fingerprint.
Samples = ImageSet | IndexedData
_MOST_NUMBERED_CLASSES = 100_000  # Labels beyond this are rather the ids of things than classes.


def open_source(method: Method, path: Path | None) -> Source:
    try:
        own = method.dataset(path)
    except OSError as error:
        raise FastloadError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Check the path."
        ) from None
    return Beton(data_files.find_train_file(path)) if own is None else IndexedData(own, method.collate, path)


def samples_of(source: Source, settings: RunSettings) -> Samples:
    if isinstance(source, Beton):
        return images_of(source, settings, settings.data.fields)
    if settings.data.fields:
        raise UsageError("data.fields names fields of a beton, and this method has a data set of its own.")
    if settings.size_schedule:
        raise UsageError("size_schedule resizes the crops of betons, and this method has a data set of its own.")
    source.seed = settings.seed
    return source


def images_of(beton: Beton, settings: RunSettings, fields: Sequence[str] = ()) -> ImageSet:
    """Our own files, such as --eval-data beside one of FFCV's, keep their own names where they lack the given ones."""
    names = [settings.data.image_field, settings.data.label_field]
    if beton.structure.catalog:
        names = [name if name in beton.structure.fields else None for name in names]
    return ImageSet(beton, names[0], names[1], fields)


def classes_of(source: Source) -> list[str]:
    """Classes without names are named by their numbers."""
    if source.classes or not isinstance(source, Beton) or not source.structure.catalog:
        return source.classes
    count = ImageSet(source).class_count
    return [str(number) for number in range(count)] if count <= _MOST_NUMBERED_CLASSES else []


def noun_for(samples: Samples) -> str:
    return "images" if isinstance(samples, ImageSet) else "samples"


def example_batch(samples: Samples, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype) -> Any:
    """A batch like the loader's, for measuring and checking."""
    if isinstance(samples, IndexedData):
        return on_device(samples.example(count), device)
    batch = random_images(recipe, count, device, dtype)
    # Only the loader knows the shapes of such labels and fields.
    if isinstance(samples, ImageSet) and (recipe.mixing or samples.fields or samples.has_other_labels):
        pipeline = Pipeline(samples, recipe, batch_size=count, num_workers=1, dtype=dtype)
        with closing(pipeline.batches(iter([Request(0, np.arange(count) % len(samples))]))) as batches:
            real = next(batches)
        batch.labels, batch.fields = on_device((real.labels, real.fields), device)
    return batch


def random_images(recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype) -> Batch:
    """Each image is a colour with noise, so that their features differ."""
    generator = torch.Generator(device).manual_seed(0)
    colours = torch.randn(count, 3, 1, 1, generator=generator, device=device)
    groups = [
        torch.randn(crops, count, 3, height, width, generator=generator, device=device).add_(colours).to(dtype)
        for crops, height, width in (view.group for view in recipe.views())
    ]
    images = groups[0][0] if recipe.gives_one_tensor else tuple(groups)
    return Batch(images, torch.zeros(count, dtype=torch.int64, device=device), torch.arange(count))
