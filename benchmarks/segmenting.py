"""Segmenting: drawn shapes, and two small sets of real masks."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
import typer
from PIL import Image, ImageDraw, ImageFilter

import fastload
from benchmarks import reporting
from fastload.runs import metrics

app = typer.Typer()

Sample = tuple[str, Image.Image, Image.Image]  # These are its split, its image and its mask.

_MRICRON = Path("/usr/share/mricron/templates")
SHAPES = ("background", "disc", "square", "triangle", "ring", "cross")
_SIDE, _OVERSAMPLING = 96, 3


def _outline(kind: str) -> np.ndarray:
    """The corners of a shape of about the unit disc's size, as complex numbers."""
    if kind == "cross":
        arm = np.array([0.25 - 0.25j, 1.1 - 0.25j, 1.1 + 0.25j])
        return np.concatenate([arm * 1j**turn for turn in range(4)])
    corners, radius = {"square": (4, 1.15), "triangle": (3, 1.3)}.get(kind, (48, 1))
    return radius * np.exp(2j * math.pi * np.arange(corners) / corners)


def drawn(seed: int) -> tuple[Image.Image, Image.Image]:
    """Overlapping shapes of any size, angle and colour, and their mask.

    Strokes and specks in the same colours lie among them and count as background. The light is uneven, and there is
    blur and noise.
    """
    random, side = np.random.default_rng(seed), _SIDE * _OVERSAMPLING
    image = Image.fromarray(random.integers(40, 216, (3, 3, 3), np.uint8)).resize((side, side), Image.BICUBIC)
    mask = Image.new("L", image.size)

    def paint(stencil: Image.Image, number: int) -> None:
        image.paste(tuple(random.integers(0, 256, 3).tolist()), mask=stencil)
        mask.paste(number, mask=stencil)

    def points(places: np.ndarray) -> list[tuple[float, float]]:
        return [(place.real, place.imag) for place in places * _OVERSAMPLING]

    for number in [*[0] * 10, *random.permutation([0, 0, *random.integers(1, len(SHAPES), random.integers(3, 6))])]:
        stencil, centre = Image.new("L", image.size), complex(*random.uniform(10, _SIDE - 10, 2))
        pen, turn = ImageDraw.Draw(stencil), np.exp(2j * math.pi * random.random())
        if number:
            outline = _outline(SHAPES[number]) * turn * random.uniform(8, 17)
            pen.polygon(points(centre + outline), 255)
            if SHAPES[number] == "ring":
                pen.polygon(points(centre + outline * random.uniform(0.6, 0.8)), 0)
        elif random.random() < 0.5:
            steps = random.normal(0, 12, 4) + 1j * random.normal(0, 12, 4)
            pen.line(points(centre + steps.cumsum()), 255, random.integers(2, 6))
        else:
            pen.polygon(points(centre + _outline("disc")[::8] * random.uniform(1, 5, 6)), 255)
        paint(stencil, int(number))
    pixels = np.array(image.filter(ImageFilter.BoxBlur(random.uniform(0, 1.5))).reduce(_OVERSAMPLING))
    light = Image.fromarray(random.uniform(0.6, 1.2, (3, 3)).astype(np.float32)).resize((_SIDE, _SIDE), Image.BICUBIC)
    pixels = pixels * np.array(light)[..., None] + random.normal(0, 6, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask.resize((_SIDE, _SIDE), Image.NEAREST)


def _brain_slices() -> Iterator[Sample]:
    """Coronal slices of one brain, with the atlas's regions joined into large ones. Every fourth slab is held out."""
    import nibabel

    scan, atlas = (np.asarray(nibabel.load(_MRICRON / f"{name}.nii.gz").dataobj) for name in ("ch2", "aal"))
    classes = np.zeros(256, np.uint8)
    classes[1:91], classes[71:77], classes[77:79], classes[91:117] = 1, 2, 3, 4
    for number in np.flatnonzero(atlas.any((0, 2))):
        if 0 < number % 10 < 9:  # Neighbouring slices are nearly alike, so two slices lie between two slabs.
            split = "val" if number // 10 % 4 == 2 else "train"
            yield split, *(Image.fromarray(np.rot90(each)) for each in (scan[:, number], classes[atlas[:, number]]))


def _nuclei(folder: Path) -> Iterator[Sample]:
    """Tiles of one image. Its lowest quarter is held out."""
    image, instances = (tifffile.imread(folder / f"{name}2d.tif") for name in ("img", "mask"))
    for top, left in product(range(0, 512, 128), repeat=2):
        tile = np.s_[top : top + 128, left : left + 128]
        mask = (instances[tile] > 0).astype(np.uint8)
        yield "val" if top == 384 else "train", Image.fromarray(image[tile]), Image.fromarray(mask)


def _measure(name: str, samples: Iterable[Sample], classes: Sequence[str], *options: str) -> None:
    """The time is that of the whole `train` command on all cores, with its evaluations."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number, (split, image, mask) in enumerate(samples):
            for kind, picture in (("images", image), ("masks", mask)):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                picture.save(folder / kind / split / f"{number}.png")
        data, run = folder / "data", folder / "run"
        fastload.convert(folder / "images", masks=folder / "masks", mask_classes=classes, format="raw", out=data)
        command, started = ["train", data, "--config", "segment-small", *options, "--out", run], time.monotonic()
        subprocess.run([sys.executable, "-m", "fastload", *command], check=True)
        seconds, last = time.monotonic() - started, metrics.evaluations(run)[-1]
    results = {"seconds": seconds} | {key: last[key] for key in ("miou", "miou_interval", "per_class")}
    print(results)
    reporting.save(f"segmenting-{name}", results)


@app.command()
def shapes(train: int = 3000, val: int = 300) -> None:
    """The whole of segment-small, on shapes that are drawn here."""
    _measure("shapes", (("train" if n < train else "val", *drawn(n)) for n in range(train + val)), SHAPES)


@app.command()
def brain() -> None:
    """Needs Debian's package mricron-data, and nibabel. It is one subject, so it estimates nothing for others."""
    classes = "other", "cortex", "basal ganglia", "thalamus", "cerebellum"
    _measure("brain", _brain_slices(), classes, "--size", "96", "--batch-size", "8", "--set", "crops.zoom=0.5")


@app.command()
def nuclei(folder: Path) -> None:
    """FOLDER has img2d.tif and mask2d.tif from the wheel of stardist. It is one image, and so a demonstration."""
    _measure("nuclei", _nuclei(folder), ("background", "nucleus"), "--batch-size", "4")


if __name__ == "__main__":
    app()
