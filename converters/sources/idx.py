"""IDX files, as MNIST and Fashion-MNIST come."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.converters.labels.names import split_in
from fastload.converters.source import Details, Item
from fastload.converters.sources.file_source import Files, FileSource
from fastload.errors import FastloadError
from fastload.wording import counted

MOST_BYTES = 8 << 30
_IMAGES = re.compile(r"images([-._])idx3(?=-ubyte(\.gz)?$)")
_ANY = re.compile(r"idx[13]-ubyte(\.gz)?$")


class IdxSource(FileSource):
    name = "IDX files"

    @classmethod
    def find(cls, files: Files) -> list[str]:
        paths = [item.name for item in files if "-ubyte" in item.name and _ANY.search(item.name)]
        return paths if any(map(_IMAGES.search, paths)) else []

    def samples(self) -> Iterator[Item]:
        notes = []
        for path in filter(_IMAGES.search, self.paths):
            if f"{path}.gz" in self.paths:  # torchvision keeps both the packed and the unpacked file. One is enough.
                continue
            images = _read(self.root / path, 3)
            plain = self.root / _IMAGES.sub(r"labels\1idx1", path).removesuffix(".gz")
            labels_path = plain if plain.exists() else plain.with_name(f"{plain.name}.gz")
            notes += [f"There is no {plain.name}, so {path} has no labels."] if not labels_path.exists() else []
            labels = list(map(str, _read(labels_path, 1))) if labels_path.exists() else [None] * len(images)
            if len(labels) != len(images):
                raise FastloadError(
                    f"{labels_path} has {counted(len(labels), 'label')} for {counted(len(images), 'image')}. Download "
                    "both again."
                )
            split = "test" if "t10k" in path else split_in(path)
            for row, label in enumerate(labels):
                yield Item(f"{path}/{row}", label, images[row].size, key=(images, row), split=split)
        self.details = Details("the labels files", notes=notes)

    def read(self, item: Item) -> Image.Image:
        images, row = item.key
        return Image.fromarray(images[row])


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with path.open("rb") as plain:
        file = gzip.GzipFile(fileobj=plain) if plain.peek(2)[:2] == b"\x1f\x8b" else plain
        try:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= MOST_BYTES:
                raise ValueError(
                    f"its header is not that of up to {MOST_BYTES >> 30} GiB of bytes in "
                    f"{counted(dimensions, 'dimension')}"
                )
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
        except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
            raise FastloadError(f"{path} is not a whole IDX file: {error}. Download it again.") from None
