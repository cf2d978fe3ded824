"""Replacing each volume by its slices.

Samples are stored shuffled, but a .nii.gz can only be read from start to end. So each volume is read once, and its
slices wait in scratch space.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastload.beton import packing
from fastload.converters.encode.cutting import Cut, Cutter, cut_files
from fastload.converters.errors import BadImageError
from fastload.converters.masks.finding import MaskSet
from fastload.converters.options import Task
from fastload.converters.raster import Raster
from fastload.converters.samples import Samples
from fastload.converters.scratch import Scratch, Span
from fastload.converters.source import Item
from fastload.converters.volumes.dicom_series import Series
from fastload.converters.volumes.finding import DamagedFile, DicomFiles, NiftiFile, Volume, opened
from fastload.converters.volumes.geometry import Slice
from fastload.converters.volumes.label_volumes import VolumeMasks
from fastload.converters.volumes.nifti import Nifti
from fastload.terminal import warn
from fastload.wording import counted, examples

_MOST_AT_ONCE = 4  # Each may hold a whole volume in memory.


def sliced(
    samples: Samples, slices: int | str, scratch: Scratch, task: Task, masks: MaskSet | None
) -> tuple[Samples, MaskSet | None]:
    """`samples` come from `with_volumes`, and `slices` is a number or "all". The volumes' masks are sliced too."""
    wanted = slices if isinstance(slices, int) else None
    volume_masks = VolumeMasks(masks, samples, wanted, scratch) if masks else None
    slicer = _Slicer(wanted, samples, scratch, volume_masks)
    samples = cut_files(samples, slicer, min(task.workers, _MOST_AT_ONCE), task.skips_unreadable, not task.quiet)
    if names := sorted(slicer.without_orientation):
        warn(
            f"{counted(len(names), 'NIfTI file has', 'NIfTI files have')} no valid sform or qform: {examples(names)}. "
            "Their slices are taken as they are stored, so they may be turned or mirrored."
        )
    return samples, volume_masks.of_slices(samples) if volume_masks else None


class _WaitingSlice(NamedTuple):
    span: Span
    like: Raster  # This is the slice, without its values.


class _Slicer(Cutter):
    activity = "Slicing volumes"

    def __init__(self, wanted: int | None, samples: Samples, scratch: Scratch, masks: VolumeMasks | None) -> None:
        """It takes `wanted` slices of each volume, or all if that is None."""
        super().__init__()
        self._wanted, self._samples, self._scratch, self._masks = wanted, samples, scratch, masks
        self.without_orientation: set[str] = set()

    def takes(self, item: Item) -> bool:
        return isinstance(item.key, Volume)

    def cut(self, item: Item) -> Cut:
        pieces, faults = {}, []
        for volume, number, image in self._slices(item.key):
            if self.stopped.is_set():
                break
            if isinstance(image, str):
                faults.append(image)
            else:
                place = f"slice={number}" if volume is None else f"volume={volume},slice={number}"
                span = self._scratch.keep(packing.pack(image.values, image.no_data))
                pieces[place] = _WaitingSlice(span, replace(image, values=np.empty((0, 0, 0))))
                if self._masks:
                    self._masks.pair(item.name, place, number, image)
        return Cut(pieces, problem="; ".join(dict.fromkeys(faults)))

    def read(self, key: _WaitingSlice) -> Raster:
        return replace(key.like, values=packing.unpack(self._scratch.read(key.span)).values)

    def summary(self, files: int, pieces: int, left_out: int) -> str:
        return f"Took {counted(pieces, 'slice')} from {counted(files, 'file or series', 'files or series')}."

    def _slices(self, volume: Volume) -> Iterator[Slice]:
        if isinstance(volume, DamagedFile):
            raise BadImageError(volume.reason)
        if isinstance(volume, DicomFiles):
            yield from Series(volume.frames, self._content).slices(self._wanted)
            return
        with opened(self._samples, volume.file) as file:
            if isinstance(volume, NiftiFile):
                nifti = Nifti(file)
                if self._masks:
                    self._masks.cut(volume.file.name, nifti)
                yield from nifti.slices(self._wanted)
                if not nifti.has_orientation:
                    self.without_orientation.add(volume.file.name)
            else:
                from fastload.converters.volumes.stacks import Stacks

                yield from Stacks(file).slices(self._wanted)

    def _content(self, file: Item) -> bytes:
        content = self._samples.record(file).image
        assert isinstance(content, bytes)
        return content
