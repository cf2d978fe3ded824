"""Appending a folder that lies inside the one that a data set was made from.

Splits, classes, tables and options may all depend on what lies above it. So the enclosing folder is read, and only the
samples of the named one are kept. A data set stores no absolute path, so that folder is known by the files in it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastload.converters.encode.digests import digest_of
from fastload.converters.file_types import may_be_image
from fastload.converters.labels.names import class_name, split_named, stem_of
from fastload.converters.samples import Samples
from fastload.data.classes import names_said_by, numbered
from fastload.data.groups import file_of
from fastload.data.manifest import Manifest
from fastload.data.parts import Part
from fastload.errors import FastloadError

_MOST_PARTS, _FILES_PER_PART = 32, 64  # This many are looked for, since some files may have been deleted.
_APPENDED_PART = re.compile(r"\w+-\d{5,}-[0-9a-f]{8}\.beton")


class SourceRoot(NamedTuple):
    folder: Path
    inner: str  # This is the source's path within the folder. It is empty if the source is the folder itself.

    def narrowed(self, samples: Samples, known_classes: Sequence[str]) -> Samples:
        """Keeps the images under the inner path, and no new class that only the others have."""
        start = f"{self.inner}/"
        kept = {s: [i for i in items if f"{i.name}/".startswith(start)] for s, items in samples.splits.items()}
        if not any(kept.values()):
            raise FastloadError(
                f"As a part of {self.folder}, {self.inner} gives no image: it is empty, ignored, packed, or taken for "
                f"masks. To add it as a source of its own, move it out of {self.folder}."
            )
        own = replace(samples, splits=kept)
        if samples.classes == numbered(len(samples.classes) - 1):  # Leaving a number out would shift those after it.
            return own
        of_others = _classes_named(samples) - _classes_named(own) - {*known_classes}
        return replace(own, classes=[name for name in samples.classes if name not in of_others])


def _classes_named(samples: Samples) -> set[str]:
    return {name for label in {item.label for item in samples.items()} for name in names_said_by(label)}


class _Stored(NamedTuple):
    """A file that a sample came from."""

    name: str
    digest: bytes  # It is empty if the file's own hash was not stored, as for tiles and joined bands.


def find_source_root(path: Path, existing: Manifest, parts: Sequence[Part], joins_bands: bool) -> SourceRoot | None:
    """Gives the outermost folder, at or above the path, from which one of the parts was made."""
    if not (path.is_dir() or (path.is_file() and may_be_image(path.name, bytes))):
        return None
    classes = set(map(class_name, existing.classes))
    samples = list(_samples_of(parts, classes))
    names = [file.name for files in samples for file in files]
    # A link may lead into the folder, or out of it.
    for spelling in dict.fromkeys((Path(os.path.abspath(path)), path.resolve())):  # noqa: PTH100
        above = [spelling, *spelling.parents]
        roots = {root for files in samples if (root := _root_among(above, files, joins_bands))}
        for root in sorted(roots, key=lambda root: len(root.parts)):
            found = SourceRoot(root, "/".join(spelling.relative_to(root).parts))
            if not (found.inner and _stands_alone(found, existing, classes, names)):
                return found
    return None


def _samples_of(parts: Sequence[Part], classes: set[str]) -> Iterator[list[_Stored]]:
    """A part's samples are shuffled, so its first ones are a fair choice."""
    filled = [part for part in parts if len(part)]
    for part in filled[:: len(filled) // _MOST_PARTS + 1]:
        beton = part.whole()
        catalog = beton.intact_catalog()
        # The digest of an image with a mask covers both, so no file has it.
        digests = catalog.digests() if catalog and not catalog.mask_format else []
        names = [beton.source(place) or "" for place in range(min(len(beton), _FILES_PER_PART))]
        files = [_Stored(file_of(n), digests[p] if digests and file_of(n) == n else b"") for p, n in enumerate(names)]
        # The folder of one split or class may have been appended from anywhere, so what lies around it means nothing.
        tops = {name.partition("/")[0] for name in names}
        if not (_APPENDED_PART.fullmatch(part.path.name) and len(tops) == 1 and _is_split_or_class(min(tops), classes)):
            yield list(dict.fromkeys(files))


def _root_among(folders: Sequence[Path], files: Sequence[_Stored], joins_bands: bool) -> Path | None:
    """Gives the folder that has the most of these files, and the first of several that have as many."""
    if joins_bands:
        return next((folder for folder in folders if any(_has_bands(folder / file.name) for file in files[:4])), None)
    # Unlike Path.is_file, this takes a folder that may not be entered for one without the file.
    present = {folder: [f for f in files if os.path.isfile(folder / f.name)] for folder in folders}  # noqa: PTH113
    for folder in sorted(folders, key=lambda folder: -len(present[folder])):
        for name, digest in present[folder]:
            with suppress(OSError):
                if not digest or digest_of((folder / name).read_bytes()) == digest:
                    return folder
    return None


def _has_bands(sample: Path) -> bool:
    """A joined sample is named after its folder, or after its files without their bands."""
    with suppress(OSError):
        return sample.is_dir() or any(file.name.startswith(stem_of(sample.name)) for file in sample.parent.iterdir())
    return False


def _stands_alone(found: SourceRoot, existing: Manifest, classes: set[str], names: Sequence[str]) -> bool:
    """Whether the inner path is a source of its own, which only happens to lie in the folder."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    options = existing.provenance.options if existing.provenance else {}
    if not (tops or classes or "ignore" in options or existing.splits.keys() - {"train"}):
        return True  # Loose files without labels or splits give their folder no meaning. It may be one of downloads.
    if found.inner.partition("/")[0] in tops:
        return False
    # In photos/new/cat beside photos/cat, the folder new repeats the layout, and is no class.
    return any(_is_split_or_class(top, classes) and (found.folder / found.inner / top).is_dir() for top in tops)


def _is_split_or_class(name: str, classes: set[str]) -> bool:
    return bool(split_named(name)) or class_name(name) in classes
