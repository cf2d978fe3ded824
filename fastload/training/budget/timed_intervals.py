"""The intervals of a run with a time budget. They follow its progress, and are fitted again at every merge."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from fastload.training.budget.time_budget import TimeBudget
from fastload.training.budget.timer import Timings
from fastload.training.data.feed import Phase
from fastload.training.intervals import EVALUATIONS, FEWEST_STEPS_BETWEEN_EVALUATIONS, Duties, Intervals
from fastload.training.method import Method
from fastload.training.parallel.stop_flags import StopFlags
from fastload.training.train_step import TrainStep

_EVALUATING_SHARE = 0.1  # By default, evaluations are thinned out until they take about this share of the budget.
_STEPS_TO_TIME = 3  # The first warms up, the second is timed, and the timings cross the link during the third.
_LAST_STRETCH = 0.03  # If the speed halves in this last share of the budget, the run still ends in time.


class TimedIntervals(Intervals):
    """The phases were planned for a stand-in length, so their steps stand for shares of the run."""

    def __init__(
        self,
        train_step: TrainStep,
        phases: Sequence[Phase],
        stop_after: int | None,
        budget: TimeBudget,
        other_copy: Method,
        saving_s: Callable[[], float],
    ) -> None:
        """`other_copy` of the method is told the length too. `saving_s` gives the time that the last save took."""
        first_step = budget.fit.step
        super().__init__(train_step, phases, first_step, stop_after)
        self._budget, self._methods, self._saving_s = budget, (train_step.method, other_copy), saving_s
        self._phase, self._phase_began = self.phase_at(first_step), first_step
        self._plan_merges(first_step, first_step + _STEPS_TO_TIME)

    @property
    def steps_to_load(self) -> range:
        return range(self.first_step, sys.maxsize)

    def position(self, done: int) -> int:
        return self._budget.position(done, self._phases[-1].steps.stop)

    def should_evaluate(self, done: int) -> bool:
        budget = self._budget
        if done in (0, self.total_steps):
            return True
        progress = budget.fit.progress_at(done)
        if done == self.first_step:  # It was due as the run stopped.
            return progress == budget.evaluated_at
        if not self._train_step.merges.is_merge(done) or budget.left_s < 2 * budget.timings.evaluation_s:
            return False
        if self._settings.eval.every:
            return super().should_evaluate(done)
        spacing = self._evaluation_spacing()
        return budget.evaluated_at + spacing <= progress <= 1 - spacing / 2

    @contextmanager
    def step(self, step: int, has_new_shapes: bool) -> Iterator[None]:
        for method in self._methods:
            method.total_steps = self._budget.fit.length_at(step)
            method.lengths = (*method.lengths[:-1], method.total_steps)
        if has_new_shapes:
            self._phase, self._phase_began = self.phase_at(step), step
        with self._budget.timer.step(step + 1, has_new_shapes):
            yield

    def evaluation(self) -> AbstractContextManager[None]:
        return self._budget.timer.evaluation()

    def timings(self, done: int) -> Sequence[float]:
        return self._budget.timer.read(done, self._saving_s())

    def duties(self, done: int, flags: StopFlags, can_evaluate: bool) -> Duties:
        """At a merge, this also fits the steps to come to the timings that came with the flags."""
        duties, is_due = super().duties(done, flags, can_evaluate), self.should_evaluate(done)
        if self._train_step.merges.is_merge(done):
            self._refit(done, Timings(*flags.timings) if flags.timings else None)
        if not is_due:
            return duties
        self._budget.evaluated_at = self._budget.fit.progress_at(done)
        return duties._replace(log=True, save=True)  # A run that is not evaluated learns so how long saving takes.

    def _refit(self, done: int, timings: Timings | None) -> None:
        budget = self._budget
        if timings is None or timings.step < self._phase_began + _STEPS_TO_TIME - 1:  # No such step has been timed.
            if timings:
                budget.timings = timings._replace(step_s=budget.timings.step_s)
            self._plan_merges(done, done + _STEPS_TO_TIME)
            return
        budget.timings = timings
        if done == self.total_steps:
            return
        budget.refit(done, self._seconds_for_steps(done))
        self._plan_merges(done, self._next_check(done))

    def _seconds_for_steps(self, done: int) -> float:
        """What is left without the evaluating and compiling that come before the last step."""
        timings, left_s = self._budget.timings, self._budget.left_s
        later_phases = len(self._phases) - 1 - self._phases.index(self._phase)
        pauses_s = later_phases * timings.compiling_s if self._train_step.execution.compiled else 0.0
        if every := self._settings.eval.every:  # The last stretch has no evaluation.
            evaluations = max(left_s - timings.evaluation_s, 0) / (every * timings.step_s + timings.evaluation_s)
            left_s -= evaluations * timings.evaluation_s
        else:
            spacing = self._evaluation_spacing()
            first = max(self._budget.evaluated_at + spacing, self._budget.fit.progress_at(done))
            pauses_s += max(math.ceil((1 - spacing / 2 - first) / spacing), 0) * timings.evaluation_s
        return max(left_s - pauses_s, left_s / 2)  # The pauses are only estimates, which must not rush the schedule.

    def _evaluation_spacing(self) -> float:
        """The progress from one evaluation to the next."""
        affordable = self._budget.timings.evaluation_s / (_EVALUATING_SHARE * self._budget.seconds)
        return max(1 / EVALUATIONS, FEWEST_STEPS_BETWEEN_EVALUATIONS / self.total_steps, affordable)

    def _next_check(self, done: int) -> int:
        """The step by which the timings must be heard again, lest a change of speed or of size overrun the budget."""
        budget, length = self._budget, self._phases[-1].steps.stop
        steps_left = budget.fit.end - done
        is_last_stretch = steps_left * budget.timings.step_s < _LAST_STRETCH * budget.seconds
        halfway = budget.fit.end if is_last_stretch else done + max(steps_left // 2, 1)
        return min(halfway, max(budget.fit.step_at(self._phase.steps.stop / length), done) + _STEPS_TO_TIME)

    def _plan_merges(self, done: int, check: int) -> None:
        """Nodes that take local steps hear the timings only at a merge, so they merge at the `check` at the latest."""
        self.total_steps, merges = self._budget.fit.end, self._train_step.merges
        if merges.period > 1:
            warmup_steps = round(self._settings.sync_warmup * self._train_step.method.lengths[0])
            merges = merges._replace(warmup_steps=warmup_steps, further=(done, check))
        self._train_step.merges = merges._replace(total_steps=self.total_steps)
