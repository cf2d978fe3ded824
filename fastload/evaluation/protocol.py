"""`fastload eval`, on all GPUs of this machine. A head gives its own answers, and a backbone those of k-NN."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fastload.data.data_set import DataSet
from fastload.errors import FastloadError, UsageError
from fastload.evaluation import splitting
from fastload.evaluation.contestants import Contestant, contestants_for
from fastload.evaluation.devices import allowing_tf32, inference_devices
from fastload.evaluation.features import Chosen, Watcher, choose, extract, tuned_for_inference
from fastload.evaluation.judgement import NotFinite
from fastload.evaluation.knn import effective_rank, knn_answers
from fastload.evaluation.linear import linear_probe
from fastload.evaluation.queries import Queries
from fastload.loader.io.image_set import ImageSet
from fastload.models.heads import ClassHead, PixelHead
from fastload.runs import verdict
from fastload.runs.answers import MEASURES, Answers
from fastload.terminal import progress
from fastload.weights import sizes
from fastload.weights.weights import Weights
from fastload.wording import option

_KS, _HEADLINE_K = (10, 20, 100, 200), 20
_NAMES = MEASURES | {"linear_top1": "the linear probe's accuracy"}
_WAYS = {"top1": "", "knn_top1": " by k-NN", "linear_top1": " by the linear probe"}


class Options(NamedTuple):
    bank: int | None
    linear: bool
    linear_steps: int | None
    has_other_view: bool  # A size was given, or whole images were asked for.


@dataclass
class _Measured:
    model: Contestant
    results: dict[str, Any]
    answers: dict[str, Answers] = field(default_factory=dict)  # They are by their keys, and the first is the model's.

    def add(self, key: str, answers: Answers) -> None:
        self.answers[key] = answers
        self.results |= answers.results(key) | {"queries": answers.count, "groups": len(answers.sizes)}


def evaluate(
    names: list[str],
    all_weights: list[Weights],
    queries: DataSet,
    open_splits: Callable[[], tuple[Chosen, Chosen]],
    options: Options,
) -> dict[str, Any]:
    """A second model is compared with the first. Where images have to vote, `open_splits` replaces the `queries`."""
    has_bare_backbone = any(weights.head is None for weights in all_weights)
    needs_bank = has_bare_backbone or bool(options.bank or options.linear or options.linear_steps)
    _require_one_task(names, all_weights, needs_bank, options)
    train, asked = open_splits() if needs_bank else (None, choose(ImageSet(queries)))
    models, devices = contestants_for(names, all_weights, asked, train), inference_devices()

    def measure(model: Contestant) -> _Measured:
        measured = _Measured(model, model.facts())
        if model.judge:
            _measure_head(measured, devices)
        # Against a bare backbone, the bank and the probe are that backbone's means of answering.
        if train and not (model.judge and has_bare_backbone):
            _measure_backbone(measured, devices, train, asked, options)
        return measured

    with allowing_tf32(devices[0].type == "cuda"):
        first, *others = map(measure, models)
    results = first.results | {"data": str(asked.images.data), "held_out": bool(train and train.images is asked.images)}
    for second in others:
        results |= _compared(first, second)
    return results


def _require_one_task(names: list[str], all_weights: list[Weights], needs_bank: bool, options: Options) -> None:
    for name, head in zip(names, (weights.head for weights in all_weights), strict=True):
        is_segmenter = isinstance(head, PixelHead)
        if needs_bank and (is_segmenter or (isinstance(head, ClassHead) and head.is_multi_label)):
            raise UsageError(
                f"{name} gives {'masks' if is_segmenter else 'an image several classes'}, and k-NN and the linear "
                f"probe are for one class an image. Leave out {option('bank')} and {option('linear', True)}. To "
                f"compare with a bare backbone, first train a head on it, with {option('adapt', 'head')}."
            )
        if is_segmenter and not all(isinstance(weights.head, PixelHead) for weights in all_weights):
            raise UsageError(f"Of {' and '.join(names)}, only {name} gives masks. Compare it with another segmenter.")
        if is_segmenter and options.has_other_view:
            raise UsageError(
                f"{name} sees all of each image, through windows of the size that it was trained at. Leave out "
                f"{option('size')} and {option('whole', True)}."
            )


@contextmanager
def _showing_progress() -> Iterator[Watcher]:
    with progress(100, passing=True) as show:
        yield lambda fraction, text: show(round(100 * fraction), text)


def _measure_head(measured: _Measured, devices: Sequence[torch.device]) -> None:
    name, weights, judge, _ = measured.model
    assert judge is not None
    predictors = [weights.build_predictor(device) for device in devices]
    for predictor in predictors:
        tuned_for_inference(predictor.backbone)
    try:
        with _showing_progress() as watch:
            judgement = judge.judge(predictors, watch)
    except NotFinite:
        raise FastloadError(f"The outputs of {name} are not finite. Name an earlier checkpoint.") from None
    measured.add(judgement.key, judgement.answers)
    measured.results |= judgement.results() | {
        "per_class_interval": {name: list(figure.interval) for name, figure in judgement.figures.items()},
        "per_class_images": {name: figure.images for name, figure in judgement.figures.items()},
        "unknown_classes": judgement.unknown_classes,
        "classes_left_out": judgement.classes_left_out,
        "notes": [*measured.results["notes"], *judgement.remarks()],
    }


def _measure_backbone(
    measured: _Measured, devices: Sequence[torch.device], train: Chosen, asked: Chosen, options: Options
) -> None:
    weights, queries = measured.model.weights, Queries(asked.labelled())
    copies, view = [tuned_for_inference(weights.build(device)) for device in devices], weights.view()
    bank = splitting.thinned(train, options.bank).labelled()
    with _showing_progress() as watch:
        voters, features = (extract(copies, chosen, view, watch=watch) for chosen in (bank, asked))
        by_k = knn_answers(voters, features, _KS, watch)
    top1, top5 = map(queries.answers, by_k[_HEADLINE_K])
    measured.add("knn_top1", top1)
    measured.results |= top5.results("knn_top5") | {
        "knn": {
            str(k): queries.answers(hits.top1).results("top1") | queries.answers(hits.top5).results("top5")
            for k, hits in by_k.items()
        },
        "effective_rank": effective_rank(features.vectors),
        "bank": len(bank.indices),
    }
    del voters, features  # The probe needs their memory.
    if options.linear or options.linear_steps:
        is_right, how = linear_probe(copies, train.labelled(), queries.chosen, view, options.linear_steps)
        measured.add("linear_top1", queries.answers(is_right))
        measured.results["linear"] = how


def _compared(first: _Measured, second: _Measured) -> dict[str, Any]:
    """A head meets each way in which a bare backbone answers. Otherwise like meets like."""
    is_alike = first.answers.keys() == second.answers.keys()
    pairs = [(ours, theirs) for ours in first.answers for theirs in second.answers if ours == theirs or not is_alike]
    against, sentences = {"model": second.model.name, **second.results}, []
    shows_size = first.model.weights.size != second.model.weights.size and "miou" not in first.answers

    def whose(measured: _Measured, key: str) -> str:
        size = f" at {sizes.as_given(measured.model.weights.size)} px" if shows_size else ""
        return f"for {measured.model.name}{size}{'' if is_alike else _WAYS[key]}"

    for keys in pairs:
        ours, theirs = first.answers[keys[0]], second.answers[keys[1]]
        prefix = "" if keys == pairs[0] else "linear_" if "linear_top1" in keys else "knn_"
        against |= {prefix + key: value for key, value in verdict.compare(ours, theirs)._asdict().items()}
        measure = _NAMES[keys[0] if is_alike else "top1"]
        sentences.append(verdict.sentence(measure, ours, whose(first, keys[0]), theirs, whose(second, keys[1])))
    return {"against": against, "verdict": " ".join(sentences)}
