"""Bytes that only a holder of a data set knows. Nodes derive their job's key from them.

The fingerprint cannot serve, since checkpoints, lists of parts and `inspect` show it. The checksums of single samples
lie only in the betons themselves. They are read with the index, and a damaged image does not change them, so that
image is still named when its turn comes.
"""

import hashlib

import numpy as np

from fastload.beton.reader import Beton
from fastload.data.data_set import DataSet

_PARTS, _SAMPLES_OF_A_PART = 64, 256


def private_digest(data: DataSet) -> bytes:
    """It draws on every source, and on parts from the first to the last, so public data in a mixture gives no key."""
    digest = hashlib.sha256()
    for number in _chosen_parts(data):
        part = data.parts[number]
        digest.update(_checksums(data, number) if part.has_checksums else _images(part.whole()))
    return digest.digest()


def _chosen_parts(data: DataSet) -> list[int]:
    chosen, first = [], 0
    for source in data.sources:
        filled = [number for number, part in enumerate(source.parts, first) if len(part)]
        count = min(max(_PARTS // len(data.sources), 2), len(filled))
        chosen += [filled[place * (len(filled) - 1) // max(count - 1, 1)] for place in range(count)]
        first += len(source.parts)
    return chosen


def _checksums(data: DataSet, number: int) -> bytes:
    places = np.arange(min(data.parts[number].facts.samples, _SAMPLES_OF_A_PART))
    [(_, _, entries)] = data.entries(np.full(len(places), number), places)
    assert entries.checksums is not None
    return b"".join(checksums.astype("<u4").tobytes() for checksums in entries.checksums.values())


def _images(beton: Beton) -> bytes:
    """FFCV stores no checksums. These are the images that opening the file has just read for its fingerprint."""
    digest = hashlib.sha256()
    for name in beton.structure.image_fields:
        for stored in beton.sampled_images(name):
            digest.update(stored.data)
    return digest.digest()
