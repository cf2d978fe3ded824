"""Converting volumes to slices, beside a SimpleITK script that saves the same slices. Both have one thread."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
import typer

from benchmarks import reporting
from fastload import convert


def drawn_scan(seed: int, depth: int, side: int) -> np.ndarray:
    """A noisy cylinder in air, which compresses about as well as CT does."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    noise = np.random.default_rng(seed).integers(0, 60, (depth, side, side), np.int16)
    return (1000 + noise) * (x**2 + y**2 < 0.7)


def write_series(folder: Path, scan: np.ndarray) -> None:
    folder.mkdir(parents=True)
    shared = {"SOPClassUID": pydicom.uid.CTImageStorage, "Modality": "CT", "PatientID": folder.name}
    shared |= {"SeriesInstanceUID": pydicom.uid.generate_uid(), "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    shared |= {"PixelSpacing": [0.7, 0.7], "RescaleSlope": 1, "RescaleIntercept": -1024}
    for number, plane in enumerate(scan):
        file = pydicom.Dataset()
        file.update(shared | {"ImagePositionPatient": [0, 0, 2 * number]})
        file.set_pixel_data(plane, "MONOCHROME2", 16)
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def read_with_simpleitk(path: Path) -> SimpleITK.Image:
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)


def slice_with_simpleitk(source: Path, slices: int, out: Path) -> None:
    """It saves plain arrays, so unlike `convert` it compresses, hashes and measures nothing."""
    for path in source.iterdir():
        scan = SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(read_with_simpleitk(path), "LPS"))
        np.save(out / f"{path.name}.npy", scan[(2 * np.arange(slices) + 1) * len(scan) // (2 * slices)])


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def main(volumes: int = 8, depth: int = 128, side: int = 512, rounds: int = 3) -> None:
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "nifti").mkdir()
        for seed in range(volumes):
            write_series(series := root / f"dicom/{seed}", drawn_scan(seed, depth, side))
            scan = SimpleITK.Cast(read_with_simpleitk(series), SimpleITK.sitkInt16)
            SimpleITK.WriteImage(scan, root / f"nifti/{seed}.nii.gz")
        for source in (root / "dicom", root / "nifti"):
            for slices in (min(16, depth), depth):
                ours = partial(convert, source, out=root / "out", slices=slices, workers=1, overwrite=True, quiet=True)
                theirs = partial(slice_with_simpleitk, source, slices, root)
                pairs = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(rounds)]
                seconds = reporting.summary([own / volumes for own, _ in pairs])
                ratio = reporting.summary([own / peer for own, peer in pairs])
                name = f"{source.name}, {slices} of {depth} slices"
                results[name] = {"cpu_seconds_a_volume": seconds, "times_simpleitk": ratio}
                print(f"{name}: {reporting.spread(seconds)} s a volume, {reporting.spread(ratio)} × SimpleITK's time")
    reporting.save("volumes", results)


if __name__ == "__main__":
    typer.run(main)
