"""Holding a source to its interface, so that a mistake in a new one stops the conversion and stores nothing wrong."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fastload.converters.raster import Content, Raster
from fastload.converters.source import Item, Record, Source
from fastload.errors import FastloadError


def check_items(source: Source, items: Sequence[Item]) -> None:
    # Files have unique names by nature, and a set of millions of them would cost memory.
    if source.details.folder or source.details.is_archive:
        return
    names, owner = set[str](), f"{type(source).__name__}.samples"
    for item in items:
        if not (isinstance(item, Item) and isinstance(item.name, str) and isinstance(item.group, str | None)):
            raise FastloadError(f"{owner} gave {item!r}. Give an Item, whose name and any group are strings.")
        if item.name in names:
            raise FastloadError(f"{owner} gave the name {item.name!r} twice. Add the file's path and a number to it.")
        names.add(item.name)


def checked_read(source: Source, item: Item) -> Content | Record:
    found = source.read(item)
    image, label = (found.image, found.label) if isinstance(found, Record) else (found, None)
    if not isinstance(image, bytes | Image.Image | np.ndarray | Raster):
        problem = f"a {type(image).__name__}. Give an image file's bytes, a Pillow image or an array"
    elif isinstance(image, np.ndarray) and not _has_bands_last(image.shape):
        problem = f"an array of the shape {image.shape}. Give (height, width) or (height, width, bands)"
    elif label is not None and source.classes and not -1 <= label < len(source.classes):
        problem = f"the label {label}, which is no place in its `classes`. Add that class"
    else:
        return found
    raise FastloadError(f"For {item.name}, {type(source).__name__}.read gave {problem}.")


def _has_bands_last(shape: tuple[int, ...]) -> bool:
    """A shape such as (3, 32, 32) is a picture with its colours first, and not 3 rows of 32 bands."""
    return len(shape) == 2 or (len(shape) == 3 and not shape[0] <= 4 < shape[2])
