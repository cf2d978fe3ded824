"""Benchmark inputs made from a folder of photographs."""

import itertools
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

from PIL import Image, ImageFile

from fastload import Beton
from fastload.beton.writer import BetonWriter, ImageInfo


def jpegs_in(folder: Path, most: int = 1000) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"{folder} holds no JPEG. Name a folder of photographs: make bench IMAGES=FOLDER")
    return paths[:: math.ceil(len(paths) / most)]


def linked(paths: list[Path], folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(paths):
        (folder / f"{number:06}.jpg").symlink_to(path.resolve())
    return folder


def mosaics(paths: list[Path], folder: Path, count: int) -> Path:
    """12 megapixels, tiled from the photographs so that they have real detail throughout."""
    folder.mkdir()
    tiles = itertools.cycle(paths)
    for number in range(count):
        mosaic = Image.new("RGB", (4000, 3000))
        for corner in itertools.product(range(0, 4000, 500), range(0, 3000, 375)):
            mosaic.paste(Image.open(next(tiles)).convert("RGB").resize((500, 375)), corner)
        mosaic.save(folder / f"{number}.jpg", quality=92)
    return folder


def progressive(paths: list[Path], folder: Path) -> Path:
    """Each keeps its quantisers and its subsampling."""
    folder.mkdir()
    for number, path in enumerate(paths):
        with mock.patch.object(ImageFile, "MAXBLOCK", 2**26):  # Pillow needs room for the whole file.
            Image.open(path).save(folder / f"{number}.jpg", quality="keep", progressive=True)
    return folder


def thumbnails(paths: list[Path], folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(paths):
        Image.open(path).convert("RGB").resize((32, 32)).save(folder / f"{number}.jpg", quality=92)
    return folder


def repeated(source: Path, path: Path, count: int, classes: int = 1000, by_class: bool = False) -> Path:
    """A beton of `count` samples that cycles through another's images."""
    beton = Beton(source)
    stored = [beton.stored_bytes("image", index).tobytes() for index in range(len(beton))]
    slots = beton.structure.rows["image"].tolist()
    images = [(content, ImageInfo.of(content, *slot[:3])) for content, slot in zip(stored, slots, strict=True)]
    with BetonWriter(path, count, [str(number) for number in range(classes)]) as writer:
        for index in range(count):
            label = index * classes // count if by_class else index * 2_654_435_761 % 2**32 % classes
            writer.add(*images[index % len(images)], label, f"n{label:08}/n{label:08}_{index}.JPEG")
        writer.finish()
        writer.partial_path.replace(path)
    return path


def write_with_ffcv(folder: Path, path: Path, workers: int = 1, max_side: int | None = 500) -> None:
    """In a process of its own with a time limit, since any error hangs FFCV's writer."""
    script = f"""
from ffcv.fields import IntField, RGBImageField
from ffcv.writer import DatasetWriter
from benchmarks.peers import Files
import time
files, started = Files({str(folder)!r}, lambda image: image), time.perf_counter()
fields = {{"image": RGBImageField("jpg", max_resolution={max_side}, jpeg_quality=90), "label": IntField()}}
DatasetWriter({str(path)!r}, fields, num_workers={workers}).from_indexed_dataset(files)
open({str(path) + ".seconds"!r}, "w").write(str(time.perf_counter() - started))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=900, capture_output=True)
