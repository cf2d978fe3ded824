"""The files that GDAL writes beside a raster: overviews, a mask and further metadata. None of them is a sample."""

import re
from collections.abc import Callable, Sequence

from fastload.converters.source import Item
from fastload.terminal import examples, warn

_SUFFIXES = (".ovr", ".msk", ".aux.xml")
_CHANGES_VALUES = re.compile(rb"<(?:NoDataValue|Scale|Offset)\b")


def sidecars_among(files: Sequence[Item], read: Callable[[Item], bytes]) -> set[str]:
    """Warns of those that give a raster's values another meaning, since only the raster itself is read."""
    found = [item for item in files if item.name.lower().endswith(_SUFFIXES)]
    if meaningful := [item.name for item in found if _changes_values(item, read)]:
        warn(
            f"The masks, no-data values or scales in {examples(meaningful)} are not applied; only those inside a TIFF "
            "are. `gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES OLD NEW.tif` moves them inside."
        )
    return {item.name for item in found}


def _changes_values(item: Item, read: Callable[[Item], bytes]) -> bool:
    name = item.name.lower()
    return name.endswith(".msk") or (name.endswith(".aux.xml") and bool(_CHANGES_VALUES.search(read(item))))
