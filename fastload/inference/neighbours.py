"""Finding the pairs of vectors whose cosine reaches a threshold. All vectors have unit length.

Within one set, each vector is compared with those before it. So of any number of copies, every one but the first is
the second of some pair.
"""

import importlib.util
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastload.errors import missing_extra
from fastload.evaluation.devices import spread
from fastload.inference.vectors import Rows
from fastload.wording import counted

MOST_PARTNERS = 16  # Without this limit, 100,000 blank tiles would make five billion pairs.
# Up to this many comparisons, the search is exact. docs/benchmarks.md has the times from which the first is chosen.
MOST_EXACT_COMPARISONS = {"cpu": 5 * 10**9, "cuda": 5 * 10**13}
_QUERY_ROWS, _BANK_ROWS = {"cpu": 2048, "cuda": 32_768}, 4096
_INDEX_BYTES = 2 << 30  # More vectors than fit in this are searched one shard after the other.
_PROBED_CELLS, _TRAINING_ROWS_PER_CELL = 8, 40
_ROUNDING_MARGIN = 0.02  # The index holds a byte for each value, so its cosines are off by less than this.


class Pairs(NamedTuple):
    first: NDArray[np.int64]
    second: NDArray[np.int64]
    scores: NDArray[np.float32]  # A search gives cosines.


Found = tuple[float, Pairs]  # This has the fraction of the search that is done, and the pairs found since the last one.


def is_exact(firsts: int, seconds: int | None, devices: Sequence[torch.device]) -> bool:
    """`seconds` is None within one set. Raises if the search would need the index, and that is not installed."""
    comparisons = firsts * firsts // 2 if seconds is None else firsts * seconds
    if comparisons <= MOST_EXACT_COMPARISONS[devices[0].type] * len(devices):
        return True
    if not importlib.util.find_spec("faiss"):
        raise missing_extra(f"Searching among {counted(firsts + (seconds or 0), 'image')}", "search")
    return False


def exact(bank: Rows, queries: Rows, threshold: float, devices: Sequence[torch.device]) -> Iterator[Found]:
    """`bank` has the first of each pair. Within one set, it is the same as `queries`."""
    is_one_set, size = bank == queries, _QUERY_ROWS[devices[0].type]

    def work(place: int, starts: range) -> Generator[Pairs, None, None]:
        for start in starts:
            block = torch.from_numpy(queries.read(start, start + size)).to(devices[place])
            best = _Best(len(block), threshold, block.device)
            for first in range(0, start + len(block) if is_one_set else bank.size, _BANK_ROWS):
                part = torch.from_numpy(bank.read(first, first + _BANK_ROWS)).to(block.device)
                best.compare(block, part, first, start if is_one_set else None)
            yield best.pairs(start)

    starts = range(0, queries.size, size)
    with closing(spread(work, starts, devices)) as results:
        for number, pairs in enumerate(results, 1):
            yield (number / len(starts)) ** (2 if is_one_set else 1), pairs


def indexed(bank: Rows, queries: Rows, threshold: float) -> Iterator[Found]:
    """Searches with faiss's inverted file, which looks only in the cells nearest to a query and so may miss a pair.

    The cosines of what it finds are computed again from the exact vectors.
    """
    is_one_set, size, shard_rows = bank == queries, _QUERY_ROWS["cpu"], _INDEX_BYTES // bank.row_shape[0]
    mapped = np.memmap(bank.path, np.float32, "r").reshape(-1, *bank.row_shape)
    index, shards = _trained_index(mapped, min(len(mapped), shard_rows)), range(0, len(mapped), shard_rows)
    for number, begin in enumerate(shards):
        end = min(begin + shard_rows, len(mapped))
        index.reset()
        for first in () if is_one_set else range(begin, end, size):
            index.add(bank.read(first, min(first + size, end)))
        for start in range(begin if is_one_set else 0, queries.size, size):
            block = queries.read(start, start + size)
            best = _Best(len(block), threshold, torch.device("cpu"))
            rough, places = index.search(block, MOST_PARTNERS)
            rows, columns = np.nonzero((places >= 0) & (rough >= threshold - _ROUNDING_MARGIN))
            best.places[rows, columns] = partners = torch.from_numpy(begin + places[rows, columns])
            best.cosines[rows, columns] = torch.from_numpy((block[rows] * mapped[partners.numpy()]).sum(1))
            if is_one_set and start < end:  # The block joins the index only after it has been compared with itself.
                best.compare(torch.from_numpy(block), torch.from_numpy(block[: end - start]), start, start)
                index.add(block[: end - start])
            yield (number + (start + len(block)) / queries.size) / len(shards), best.pairs(start)


def _trained_index(vectors: NDArray[np.float32], capacity: int) -> Any:
    import faiss

    cells = max(min(round(2 * math.sqrt(capacity)), len(vectors) // _TRAINING_ROWS_PER_CELL), 1)
    index: Any = faiss.index_factory(vectors.shape[1], f"IVF{cells},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid, index.nprobe = 1, _PROBED_CELLS
    sample = np.random.default_rng(0).choice(len(vectors), min(cells * _TRAINING_ROWS_PER_CELL, len(vectors)), False)
    index.train(vectors[np.sort(sample)])
    return index


class _Best:
    """The most similar partners so far, for each of a block of queries."""

    def __init__(self, count: int, threshold: float, device: torch.device) -> None:
        self._threshold = threshold - 1e-6  # The cosine of two copies is 1 only up to rounding.
        self.cosines = torch.full((count, MOST_PARTNERS), -torch.inf, device=device)
        self.places = torch.zeros(count, MOST_PARTNERS, dtype=torch.int64, device=device)

    def compare(self, block: Tensor, part: Tensor, part_start: int, block_start: int | None) -> None:
        """With `block_start`, both are of one set, and a query meets only the vectors before it."""
        cosines = block @ part.T
        if block_start is not None and part_start + len(part) > block_start:
            is_later = torch.ones_like(cosines, dtype=torch.bool).triu_(block_start - part_start)
            cosines.masked_fill_(is_later, -torch.inf)
        rows = (cosines.amax(1) >= self._threshold).nonzero()[:, 0]  # Sorting is slow, and few rows need it.
        more, places = cosines[rows].topk(min(MOST_PARTNERS, len(part)), dim=1)
        self.cosines[rows], kept = torch.cat([self.cosines[rows], more], 1).topk(MOST_PARTNERS, dim=1)
        self.places[rows] = torch.cat([self.places[rows], part_start + places], 1).gather(1, kept)

    def pairs(self, block_start: int) -> Pairs:
        cosines, places = self.cosines.cpu().numpy(), self.places.cpu().numpy()
        rows, columns = np.nonzero(cosines >= self._threshold)
        return Pairs(places[rows, columns], block_start + rows, cosines[rows, columns].clip(max=1))
