"""What the evaluations of a run have in common, whether they judge a head or a backbone's features."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from PIL import Image

from fastload.evaluation.features import Watcher
from fastload.evaluation.judgement import OnlyOnce
from fastload.runs.metrics import Line
from fastload.training.budget.time_budget import TimeBudget
from fastload.training.monitoring.watching import Stopped, watching
from fastload.training.train_step import TrainStep
from fastload.wording import option


class Evaluation(NamedTuple):
    results: Line
    summary: str  # The terminal shows this.
    remarks: Sequence[str] = ()
    advice: Sequence[str] = ()
    divergence: str = ""  # If the model is broken, this says how.
    keeps_start: bool = False  # It is true at step 0, if a run from given weights could stand for them.
    # Only rank 0 has these, which are for the report.
    picture: Image.Image | None = None
    findings: str | None = None


class Evaluator:
    """Its files are opened once, so deleting or replacing them in mid-run changes nothing."""

    is_possible: bool

    def __init__(self, train_step: TrainStep) -> None:
        self._train_step, self._topology, self._settings = train_step, train_step.topology, train_step.method.settings

    def evaluate(self, step: int, is_last: bool, decoder: str, budget: TimeBudget | None) -> Evaluation | None:
        """None if a request to stop cut it short. All ranks must call this.

        The evaluation at step 0 is also cut short once it has used up the whole `budget`.
        """
        torch.cuda.empty_cache()  # GPU decoders allocate outside torch, and cannot take from its cache.

        def is_too_late() -> bool:
            return budget is not None and step == 0 and budget.own_left_s < 0

        try:
            with watching(self._topology, "evaluating", is_too_late) as watch:
                return self._evaluate(step, is_last, decoder, watch, budget.timer.only_once if budget else nullcontext)
        except Stopped:
            return None

    def first_advice(self, history: Sequence[Line], first_step: int) -> str | None:
        """What a start that is to take steps has to be told about their evaluation."""
        last = next((line["measured_on"] for line in reversed(history) if "measured_on" in line), None)
        if last is None or (self.is_possible and last == self._way_of_measuring()):
            return None
        return (
            "The run was last evaluated on other images or with other settings, so its earlier scores are not "
            f"compared with those to come. To compare them, give the same {option('eval_data')} and eval.* "
            "settings as before."
        )

    def reuse_results(self, history: Sequence[Line], has_other_settings: bool) -> None:
        """Takes up the earlier evaluations that were made in the same way. Old releases did not note the way."""
        if self.is_possible:
            ways = {self._way_of_measuring(), *([] if has_other_settings else [None])}
            self._take_up([line for line in history if line.get("measured_on") in ways])

    def _take_up(self, history: Sequence[Line]) -> None:
        raise NotImplementedError

    def _evaluate(self, step: int, is_last: bool, decoder: str, watch: Watcher, only_once: OnlyOnce) -> Evaluation:
        """`only_once` marks the work that later evaluations will not repeat."""
        raise NotImplementedError

    def _way_of_measuring(self) -> str:
        """Two scores can be compared only if this is the same."""
        raise NotImplementedError
