"""Finding the pairs of vectors whose cosine reaches a threshold, for `similar` and `select`. All have unit length.

Within one set, each vector is compared with those before it. So of any number of copies, every one but the first is
the second of some pair.

Where there are too many to compare all with all, k-means divides them into cells, and a query meets only the members
of the cells nearest to it. That may miss a pair, but the cosines of those that it finds are exact.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastload.evaluation.devices import spread
from fastload.hardware.products import linear
from fastload.inference import kmeans
from fastload.inference.inputs import Indices
from fastload.inference.vectors import Rows
from fastload.terminal import progress

MOST_PARTNERS = 16  # Without this limit, 100,000 blank tiles would make five billion pairs.
ROUNDING = 1e-5  # The cosine of two equal vectors is 1 only up to this.
# Up to this many comparisons, the search is exact. docs/benchmarks.md has the times from which the first is chosen.
MOST_EXACT_COMPARISONS = {"cpu": 5 * 10**9, "cuda": 5 * 10**13}
# In place of fewer comparisons than this, a walk through the cells saves nothing, even if they are at hand.
_FEWEST_COMPARISONS_BY_CELLS = {"cpu": 5 * 10**7, "cuda": 10**11}
_QUERY_ROWS, _BANK_ROWS = {"cpu": 2048, "cuda": 32_768}, 2048  # One product has at most so many.
# A search by cells holds this much of the queries, and as much of the bank. With less, its products would be tiny.
_BLOCK_BYTES = 1 << 30
_PROBED_CELLS, _TRAINING_ROWS_PER_CELL, _TRAINING_ITERATIONS = 16, 32, 5
_MOST_CELLS = np.iinfo(np.int16).max
_ROWS_TO_PLACE_AT_ONCE = 32_768


class Pairs(NamedTuple):
    first: NDArray[np.int64]
    second: NDArray[np.int64]
    scores: NDArray[np.float32]  # A search gives cosines.


Found = tuple[float, Pairs]  # This has the fraction of the search that is done, and the pairs found since the last one.


@dataclass(frozen=True)
class Points:
    """Some rows of a file of vectors. They are read only when they are needed."""

    rows: Rows
    indices: Indices  # These ascend.
    cells: NDArray[np.int16] | None = None  # Every row of the file has its nearest cells here, its own first.

    @classmethod
    def all_of(cls, rows: Rows) -> Self:
        return cls(rows, np.arange(rows.size))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: slice | NDArray[np.bool_] | Indices) -> Self:
        return replace(self, indices=self.indices[which])

    def load(self) -> Tensor:
        return torch.from_numpy(self.rows.take(self.indices))

    def sample(self, count: int, random: np.random.Generator) -> Self:
        return self[np.sort(random.choice(len(self), min(count, len(self)), replace=False))]


def prepared(bank: Rows, queries: Rows | None, devices: Sequence[torch.device]) -> tuple[Points, Points]:
    """Gives both sets for `search`, with cells if an exact search would take too long. Without `queries` it is one."""
    sets = [Points.all_of(rows) for rows in (bank, queries) if rows is not None]
    comparisons = bank.size**2 // 2 if queries is None else bank.size * queries.size
    if comparisons > MOST_EXACT_COMPARISONS[devices[0].type] * len(devices):
        centres = _cell_centres(sets[0], devices[0])
        sets = [replace(each, cells=_nearest_cells(each.rows, centres)) for each in sets]
    return sets[0], sets[-1]


def search(
    bank: Points, queries: Points, threshold: float, devices: Sequence[torch.device], partners: int = MOST_PARTNERS
) -> Iterator[Found]:
    """Pairs each query with its closest `partners` in the bank. Within one set, both are the same object."""
    is_one_set, kind = bank is queries, devices[0].type
    by_cells = bank.cells is not None and len(bank) * len(queries) >= _FEWEST_COMPARISONS_BY_CELLS[kind]
    query_rows, bank_rows = _QUERY_ROWS[kind], _BANK_ROWS
    if by_cells:
        query_rows = bank_rows = _BLOCK_BYTES // bank.rows.row_bytes

    def work(place: int, starts: range) -> Generator[Pairs, None, None]:
        for start in starts:
            block = queries[start : start + query_rows]
            best = _Best(block, threshold, partners, devices[place])
            for first in range(0, start + len(block) if is_one_set else len(bank), bank_rows):
                part = bank[first : first + bank_rows]
                meetings = _meetings_in_cells(block, part) if by_cells else [(_places(block), _places(part))]
                best.compare(part, meetings, only_earlier=is_one_set and first + len(part) > start)
            yield best.pairs()
            del best  # Its vectors go before the next block's come.

    starts = range(0, len(queries), query_rows)
    with closing(spread(work, starts, devices)) as results:
        for number, pairs in enumerate(results, 1):
            yield (number / len(starts)) ** (2 if is_one_set else 1), pairs


def _cell_centres(bank: Points, device: torch.device) -> Tensor:
    """With about √n cells, placing the vectors costs as much as searching them."""
    count, random = min(round(2 * math.sqrt(len(bank))), _MOST_CELLS), np.random.default_rng(0)
    sample = bank.sample(count * _TRAINING_ROWS_PER_CELL, random).load()
    # A short centroid would be near to everything, and its cell would be probed by every query.
    return F.normalize(kmeans.fit(sample, count, random, device, _TRAINING_ITERATIONS)).to(device)


def _nearest_cells(rows: Rows, centres: Tensor) -> NDArray[np.int16]:
    cells, done = np.empty((rows.size, min(_PROBED_CELLS, len(centres))), np.int16), 0
    with progress(len(cells), passing=True) as show:
        for read in rows.in_blocks(_ROWS_TO_PLACE_AT_ONCE):
            for block in kmeans.in_blocks(torch.from_numpy(read).to(centres.device), len(centres)):
                cells[done : done + len(block)] = linear(block, centres).topk(cells.shape[1]).indices.cpu().numpy()
                done += len(block)
            show(done, f"sorting the vectors into cells: {done:,}/{len(cells):,}")
    return cells


Meeting = tuple[Indices, Indices]  # These places among some queries are compared with these in a part of the bank.


def _places(points: Points) -> Indices:
    return np.arange(len(points))


def _meetings_in_cells(queries: Points, bank: Points) -> Iterator[Meeting]:
    assert queries.cells is not None
    assert bank.cells is not None
    visitors, members = _by_cell(queries.cells[queries.indices]), _by_cell(bank.cells[bank.indices, :1])
    for cell in sorted(visitors.keys() & members.keys()):
        yield from product(_pieces(visitors[cell], _QUERY_ROWS["cpu"]), _pieces(members[cell], _BANK_ROWS))


def _by_cell(cells: NDArray[np.int16]) -> dict[int, Indices]:
    """Lists for each cell the rows that name it."""
    sizes = np.bincount(cells.ravel())
    rows = np.argsort(cells.ravel(), kind="stable") // cells.shape[1]
    used = np.flatnonzero(sizes)
    return dict(zip(used.tolist(), np.split(rows, np.cumsum(sizes[used])[:-1]), strict=True))


def _pieces(places: Indices, size: int) -> list[Indices]:
    return [places[start : start + size] for start in range(0, len(places), size)]


class _Best:
    """The most similar partners so far, for each of a block of queries."""

    def __init__(self, queries: Points, threshold: float, partners: int, device: torch.device) -> None:
        self._vectors, self._indices = queries.load().to(device), torch.from_numpy(queries.indices).to(device)
        # A row's cosines descend, and a new partner must beat its last. A place without a partner has the index −1.
        self._cosines = torch.full((len(queries), partners), threshold - ROUNDING, device=device)
        self._partners = torch.full((len(queries), partners), -1, device=device)

    def compare(self, part: Points, meetings: Iterable[Meeting], only_earlier: bool) -> None:
        device, wanted = self._vectors.device, self._cosines.shape[1]
        vectors, indices = part.load().to(device), torch.from_numpy(part.indices).to(device)
        for meeting in meetings:
            rows, members = (torch.from_numpy(places).to(device) for places in meeting)
            cosines = linear(self._vectors.index_select(0, rows), vectors.index_select(0, members))
            if only_earlier:
                cosines.masked_fill_(indices[members] >= self._indices[rows, None], -torch.inf)
            # Sorting is slow, and few rows need it.
            if len(improved := (cosines.amax(1) > self._cosines[rows, -1]).nonzero()[:, 0]):
                rows, (more, places) = rows[improved], cosines[improved].topk(min(wanted, len(members)))
                self._cosines[rows], kept = torch.cat([self._cosines[rows], more], 1).topk(wanted)
                self._partners[rows] = torch.cat([self._partners[rows], indices[members[places]]], 1).gather(1, kept)

    def pairs(self) -> Pairs:
        cosines, partners, indices = (each.cpu().numpy() for each in (self._cosines, self._partners, self._indices))
        rows, columns = np.nonzero(partners >= 0)
        return Pairs(partners[rows, columns], indices[rows], cosines[rows, columns].clip(max=1))
