"""Describing a data set, and opening its files to check them."""

from typing import Any

from fastload.beton import inspection
from fastload.beton.file import OpenFile
from fastload.beton.provenance import Provenance
from fastload.beton.reader import Beton
from fastload.data.data_set import DataSet
from fastload.data.finding import SPLITS, read_manifest
from fastload.errors import FastloadError
from fastload.storage import folders
from fastload.storage.cache import Cache
from fastload.storage.remote_file import FileInSequence
from fastload.storage.urls import Location, Url


def describe(data: DataSet) -> dict[str, Any]:
    """Describes a data set. If it has several parts, only their list is read, since their indexes may be too large."""
    if len(data.parts) == 1:
        return inspection.describe(data.parts[0].whole())
    first = max(data.parts, key=len)
    return {
        "file": str(data),
        "written_by": "fastload",
        "samples": len(data),
        "bytes": sum(part.facts.size for part in data.parts),
        "fingerprint": data.fingerprint,
        "fields": {
            field.name: "mask" if first.facts.fields[field.name].mask else field.kind.name.lower()
            for field in first.fields
        },
        "classes": data.classes,
        "pixels": data.pixels.model_dump(mode="json"),
        "images": {},
        "labels": {},
        "parts": [{"file": part.facts.file, "samples": len(part), "bytes": part.facts.size} for part in data.parts],
    }


def provenance_of(named: Location, data: DataSet) -> Provenance | None:
    """Gives what `--append` would reuse. Damage is left to the check of the files, which can say more about it."""
    if named.is_dir() and (listed := read_manifest(named)):
        return listed.provenance
    catalog = data.parts[0].whole().structure.catalog
    return catalog.provenance() if catalog and catalog.has_origins and catalog.sections_intact else None


def files_in(named: Location) -> list[tuple[Location, str | None]]:
    """The betons of all splits, each with the fingerprint that the list of parts expects of it."""
    if not named.is_dir():
        return [(named, None)]
    if listed := read_manifest(named):
        return [(named / part.file, part.fingerprint) for part in listed.parts]
    # A web server lists nothing.
    names = folders.names_in(named) or [f"{split}.beton" for split in SPLITS if (named / f"{split}.beton").exists()]
    return [(named / name, None) for name in names if name.endswith(".beton")]


def open_to_verify(path: Location, fingerprint: str | None) -> Beton:
    beton = Beton.over(
        FileInSequence.as_it_is_now(path, Cache(limit_gb=0)) if isinstance(path, Url) else OpenFile(path)
    )
    if fingerprint not in (None, beton.fingerprint):
        raise FastloadError(f"{path} holds other data than its data set lists. Put the right file back.")
    return beton
