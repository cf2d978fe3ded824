"""The demo's data: six kinds of pattern, in colours, sizes and positions that say nothing about the kind."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

KINDS = ("checks", "columns", "dots", "plain", "rows", "speckle")
_SIDE = 48


def _draw(kind: str, random: np.random.Generator) -> NDArray[np.uint8]:
    y, x = np.mgrid[:_SIDE, :_SIDE] * (2 * np.pi / random.uniform(8, 14)) + random.uniform(0, 7, (2, 1, 1))
    ink = {
        "checks": np.sin(x + y) * np.sin(x - y) > 0,
        "columns": np.sin(x) > 0,
        "dots": np.sin(x) + np.sin(y) > 1,
        "plain": (x - x.min()) / np.ptp(x),
        "rows": np.sin(y) > 0,
        "speckle": random.random((_SIDE // 2, _SIDE // 2)).repeat(2, 0).repeat(2, 1),
    }[kind]
    paper = random.uniform(10, 150, 3)
    pixels = paper + ink[..., None] * random.uniform(60, 100, 3) + random.normal(0, 3, (_SIDE, _SIDE, 3))
    return np.asarray(pixels.clip(0, 255), np.uint8)


def write_patterns(root: Path, images_per_kind: dict[str, int]) -> None:
    """Draws the images, and saves them as root/SPLIT/KIND/N.jpg."""
    random = np.random.default_rng(0)
    for split, count in images_per_kind.items():
        for kind in KINDS:
            (root / split / kind).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                Image.fromarray(_draw(kind, random)).save(root / split / kind / f"{number}.jpg", quality=92)


def stand_in_images() -> list[Image.Image]:
    """Draws images of the size of ImageNet's, for measuring where there is no data yet."""
    random = np.random.default_rng(0)
    return [Image.fromarray(np.tile(_draw(kind, random), (8, 10, 1))) for kind in KINDS * 22]
