"""DICOM through pydicom: the values in their modality's units, such as Hounsfield's."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.pixels import COLOURS, MOST_BANDS, numbered_bands
from fastload.converters.errors import BadImageError, needing_extra
from fastload.converters.raster import Raster, require_within_limits


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def read(content: bytes) -> Raster:
    """The frames of a file are further bands."""
    header = parse(content)
    all_frames = int(header.get("NumberOfFrames") or 1)
    frames = all_frames if all_frames * (1 if _is_grey(header) else 3) <= MOST_BANDS else 1
    return replace(read_frames(header, range(frames)), pages_left_out=all_frames - frames)


def parse(content: bytes) -> Any:
    with needing_extra("DICOM", "dicom"):
        import pydicom
    header = pydicom.dcmread(io.BytesIO(content))
    if not any(keyword in header for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise BadImageError("a DICOM file without an image, such as a report or a directory")
    return header


def read_frames(header: Any, frames: Sequence[int]) -> Raster:
    """Gives those frames of a parsed file as bands."""
    from pydicom import pixels

    is_grey = _is_grey(header)
    require_within_limits(header.Columns, header.Rows, len(frames) * (1 if is_grey else 3), 8 if is_grey else 2)
    stored = [pixels.pixel_array(header, index=frame) for frame in frames]
    if is_grey:
        return _grey(header, frames, stored)
    is_palette = header.PhotometricInterpretation == "PALETTE COLOR"
    values = np.dstack([pixels.apply_color_lut(frame, header)[..., :3] if is_palette else frame for frame in stored])
    return Raster.of(values, (*COLOURS, *numbered_bands(3 * len(frames))[3:]), 0 if is_palette else header.BitsStored)


def _is_grey(header: Any) -> bool:
    return header.PhotometricInterpretation.startswith("MONOCHROME")


def _grey(header: Any, frames: Sequence[int], stored: list[NDArray[Any]]) -> Raster:
    values = np.dstack([_in_units(own, header, frame) for frame, own in zip(frames, stored, strict=True)])
    # A slope makes every value a float64. The narrowest type that holds them all exactly is kept.
    for element in (stored[0].dtype, np.int16, np.int32, np.float32) if values.dtype == np.float64 else ():
        with np.errstate(invalid="ignore"):
            if np.array_equal(narrower := values.astype(element), values):
                values = narrower
                break
    # Values in a unit share their scale. A detector's plain counts have a scale for each depth.
    has_unit = header.get("Modality") in ("CT", "PT") or _rescales(_scaling_of(header, 0))
    kind = "DICOM" if has_unit or stored[0].dtype.kind == "f" else f"{header.BitsStored}-bit DICOM"
    raster = replace(Raster.of(values), kind=kind, full_range=None)
    if not (ends := _padding_of(header, stored[0].dtype)).size:
        return raster
    is_padding = np.dstack([(ends.min() <= frame) & (frame <= ends.max()) for frame in stored])
    if not is_padding.any():
        return raster
    return replace(raster, no_data=float(raster.values.flat[is_padding.argmax()])).missing_at(is_padding)


def _padding_of(header: Any, element: np.dtype[Any]) -> NDArray[Any]:
    """Gives the stored values at the ends of the range that is padding, as outside a scanner's field of view."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(element.name, "")
    given = (header.get(f"{prefix}PixelPadding{end}") for end in ("Value", "RangeLimit"))
    ends = [int.from_bytes(end, "little") if isinstance(end, bytes) else end for end in given if end is not None]
    # Many radiographs name plain black as their padding, though the picture itself has black too.
    black = 2**header.BitsStored - 1 if element.kind == "u" and header.PhotometricInterpretation == "MONOCHROME1" else 0
    return np.array([] if element.kind == "u" and ends == [black] else ends).astype(element)


def _in_units(stored: NDArray[Any], header: Any, frame: int) -> NDArray[Any]:
    from pydicom.pixels import apply_modality_lut

    scaling = _scaling_of(header, frame)
    values = apply_modality_lut(stored, scaling)
    if header.PhotometricInterpretation != "MONOCHROME1":
        return values
    # In such an image the lowest value is white, so it is mirrored within the range that its bits span.
    if stored.dtype.kind == "f":
        return -values
    lowest = -(2 ** (header.BitsStored - 1)) if stored.dtype.kind == "i" else 0
    ends = apply_modality_lut(np.array([lowest, lowest + 2**header.BitsStored - 1], stored.dtype), scaling)
    return ends.astype(np.float64).sum() - values


def _rescales(scaling: Any) -> bool:
    slope, intercept = scaling.get("RescaleSlope") or 1, scaling.get("RescaleIntercept") or 0
    return bool(scaling.get("ModalityLUTSequence")) or (slope, intercept) != (1, 0)


def _scaling_of(header: Any, frame: int) -> Any:
    """An enhanced file keeps the slope and the intercept with each frame, or in a group that all frames share."""
    per_frame = header.get("PerFrameFunctionalGroupsSequence", ())[frame : frame + 1]
    for group in (*per_frame, *header.get("SharedFunctionalGroupsSequence", ())):
        if group.get("PixelValueTransformationSequence"):
            return group.PixelValueTransformationSequence[0]
    return header
