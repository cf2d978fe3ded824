"""Asking a model with a head about labelled images, in a run and in `fastload eval`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext

from PIL import Image
from torch import Tensor

from fastload.errors import UsageError
from fastload.evaluation import classifiers, feature_maps
from fastload.evaluation.features import Chosen, Watcher, batches_for, raw_vectors
from fastload.evaluation.judgement import Judgement
from fastload.evaluation.queries import Queries, class_names, match_classes
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline.requests import Request
from fastload.models.heads import ClassHead, Head, Predictor
from fastload.runs.preview import display_for
from fastload.wording import option

_PICTURE_SIDE = 150

OnlyOnce = Callable[[], AbstractContextManager[None]]


def require_labels_like(images: ImageSet, is_multi_label: bool, model: object) -> None:
    if not (images.class_count or images.is_multi_label):
        raise UsageError(
            f"{images.data} has no class labels. Convert class folders, or pass {option('labels')} to convert."
        )
    if images.is_multi_label != is_multi_label:
        ours, theirs = ("one class", "several classes")[:: 1 if images.is_multi_label else -1]
        raise UsageError(
            f"{model} gives an image {ours}, and {images.data} gives it {theirs}. Name data whose labels were "
            "converted as those for training were."
        )


class ClassJudge:
    """All ranks must call `judge` together."""

    def __init__(self, head: ClassHead, chosen: Chosen, view: CenterCrop, model: object) -> None:
        images = chosen.images
        require_labels_like(images, head.is_multi_label, model)
        self.key, self._view = "map" if head.is_multi_label else "top1", view
        self.queries = Queries(chosen.labelled())
        if not (self.queries.labels >= int(head.is_multi_label)).any():
            raise UsageError(f"None of the queries in {images.data} has a class. Name data with more labels.")
        self._classes = match_classes(class_names(images), head.classes, images.data, model)
        self._frozen_vectors: Tensor | None = None

    def judge(
        self, predictors: Sequence[Predictor], watch: Watcher, decoder: str = "auto", frozen: OnlyOnce | None = None
    ) -> Judgement:
        """`predictors` are copies of one model. With `frozen`, the backbone never changes, and runs once inside it."""
        vectors = self._frozen_vectors
        if vectors is None:
            with (frozen or nullcontext)():
                backbones = [predictor.backbone for predictor in predictors]
                vectors = raw_vectors(backbones, self.queries.chosen, self._view, decoder, watch)
            self._frozen_vectors = vectors if frozen else None
        return classifiers.judge(predictors[0], vectors, self.queries, self._classes, watch)

    def pictures(
        self, predictor: Predictor, judgement: Judgement, decoder: str, rgb_bands: Sequence[str]
    ) -> list[Image.Image]:
        """The images of the mistakes, as the model saw them. A rank may call this alone."""
        images, indices = self.queries.images, self.queries.indices[[place for place, _ in judgement.mistakes]]
        if not len(indices):
            return []
        with closing(batches_for(predictor, images, self._view, len(indices), [Request(0, indices)], decoder)) as each:
            crops = next(each).images
        return feature_maps.photos(crops, display_for(images.pixels, self._view, rgb_bands), _PICTURE_SIDE)


Judge = ClassJudge


def judge_for(head: Head, chosen: Chosen, view: CenterCrop, model: object) -> Judge:
    """It refuses data whose labels do not suit the head. `model` is its name in messages."""
    assert isinstance(head, ClassHead)
    return ClassJudge(head, chosen, view, model)
