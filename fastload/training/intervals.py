"""After which steps a run merges, logs, saves, evaluates and stops. `done` always counts the steps taken so far."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from fastload.training.data.feed import Phase, phase_of
from fastload.training.parallel.stop_flags import StopFlags
from fastload.training.train_step import TrainStep

EVALUATIONS, FEWEST_STEPS_BETWEEN_EVALUATIONS = 10, 50


class Duties(NamedTuple):
    log: bool
    save: bool
    evaluate: bool
    stop: bool


class Intervals:
    """Nodes that take local steps agree on their weights only at a merge, so everything but logging waits for one."""

    def __init__(self, train_step: TrainStep, phases: Sequence[Phase], first_step: int, stop_after: int | None) -> None:
        self._train_step, self._settings, self._phases = train_step, train_step.method.settings, phases
        self.first_step, self._stop_after = first_step, stop_after
        self.total_steps = total = phases[-1].steps.stop
        tenth = max(math.ceil(total / EVALUATIONS), FEWEST_STEPS_BETWEEN_EVALUATIONS)
        self._evaluate_every = self._settings.eval.every or tenth

    @property
    def steps(self) -> range:
        """The steps that this start is to take."""
        last = min(self._stop_after or self.total_steps, self.total_steps)
        return range(self.first_step, self._train_step.merges.first_from(last))

    def phase_at(self, step: int) -> Phase:
        return phase_of(self._phases, self.position(step))

    def should_evaluate(self, done: int) -> bool:
        return self._has_passed_multiple(done, self._evaluate_every)

    def duties(self, done: int, flags: StopFlags, can_evaluate: bool) -> Duties:
        is_merge, every = self._train_step.merges.is_merge(done), self._settings.checkpoint_every
        stop = is_merge and (flags.stop or done >= min(self._stop_after or self.total_steps, self.total_steps))
        evaluate = can_evaluate and self.should_evaluate(done)
        save = stop or evaluate or (flags.save and is_merge) or bool(every and self._has_passed_multiple(done, every))
        # A line's rates cover the steps since the last line, so they must be of one phase.
        ends_phase = self.phase_at(done) is not self.phase_at(done - 1)
        log = save or done % self._settings.log_every == 0 or done == self.first_step + 1 or ends_phase
        return Duties(log, save, evaluate, stop)

    def _has_passed_multiple(self, done: int, interval: int) -> bool:
        """True at the run's end, and at the first merge at or after each multiple of `interval`."""
        merges = self._train_step.merges
        has_passed = done // interval > merges.last_before(done) // interval
        return done == self.total_steps or (merges.is_merge(done) and has_passed)

    # ---- A run with a time budget overrides these.

    @property
    def steps_to_load(self) -> range:
        return self.steps

    def position(self, done: int) -> int:
        """How far the run has come, in the steps of its phases."""
        return done

    def step(self, step: int, has_new_shapes: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluation(self) -> AbstractContextManager[None]:
        return nullcontext()

    def timings(self, done: int) -> Sequence[float]:
        """What this rank sends along with its stop flags."""
        return ()
