"""Training on those images of betons that have a label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fastload.data.classes import numbered
from fastload.errors import UsageError
from fastload.loader.augment.recipes import Recipe
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order.shuffle import Order, PagedOrder, RandomOrder
from fastload.models import heads
from fastload.runs.checkpoints import Checkpoint
from fastload.training.advanced_method import LabelCounts
from fastload.training.config.settings import RunSettings
from fastload.training.data.betons import BetonData
from fastload.wording import counted, examples, option

_LABELS_AT_ONCE = 1 << 16
_MOST_NAMED_CLASSES = 5


class LabelledData(BetonData):
    """Its length and its epochs count only the labelled images."""

    def __len__(self) -> int:
        return len(self.labelled)

    @cached_property
    def labelled(self) -> NDArray[np.int64]:
        """The indices, in rising order. FFCV's files have no mark for a missing label."""
        if self.betons.parts_without_checksums:
            return np.arange(len(self.betons))
        images = ImageSet(self.betons)
        _require_classes(images)
        known = (block[(labels >= 0).reshape(len(block), -1).any(1)] for block, labels in _labels_in_blocks(images))
        return np.concatenate(list(known))

    def with_settings(self, settings: RunSettings) -> Self:
        if settings.data.label_field and not self.betons.parts_without_checksums:
            raise UsageError(f"data.label_field is for FFCV's files, and {self} knows its classes. Leave it out.")
        if settings.data.weights and len(self) < len(self.betons):
            raise UsageError(
                f"{option('weights')} mixes all images of each data set, and {len(self.betons) - len(self):,} have no "
                "label. Leave it out, or convert only the labelled images."
            )
        data = super().with_settings(settings)
        _require_classes(data.images)
        return data

    def _require_labels_of(self, checkpoint: Checkpoint) -> None:
        require_no_new_classes(self.betons.classes, checkpoint, self)
        entry = (checkpoint.metadata.get("backbone") or {}).get("head")
        head = entry and heads.from_entry(entry, checkpoint.path)
        if isinstance(head, heads.ClassHead) and head.is_multi_label != self.betons.is_multi_label:
            kinds = ("several classes", "one class") if self.betons.is_multi_label else ("one class", "several classes")
            raise other_head_error(f"{self} has {kinds[0]} an image, and the run's head is for {kinds[1]}", checkpoint)

    @property
    def classes(self) -> list[str]:
        return self.betons.classes or numbered(self.images.class_count - 1)

    @cached_property
    def label_counts(self) -> LabelCounts:
        """In a mixture, an image counts as often as an epoch draws it."""
        classes, is_multi_label = len(self.classes), self.images.is_multi_label
        source_ends = np.cumsum([len(source) for source in self.betons.sources])
        passes, having, known = np.array(self.betons.passes_per_epoch), np.zeros(classes), np.zeros(classes)
        for block, labels in _labels_in_blocks(self.images):
            draws = passes[np.searchsorted(source_ends, block, side="right")]
            if is_multi_label:
                having, known = having + draws @ (labels > 0), known + draws @ (labels >= 0)
            else:
                having += np.bincount(labels[labels >= 0], draws[labels >= 0], classes)
                known += draws[labels >= 0].sum()
        return LabelCounts(having.tolist(), known.tolist(), is_multi_label)

    def describe(self, recipe: Recipe, drawn: int | None) -> Iterator[tuple[str, str]]:
        yield from super().describe(recipe, drawn)
        counts = self.label_counts.having
        fewest, most = round(min(filter(None, counts), default=0)), round(max(counts))
        sizes = ("" if fewest == most else f"{fewest:,} to ") + counted(most, "image")
        several = ", and an image may have several" if self.label_counts.is_multi_label else ""
        yield "labels", f"{counted(len(counts), 'class')} of {sizes} each{several}"
        if left_out := len(self.betons) - len(self):
            yield "", f"left out: {counted(left_out, 'image')} without a label"
        if empty := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            more = f" and {len(empty) - _MOST_NAMED_CLASSES:,} more" if len(empty) > _MOST_NAMED_CLASSES else ""
            yield "", f"not learnt, for want of a training image: {', '.join(empty[:_MOST_NAMED_CLASSES])}{more}"

    def order(self, settings: RunSettings, recipes: Sequence[Recipe], warn: bool) -> Order:
        of_all = super().order(settings, recipes, warn)
        if len(self) == len(self.betons):
            return of_all
        is_paged = isinstance(of_all, PagedOrder)
        inner = replace(of_all, count=len(self)) if is_paged else RandomOrder(len(self), settings.seed)  # type: ignore[type-var]
        return _AmongSome(inner, self.labelled)


@dataclass(frozen=True, eq=False)
class _AmongSome(Order):
    """`inner` orders the places in `indices`."""

    inner: Order
    indices: NDArray[np.int64]

    def samples(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        """Mixing may ask for the position after the last, and then takes the last sample for its own partner."""
        return self.indices[self.inner.samples(epoch, start, min(stop, len(self.indices)))]

    def window(self, epoch: int, position: int) -> int | None:
        return self.inner.window(epoch, position)


def require_no_new_classes(classes: Sequence[str], checkpoint: Checkpoint, data: BetonData) -> None:
    """`classes` begin with the run's own."""
    if gained := classes[len(checkpoint.metadata["classes"]) :]:
        problem = f"{data} has gained {counted(len(gained), 'class')}, which the run's head does not have"
        raise other_head_error(f"{problem}: {examples(gained)}", checkpoint)


def other_head_error(problem: str, checkpoint: Checkpoint) -> UsageError:
    return UsageError(
        f"{problem}. Start a new run with {option('out')}, from this one's weights: "
        f"{option('init', checkpoint.path.parent.parent)}."
    )


def _labels_in_blocks(images: ImageSet) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    for start in range(0, len(images), _LABELS_AT_ONCE):
        block = np.arange(start, min(start + _LABELS_AT_ONCE, len(images)))
        yield block, images.labels(block)


def _require_classes(images: ImageSet) -> None:
    if images.is_multi_label or images.class_count > 1:
        return
    found = "only one class" if images.class_count else "no class labels"
    raise UsageError(
        f"{images.data} has {found}, so there is nothing to tell apart. Convert class folders, or pass "
        f"{option('labels')} to convert."
    )
