"""Describing a data set, and opening its files to check them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.file import OpenFile
from fastload.beton.layout import PRESENT, UNKNOWN, Kind
from fastload.beton.provenance import Provenance
from fastload.beton.reader import Beton
from fastload.beton.remote import open_remote
from fastload.data.data_set import DataSet
from fastload.data.finding import SPLITS, is_there, open_split, read_manifest
from fastload.errors import FastloadError
from fastload.storage import folders
from fastload.storage.cache import Cache
from fastload.storage.remote_file import FileInSequence
from fastload.storage.urls import Location, Url


def describe(data: DataSet) -> dict[str, Any]:
    """Describes a data set. If it has several parts, only their list is read, since their indexes may be too large."""
    first = max(data.parts, key=len)
    masks = [name for name, facts in first.facts.fields.items() if facts.mask]
    summary: dict[str, Any] = {
        "file": str(data),
        "written_by": "fastload" if first.has_checksums else "FFCV",
        "samples": len(data),
        "bytes": sum(part.facts.size for part in data.parts),
        "fingerprint": data.fingerprint,
        "fields": {field.name: "mask" if field.name in masks else field.kind.name.lower() for field in first.fields},
        "classes": data.classes,
        "multi_label": data.is_multi_label,
        "pixels": data.pixels.model_dump(mode="json"),
    }
    if mask_format := data.mask_format:
        *counts, ignored = data.mask_pixels.tolist()
        summary["masks"] = mask_format.model_dump(mode="json") | {"pixels": counts, "ignored_pixels": ignored}
    if base := data.sources[0].base:
        sizes = (field.total_bytes for part in data.parts for field in part.facts.fields.values())
        summary |= {"bytes": sum(sizes), "base": {"file": str(base.path), "samples": len(base)}}
    if len(data.parts) == 1:
        return summary | _contents_of(data)
    parts = [{"file": part.facts.file, "samples": len(part), "bytes": part.facts.size} for part in data.parts]
    return summary | {"images": {}, "labels": {}, "parts": parts}


def _contents_of(data: DataSet) -> dict[str, Any]:
    [part], [source] = data.parts, data.sources
    beton, places = part.whole(), part.places()
    structure, images, labels = beton.structure, dict[str, Any](), dict[str, Any]()
    for name, field in structure.fields.items() if len(beton) else ():
        slots = structure.rows[name][places]
        if field.kind == Kind.IMAGE:
            jpeg, raw, packed = np.bincount(slots["mode"], minlength=3).tolist()
            counts = {"jpeg": jpeg, "raw": raw} | ({"packed": packed} if packed else {})
            columns = {"width": slots["width"], "height": slots["height"], "bytes": structure.lengths[name][places]}
            images[name] = counts | {key: _range(column) for key, column in columns.items()}
        elif name == "label" and beton.multi_label:
            labels[name] = _several_labels(data.label_vectors(np.arange(len(data))))
        elif field.kind == Kind.INT and (name == "label" or not structure.catalog):
            values, sizes = np.unique(slots, return_counts=True)
            labels[name] = {"unlabelled": int(sizes[values == -1].sum()), "distinct": int((values != -1).sum())}
            if (values != -1).any():
                labels[name]["per_class"] = _range(sizes[values != -1])
    file = source.path if source.base else beton.path
    return {"file": str(file), "page_bytes": structure.page_bytes, "images": images, "labels": labels}


def _several_labels(vectors: NDArray[np.int8]) -> dict[str, Any]:
    labelled = vectors[(vectors != UNKNOWN).any(1)]
    sizes = (labelled == PRESENT).sum(0)
    summary: dict[str, Any] = {"unlabelled": len(vectors) - len(labelled), "distinct": int(np.count_nonzero(sizes))}
    if sizes.any():
        summary["per_class"], summary["per_image"] = _range(sizes[sizes > 0]), _range((labelled == PRESENT).sum(1))
    return summary | {"unknown": int((labelled == UNKNOWN).sum())}


def _range(values: Any) -> dict[str, int]:
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}


def provenance_of(named: Location, data: DataSet) -> Provenance | None:
    """Gives what `--append` would reuse. Damage is left to the check of the files, which can say more about it."""
    if data.sources[0].base:  # Nothing is appended to a selection.
        return None
    if named.is_dir() and (listed := read_manifest(named)):
        return listed.provenance
    catalog = data.parts[0].whole().structure.catalog
    return catalog.provenance() if catalog and catalog.has_origins and catalog.sections_intact else None


def files_in(named: Location, data: DataSet) -> list[tuple[Location, str | None]]:
    """The betons of all splits, each with the fingerprint that the list of parts expects of it."""
    if not named.is_dir():
        return [(named, None)]
    if data.sources[0].base:
        sources = filter(None, (open_split(named, split, data.parts[0].cache) for split in SPLITS))
        return [(part.path, part.facts.fingerprint) for source in sources for part in source.parts if len(part)]
    if listed := read_manifest(named):
        return [(named / part.file, part.fingerprint) for part in listed.parts]
    # A web server lists nothing, and a bucket may not allow it.
    names = folders.visible_names_in(named) or [f"{s}.beton" for s in SPLITS if is_there(named / f"{s}.beton")]
    return [(named / name, None) for name in names if name.endswith(".beton")]


def open_to_verify(path: Location, fingerprint: str | None) -> Beton:
    beton = Beton.over(
        open_remote(path, Cache(limit_gb=0), FileInSequence) if isinstance(path, Url) else OpenFile(path)
    )
    if fingerprint not in (None, beton.fingerprint):
        raise FastloadError(f"{path} holds other data than its data set lists. Put the right file back.")
    return beton
