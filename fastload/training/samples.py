"""What a run trains on: the images of a beton, or a method's own data set."""

from pathlib import Path
from typing import Any

import torch

from fastload.beton.reader import Beton
from fastload.errors import FastloadError, UsageError
from fastload.loader.batch import Batch
from fastload.loader.image_set import ImageSet
from fastload.loader.recipes import MultiCrop, Recipe
from fastload.runs import data_files
from fastload.training.indexed_data import IndexedData, on_device
from fastload.training.method import Method
from fastload.training.settings import RunSettings

Source = Beton | IndexedData  # Both have a length, a path, classes and a fingerprint.
Samples = ImageSet | IndexedData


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
        return images_of(source, settings)
    if settings.size_schedule:
        raise UsageError("size_schedule resizes the crops of betons, and this method has a data set of its own.")
    source.seed = settings.seed
    return source


def images_of(beton: Beton, settings: RunSettings) -> ImageSet:
    """The field settings are for FFCV's files. Ours, such as --eval-data beside them, have their own names."""
    data = settings.data
    return ImageSet(beton) if beton.structure.catalog else ImageSet(beton, data.image_field, data.label_field)


def noun_for(samples: Samples) -> str:
    return "images" if isinstance(samples, ImageSet) else "samples"


def example_batch(samples: Samples, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype) -> Any:
    """A batch like the loader's, for measuring and checking."""
    if isinstance(samples, IndexedData):
        return on_device(samples.example(count), device)
    return random_images(recipe, count, device, dtype)


def random_images(recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype) -> Batch:
    """Each image is a colour with noise, so that their features differ."""
    generator = torch.Generator(device).manual_seed(0)
    colours = torch.randn(count, 3, 1, 1, generator=generator, device=device)
    groups = [
        torch.randn(views, count, 3, size, size, generator=generator, device=device).add_(colours).to(dtype)
        for views, size in recipe.view_groups()
    ]
    images = tuple(groups) if isinstance(recipe, MultiCrop) else groups[0][0]
    return Batch(images, torch.zeros(count, dtype=torch.int64, device=device), torch.arange(count))
