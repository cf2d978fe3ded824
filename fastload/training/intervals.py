"""After which steps a run merges, logs, saves, evaluates and stops. `done` always counts the steps taken so far."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastload.training.config.settings import RunSettings
from fastload.training.data.feed import Phase
from fastload.training.parallel.local_sgd import MergePlan
from fastload.training.parallel.stop_flags import StopFlags

_EVALUATIONS, _FEWEST_STEPS_BETWEEN_EVALUATIONS = 10, 50


class Duties(NamedTuple):
    log: bool
    save: bool
    evaluate: bool
    stop: bool


class Intervals:
    """Nodes that take local steps agree on their weights only at a merge, so everything but logging waits for one."""

    def __init__(
        self, settings: RunSettings, phases: Sequence[Phase], merges: MergePlan, first_step: int, stop_after: int | None
    ) -> None:
        self._settings, self._merges = settings, merges
        self.total_steps = total = phases[-1].steps.stop
        self.steps = range(first_step, merges.first_from(min(stop_after or total, total)))
        self._phase_ends = {phase.steps.stop for phase in phases}
        tenth = max(math.ceil(total / _EVALUATIONS), _FEWEST_STEPS_BETWEEN_EVALUATIONS)
        self._evaluate_every = settings.eval.every or tenth

    def should_evaluate(self, done: int) -> bool:
        return self._has_passed_multiple(done, self._evaluate_every)

    def duties(self, done: int, flags: StopFlags, can_evaluate: bool) -> Duties:
        is_merge = self._merges.is_merge(done)
        stop = done == self.steps.stop or (flags.stop and is_merge)
        evaluate = can_evaluate and self.should_evaluate(done)
        is_scheduled = self._has_passed_multiple(done, self._settings.checkpoint_every or self.total_steps)
        save = stop or evaluate or is_scheduled or (flags.save and is_merge)
        # A line's rates cover the steps since the last line, so they must be of one phase.
        log = save or done % self._settings.log_every == 0 or done == self.steps.start + 1 or done in self._phase_ends
        return Duties(log, save, evaluate, stop)

    def _has_passed_multiple(self, done: int, interval: int) -> bool:
        """True at the run's end, and at the first merge at or after each multiple of `interval`."""
        has_passed = done // interval > self._merges.last_before(done) // interval
        return done == self.total_steps or (self._merges.is_merge(done) and has_passed)
