"""`fastload similar`: near-duplicates within a set of images, or between two.

A search among the model's vectors proposes pairs, and the pixels of the two whole images decide.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastload.converters.labels import pair_tables
from fastload.errors import FastloadError, UsageError
from fastload.files import replacing
from fastload.inference import neighbours, originals, vectors
from fastload.inference.candidates import WholeImageJob
from fastload.inference.embeddings.saved_job import SavedJob
from fastload.inference.inputs import Indices, Inputs
from fastload.inference.job import Job
from fastload.inference.miniatures import Miniatures, similarities
from fastload.inference.neighbours import Found, Pairs
from fastload.inference.plain_files import PlainFiles
from fastload.terminal import progress, say
from fastload.wording import counted, option

_MOST_PAIRS = 50_000_000  # They are sorted in memory, at about 50 bytes each.
_CANDIDATE_MARGIN = 0.2  # A pair's pixels are compared if its vectors' cosine is at most this far below the threshold.
_ROUNDING = 1e-5  # The similarity of two equal images is 1 only up to this.


def similar(
    job: WholeImageJob | SavedJob,
    own: Inputs,
    other: Inputs | None,
    threshold: float,
    split: str | None,
    out: Path | None,
) -> Path | list[pair_tables.Pair]:
    """Without `out`, it returns the table's rows. `split` is what `own` was opened with."""
    if isinstance(own, PlainFiles) and isinstance(other, PlainFiles):
        # A file that is in both sets would be paired with itself, so it stays only in the smaller one.
        own, other = (own.apart_from(other), other) if len(own) > len(other) else (own, other.apart_from(own))
    if other is not None and (other.fingerprint == own.fingerprint or not len(other)):
        raise UsageError(
            f"{own.name} and {other.name} are the same images. To search within them, leave out {option('to')}."
        )
    firsts = _candidate_vectors(job, own, "data")
    seconds = firsts if other is None else _candidate_vectors(job, other, "other")
    others = None if other is None else seconds.arrays["embeddings"]
    bank, queries = neighbours.prepared(firsts.arrays["embeddings"], others, job.devices)
    pairs = _collected(neighbours.search(bank, queries, threshold - _CANDIDATE_MARGIN, job.devices))
    if len(pairs.first) and other is None:
        pairs = _copies_within(pairs, job, firsts.inputs, threshold)
    elif len(pairs.first):
        pairs = _copies_between(pairs, job, firsts.inputs, seconds.inputs, threshold)
    rows = _named(pairs, firsts.inputs, seconds.inputs)
    _summarise(pairs, firsts.inputs, seconds.inputs, threshold, split, is_exact=bank.cells is None)
    if out is None:
        return list(rows)
    with replacing(out, job.folder) as partial:
        pair_tables.write(partial, rows)
    advice = (
        f" To leave out the second of each pair, pass {option('exclude', out)} to convert." if len(pairs.first) else ""
    )
    say(f"Wrote {out}.{advice}")
    return out


def _candidate_vectors(job: WholeImageJob | SavedJob, inputs: Inputs, name: str) -> vectors.Embedded:
    if isinstance(job, SavedJob):
        return job.with_layouts(inputs, name)
    return vectors.compute(job, inputs, name, for_cosines=True)


def _collected(search: Iterator[Found]) -> Pairs:
    parts, count = [], 0
    with progress(100, passing=True) as show:
        for fraction, pairs in search:
            parts.append(pairs)
            if (count := count + len(pairs.first)) > _MOST_PAIRS:
                raise FastloadError(
                    f"There are more than {_MOST_PAIRS:,} pairs to compare. Raise {option('threshold')}, or search a "
                    "part of the images at a time."
                )
            show(round(100 * fraction), f"searching: {fraction:.0%}, {counted(count, 'candidate')} so far")
    return _joined(parts)


def _copies_between(candidates: Pairs, job: Job | SavedJob, firsts: Inputs, seconds: Inputs, threshold: float) -> Pairs:
    first, second, _ = candidates
    ours = Miniatures(firsts, first, job.view, job.folder / "data.f16")
    theirs = Miniatures(seconds, second, job.view, job.folder / "other.f16")
    return _sorted(_reaching(threshold, Pairs(first, second, similarities(ours, first, theirs, second, job.devices))))


def _copies_within(candidates: Pairs, job: Job | SavedJob, inputs: Inputs, threshold: float) -> Pairs:
    indices = np.union1d(candidates.first, candidates.second)
    images = Miniatures(inputs, indices, job.view, job.folder / "data.f16")
    by_rank = indices[np.argsort(-images.sizes(indices).prod(1), kind="stable")]
    ranks = np.zeros(len(inputs), np.int64)
    ranks[by_rank] = np.arange(len(by_rank))

    def copies_among(better: Indices, worse: Indices) -> Pairs:
        scores = similarities(images, by_rank[better], images, by_rank[worse], job.devices)
        return _reaching(threshold, Pairs(better, worse, scores))

    found = copies_among(*np.sort([ranks[candidates.first], ranks[candidates.second]], axis=0))
    found = _joined([found, copies_among(*originals.shortcuts(found.first, found.second, len(by_rank)))])
    first, second = originals.with_the_copy_second(found.first, found.second, len(by_rank))
    return _sorted(Pairs(by_rank[first], by_rank[second], found.scores))


def _joined(parts: list[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _reaching(threshold: float, pairs: Pairs) -> Pairs:
    is_copy = pairs.scores >= threshold - _ROUNDING
    return Pairs(pairs.first[is_copy], pairs.second[is_copy], pairs.scores[is_copy])


def _sorted(pairs: Pairs) -> Pairs:
    """The most similar come first."""
    order = np.lexsort((pairs.second, pairs.first, -pairs.scores.round(pair_tables.DIGITS)))
    return Pairs(pairs.first[order], pairs.second[order], pairs.scores[order])


def _named(pairs: Pairs, firsts: Inputs, seconds: Inputs) -> Iterator[pair_tables.Pair]:
    """If a name in the table could mean an image of either set, every name begins with its set's."""
    before_first = before_second = ""
    if firsts is not seconds and (_any_in(seconds, firsts, pairs.first) or _any_in(firsts, seconds, pairs.second)):
        before_first, before_second = f"{firsts.name}/", f"{seconds.name}/"
    for first, second, score in zip(*pairs, strict=True):
        yield before_first + firsts.source(int(first)), before_second + seconds.source(int(second)), float(score)


def _any_in(searched: Inputs, owner: Inputs, indices: np.ndarray) -> bool:
    """Whether `searched` has an image with the name of one of those of `owner`."""
    return not {owner.source(index) for index in np.unique(indices).tolist()}.isdisjoint(searched.sources())


def _summarise(
    pairs: Pairs, firsts: Inputs, seconds: Inputs, threshold: float, split: str | None, is_exact: bool
) -> None:
    repeats = len(np.unique(pairs.second))
    first_set = f"the {split} split of {firsts.name}" if split else firsts.name
    where = "another one, which stays" if firsts is seconds else f"one in {first_set}"
    say(
        f"{counted(len(pairs.first), 'pair')} with a similarity of at least {threshold:g}: {repeats:,} of the "
        f"{counted(len(seconds), 'image')} in {seconds.name} resemble{'s' * (repeats == 1)} {where}."
        + ("" if is_exact else " So many images are searched by cells, which may miss a few pairs.")
    )
