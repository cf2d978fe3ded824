"""Ten crops of 13 bands of 16 bits, beside tifffile with Albumentations. The method is that of loaders.py.

The scene is a folder of one Sentinel-2 file for each band. Without one, a scene is drawn.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import typer

from benchmarks import loaders, peers, reporting
from fastload import Beton, MultiCrop, convert
from tests.rasters import scene as drawn_scene

_COPIES, _BATCH = 64, 16


def albumentations(folder: Path, mean: tuple[float, ...], std: tuple[float, ...], in_floats: bool) -> peers.Epoch:
    """It does less than fastload: no antialiasing, and one pass for brightness and contrast."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2
    from torch.utils.data import DataLoader

    cv2.setNumThreads(0)

    def chain(size: int, scale: tuple[float, float], blur: float) -> Any:
        # Its colour operations take only bytes, or floats from 0 to 1. The crop may come before or after that cast.
        crop = [A.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC), A.HorizontalFlip()]
        colours = [A.RandomBrightnessContrast(0.4, 0.4, p=0.8), A.GaussianBlur((9, 9), (0.1, 2), p=blur)]
        cast = [] if in_floats else [A.ToFloat(65_535)]
        return A.Compose([*crop, *cast, *colours, A.Normalize(mean, std, 1 / 65_535), A.ToTensorV2()])

    chains = [chain(size, scale, blur) for size, scale, blur, _ in peers.views((224, 96))]

    class Crops(peers.Files):
        def __getitem__(self, index: int) -> tuple[Any, int]:
            values = tifffile.imread(self.paths[index], maxworkers=1)
            return self.transform(values * np.float32(1 / 65_535) if in_floats else values), 0

    files: Any = Crops(folder, lambda values: [each(image=values)["image"] for each in chains])
    loader = DataLoader(files, _BATCH, shuffle=True, drop_last=True)
    return lambda: sum(len(labels) for _, labels in loader)


def main(scene: Path | None = None, rounds: int = 7) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        values = drawn_scene(0, 264, 264, 13)
        if scene:
            values = Beton(convert(scene, out=scratch / "joined", bands="{band}.tif", quiet=True)["train"])[0]["image"]
        (files := scratch / "files").mkdir()
        for number in range(_COPIES):  # They are not compressed, which is the fastest for tifffile.
            tifffile.imwrite(files / f"{number}.tif", values, photometric="minisblack", planarconfig="contig")
        packed, raw = (
            convert(files, out=scratch / str(kind), format=kind, quiet=True)["train"] for kind in (None, "raw")
        )
        peer = partial(albumentations, files, Beton(packed).pixels.mean, Beton(packed).pixels.std)
        contenders = {
            "fastload": partial(peers.fastload, packed, _BATCH, MultiCrop()),
            "fastload, not compressed": partial(peers.fastload, raw, _BATCH, MultiCrop()),
            "Albumentations, cropping 16 bits": partial(peer, False),
            "Albumentations, cropping floats": partial(peer, True),
        }
        results: dict[str, Any] = loaders.race(contenders, rounds)
        for name, row in results.items():
            print(name, {key: reporting.spread(summary) for key, summary in row.items()})
        results["compressed_share"] = len(Beton(packed).stored_bytes("image", 0)) / values.nbytes
    print(f"A sample of {values.shape} is stored in {results['compressed_share']:.0%} of its bytes.")
    reporting.save("bands", results)


if __name__ == "__main__":
    typer.run(main)
