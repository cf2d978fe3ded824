"""What a DICOM file's header says of its patient, its series, and where each of its frames lies."""

import hashlib
import math
from typing import IO, Any, NamedTuple

import numpy as np

from fastload.converters.errors import BadImageError, needing_extra
from fastload.converters.source import Item
from fastload.converters.volumes.geometry import spans_space

_DIRECTORY = "1.2.840.10008.1.3.10"  # This is the class of a DICOMDIR.
_NO_SCANS = {"SEG", "RTDOSE", "RTSTRUCT", "RTPLAN", "RTRECORD", "SR", "PR", "KO", "REG", "DOC"}
# These tell the volumes of a series apart where they repeat its positions. The first that differs gives their order.
_COUNTERS = ("TemporalPositionIndex", "TemporalPositionIdentifier", "AcquisitionNumber")
_CLOCKS = ("NominalCardiacTriggerDelayTime", "TriggerTime", "FrameReferenceTime", "InstanceNumber")
_MOST_FRAMES = 1_000_000


class Frame(NamedTuple):
    file: Item
    number: int  # This is its place within the file.
    uid: str  # This names the file's content, so a copy has it too.
    shape: tuple[int, int]
    spacing: tuple[float, ...]  # These are the distances between rows and between columns.
    position: tuple[float, ...]  # This and the orientation are empty unless the header has both.
    orientation: tuple[float, ...]  # This is the direction along a row, and then that down a column.
    contrast: tuple[float, str]  # This is the echo's time and the image's type, such as magnitude or phase.
    counters: tuple[float, ...]
    clocks: tuple[float, ...]


class Header(NamedTuple):
    patient: str | None  # This is a hash.
    series: str
    frames: list[Frame]
    left_out_as: str = ""  # This says what the file is, if it is no scan.


def read_header(file: IO[bytes], item: Item) -> Header:
    with needing_extra("DICOM", "dicom"):
        import pydicom
    header = pydicom.dcmread(file, stop_before_pixels=True)
    image_type = _text(header.get("ImageType")).upper()
    if header.file_meta.get("MediaStorageSOPClassUID") == _DIRECTORY or header.get("Modality") in _NO_SCANS:
        return Header(None, "", [], "directories, reports, segmentations and plans")
    if "LOCALIZER" in image_type or "SCREEN SAVE" in image_type:
        return Header(None, "", [], "localisers and screenshots")
    if "MOSAIC" in image_type:
        raise BadImageError("a Siemens mosaic, which has its slices side by side; make it NIfTI with dcm2niix")
    if not (header.get("Rows") and header.get("Columns")):
        raise BadImageError("a DICOM file that is cut short, or has no image")
    if "TotalPixelMatrixRows" in header:
        raise BadImageError("a slide in DICOM, whose frames are tiles")
    if not 0 < (count := int(header.get("NumberOfFrames") or 1)) <= _MOST_FRAMES:
        raise BadImageError(f"its header gives {count:,} frames, and the limit is {_MOST_FRAMES:,}")
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or ()
    shared = _macros(header.get("SharedFunctionalGroupsSequence") or ())
    frames = [_frame(item, index, [*_macros(per_frame[index : index + 1]), *shared, header]) for index in range(count)]
    # An older multi-frame file gives one position for all its frames, which says nothing of their order.
    if not all(frame.position for frame in frames) or (count > 1 and len(per_frame) != count):
        frames = [frame._replace(position=(), orientation=()) for frame in frames]
    return Header(_patient(header), _text(header.get("SeriesInstanceUID")), frames)


def _macros(groups: Any) -> list[Any]:
    """An enhanced file keeps its attributes in small data sets, one for each subject, such as the plane's position."""
    standard = (group[tag] for group in groups for tag in group.keys() if not tag.is_private)  # noqa: SIM118
    return [element.value[0] for element in standard if element.VR == "SQ" and element.value]


def _frame(file: Item, index: int, places: list[Any]) -> Frame:
    """An attribute comes from the first of the `places` that has it. The last is the file's own header."""
    from pydicom.tag import Tag

    def value(*keywords: str) -> Any:
        found = (place[tag].value for tag in map(Tag, keywords) for place in places if tag in place)
        return next((each for each in found if each not in (None, "")), None)

    def number(*keywords: str) -> float:
        return next(iter(_numbers(value(*keywords))), 0.0)

    position, orientation = _numbers(value("ImagePositionPatient")), _numbers(value("ImageOrientationPatient"))
    if not (len(position) == 3 and _is_plane(orientation)):
        position = orientation = ()
    spacing = _numbers(value("PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio"))
    return Frame(
        file,
        index,
        _text(places[-1].get("SOPInstanceUID")),
        (places[-1].Rows, places[-1].Columns),
        spacing if len(spacing) == 2 and min(spacing) > 0 else (1.0, 1.0),
        position,
        orientation,
        (number("EffectiveEchoTime", "EchoTime", "EchoNumbers"), _text(value("FrameType", "ImageType"))),
        tuple(map(number, _COUNTERS)),
        tuple(map(number, _CLOCKS)),
    )


def _is_plane(orientation: tuple[float, ...]) -> bool:
    right, down = orientation[:3], orientation[3:]
    return len(orientation) == 6 and spans_space(np.array([right, down, np.cross(right, down)]))


def _numbers(value: Any) -> tuple[float, ...]:
    """It is empty if the value is missing or malformed."""
    try:
        numbers = tuple(map(float, _text(value).split("\\")))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def _text(value: Any) -> str:
    """Several values are parted by backslashes, as in the file."""
    from pydicom.multival import MultiValue

    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else "" if value is None else str(value).strip()


def _patient(header: Any) -> str | None:
    """The hash has no secret, since parts and appended files must find the same groups."""
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID"):
        if text := _text(header.get(keyword)).strip("^"):
            digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8, person=b"patient")
            return f"patient-{digest.hexdigest()}"
    return None
