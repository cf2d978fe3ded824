"""A Python data set with `len` and indexing, such as torchvision's or Hugging Face's."""

import operator
import os
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastload.converters.source import LABEL_KEYS, BadImageError, Item, Labelled, Source
from fastload.errors import FastloadError, UsageError


def open_dataset(dataset: Any) -> Source:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"Cannot convert a {type(dataset).__name__}. Pass a path, or a data set with len() and indexing."
        )
    classes = [str(name) for name in getattr(dataset, "classes", ())]
    if _is_plain_image_folder(dataset):  # Its files can be copied, which is faster and loses nothing.
        items = [Item(os.path.relpath(path, dataset.root), label, 0, path) for path, label in dataset.samples]
        return Source({"train": items}, lambda item: Path(item.key).read_bytes(), classes, stamp=secrets.token_hex())
    # A data set need not be thread-safe. Decoding and encoding run outside this lock, and so still in parallel.
    lock = threading.Lock()

    def read(item: Item) -> Labelled:
        try:
            with lock:
                sample = dataset[item.key]
        except Exception as error:
            # Pillow reports a damaged image as an OSError too, but without an error number.
            if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
                raise
            raise BadImageError(f"the data set raised {error!r}") from error
        if isinstance(sample, Mapping):
            sample = (
                sample.get("image", sample.get("img")),
                next((sample[key] for key in LABEL_KEYS if key in sample), None),
            )
        image, label, *_ = (*sample, None) if isinstance(sample, tuple | list) else (sample, None)
        return Labelled(_as_image(image), _as_label(label, item.key))

    items = [Item(str(index), None, 0, index) for index in range(len(dataset))]
    # Nothing shows whether an object still holds what it held in an earlier run, so it never resumes.
    return Source({"train": items}, read, classes, stamp=secrets.token_hex())


def _is_plain_image_folder(dataset: Any) -> bool:
    kind = type(dataset)
    if (kind.__module__, kind.__name__) != ("torchvision.datasets.folder", "ImageFolder"):
        return False
    return (
        not (dataset.transform or dataset.target_transform)
        and getattr(dataset.loader, "__name__", "") == "default_loader"
    )


def _as_image(image: Any) -> bytes | Image.Image:
    if isinstance(image, bytes | Image.Image):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    is_tensor = hasattr(image, "detach")
    array = np.asarray(image.detach().cpu() if is_tensor else image)
    if array.ndim == 3 and array.shape[0] <= 4 and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise BadImageError(f"a {type(image).__name__} of shape {array.shape} is not an image")
    if array.ndim == 3 and array.shape[2] > 4:
        raise BadImageError(f"it has {array.shape[2]} bands, and at most RGB and alpha can be kept")
    full = 1 if array.dtype.kind in "bf" else 65_535 if array.dtype == np.uint16 else 255
    if not 0 <= array.min() <= array.max() <= full:
        raise BadImageError(
            f"its {array.dtype} values lie outside 0 to {full}; convert the data set without normalising"
        )
    array = array if array.dtype == np.uint8 else np.rint(array * (255 / full)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)


def _as_label(label: Any, index: int) -> int:
    try:
        return -1 if label is None else operator.index(label)
    except TypeError:
        raise FastloadError(
            f"Sample {index} has the label {label!r}. Labels must be integers; name them in `classes`."
        ) from None
