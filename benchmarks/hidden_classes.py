"""Learning classes that 8-bit RGB cannot show: they lie only in a fifth band, or only below the top 8 bits.

Each of the four classes is a texture, drawn at a random place and scale. All else is alike in every class.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import typer
from numpy.typing import NDArray

import fastload
from benchmarks import reporting
from fastload.runs import metrics

_SIDE, _CLASSES, _IMAGES = 32, 4, 640
_STEPS = 60


def _texture(label: int, random: np.random.Generator) -> NDArray[Any]:
    """From −1 to 1: stripes across, stripes down, a chequerboard, or grain."""
    y, x = (np.sin(places * random.uniform(0.7, 1.2) + random.uniform(0, 7)) for places in np.mgrid[:_SIDE, :_SIDE])
    return [y, x, x * y, random.uniform(-1, 1, x.shape)][label]


def _in_a_fifth_band(label: int, random: np.random.Generator) -> NDArray[Any]:
    others = random.normal(3000, 300, (_SIDE, _SIDE, 4))
    return np.dstack([others, 2000 + 1500 * _texture(label, random)]).astype(np.uint16)


def _below_the_top_bits(label: int, random: np.random.Generator) -> NDArray[Any]:
    """Every value has the same upper byte. The texture spans a tenth of a step of 8 bits."""
    return (0x8040 + 12 * _texture(label, random) + random.normal(0, 4, (_SIDE, _SIDE))).astype(np.uint16)


# With each set come the options that cut it down to what 8-bit RGB held of it.
SETS: dict[str, tuple[Callable[[int, np.random.Generator], NDArray[Any]], dict[str, Any]]] = {
    "fifth band": (_in_a_fifth_band, {}),
    "low bits": (_below_the_top_bits, {"range": (0, 65_535)}),
}


def accuracies(name: str, pixels: str, scratch: Path, seed: int = 0) -> tuple[float, float]:
    """k-NN before and after training the preset small-images."""
    (draw, for_rgb8), random = SETS[name], np.random.default_rng(seed)
    for number in range(_IMAGES):
        (folder := scratch / "images" / str(number % _CLASSES)).mkdir(parents=True, exist_ok=True)
        values = draw(number % _CLASSES, random)
        layout = "contig" if values.ndim == 3 else None
        tifffile.imwrite(folder / f"{number}.tif", values, photometric="minisblack", planarconfig=layout)
    options = {"pixels": pixels, "val_fraction": 0.25, "quiet": True} | (for_rgb8 if pixels == "rgb8" else {})
    fastload.convert(scratch / "images", out=scratch / "data", **options)
    changes = {"steps": _STEPS, "seed": seed, "batch_size": 32, "eval.every": _STEPS}
    run = fastload.train(scratch / "data", config="small-images", set=changes, out=scratch / "run", procs_per_node=1)
    first, *_, last = (line["knn_top1"] for line in metrics.read(run) if "knn_top1" in line)
    return first, last


def main(seeds: int = 3) -> None:
    results: dict[str, list[tuple[float, float]]] = {}
    for name in SETS:
        for pixels in ("native", "rgb8"):
            for seed in range(seeds):
                with tempfile.TemporaryDirectory() as scratch:
                    results.setdefault(f"{name}, {pixels}", []).append(accuracies(name, pixels, Path(scratch), seed))
    for name, pairs in results.items():
        print(f"{name}:", "; ".join(f"{first:.1%} to {last:.1%}" for first, last in pairs))
    reporting.save("hidden_classes", results)


if __name__ == "__main__":
    typer.run(main)
