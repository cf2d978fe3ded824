"""Which image of a pair stays, within one set. `convert --exclude` leaves out the second, so that is put second.

Images go by their rank here: 0 is the one with the most pixels, and of equal ones the earlier has the lower rank.
"""

import numpy as np

from fastload.inference.inputs import Indices


def shortcuts(better: Indices, worse: Indices, count: int) -> tuple[Indices, Indices]:
    """Pairs each image with the best one that a chain of pairs leads to, unless those two are a pair already.

    The search gives an image only its closest partners. Among hundreds of copies, those may all be left out.
    """
    ranks = np.arange(count)
    best = ranks.copy()
    np.minimum.at(best, worse, better)
    while not np.array_equal(further := best[best], best):
        best = further
    is_new = best != ranks
    is_new[worse[best[worse] == better]] = False
    return best[is_new], ranks[is_new]


def with_the_copy_second(better: Indices, worse: Indices, count: int) -> tuple[Indices, Indices]:
    """Orders each pair so that every image that comes second has a partner that never does.

    In a chain, as in the frames of a video, each image resembles the next, but the ends differ. So an image stays
    unless a better partner stays, and then it comes first in all its pairs.
    """
    stays, order = np.ones(count, bool), np.argsort(worse)
    for one, other in zip(better[order], worse[order], strict=True):
        if stays[one]:
            stays[other] = False
    return np.where(stays[worse], worse, better), np.where(stays[worse], better, worse)
