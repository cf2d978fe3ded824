"""Judging a classifier from its backbone's vectors. The logits of all queries and classes never exist at once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastload.errors import UsageError
from fastload.evaluation import feature_maps, measures
from fastload.evaluation.features import (
    Chosen,
    Watcher,
    batches_for,
    from_all_ranks,
    joined,
    own_part,
    rank_and_world_size,
    raw_vectors,
)
from fastload.evaluation.judgement import Confusion, Judge, Judgement, Mistake, NotFinite, OnlyOnce
from fastload.evaluation.queries import MatchedClasses, Queries, class_names, match_classes
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline.requests import Request
from fastload.models.heads import ClassHead, Classifier, Predictor
from fastload.runs.preview import display_for
from fastload.wording import option

_MOST_MISTAKES, _PICTURE_SIDE = 24, 150
_LOGITS_AT_ONCE = 1 << 22


def has_classes(chosen: Chosen) -> bool:
    """Whether one of the images is known to have some class."""
    images, indices = chosen
    if images.is_multi_label:
        return bool(images.labels(indices).max(initial=0))
    return bool(images.class_count and (images.labels(indices) >= 0).any())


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


class ClassJudge(Judge):
    def __init__(self, head: ClassHead, chosen: Chosen, view: CenterCrop, model: object) -> None:
        images = chosen.images
        require_labels_like(images, head.is_multi_label, model)
        self.key, self._view = "map" if head.is_multi_label else "top1", view
        if not has_classes(chosen):
            raise UsageError(f"None of the queries in {images.data} has a class. Name data with more labels.")
        self.queries = Queries(chosen.labelled())
        self._classes = match_classes(class_names(images), head.classes, images.data, model)
        self._frozen_vectors: Tensor | None = None

    def judge(
        self, predictors: Sequence[Predictor], watch: Watcher, decoder: str = "auto", frozen: OnlyOnce | None = None
    ) -> Judgement:
        vectors = self._frozen_vectors
        if vectors is None:
            with (frozen or nullcontext)():
                backbones = [predictor.backbone for predictor in predictors]
                vectors = raw_vectors(backbones, self.queries.chosen, self._view, decoder, watch)
            self._frozen_vectors = vectors if frozen else None
        return judge_vectors(predictors[0], vectors, self.queries, self._classes, watch)

    def pictures(
        self, predictor: Predictor, judgement: Judgement, decoder: str, rgb_bands: Sequence[str]
    ) -> list[Image.Image]:
        images, indices = self.queries.images, self.queries.indices[[place for place, _ in judgement.mistakes]]
        if not len(indices):
            return []
        with closing(batches_for(predictor, images, self._view, len(indices), [Request(0, indices)], decoder)) as each:
            crops = next(each).images
        return feature_maps.photos(crops, display_for(images.pixels, self._view, rgb_bands), _PICTURE_SIDE)


@torch.no_grad()
def judge_vectors(
    predictor: Predictor, vectors: Tensor, queries: Queries, classes: MatchedClasses, watch: Watcher
) -> Judgement:
    """`vectors` are those of this rank's part of the queries. All ranks must call this, and they get the same."""
    head, layer = predictor.head_settings, predictor.head
    assert isinstance(head, ClassHead) and isinstance(layer, Classifier)
    weight, bias = layer.float().as_linear()
    total = sum(float(each.sum(dtype=torch.float32)) for each in (vectors, weight, bias))
    if not all(from_all_ranks(math.isfinite(total))):
        raise NotFinite("The model's logits are not finite.")
    if head.is_multi_label:
        return _several_classes(vectors, weight, bias, queries, classes, watch)
    return _one_class(vectors, weight, bias, queries, classes)


