"""Copying vectors into a file in another order, without holding them all and without a read or a write for each."""

from pathlib import Path

import numpy as np

from fastload.inference.inputs import Indices
from fastload.inference.neighbours import Points
from fastload.inference.vectors import Rows, require_space

_REGION_BYTES = 256 << 20


def reordered(points: Points, order: Indices, path: Path) -> Rows:
    """Row n of the result is `points[order[n]]`. `order` names each of the points once.

    One pass appends each vector to the region of the file in which it belongs, and a second sorts each region.
    """
    result = Rows(path, points.rows.row_shape)
    require_space(path.parent, len(points) * result.row_bytes)
    size = max(_REGION_BYTES // result.row_bytes, 1)
    starts, destinations = range(0, len(points), size), np.argsort(order)
    regions, ends = destinations // size, list(starts)
    with path.open("wb") as file:
        for start in starts:
            vectors, its_regions = points[start : start + size].load().numpy(), regions[start : start + size]
            for region in np.unique(its_regions).tolist():
                arriving = vectors[its_regions == region]
                file.seek(ends[region] * result.row_bytes)
                file.write(arriving.data)
                ends[region] += len(arriving)
        file.flush()
        for region, start in enumerate(starts):
            vectors = result.read(start, ends[region])[np.argsort(destinations[regions == region])]
            file.seek(start * result.row_bytes)
            file.write(vectors.data)
    return result
