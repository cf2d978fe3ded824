"""Checking every byte of a beton."""

from collections.abc import Callable, Iterator

from fastload.beton.reader import Beton
from fastload.errors import FastloadError

_PIECE_BYTES = 16 << 20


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
