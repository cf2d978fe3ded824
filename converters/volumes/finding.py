"""Finding the volumes among a source's files, and joining the files of each DICOM series into one item."""

import io
import posixpath
import re
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.parallel import in_order
from fastload.converters.encode.rasters import dicom
from fastload.converters.encode.rasters.reading import TIFF_SIGNATURES
from fastload.converters.errors import UNREADABLE, BadImageError, UnreadableError, retrying
from fastload.converters.file_types import is_nifti_name
from fastload.converters.labels.groups import check_groups
from fastload.converters.options import Task
from fastload.converters.samples import Samples
from fastload.converters.source import Item
from fastload.converters.volumes.dicom_headers import Frame, Header, read_header
from fastload.errors import FastloadError, UsageError
from fastload.terminal import progress
from fastload.wording import counted, examples, option

# DICOM files often have no suffix, or are named after a UID.
_MAY_BE_VOLUME = re.compile(r"(\.(tiff?|dcm|ima|\d+)|(^|/)[^./]+)$", re.IGNORECASE)


class NiftiFile(NamedTuple):
    file: Item


class StackFile(NamedTuple):
    file: Item


class DicomFiles(NamedTuple):
    frames: list[Frame]


class DamagedFile(NamedTuple):
    reason: str


Volume = NiftiFile | StackFile | DicomFiles | DamagedFile  # This is the key of an item that is to be sliced.
_Found = NiftiFile | StackFile | Header | DamagedFile | None


def opened(samples: Samples, file: Item) -> IO[bytes]:
    """A file on disk is read only as far as needed. One in an archive is read whole."""
    if (folder := samples.source.details.folder) and file.key is None:
        return (folder / file.name).open("rb")
    content = samples.record(file).image
    return io.BytesIO(content if isinstance(content, bytes) else b"")


def with_volumes(samples: Samples, task: Task, must_have_some: bool) -> Samples:
    """Gives each volume's item a `Volume` as its key. Other images stay as they are."""
    if not _has_files(samples):
        raise UsageError(f"{option('slices')} takes the files of a folder or an archive, not {samples.plan.layout}.")
    look_at = partial(_look_at, samples, task.skips_unreadable)
    splits: dict[str, list[Item]] = {}
    left_out, patients = defaultdict[str, list[str]](list), set[str]()
    done, total = 0, sum(map(len, samples.splits.values()))
    with progress(total, visible=not task.quiet, passing=True) as show:
        for split, files in samples.splits.items():
            items, series = list[Item](), defaultdict[Any, list[Header]](list)
            with closing(in_order(look_at, files, task.workers)) as findings:
                for file, found in zip(files, findings, strict=True):
                    show(done := done + 1, f"Reading headers: {done:,}/{total:,} files")
                    if not isinstance(found, Header):
                        items.append(file._replace(key=found) if found else file)
                    elif found.left_out_as:
                        left_out[found.left_out_as].append(file.name)
                    else:  # A file that does not say where it lies cannot be sorted among others.
                        place = posixpath.dirname(file.name) if found.frames[0].position else file.name
                        series[place, found.patient, found.series, file.group].append(found)
            for headers in series.values():
                originals, copies = _without_copies(samples, headers)
                items.append(_item_of(originals))
                left_out["copies of other files"] += copies
            patients |= {patient for _, patient, _, group in series if patient and not group}
            splits[split] = items
    check_groups(splits, None)
    notes = [
        f"Left out {counted(len(names), 'DICOM file')} as {kind}: {examples(names)}."
        for kind, names in left_out.items()
        if names
    ]
    if patients:
        notes.append(
            f"By their headers, the DICOM files are of {counted(len(patients), 'patient')}. If anonymising gave "
            f"several the same ID, tell them apart by their paths, with {option('group')}."
        )
    if must_have_some and not any(isinstance(item.key, Volume) for items in splits.values() for item in items):
        raise UsageError(
            f"{task.path} has no DICOM scan, NIfTI file or TIFF stack. Leave out {option('slices')}.", *notes
        )
    return replace(samples, splits={split: items for split, items in splits.items() if items}).noting(*notes)


def on_forgotten_slices(samples: Samples) -> list[str]:
    """Without `--slices`, this says how a volume is read. It is only a hint, so it looks at one file."""
    file = next(samples.items(), None)
    if not (file and _has_files(samples) and _MAY_BE_VOLUME.search(file.name)):
        return []
    found, choice = _look_at(samples, True, file), f"{option('slices', 16)} or {option('slices', 'all')}"
    if isinstance(found, StackFile) or (isinstance(found, Header) and len(found.frames) > 1):
        return [f"The pages or frames of {file.name} are taken for bands. If they are slices, pass {choice}."]
    if isinstance(found, Header) and found.frames and found.frames[0].position:
        return [
            f"{file.name} is a slice of a series. Each file becomes a sample as it is stored; {choice} turns them "
            "upright, and keeps each patient in one split."
        ]
    return []


def _has_files(samples: Samples) -> bool:
    return bool(samples.source.details.folder or samples.source.details.is_archive)


def _look_at(samples: Samples, skips_unreadable: bool, file: Item) -> _Found:
    def attempt() -> _Found:
        with reading_errors(), opened(samples, file) as stream:
            start = stream.read(132)
            stream.seek(0)
            if dicom.is_dicom(start):
                return read_header(stream, file)
            if not start.startswith(TIFF_SIGNATURES):
                return None
            from fastload.converters.volumes.stacks import Stacks

            return None if Stacks(stream).is_one_picture else StackFile(file)

    try:
        return NiftiFile(file) if is_nifti_name(file.name) else retrying(attempt, file.name)
    except BadImageError as error:
        return DamagedFile(str(error))
    except UnreadableError as error:
        if not skips_unreadable:
            raise
        return DamagedFile(f"{UNREADABLE}: {error.strerror}")


def _without_copies(samples: Samples, headers: list[Header]) -> tuple[list[Header], list[str]]:
    """A file that was saved twice would look like a second time. Anonymisers reuse UIDs, so the bytes decide."""
    originals, copies, seen = [], [], dict[Any, Item]()
    for header in sorted(headers, key=lambda header: header.frames[0].file.name):
        frame = header.frames[0]
        earlier = seen.setdefault((frame.uid, frame.position, frame.file.size), frame.file)
        if earlier is not frame.file and samples.read(earlier) == samples.read(frame.file):
            copies.append(frame.file.name)
        else:
            originals.append(header)
    return originals, copies


def _item_of(headers: list[Header]) -> Item:
    """A series goes by the name of its first file. It has the label of those of its files that have one."""
    files = [header.frames[0].file for header in headers]
    labelled = {file.label: file.name for file in files if file.label is not None}
    if len(labelled) > 1:
        raise FastloadError(
            f"Files of one DICOM series have different labels: {examples(labelled.values(), 2)}. With "
            f"{option('slices')}, a label is a whole series'. Leave that out to convert each file with its own label."
        )
    frames = [frame for header in headers for frame in header.frames]
    return files[0]._replace(
        label=next(iter(labelled), None), key=DicomFiles(frames), group=files[0].group or headers[0].patient
    )
