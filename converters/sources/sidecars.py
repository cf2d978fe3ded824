"""Files that belong to another: the pieces of a slide, and the overviews, masks and metadata that GDAL writes."""

import posixpath
import re
from collections.abc import Callable, Sequence

from fastload.converters.source import Item
from fastload.terminal import warn
from fastload.wording import examples

_GDAL_SUFFIXES = (".ovr", ".msk", ".aux.xml")
_CHANGES_VALUES = re.compile(rb"<(?:NoDataValue|Scale|Offset)\b")
# A Hamamatsu slide is an INI file, in which these keys name its other files. ImageFile may have a place, such as (1,0).
_NAMED_FILE = re.compile(r"^\s*(?:ImageFile[^=\n]*|MapFile|MacroImage|OptimisationFile)\s*=(.*)$", re.MULTILINE)


def owned_files(files: Sequence[Item], read: Callable[[Item], bytes]) -> set[str]:
    """Names those among all of a folder's files that are parts of a slide or a raster, and so no samples.

    A MIRAX slide owns the folder of its own name. Scanners write on Windows, so the case of letters does not count.
    """
    folders, named = set(), set[str]()
    for item in files:
        if (name := item.name.lower()).endswith(".mrxs"):
            folders.add(name.removesuffix(".mrxs"))
        elif name.endswith((".vms", ".vmu")):
            parts = _NAMED_FILE.findall(read(item).decode(errors="surrogateescape"))
            named.update(posixpath.join(posixpath.dirname(name), part.strip().lower()) for part in parts)
    owned = _gdal_sidecars(files, read)
    for item in files if folders or named else ():
        if (name := item.name.lower()) in named or posixpath.dirname(name) in folders:
            owned.add(item.name)
    return owned


def _gdal_sidecars(files: Sequence[Item], read: Callable[[Item], bytes]) -> set[str]:
    """Warns of those that give a raster's values another meaning, since only the raster itself is read."""
    found = [item for item in files if item.name.lower().endswith(_GDAL_SUFFIXES)]
    if meaningful := [item.name for item in found if _changes_values(item, read)]:
        warn(
            f"The masks, no-data values or scales in {examples(meaningful)} are not applied; only those inside a TIFF "
            "are. `gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES OLD NEW.tif` moves them inside."
        )
    return {item.name for item in found}


def _changes_values(item: Item, read: Callable[[Item], bytes]) -> bool:
    name = item.name.lower()
    return name.endswith(".msk") or (name.endswith(".aux.xml") and bool(_CHANGES_VALUES.search(read(item))))
