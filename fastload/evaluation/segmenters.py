"""Judging a segmenter: one confusion matrix of all pixels, at the masks' own size."""

import math
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fastload.beton.mask_format import MASK_FIELD, MaskFormat, default_colour
from fastload.errors import UsageError
from fastload.evaluation import measures
from fastload.evaluation.devices import device_of, spread
from fastload.evaluation.features import Chosen, Watcher, from_all_ranks, joined, own_part, rank_and_world_size
from fastload.evaluation.judgement import Confusion, Judge, Judgement, Mistake, NotFinite, OnlyOnce
from fastload.evaluation.measures import Integers, Overlaps
from fastload.evaluation.queries import Queries, match_classes
from fastload.evaluation.whole_images import WholeImage
from fastload.evaluation.windows import mask_of
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.io.image_set import ImageSet
from fastload.models.heads import PixelHead, Predictor
from fastload.runs.preview import display_for
from fastload.wording import option

_PIXELS_AT_ONCE = 1 << 22
_SHOWN_PERCENTILES = (0, 1, 5, 25, 50, 100)  # Among the queries from the worst to the best, these get a picture.
_PICTURE_SIDE, _GAP, _OPACITY = 196, 4, 0.55


def has_masks(images: ImageSet) -> bool:
    """Whether some pixel has a class."""
    return images.data.mask_format is not None and bool(images.data.mask_pixels[:-1].any())


def require_masks(images: ImageSet) -> MaskFormat:
    data = images.data
    if data.mask_format is None or not has_masks(images):
        raise UsageError(f"{data} has no masks of classes to judge a segmenter by. Convert it with {option('masks')}.")
    return data.mask_format


class MaskJudge(Judge):
    key = "miou"

    def __init__(self, head: PixelHead, chosen: Chosen, view: CenterCrop, model: object) -> None:
        images, self._format, self._view = chosen.images, require_masks(chosen.images), view
        self.queries = Queries(chosen)
        self._with_masks = ImageSet(images.data, images.image.field, fields=[MASK_FIELD])
        self._classes = match_classes(self._format.classes, head.classes, images.data, model)
        others = map(default_colour, range(len(self._format.classes), len(self._classes.names)))
        self._colours = [*self._format.colours, *others]

    def judge(
        self, predictors: Sequence[Predictor], watch: Watcher, decoder: str = "auto", frozen: OnlyOnce | None = None
    ) -> Judgement:
        confusion, overlaps = self._count(predictors, watch)
        if not len(confusion.counts):
            raise UsageError(f"The queries of {self.queries.images.data} have only ignored pixels. Take more of them.")
        answers, figures = measures.mean_iou(overlaps, self.queries.groups, self.queries.name)
        pixels = np.bincount(confusion.truths, confusion.counts)
        blind = float(pixels.max() / pixels.sum() / np.count_nonzero(pixels))
        mistakes = self._samples(overlaps)
        return Judgement(self.key, answers, self._classes, figures, blind, mistakes, confusion, colours=self._colours)

    def pictures(
        self, predictor: Predictor, judgement: Judgement, decoder: str, rgb_bands: Sequence[str]
    ) -> list[Image.Image]:
        display, pictures = display_for(self.queries.images.pixels, self._view, rgb_bands), []
        for place, _ in judgement.mistakes:
            image, truth, given = self._masks(predictor, place)
            photo = ImageOps.contain(Image.fromarray(display.of_stored(image.values)[0]), (_PICTURE_SIDE,) * 2)
            row = Image.new("RGB", (3 * photo.width + 2 * _GAP, photo.height), "white")
            for column, cell in enumerate([photo, self._overlaid(photo, truth), self._overlaid(photo, given)]):
                row.paste(cell, (column * (photo.width + _GAP), 0))
            pictures.append(row)
        return pictures

    def _masks(self, predictor: Predictor, place: int) -> tuple[WholeImage, NDArray[Any], NDArray[Any]]:
        """A query's image, its true mask, and the model's, which has the numbers of the matched classes."""
        index = int(self.queries.indices[place])
        image = WholeImage.stored(self.queries.images, index, self._view)
        truth = self._with_masks.fields[MASK_FIELD].value(self._with_masks.locate(np.array([index])), 0)
        truth = np.where(truth == self._format.ignored, np.int16(-1), truth.astype(np.int16))
        return image, truth, self._classes.of_model.astype(np.int16)[mask_of(predictor, image)]

    def _count(self, predictors: Sequence[Predictor], watch: Watcher) -> tuple[Confusion, Overlaps]:
        """Each rank takes its part of the queries, and gets the counts of all."""
        classes, total, (_, world_size) = len(self._classes.names), len(self.queries), rank_and_world_size()
        own, turns = own_part(np.arange(total)).tolist(), range(math.ceil(total / world_size))
        cells, rows, is_finite = Counter[int](), [np.empty((0, len(Overlaps._fields)), np.int64)], True

        def work(device: int, own_turns: range) -> Generator[Counter[int], None, None]:
            nonlocal is_finite
            for turn in own_turns:  # The last turn may lie beyond this rank's part.
                counts = Counter[int]()
                try:
                    if is_finite and turn < len(own):
                        counts = _cells_of(*self._masks(predictors[device], own[turn])[1:], classes)
                except NotFinite:  # The other ranks must not be left waiting.
                    is_finite = False
                yield counts

        with closing(spread(work, turns, list(map(device_of, predictors)))) as results:
            for turn, counts in zip(turns, results, strict=True):
                if counts:
                    cells.update(counts)
                    rows.append(_overlaps_of(own[turn], _as_confusion(_as_rows(counts), classes)))
                done = min((turn + 1) * world_size, total)
                watch(done / total, f"masks of {done:,}/{total:,} images")
        if not all(from_all_ranks(is_finite)):
            raise NotFinite("The model's logits are not finite.")
        all_cells, all_rows = (joined(torch.from_numpy(each)).numpy() for each in (_as_rows(cells), np.vstack(rows)))
        return _as_confusion(all_cells, classes), Overlaps(*all_rows.T)

    def _samples(self, overlaps: Overlaps) -> list[Mistake]:
        """Only the classes that an image truly has count here, or a few stray pixels would make it the worst."""
        is_true = overlaps.truths > 0
        places, which, classes = np.unique(overlaps.queries[is_true], return_inverse=True, return_counts=True)
        means = np.bincount(which, (overlaps.intersections / overlaps.unions)[is_true]) / classes
        return [
            Mistake(int(places[at]), f"mean IoU of its classes {means[at]:.0%}")
            for at in np.argsort(means, kind="stable")[shown_ranks(len(places))]
        ]

    def _overlaid(self, photo: Image.Image, mask: NDArray[Any]) -> Image.Image:
        """The photo turns grey, so that its own colours do not pass for a class. Ignored pixels are white."""
        rows, columns = (
            ((np.arange(small) + 0.5) * large / small).astype(int)
            for small, large in zip(photo.size[::-1], mask.shape, strict=True)
        )
        colours = np.array([*self._colours, (255, 255, 255)], np.uint8)[mask[np.ix_(rows, columns)]]
        return Image.blend(photo.convert("L").convert("RGB"), Image.fromarray(colours), _OPACITY)


