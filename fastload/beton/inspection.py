"""Describing a beton, and checking every byte of it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastload.beton.layout import Kind
from fastload.beton.reader import Beton
from fastload.errors import FastloadError

_PIECE_BYTES = 16 << 20


def describe(beton: Beton) -> dict[str, Any]:
    fields, rows = beton.structure.fields, beton.structure.rows
    summary: dict[str, Any] = {
        "file": str(beton.path),
        "written_by": "fastload" if beton.structure.catalog else "FFCV",
        "samples": len(beton),
        "bytes": beton.file.size,
        "page_bytes": beton.structure.page_bytes,
        "fingerprint": beton.fingerprint,
        "fields": {
            name: "mask" if name in beton.structure.masks else field.kind.name.lower() for name, field in fields.items()
        },
        "classes": beton.classes,
        "pixels": beton.pixels.model_dump(mode="json"),
        "images": {},
        "labels": {},
    }
    for name, field in fields.items() if len(beton) else ():
        if field.kind == Kind.IMAGE:
            columns = {
                "width": rows[name]["width"],
                "height": rows[name]["height"],
                "bytes": beton.structure.lengths[name],
            }
            jpeg, raw, packed = np.bincount(rows[name]["mode"], minlength=3).tolist()
            counts = {"jpeg": jpeg, "raw": raw} | ({"packed": packed} if packed else {})
            summary["images"][name] = counts | {key: _range(column) for key, column in columns.items()}
        elif field.kind == Kind.INT and (name == "label" or not beton.structure.catalog):
            labels, sizes = np.unique(rows[name], return_counts=True)
            summary["labels"][name] = {
                "unlabelled": int(sizes[labels == -1].sum()),
                "distinct": int((labels != -1).sum()),
            }
            if (labels != -1).any():
                summary["labels"][name]["per_class"] = _range(sizes[labels != -1])
    return summary


def _range(values: Any) -> dict[str, int]:
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}


def find_damage(beton: Beton, on_progress: Callable[[int], None]) -> Iterator[str]:
    """Opening has checked the header, the table and the catalog's head. This checks all other bytes.

    FFCV's files have no checksums, so of those it can only check that every field decodes.
    """
    catalog, rows = beton.structure.catalog, beton.structure.rows
    if catalog and not catalog.sections_intact:
        yield f"The source paths and checksums in {beton.path} are damaged."
        catalog = None
    end = beton.structure.blobs.start
    for index in range(len(beton)):
        on_progress(index + 1)
        if catalog is None:
            try:
                beton[index]
            except FastloadError as error:
                yield str(error)
            continue
        for name in catalog.checksums:
            stored, pointer = beton.stored_bytes(name, index), int(rows[name]["pointer"][index])
            if not beton.passes_checksum(name, index, stored):
                yield str(beton.sample_error(index, "it fails its checksum"))
                end = -1  # The blob's length may be what is damaged, so its end is unknown.
                break
            if 0 <= end < pointer and _any_set(beton, end, pointer):
                yield f"The padding before sample {index} of {beton.path} is not zero. No sample is affected."
            end = pointer + len(stored)


def _any_set(beton: Beton, start: int, stop: int) -> bool:
    return any(beton.file.read(at, min(at + _PIECE_BYTES, stop)).any() for at in range(start, stop, _PIECE_BYTES))
