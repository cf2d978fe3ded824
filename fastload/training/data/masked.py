"""Training on the images of betons and their masks of classes."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

from fastload.beton.mask_format import MASK_FIELD, describe_shares
from fastload.data.data_set import DataSet
from fastload.errors import UsageError
from fastload.loader.augment.recipes import Recipe
from fastload.runs.checkpoints import Checkpoint
from fastload.training.advanced_method import LabelCounts
from fastload.training.config.settings import RunSettings
from fastload.training.data.betons import BetonData
from fastload.training.data.labelled import other_head_error, require_no_new_classes
from fastload.training.data.training_data import ResumedData
from fastload.wording import counted, examples, option


class MaskedData(BetonData):
    """Its classes are those of the masks, and its batches have the masks among their fields."""

    def __init__(self, betons: DataSet) -> None:
        super().__init__(betons)
        if betons.mask_format is None:
            lacking = next(source.path for source in betons.sources if source.mask_format is None)
            raise UsageError(
                f"{lacking} has no masks of classes, so there is nothing to segment by. Convert the images with "
                f"{option('masks')}, which takes a folder of masks or a COCO file."
            )
        if (betons.mask_pixels[:-1] > 0).sum() < 2:
            raise UsageError(
                f"The masks of {betons} show fewer than two classes, so there is nothing to tell apart. If their "
                "background is ignored, convert them with it as a class."
            )
        self.mask_format = betons.mask_format

    def with_settings(self, settings: RunSettings) -> Self:
        return super().with_settings(settings.changed({"data.fields": (MASK_FIELD, *settings.data.fields)}))

    def resumed(self, checkpoint: Checkpoint, adds_new_data: bool) -> ResumedData:
        resumed = super().resumed(checkpoint, adds_new_data)
        require_no_new_classes(resumed.data.classes, checkpoint, self)
        return resumed

    def _require_labels_of(self, checkpoint: Checkpoint) -> None:
        """Masks are not renumbered, so each class must have the number that it has in the head."""
        if self.classes[: len(saved := checkpoint.metadata["classes"])] != saved:
            problem = f"{self} has {self.mask_format}, and the run's head has {examples(saved, 8)}"
            raise other_head_error(problem, checkpoint)
        require_no_new_classes(self.classes, checkpoint, self)

    @property
    def classes(self) -> list[str]:
        return list(self.mask_format.classes)

    @cached_property
    def label_counts(self) -> LabelCounts:
        pixels = self.betons.mask_pixels[:-1].tolist()
        return LabelCounts(pixels, [sum(pixels)] * len(pixels), mask_format=self.mask_format)

    def describe(self, recipe: Recipe, drawn: int | None) -> Iterator[tuple[str, str]]:
        yield from super().describe(recipe, drawn)
        shares = describe_shares(self.classes, self.betons.mask_pixels.tolist())
        yield "masks", f"{counted(len(self.classes), 'class')}: {shares}"
