"""Finding samples' rows, lengths and checksums without holding those of a whole data set."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.beton import layout
from fastload.beton.layout import Kind
from fastload.beton.structure import wrong_lengths
from fastload.data.facts import PAGE_SAMPLES, page_checksum
from fastload.data.parts import Part
from fastload.storage.remote_file import PARALLEL_REQUESTS, RemoteFile, results_of

# An index of up to the first size is kept whole as it is read. Of a larger one, only the second size is kept: such
# data is read in the paged order, which never comes back to a page soon.
_WHOLE_INDEX_BYTES, _RECENT_PAGES_BYTES = 512 << 20, 32 << 20
_PAGES_AT_ONCE = 128
_ATTEMPTS = 3

Integers = NDArray[np.int64]


class Entries(NamedTuple):
    """Some samples' entries of an index. They are copies, in the order in which the samples were asked for."""

    rows: NDArray[np.void]
    lengths: dict[str, NDArray[np.uint32]]
    checksums: dict[str, NDArray[np.uint32]] | None  # FFCV's files have none.


class HeldIndex:
    """The index of one part whose beton is open."""

    def __init__(self, part: Part) -> None:
        assert part.beton is not None
        self.parts, self._structure = [part], part.beton.structure
        # Rows are copied as plain bytes, since checksums cover their padding, which a copy of records leaves undefined.
        self._rows = self._structure.rows.view(f"V{self._structure.rows.itemsize}")

    def entries(self, parts: Integers, places: Integers, cancel: threading.Event | None) -> Entries:
        structure, catalog = self._structure, self._structure.catalog
        return Entries(
            self._rows.take(places).view(structure.rows.dtype),
            {name: lengths.take(places) for name, lengths in structure.lengths.items()},
            {name: sums.take(places) for name, sums in catalog.checksums.items()} if catalog else None,
        )


class PagedIndex:
    """The index of any number of parts that have the same fields, read page by page. Any thread may use it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self._fields = list(parts), parts[0].fields
        self._row_type = layout.row_type(self._fields)
        self._blob_fields = [field for field in self._fields if field.has_blob]
        blobs = (len(self._blob_fields),)
        self._entry = np.dtype(
            [("row", f"V{self._row_type.itemsize}"), ("lengths", "u4", blobs), ("checksums", "u4", blobs)]
        )
        self._first_pages = np.cumsum([0, *(part.facts.pages for part in parts)])
        pages, page_bytes = int(self._first_pages[-1]), PAGE_SAMPLES * self._entry.itemsize
        slots = pages if pages * page_bytes <= _WHOLE_INDEX_BYTES else _RECENT_PAGES_BYTES // page_bytes + 1
        # A slot holds one page, and takes memory only once it is filled.
        self._slots = np.empty((slots, PAGE_SAMPLES), self._entry)
        self._slot_of_page, self._page_in_slot = np.full(pages, -1), np.full(slots, -1)
        self._next_slot = 0
        self._lock = threading.Lock()

    def entries(self, parts: Integers, places: Integers, cancel: threading.Event | None) -> Entries:
        """`parts` count among this index's own, and `places` within each part."""
        pages, within = self._first_pages[parts] + places // PAGE_SAMPLES, places % PAGE_SAMPLES
        found, left = np.empty(len(pages), self._entry), np.arange(len(pages))
        with self._lock:
            while len(left):
                slots = self._slot_of_page[pages[left]]
                held = slots >= 0
                found[left[held]] = self._slots[slots[held], within[left[held]]]
                left = left[~held]
                if len(left):
                    self._load(np.unique(pages[left])[: min(_PAGES_AT_ONCE, len(self._slots))].tolist(), cancel)
        lengths, checksums = (
            {field.name: found[column][:, number] for number, field in enumerate(self._blob_fields)}
            for column in ("lengths", "checksums")
        )
        return Entries(found["row"].copy().view(self._row_type), lengths, checksums)

    def _load(self, pages: list[int], cancel: threading.Event | None) -> None:
        numbers = (np.searchsorted(self._first_pages, pages, "right") - 1).tolist()
        wanted = [(self.parts[n], page - int(self._first_pages[n])) for n, page in zip(numbers, pages, strict=True)]
        for page, (part, _), contents in zip(pages, wanted, self._read_pages(wanted, cancel), strict=True):
            slot, self._next_slot = self._next_slot, (self._next_slot + 1) % len(self._slots)
            if self._page_in_slot[slot] >= 0:
                self._slot_of_page[self._page_in_slot[slot]], self._page_in_slot[slot] = -1, -1
            self._fill(self._slots[slot], part, *contents)
            self._slot_of_page[page], self._page_in_slot[slot] = slot, page

    def _read_pages(
        self, wanted: list[tuple[Part, int]], cancel: threading.Event | None
    ) -> list[list[NDArray[np.uint8]]]:
        if not any(part.is_remote for part, _ in wanted):
            return [self._read_page(part, page, cancel) for part, page in wanted]
        threads = ThreadPoolExecutor(PARALLEL_REQUESTS, "fastload-index")
        try:
            return results_of([threads.submit(self._read_page, part, page, cancel) for part, page in wanted], cancel)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _read_page(self, part: Part, page: int, cancel: threading.Event | None) -> list[NDArray[np.uint8]]:
        file, spans = part.file(), part.facts.page_spans(self._fields, page)
        for _ in range(_ATTEMPTS):
            contents = [
                file.read(*span, cancel) if isinstance(file, RemoteFile) else file.read(*span) for span in spans
            ]
            if page_checksum(contents) == part.facts.page_checksums[8 * page : 8 * page + 8]:
                return contents
            for span in spans:
                file.forget(*span)
        raise part.other_data_error()

    def _fill(
        self,
        slot: NDArray[np.void],
        part: Part,
        rows: NDArray[np.uint8],
        table: NDArray[np.uint8],
        *checksums: NDArray[np.uint8],
    ) -> None:
        records = rows.view(self._row_type)
        entries = slot[: len(records)]
        entries["row"] = rows.view(self._entry["row"])
        entries["lengths"] = table.view(layout.TABLE_ENTRY)["length"].reshape(len(records), -1)
        # The workers size their memory by the part's facts, so a manifest that understates them must not pass.
        for number, field in enumerate(self._blob_fields):
            entries["checksums"][:, number] = checksums[number].view("<u4")
            facts, slots, lengths = part.facts.fields[field.name], records[field.name], entries["lengths"][:, number]
            wrong = wrong_lengths(field, slots, lengths) | (lengths > facts.most_bytes)
            if field.kind == Kind.IMAGE:
                widths, heights = slots["width"].astype(np.int64), slots["height"].astype(np.int64)
                wrong |= (np.maximum(widths, heights) > facts.longest_side) | (widths * heights > facts.most_pixels)
                wrong |= (widths < facts.least_width) | (heights < facts.least_height)
            if wrong.any():
                raise part.other_data_error()


Index = HeldIndex | PagedIndex
