"""`--masks` with `--slices`: a NIfTI volume of class numbers is sliced as its scan is."""

from contextlib import ExitStack

from fastload.beton import packing
from fastload.converters.encode.images import reading_errors
from fastload.converters.errors import BadImageError
from fastload.converters.file_types import is_nifti_name
from fastload.converters.masks import values
from fastload.converters.masks.finding import MaskSet
from fastload.converters.masks.mask_images import MaskImage
from fastload.converters.raster import Raster
from fastload.converters.samples import Samples
from fastload.converters.scratch import Scratch, Span
from fastload.converters.volumes.finding import DicomFiles, StackFile
from fastload.converters.volumes.nifti import Nifti
from fastload.data.groups import file_of
from fastload.errors import UsageError
from fastload.wording import option


class VolumeMasks:
    def __init__(self, masks: MaskSet, volumes: Samples, wanted: int | None, scratch: Scratch) -> None:
        if other := next((item for item in volumes.items() if isinstance(item.key, DicomFiles | StackFile)), None):
            raise UsageError(
                f"With {option('slices')}, only NIfTI volumes can have masks, and {other.name} is none. Save the scans "
                f"and their masks as NIfTI, or leave out {option('slices')} if each file has a mask of its own."
            )
        self._masks, self._wanted, self._scratch = masks, wanted, scratch
        self._cut: dict[str, dict[int, Span]] = {}  # By a scan's name, these are its mask's slices by their numbers.
        self._paired: dict[str, tuple[Span, int, int]] = {}  # Each also has the width and the height of its picture.
        self._problems: dict[str, str] = {}

    def cut(self, name: str, scan: Nifti) -> None:
        mask_name, spans = self._masks.names[name], {}
        try:
            with reading_errors(), ExitStack() as cleanup:
                if self._masks.open_bytes is None:
                    raise BadImageError("it is drawn on one picture")
                mask = Nifti(self._masks.open_bytes(mask_name, cleanup))
                mask.require_grid_of(scan)
                for _, number, raster in mask.slices(self._wanted, stretches=False):
                    assert isinstance(raster, Raster)
                    spans[number] = self._scratch.keep(packing.pack(raster.values, raster.no_data))
        except BadImageError as error:
            self._problems[mask_name] = str(error)
            raise BadImageError(f"its mask {mask_name}: {error}") from None
        self._cut[name] = spans

    def pair(self, name: str, place: str, number: int, picture: Raster) -> None:
        """All volumes of a 4-D scan share one mask."""
        self._paired[f"{self._masks.names[name]}#{place}"] = self._cut[name][number], picture.width, picture.height

    def of_slices(self, samples: Samples) -> MaskSet:
        """A slice's mask is named as the slice is: after its file, with the place."""
        names = {}
        for item in samples.items():
            file = item.name if item.name in self._masks.names else file_of(item.name)
            names[item.name] = self._masks.names[file] + item.name.removeprefix(file)
        return self._masks._replace(names=names, open=self._open)

    def _open(self, name: str, cleanup: ExitStack) -> MaskImage:
        if is_nifti_name(name):
            raise BadImageError(self._problems.get(name, "its image is no volume, or cannot be read"))
        if name not in self._paired:  # It is the mask of a 2-D image.
            return self._masks.open(name, cleanup)
        span, width, height = self._paired[name]
        return MaskImage.of_array(values.resized(packing.unpack(self._scratch.read(span)).values, width, height))
