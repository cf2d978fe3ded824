"""NIfTI-1 and NIfTI-2. nibabel interprets the header, and the voxels are read once, from start to end."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import gzip_ng

from fastload.beton.pixels import MOST_BANDS
from fastload.converters.errors import BadImageError
from fastload.converters.raster import Raster, picture_bands
from fastload.converters.volumes import geometry
from fastload.converters.volumes.geometry import Slice, View
from fastload.errors import missing_extra

_TO_DICOMS_SPACE = np.array([-1, -1, 1])  # NIfTI's x runs to the patient's right, and its y to the front.
_SILENT = logging.Logger("fastload.nifti", logging.CRITICAL + 1)  # nibabel would print each trifle that it mends.
_BYTES_AT_ONCE = 1 << 22
_SAME_VOXEL = 0.25  # Two grids are one if no corner differs by this share of a voxel.


class Nifti:
    def __init__(self, file: IO[bytes]) -> None:
        """It reads only the header."""
        is_packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self._stream: Any = gzip_ng.open(file) if is_packed else file  # type: ignore[no-untyped-call]
        self._header = header = _read_header(self._stream)
        shape = (*header.get_data_shape(), 1, 1, 1, 1)
        self._shape, self._volumes, self._bands = shape[:3], shape[3], math.prod(shape[4:])
        if min(shape) < 1:
            raise BadImageError("a NIfTI file whose header gives it no voxels")
        if self._bands > MOST_BANDS or min(self._bands, self._volumes) > 1:
            raise BadImageError(
                f"its shape is {header.get_data_shape()}. A fifth axis can be up to {MOST_BANDS} bands, and only if "
                "the fourth has one entry; save its volumes as files of their own"
            )
        self._volume_bytes = math.prod(self._shape) * self._bands * header.get_data_dtype().itemsize
        if self._volume_bytes > geometry.MOST_VOLUME_BYTES:
            raise BadImageError(f"a volume is above the limit of {geometry.MOST_VOLUME_BYTES >> 30} GiB; cut it up")
        self._affine = _affine_of(header)
        self.has_orientation = self._affine is not None
        if self._affine is None:  # The first axis then runs to the right, and the second down.
            sizes = [size if 0 < size < math.inf else 1 for size in header["pixdim"][1:4].tolist()]
            self._view = View(2, (0, 1, 2), (False, False, False), tuple(sizes))
        else:
            self._view = View.of(self._shape, self._affine[:3])

    def require_grid_of(self, scan: "Nifti") -> None:
        """A volume of labels must have the scan's voxels, though it may store them in another order."""
        if self._volumes * self._bands > 1:
            raise BadImageError("it has several volumes; save it as one volume of class numbers")
        if self._size() != scan._size():
            raise BadImageError(f"it has {self._size()} voxels, and the scan {scan._size()}")
        is_alike = self.has_orientation == scan.has_orientation and self._view.plane == scan._view.plane
        if not is_alike or np.abs(self._corners() - scan._corners()).max() > _SAME_VOXEL * min(scan._view.spacings):
            raise BadImageError("its affine puts it elsewhere than the scan; resample it to that grid")

    def _size(self) -> str:
        """Words the numbers of voxels along x, y and z."""
        return " × ".join(str(self._shape[axis]) for axis in np.argsort(self._view.nearest))

    def _corners(self) -> NDArray[np.float64]:
        """Gives the places of the voxels at the corners, in an order that does not depend on the file's."""
        if self._affine is None:
            return np.zeros(3)
        view = self._view
        ends = [(n - 1, 0) if back else (0, n - 1) for n, back in zip(self._shape, view.is_backwards, strict=True)]
        indices = np.stack(np.meshgrid(*ends, indexing="ij"), 3).transpose(*np.argsort(view.nearest), 3)
        return indices @ self._affine[:3] + self._affine[3]

    def slices(self, wanted: int | None, stretches: bool = True) -> Iterator[Slice]:
        """Without `stretches`, pixels stay as oblong as the voxels are, and no values are mixed."""
        view = self._view if stretches else self._view._replace(spacings=(1, 1, 1))
        depth = self._shape[view.across]
        start = max(self._header.get_data_offset(), self._header.single_vox_offset)
        for volume in geometry.chosen_volumes(self._volumes, depth, wanted):
            self._stream.seek(start + volume * self._volume_bytes)
            planes = np.moveaxis(self._next_volume(), view.across, 0)
            for number, index in view.chosen(depth, wanted):
                yield Slice(volume if self._volumes > 1 else None, number, view.upright(self._raster(planes[index])))
            del planes  # Otherwise two volumes would be held while the next is read.
        while self._stream.read(_BYTES_AT_ONCE):  # gzip has its checksum at the end.
            pass

    def _next_volume(self) -> NDArray[Any]:
        """(i, j, k, bands)."""
        content = np.empty(self._volume_bytes, np.uint8)
        for start in range(0, len(content), _BYTES_AT_ONCE):
            piece = content[start : start + _BYTES_AT_ONCE]
            if self._stream.readinto(piece.data) < len(piece):
                raise BadImageError("a NIfTI file that is cut short")
        return content.view(self._header.get_data_dtype()).reshape((*self._shape, self._bands), order="F")

    def _raster(self, stored: NDArray[Any]) -> Raster:
        if stored.dtype.names:  # The standard says that colours are never scaled.
            return Raster.of(np.dstack([stored[name] for name in stored.dtype.names]), picture_bands(stored.itemsize))
        raster = Raster.of(_scaled(stored.copy(), *self._header.get_slope_inter()))
        # Tools save the same units as whole numbers or as floats, so a deep type says nothing of the scale.
        return raster if raster.is_shallow else replace(raster, kind="NIfTI", full_range=None)


def _read_header(stream: IO[bytes]) -> Any:
    try:
        import nibabel
    except ImportError:
        raise missing_extra("Reading NIfTI", "nifti") from None
    start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti2Header, nibabel.Nifti1Header):
        if kind.may_contain_header(start):
            header = kind(start[: kind.sizeof_hdr], check=False)
            header.check_fix(logger=_SILENT)
            if header["magic"] == kind.single_magic:
                return header
    raise BadImageError("it has no header of a .nii file")


def _affine_of(header: Any) -> NDArray[np.float64] | None:
    """Its rows are the step along each axis, and then the first voxel's place.

    The sform counts before the qform, as in nibabel. It gives None if neither is valid.
    """
    affines = [header.get_sform(coded=True)[0]]
    with suppress(ValueError):  # The quaternion may be no rotation.
        affines.append(header.get_qform(coded=True)[0])
    given = (affine[:3].T * _TO_DICOMS_SPACE for affine in affines if affine is not None)
    valid = [affine for affine in given if np.isfinite(affine).all() and geometry.spans_space(affine[:3])]
    if len({np.linalg.det(affine[:3]) > 0 for affine in valid}) > 1:
        raise BadImageError(
            "its sform and its qform disagree on left and right; copy the right one over the other, as with "
            "`fslorient -copysform2qform`"
        )
    return valid[0] if valid else None


def _scaled(stored: NDArray[Any], slope: float | None, intercept: float | None) -> NDArray[Any]:
    """All slices of a file get one type, whatever values each has."""
    if slope is None or intercept is None or (slope, intercept) == (1, 0):
        return stored
    values = stored.astype(np.float64, casting="same_kind") * slope + intercept
    if stored.itemsize <= 2 and slope == 1 and intercept.is_integer() and abs(intercept) < 2**30:
        return values.astype(np.int32)
    return values.astype(np.float32) if stored.itemsize <= 2 or stored.dtype.name == "float32" else values
