"""A labelled set of any size, cut from photographs: python -m benchmarks.photo_crops FOLDER OUT --count 50000

A sample is a square of 32 px, and its class is its photograph. Training samples come from the left two thirds and
queries from the right third, so that they share no pixel.
"""

import tempfile
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from benchmarks import datasets
from fastload import convert

_SIDE = 32
_PHOTO_SIDES = (192, 144)


def _crops(photos: np.ndarray, count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Gives (count, side, side, 3) pixels and their classes, from photographs of (classes, rows, columns, 3)."""
    labels = np.arange(count) % len(photos)
    tops, lefts = (generator.integers(length - _SIDE + 1, size=count) for length in photos.shape[1:3])
    windows = np.lib.stride_tricks.sliding_window_view(photos, (_SIDE, _SIDE), axis=(1, 2))
    return np.ascontiguousarray(windows[labels, tops, lefts].transpose(0, 2, 3, 1)), labels


def main(folder: Path, out: Path, count: int = 50_000, queries: int = 5000, classes: int = 50) -> None:
    paths, generator = datasets.jpegs_in(folder, classes), np.random.default_rng(0)
    photos = np.stack([Image.open(path).convert("RGB").resize(_PHOTO_SIDES) for path in paths])
    left, right = np.split(photos, [_PHOTO_SIDES[0] * 2 // 3], axis=2)
    x_test, y_test = _crops(right, queries, generator)
    x_train, y_train = _crops(left, count, generator)
    with tempfile.TemporaryDirectory() as scratch:
        arrays = Path(scratch, "crops.npz")
        np.savez(arrays, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        convert(arrays, out=out)


if __name__ == "__main__":
    typer.run(main)
