"""IDX files, as MNIST and Fashion-MNIST come."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.converters.labels.classes import arrange_stored_labels
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.names import split_in
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.source import Item
from fastload.converters.sources.file_source import Files
from fastload.errors import FastloadError

MOST_BYTES = 8 << 30
_IMAGES = re.compile(r"images([-._])idx3(?=-ubyte(\.gz)?$)")
_ANY = re.compile(r"idx[13]-ubyte(\.gz)?$")


def list_files(files: Files) -> Listing | None:
    all_names = [item.name for item in (*files.images, *files.others) if "-ubyte" in item.name]
    if not (names := list(filter(_IMAGES.search, all_names))):
        return None
    return files.unpacked_from(filter(_ANY.search, all_names), _open(files.root, names, files.reading.layout))


def _open(root: Path, names: list[str], options: LayoutOptions) -> Listing:
    splits: dict[str, list[Item]] = {}
    notes: list[str] = []
    arrays: list[NDArray[np.uint8]] = []
    for name in names:
        if f"{name}.gz" in names:  # torchvision keeps both the packed and the unpacked file, and one is enough.
            continue
        images = _read(root / name, 3)
        plain = root / _IMAGES.sub(r"labels\1idx1", name).removesuffix(".gz")
        labels_path = plain if plain.exists() else plain.with_name(f"{plain.name}.gz")
        notes += [f"There is no {plain.name}, so {name} has no labels."] if not labels_path.exists() else []
        labels = list(map(str, _read(labels_path, 1))) if labels_path.exists() else [None] * len(images)
        if len(labels) != len(images):
            raise FastloadError(
                f"{labels_path} has {len(labels):,} labels for {len(images):,} images. Download both again."
            )
        split = "test" if "t10k" in name else split_in(name) or "train"
        items = (Item(f"{name}/{row}", label, images[row].size, (len(arrays), row)) for row, label in enumerate(labels))
        splits.setdefault(split, []).extend(items)
        arrays.append(images)
    return Listing(
        "IDX files",
        lambda item: Image.fromarray(arrays[item.key[0]][item.key[1]]),
        arrange_stored_labels(splits, "the labels files", options),
        notes=notes,
    )


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with path.open("rb") as plain:
        file = gzip.GzipFile(fileobj=plain) if plain.peek(2)[:2] == b"\x1f\x8b" else plain
        try:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= MOST_BYTES:
                raise ValueError(
                    f"its header is not that of up to {MOST_BYTES >> 30} GiB of bytes in {dimensions} dimensions"
                )
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
        except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
            raise FastloadError(f"{path} is not a whole IDX file: {error}. Download it again.") from None