def _cells_of(truth: NDArray[Any], given: NDArray[Any], classes: int) -> Counter[int]:
    """Counts the pixels in each cell of the flattened confusion matrix. A truth of -1 is ignored."""
    cells, truth, given = Counter[int](), truth.ravel(), given.ravel()
    for start in range(0, len(truth), _PIXELS_AT_ONCE):
        part = slice(start, start + _PIXELS_AT_ONCE)
        codes, counts = np.unique(truth[part].astype(np.int32) * classes + given[part], return_counts=True)
        cells.update(dict(zip(codes[codes >= 0].tolist(), counts[codes >= 0].tolist(), strict=True)))
    return cells


def _as_rows(cells: Counter[int]) -> Integers:
    return np.array(list(cells.items()), np.int64).reshape(-1, 2)


def _as_confusion(rows: Integers, classes: int) -> Confusion:
    """Each row has a cell and a count. Those of the same cell are added up."""
    cells, places = np.unique(rows[:, 0], return_inverse=True)
    return Confusion(cells // classes, cells % classes, np.bincount(places, rows[:, 1]).astype(np.int64))


def _overlaps_of(place: int, confusion: Confusion) -> Integers:
    """One query's rows of `Overlaps`."""
    truths, answers, counts = confusion
    present = np.union1d(truths, answers)
    true, given, both = (
        np.bincount(np.searchsorted(present, classes), pixels, len(present))
        for classes, pixels in ((truths, counts), (answers, counts), (truths, counts * (truths == answers)))
    )
    return np.column_stack([np.full(len(present), place), present, both, true + given - both, true]).astype(np.int64)


def shown_ranks(queries: int) -> list[int]:
    """Among few queries, two percentiles would be the same image, so the later one moves on to the next."""
    ranks = [-1]
    for percentile in _SHOWN_PERCENTILES:
        ranks.append(max(percentile * (queries - 1) // 100, ranks[-1] + 1))
    return [rank for rank in ranks[1:] if rank < queries]