def _logits(vectors: Tensor, weight: Tensor, bias: Tensor, queries: Queries) -> Iterator[tuple[Tensor, Tensor]]:
    """Some rows at a time, with their labels. A rank without queries gets one empty piece."""
    labels, rows = torch.from_numpy(own_part(queries.labels)), max(_LOGITS_AT_ONCE // len(weight), 1)
    for part, its_labels in zip(vectors.split(rows), labels.split(rows), strict=True):
        yield F.linear(part.float(), weight, bias).cpu(), its_labels


def _one_class(vectors: Tensor, weight: Tensor, bias: Tensor, queries: Queries, classes: MatchedClasses) -> Judgement:
    of_model, pieces = torch.from_numpy(classes.of_model), []
    for logits, labels in _logits(vectors, weight, bias, queries):
        sureness, best = logits.log_softmax(1).max(1)
        in_top_five = (of_model[logits.topk(min(5, len(weight)), dim=1).indices] == labels[:, None]).any(1)
        pieces.append((of_model[best], sureness, in_top_five))
    given, log_probabilities, is_near = (joined(torch.cat(column)).numpy() for column in zip(*pieces, strict=True))
    truths, names = queries.labels, classes.names
    is_right = given == truths
    further = {"top5": queries.answers(is_near | is_right)} if len(weight) > 5 else {}
    further["balanced_top1"] = queries.answers(measures.balanced_credits(is_right, truths))
    wrong = np.flatnonzero(~is_right & (classes.model_numbers[truths] >= 0))
    mistakes = [
        Mistake(at, f"labelled {names[truths[at]]}, taken for {names[given[at]]} ({np.exp(log_probabilities[at]):.0%})")
        for at in wrong[np.argsort(-log_probabilities[wrong], kind="stable")[:_MOST_MISTAKES]].tolist()
    ]
    cells, counts = np.unique(truths * len(names) + given, return_counts=True)
    return Judgement(
        "top1",
        queries.answers(is_right),
        classes,
        measures.recalls(is_right, truths, queries.groups),
        float(np.bincount(truths).max() / len(truths)),
        mistakes,
        Confusion(*np.divmod(cells, len(names)), counts),
        further,
    )


def _several_classes(
    vectors: Tensor, weight: Tensor, bias: Tensor, queries: Queries, classes: MatchedClasses, watch: Watcher
) -> Judgement:
    """A class's AP needs the scores of all queries, so here the ranks divide the classes."""
    labels, (rank, world_size) = queries.labels, rank_and_world_size()
    # A class that the model does not know takes the last row, which gives every image the same score.
    rows = torch.from_numpy(classes.model_numbers[: labels.shape[1]]).to(weight.device)
    weight, bias = F.pad(weight, (0, 0, 0, 1))[rows], F.pad(bias, (0, 1))[rows]
    mistakes = _surest_mistakes(vectors, weight, bias, queries, classes)
    counting, vectors = np.flatnonzero(labels.max(0) > 0), joined(vectors).float()
    at_once = min(max(_LOGITS_AT_ONCE // len(labels), 1), math.ceil(len(counting) / world_size))
    own, changes = [], np.zeros(len(labels))
    for start in range(0, len(counting), at_once * world_size):
        watch(start / len(counting), f"precision of {start:,}/{len(counting):,} classes")
        numbers = counting[start + rank * at_once :][:at_once].tolist()
        for number, scores in zip(numbers, (weight[numbers] @ vectors.T).cpu().numpy(), strict=True):
            figure, more = measures.average_precision(scores, labels[:, number], queries.groups)
            own.append((number, figure))
            changes += more
    figures = {number: measures.ClassFigure(*figure) for number, figure in sorted(chain(*from_all_ranks(own)))}
    changes = joined(torch.from_numpy(changes)[None]).sum(0).numpy() / len(figures)
    mean = float(np.mean([figure.value for figure in figures.values()]))
    blind = np.mean([figure.images / np.count_nonzero(labels[:, number] >= 0) for number, figure in figures.items()])
    answers = queries.answers(measures.pseudo_values(mean, changes))
    return Judgement("map", answers, classes, figures, float(blind), mistakes)


def _surest_mistakes(
    vectors: Tensor, weight: Tensor, bias: Tensor, queries: Queries, classes: MatchedClasses
) -> list[Mistake]:
    """Of each image, the class whose logit lies furthest on the wrong side of zero."""
    pieces = [
        (logits * (1 - 2 * labels.float()) * (labels >= 0)).max(1)
        for logits, labels in _logits(vectors, weight, bias, queries)
    ]
    margins, numbers = (joined(torch.cat(column)) for column in zip(*pieces, strict=True))
    mistakes = []
    for place in margins.argsort(descending=True, stable=True)[
        : min(_MOST_MISTAKES, int((margins > 0).sum()))
    ].tolist():
        number, sureness = int(numbers[place]), float(margins[place].sigmoid())
        name = classes.names[number]
        if queries.labels[place, number]:
            mistakes.append(Mistake(place, f"labelled {name}, which is given {1 - sureness:.0%}"))
        else:
            mistakes.append(Mistake(place, f"not labelled {name}, which is given {sureness:.0%}"))
    return mistakes
