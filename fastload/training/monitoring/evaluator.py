"""Checking the backbone during a run: k-NN accuracy, the features' effective rank, and a picture of what it sees."""

import base64
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from fastload.evaluation import feature_maps, verdict
from fastload.evaluation.features import Features, Watcher, choose, extract, tuned_for_inference
from fastload.evaluation.knn import KnnAnswers, effective_rank, knn_answers
from fastload.evaluation.verdict import Answers
from fastload.loader.augment.recipes import CenterCrop
from fastload.runs.metrics import Line
from fastload.training.budget.time_budget import TimeBudget
from fastload.training.data.betons import images_of
from fastload.training.data.opening import EvaluationData
from fastload.training.data.training_data import TrainingData
from fastload.training.monitoring.watching import Stopped, watching
from fastload.training.train_step import TrainStep
from fastload.wording import counted, option, worded

_UNLABELLED_SAMPLE = 2048
_COLLAPSED_SHARE = 0.2  # Runs that learn keep most of the effective rank that they began with, or gain more.


class Evaluator:
    """Its files are opened once, so deleting or replacing them in mid-run changes nothing."""

    def __init__(self, train_step: TrainStep, train: TrainingData, data: EvaluationData | None) -> None:
        self._train_step, self._topology, self._settings = train_step, train_step.topology, train_step.method.settings
        limits, own = self._settings.eval, train.images
        self._bank, self._queries = None, choose(own, min(limits.queries, _UNLABELLED_SAMPLE)) if own else None
        if data:
            bank = own.data if own and data.bank is None else data.bank
            assert bank is not None
            self._bank = choose(images_of(bank, self._settings), limits.bank)
            self._queries = choose(images_of(data.queries.numbered_after(bank.classes), self._settings), limits.queries)
        self.is_possible = train_step.backbone is not None and self._queries is not None
        self._baselines = train_step.method.baselines() if self._bank else {}
        self._baseline_results: dict[str, float | None] = {}  # Baselines never change, so each is measured once.
        self._first_line: Line = {}  # This has the results at step 0.
        self._width = 0

    def reuse_results(self, history: Sequence[Line]) -> None:
        """Takes up the baselines and the results at step 0, if they were measured in the same way."""
        if not self.is_possible:
            return
        history = [line for line in history if line.get("measured_on") in (None, self._way_of_measuring())]
        keys = list(map(_key_of, self._baselines))
        self._baseline_results = {key: line[key] for line in history for key in keys if key in line}
        self._first_line = next((line for line in history if line["step"] == 0 and "effective_rank" in line), {})

    def measures_unlike(self, history: Sequence[Line]) -> bool:
        """Whether the last evaluation on record was made in another way than the next one will be."""
        last = next((line["measured_on"] for line in reversed(history) if "measured_on" in line), None)
        return last is not None and (not self.is_possible or last != self._way_of_measuring())

    def evaluate(self, step: int, decoder: str, budget: TimeBudget | None) -> tuple[Line | None, Image.Image | None]:
        """The results, unless a request to stop cut them short, and on rank 0 a picture. All ranks must call this.

        The evaluation at step 0 is also cut short once it has used up the whole `budget`.
        """
        assert self._train_step.backbone is not None and self._queries is not None
        backbone = tuned_for_inference(self._train_step.backbone.whole_copy())
        view = self._train_step.method.evaluation_view()
        torch.cuda.empty_cache()  # GPU decoders allocate outside torch, and cannot take from its cache.

        def is_too_late() -> bool:
            return budget is not None and step == 0 and budget.own_left_s < 0

        try:
            with watching(self._topology, "evaluating", is_too_late) as watch:
                for name, (model, its_view) in self._baselines.items():
                    if _key_of(name) not in self._baseline_results:
                        with budget.timer.only_once() if budget else nullcontext():
                            _, answers = self._measure(model, its_view, decoder, watch)
                        self._baseline_results[_key_of(name)] = float(answers.top1.mean()) if answers else None
                queries, answers = self._measure(backbone, view, decoder, watch)
        except Stopped:
            return None, None
        self._width, picture = queries.vectors.shape[1], None
        results = self._results(step, effective_rank(queries.vectors), answers) | self._baseline_results
        if step == 0:
            self._first_line = results
        if self._topology.rank == 0 and len(queries.vectors):
            picture = feature_maps.sheet(
                backbone, self._queries, queries.vectors, view, decoder, self._settings.data.rgb_bands
            )
        return results, picture

    def is_no_better_than_start(self, results: Line) -> bool:
        """False also where there are no two accuracies to compare."""
        start = self._first_line.get("knn_top1")
        return start is not None and "knn_top1" in results and results["knn_top1"] <= start

    def describe(self, results: dict[str, Any]) -> str:
        rank = f"effective rank {results['effective_rank']:.1f} of {self._width}"
        if "knn_top1" not in results:
            return rank
        beside = "".join(f" ({name} {results[_key_of(name)]:.1%})" for name in self._baselines)
        return f"k-NN accuracy {results['knn_top1']:.1%}{beside}, {rank}"

    def _measure(
        self, model: nn.Module, view: CenterCrop, decoder: str, watch: Watcher
    ) -> tuple[Features, KnnAnswers | None]:
        assert self._queries is not None
        queries, k = extract([model], self._queries, view, decoder, watch), self._settings.eval.k
        if self._bank is None:
            return queries, None
        return queries, knn_answers(extract([model], self._bank, view, decoder, watch), queries, [k], watch).get(k)

    def _results(self, step: int, rank: float, answers: KnnAnswers | None) -> dict[str, Any]:
        results: dict[str, Any] = {"effective_rank": rank, "measured_on": self._way_of_measuring()}
        if answers:
            results |= {"knn_top1": float(answers.top1.mean()), "knn_top5": float(answers.top5.mean())}
        if step:
            results["verdict"] = self._verdict(step, rank, answers.top1 if answers else None)
        elif answers:
            bits = base64.b64encode(np.packbits(answers.top1).tobytes()).decode()
            results["right_answers"] = f"{self._name_of_queries()}:{bits}"
        return results

    def _verdict(self, step: int, rank: float, answers: Answers | None) -> str:
        if answers is None:
            first_rank = self._first_line.get("effective_rank")
            beside = f", against {first_rank:.1f} at the start" if first_rank else ""
            finding = f"The features' effective rank is {rank:.1f} of {self._width} at step {step:,}{beside}."
            if first_rank and rank < _COLLAPSED_SHARE * first_rank:
                return worded(
                    f"{finding} So they have collapsed, and tell images apart far less than before. Start a new run "
                    f"with a lower {option('lr')}."
                )
            return (
                f"{finding} Without labels, nothing could check that the model has improved. For an accuracy, run "
                "`fastload eval` on labelled images."
            )
        queries, _, bits = self._first_line.get("right_answers", "").rpartition(":")
        if queries != self._name_of_queries():
            return (
                f"k-NN accuracy is {verdict.with_interval(answers)} at step {step:,}, on "
                f"{counted(len(answers), 'image')}. The start was not measured in the same way, so the two are not "
                "compared."
            )
        at_start = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8), count=len(answers)).astype(bool)
        return verdict.sentence("k-NN accuracy", answers, f"at step {step:,}", at_start, "at the start")

    def _name_of_queries(self) -> str:
        """Two evaluations can be compared query by query only if this is the same."""
        used = filter(None, (self._queries, self._bank))
        sets = "-".join(f"{images.data.fingerprint[:8]}-{len(some)}" for images, some in used)
        return f"{sets}-{self._settings.eval.k}"

    def _way_of_measuring(self) -> str:
        """Two scores can be compared only if this is the same."""
        return f"{self._name_of_queries()}-{self._settings.eval.resize}"


def _key_of(baseline: str) -> str:
    return f"knn_top1_{baseline}"
