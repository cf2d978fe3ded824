"""Checking the backbone during a run: k-NN accuracy, the features' effective rank, and a picture of what it sees."""

import base64
import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from fastload.evaluation import feature_maps
from fastload.evaluation.features import Features, Watcher, choose, extract, tuned_for_inference
from fastload.evaluation.judgement import OnlyOnce
from fastload.evaluation.knn import KnnAnswers, effective_rank, knn_answers
from fastload.evaluation.queries import Queries
from fastload.loader.augment.recipes import CenterCrop
from fastload.runs import verdict
from fastload.runs.answers import Answers
from fastload.runs.metrics import Line
from fastload.training.data.betons import images_of
from fastload.training.data.opening import EvaluationData
from fastload.training.data.training_data import TrainingData
from fastload.training.monitoring.evaluator import Evaluation, Evaluator
from fastload.training.train_step import TrainStep
from fastload.wording import option, worded

_UNLABELLED_SAMPLE = 2048
_COLLAPSED_SHARE = 0.2  # Runs that learn keep most of the effective rank that they began with, or gain more.
_NO_GAIN = (
    f"Training has not improved the model. Try more images, a longer run, a lower {option('lr')}, or milder crops, "
    "which keep what tells the classes apart; report.html shows the crops."
)


class KnnEvaluator(Evaluator):
    def __init__(self, train_step: TrainStep, train: TrainingData, data: EvaluationData | None) -> None:
        super().__init__(train_step)
        limits, own = self._settings.eval, train.images
        if own and len(train.periods) > 1:  # Images that were appended would make the scores unlike the earlier ones.
            own = images_of(own.data.as_it_was(train.periods[0].sources) or own.data, self._settings)
        self._bank, self._queries = None, choose(own, min(limits.queries, _UNLABELLED_SAMPLE)) if own else None
        if data:
            bank = own.data if own and data.bank is None else data.bank
            assert bank is not None
            self._bank = choose(images_of(bank, self._settings), limits.bank)
            self._queries = choose(images_of(data.queries.numbered_after(bank.classes), self._settings), limits.queries)
            self._labelled = Queries(self._queries.labelled())
        self.is_possible = train_step.backbone is not None and self._queries is not None
        self._baselines = train_step.method.baselines() if self._bank else {}
        self._baseline_results: dict[str, float | None] = {}  # Baselines never change, so each is measured once.
        self._first_line: Line = {}  # This has the results at step 0.

    def _take_up(self, history: Sequence[Line]) -> None:
        keys = list(map(_key_of, self._baselines))
        self._baseline_results = {key: line[key] for line in history for key in keys if key in line}
        self._first_line = next((line for line in history if line["step"] == 0), {})

    def _evaluate(self, step: int, is_last: bool, decoder: str, watch: Watcher, only_once: OnlyOnce) -> Evaluation:
        assert self._train_step.backbone is not None and self._queries is not None
        backbone = tuned_for_inference(self._train_step.backbone.whole_copy())
        view = self._train_step.method.evaluation_view()
        with only_once():
            baselines = dict(self._measure_new_baselines(decoder, watch))
        queries, hits = self._measure(backbone, view, decoder, watch)
        rank, width = effective_rank(queries.vectors), queries.vectors.shape[1]
        results: Line = {"effective_rank": rank, "measured_on": self._way_of_measuring(), **self._baseline_results}
        summary, answers, advice = f"effective rank {rank:.1f} of {width}", None, []
        if hits:
            answers = self._labelled.answers(hits.top1)
            results |= answers.results("knn_top1") | {"knn_top5": float(hits.top5.mean()), "answers": answers.stored()}
            beside = "".join(f" ({name} {results[_key_of(name)]:.1%})" for name in self._baselines)
            summary = f"k-NN accuracy {answers.value:.1%}{beside}, {summary}"
        if step:
            results["verdict"] = self._verdict(step, answers, is_last) if answers else self._of_rank(step, rank, width)
        else:
            self._first_line = results
            advice = list(_beaten_baselines(answers, baselines)) if answers else []
        picture = None
        if self._topology.rank == 0 and len(queries.vectors):
            bands = self._settings.data.rgb_bands
            picture = feature_maps.sheet(backbone, self._queries, queries.vectors, view, decoder, bands)
        return Evaluation(
            results,
            summary,
            advice=advice,
            divergence="" if math.isfinite(rank) else "the backbone's features are not finite",
            keeps_start=step == 0 and answers is not None,
            picture=picture,
        )

    def _measure_new_baselines(self, decoder: str, watch: Watcher) -> Iterator[tuple[str, Answers]]:
        for name, (model, view) in self._baselines.items():
            if _key_of(name) not in self._baseline_results:
                _, hits = self._measure(model, view, decoder, watch)
                self._baseline_results[_key_of(name)] = float(hits.top1.mean()) if hits else None
                if hits:
                    yield name, self._labelled.answers(hits.top1)

    def _measure(
        self, model: nn.Module, view: CenterCrop, decoder: str, watch: Watcher
    ) -> tuple[Features, KnnAnswers | None]:
        assert self._queries is not None
        queries, k = extract([model], self._queries, view, decoder, watch), self._settings.eval.k
        if self._bank is None:
            return queries, None
        return queries, knn_answers(extract([model], self._bank, view, decoder, watch), queries, [k], watch).get(k)

    def _verdict(self, step: int, answers: Answers, is_last: bool) -> str:
        if at_start := self._answers_at_start():
            text = verdict.sentence("k-NN accuracy", answers, f"at step {step:,}", at_start, "at the start")
        else:
            text = (
                f"k-NN accuracy is {answers} at step {step:,}, on {answers.describe_queries()}. The start was not "
                "measured in the same way, so the two are not compared."
            )
        has_no_gain = is_last and answers.value <= self._first_line.get("knn_top1", -1)
        return worded(f"{text} {_NO_GAIN}") if has_no_gain else text

    def _answers_at_start(self) -> Answers | None:
        """Earlier releases stored a bit for each query."""
        queries, _, bits = self._first_line.get("right_answers", "").rpartition(":")
        if queries != self._name_of_queries():
            return Answers.in_line(self._first_line)
        packed = np.frombuffer(base64.b64decode(bits), np.uint8)
        return self._labelled.answers(np.unpackbits(packed, count=len(self._labelled)))

    def _of_rank(self, step: int, rank: float, width: int) -> str:
        first_rank = self._first_line.get("effective_rank")
        beside = f", against {first_rank:.1f} at the start" if first_rank else ""
        finding = f"The features' effective rank is {rank:.1f} of {width} at step {step:,}{beside}."
        if first_rank and rank < _COLLAPSED_SHARE * first_rank:
            return worded(
                f"{finding} So they have collapsed, and tell images apart far less than before. Start a new run with a "
                f"lower {option('lr')}."
            )
        return (
            f"{finding} Without labels, nothing could check that the model has improved. For an accuracy, run "
            "`fastload eval` on labelled images."
        )

    def _name_of_queries(self) -> str:
        used = filter(None, (self._queries, self._bank))
        sets = "-".join(f"{images.data.fingerprint[:8]}-{len(some)}" for images, some in used)
        return f"{sets}-{self._settings.eval.k}"

    def _way_of_measuring(self) -> str:
        return f"{self._name_of_queries()}-{self._settings.eval.resize}"


def _beaten_baselines(answers: Answers, baselines: dict[str, Answers]) -> Iterator[str]:
    for name, theirs in baselines.items():
        if answers.value > theirs.value:
            figures = verdict.sentence("k-NN accuracy", answers, "for it", theirs, f"for the {name}")
            yield (
                f"Before any training, the student already beats its {name}, so learning from that may make it worse. "
                f"{figures} Choose a better {option(name)}, or use the student as it is."
            )


def _key_of(baseline: str) -> str:
    return f"knn_top1_{baseline}"
