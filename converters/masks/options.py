"""The options `--masks`, `--mask-classes`, `--mask-ignored`, `--mask-threshold` and `--mask-orientation`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fastload.errors import UsageError, require_integer
from fastload.wording import option

MASK_KEYWORDS = ("mask_classes", "mask_ignored", "mask_threshold", "mask_orientation")
FILE_KEYWORDS = ("mask_threshold", "mask_orientation")  # These do not apply to a Python data set.


class UnclearMasksError(UsageError):
    """The masks can be read, but the user must say what they mean."""


@dataclass(frozen=True)
class MaskOptions:
    place: Path | None = None  # This is a folder, an archive or COCO's JSON.
    classes: Path | tuple[str, ...] = ()  # This is a table, or a list of NAME or of VALUE=NAME.
    ignored: tuple[str, ...] | None = None  # These are values or names. None leaves it to the masks.
    threshold: int | None = None
    orientation: str | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any], source: Path | None) -> Self:
        place, classes, ignored, threshold = (keywords[name] for name in ("masks", *MASK_KEYWORDS[:3]))
        place = None if place is None or str(place).lower() == "none" else Path(place).expanduser()
        given = [name for name in MASK_KEYWORDS if keywords[name] is not None]
        if source and given and not place:
            raise UsageError(f"{option(given[0])} goes with {option('masks')}. Name the masks' folder or JSON file.")
        if not source and (unfit := ["masks"] * bool(place) + [name for name in given if name in FILE_KEYWORDS]):
            raise UsageError(f'{unfit[0]} goes with a path. A data set gives its masks under the key "mask".')
        is_table = isinstance(classes, os.PathLike) or (
            isinstance(classes, str) and (os.path.isfile(classes) or not {",", "="} & set(classes))  # noqa: PTH113
        )
        return cls(
            place,
            Path(classes) if is_table else _listed(classes or ()),
            None if ignored is None else () if str(ignored).lower() == "none" else _listed(ignored),
            None if threshold is None else require_integer(option("mask_threshold"), threshold, 1, 255),
            keywords["mask_orientation"],
        )

    def as_stored(self, source: Path | None) -> dict[str, Any]:
        classes = self.classes
        values = {
            "masks": self.place and _stored_path(self.place, source),
            "mask_classes": _stored_path(classes, source) if isinstance(classes, Path) else list(classes) or None,
            "mask_ignored": None if self.ignored is None else list(self.ignored) or "none",
            "mask_threshold": self.threshold,
            "mask_orientation": self.orientation,
        }
        return {name: value for name, value in values.items() if value is not None}


def paths_again(reused: Mapping[str, Any], source: Path | None, data_set: object) -> dict[str, str]:
    """Finds the files that a data set remembers, in the source that is being appended."""
    found = {}
    for name in ("masks", "mask_classes"):
        if not isinstance(stored := reused.get(name), str) or stored == "none":
            continue
        if not (source and stored.startswith("./") and (source / stored).exists()):
            raise UsageError(
                f"{data_set} was made with {option(name, stored)}, which is not in this source. Name that of the new "
                f"images with {option(name)}."
            )
        found[name] = str(source / stored)
    return found


def path_within(path: Path, folder: Path) -> str | None:
    """It is "." for the folder itself. A link may lead into the folder, or out of it."""
    for spell in (os.path.abspath, os.path.realpath):
        if (inner := Path(spell(path))).is_relative_to(spell(folder)):
            return inner.relative_to(spell(folder)).as_posix()
    return None


def _stored_path(path: Path, source: Path | None) -> str:
    """What is stored must not depend on where the source lies."""
    inner = source and path.exists() and path_within(path, source)
    return f"./{inner}".removesuffix(".") if inner else f"../{path.name}"


def _listed(given: str | int | Sequence[Any] | Mapping[Any, str]) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{value}={name}" for value, name in given.items())
    entries = str(given).split(",") if isinstance(given, str | int) else given
    return tuple(str(entry).strip() for entry in entries)
