"""Judging a classifier or a segmenter during its run, by its own answers."""

import math
from collections.abc import Sequence

from fastload.evaluation.features import Watcher, choose, tuned_for_inference
from fastload.evaluation.findings import findings
from fastload.evaluation.judgement import Judgement, NotFinite, OnlyOnce
from fastload.evaluation.judges import judge_for
from fastload.models.heads import Head
from fastload.runs import verdict
from fastload.runs.answers import MEASURES, Answers, with_interval
from fastload.runs.metrics import Line
from fastload.runs.scores import best_scores
from fastload.training.data.betons import images_of
from fastload.training.data.opening import EvaluationData
from fastload.training.monitoring.evaluator import Evaluation, Evaluator
from fastload.training.train_step import TrainStep
from fastload.wording import option, worded

_FURTHER_MEASURES = {"top5": "top-5", "balanced_top1": "balanced"}
_UNJUDGED = (
    "No val or test split has labels, so nothing judges this run, and it will stand for its last step. Convert "
    f"with a val/ folder or with {option('val_fraction', 0.1)}, or name other labelled images as {option('eval_data')}."
)
_NOTHING_LEARNT = (
    f"So nothing shows that the model has learnt. Check the labels in report.html, or try a longer run or another "
    f"{option('lr')}."
)


class HeadEvaluator(Evaluator):
    def __init__(self, train_step: TrainStep, head: Head, data: EvaluationData | None, is_frozen: bool) -> None:
        super().__init__(train_step)
        self.is_possible, self._is_frozen = data is not None, is_frozen
        self._history: list[Line] = []
        if data:
            chosen = choose(images_of(data.queries, self._settings), self._settings.eval.queries)
            self._judge = judge_for(head, chosen, train_step.method.evaluation_view(), "this run's model")

    def first_advice(self, history: Sequence[Line], first_step: int) -> str | None:
        return super().first_advice(history, first_step) if self.is_possible or first_step else _UNJUDGED

    def _take_up(self, history: Sequence[Line]) -> None:
        self._history = list(history)

    def _way_of_measuring(self) -> str:
        return f"{self._judge.queries.name}-{self._settings.eval.resize}"

    def _evaluate(self, step: int, is_last: bool, decoder: str, watch: Watcher, only_once: OnlyOnce) -> Evaluation:
        assert self._train_step.backbone is not None
        predictor, key = self._train_step.backbone.whole_predictor(), self._judge.key
        tuned_for_inference(predictor.backbone)
        results: Line = {"measured_on": self._way_of_measuring()}
        try:
            judgement = self._judge.judge([predictor], watch, decoder, only_once if self._is_frozen else None)
        except NotFinite:
            return Evaluation(results | {key: math.nan}, "no answers", divergence="the model's outputs are not finite")
        results |= judgement.results() | {"answers": judgement.answers.stored()}
        remarks = [] if self._history else judgement.remarks()
        # A new head knows nothing at step 0, so that step is no candidate for the best.
        is_candidate = step > 0 or self._train_step.method.keeps_head
        self._history.append({"step": step, **results})
        if step:
            results["verdict"] = self._verdict(judgement, is_last)
        page = None
        if self._topology.rank == 0 and is_candidate and self._best()["step"] == step:
            pictures = self._judge.pictures(predictor, judgement, decoder, self._settings.data.rgb_bands)
            page = findings(judgement, self._judge.queries, pictures, step)
        further = "".join(f", {name} {results[key]:.1%}" for key, name in _FURTHER_MEASURES.items() if key in results)
        summary = f"{MEASURES[judgement.key]} {judgement.answers}{further}"
        return Evaluation(results, summary, remarks, keeps_start=step == 0 and is_candidate, findings=page)

    def _best(self) -> Line:
        lines = {line["step"]: line for line in self._history if line["step"] or self._train_step.method.keeps_head}
        return lines[best_scores(lines.values(), lines)[0].step]

    def _verdict(self, judgement: Judgement, is_last: bool) -> str:
        """It is about the best step, for which the run stands."""
        key, best, latest = judgement.key, self._best(), self._history[-1]
        measure, answers = f"The best {MEASURES[key]}", Answers.in_line(best)
        at_start = Answers.in_line(self._history[0]) if self._history[0]["step"] == 0 else None
        assert answers is not None
        if self._train_step.method.keeps_head and at_start and best["step"]:
            text = verdict.sentence(measure, answers, f"at step {best['step']:,}", at_start, "at the start")
        else:
            figure = with_interval(best[key], *best[f"{key}_interval"])
            when = f"at step {best['step']:,}" if best["step"] else "at the start"
            text = f"{measure} is {figure} {when}, on {answers.describe_queries()}."
        if best is not latest:
            text += f" Step {latest['step']:,} has {latest[key]:.1%}."
        text += f" One answer for all images would give {judgement.blind:.1%}."
        # Where one class is common, a model that finds the rare ones may rightly have a lower accuracy than that.
        is_balanced = best.get("balanced_top1_interval", [0])[0] > 1 / len(judgement.per_class)
        has_learnt = is_balanced or best[f"{key}_interval"][0] > judgement.blind
        return text if has_learnt or not is_last else worded(f"{text} {_NOTHING_LEARNT}")
