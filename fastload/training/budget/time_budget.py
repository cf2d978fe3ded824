"""How far a run with a time budget has come, and at which step it will end.

Its *progress* rises from 0 to 1 along a line, whose slope is fitted again and again to the time that is left. So the
progress never jumps. A method is told the length of which the present step is that share, and whatever it computes from
`step / total_steps` is therefore continuous too. Every rank fits the same line, from timings that they have agreed on.
"""

import math
from time import monotonic
from typing import Any, NamedTuple

from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.budget.timer import Timer, Timings
from fastload.training.config.settings import UNTIMED_STEPS
from fastload.training.parallel.topology import Topology
from fastload.training.request import RunRequest
from fastload.wording import format_duration, option

# If the time has run out, as in an outage, the schedule is still gone through, at the speed of a run this much shorter.
_SHORTEST_RUN = 0.03
_TOLERANCE = 0.05


class Fit(NamedTuple):
    """The line from `progress` at `step` to a progress of 1 at `end`."""

    step: int = 0
    progress: float = 0.0
    end: int = UNTIMED_STEPS

    def progress_at(self, done: int) -> float:
        if done >= self.end:
            return 1.0
        return self.progress + (1 - self.progress) * (done - self.step) / (self.end - self.step)

    def step_at(self, progress: float) -> int:
        return self.step + math.ceil((self.end - self.step) * (progress - self.progress) / (1 - self.progress))

    def length_at(self, step: int) -> int:
        """The `total_steps` that a method is told for this step."""
        return max(round(step / self.progress_at(step)), step + 1) if step else self.end


class TimeBudget:
    """All ranks must make it together. Apart from its own clock, it is alike on all."""

    def __init__(
        self, request: RunRequest, checkpoint: Checkpoint | None, is_newly_extended: bool, topology: Topology
    ) -> None:
        assert request.settings.minutes is not None
        self._minutes, self._topology = request.settings.minutes, topology
        self.seconds, self._in_words = 60 * self._minutes, f"{self._minutes:,g} minute{'s' * (self._minutes != 1)}"
        self.fit, self.timings, self._spent_before = Fit(), Timings(), dict[str, float]()
        self.evaluated_at = 0.0  # This is the progress at which an evaluation was last due.
        if checkpoint:
            self._resume(checkpoint, is_newly_extended)
        self._is_fresh = is_newly_extended or not checkpoint  # Then a user can still choose a larger budget.
        zero = self._join_commands(request.launcher, request.started_at)
        self.timer = Timer(zero, self.seconds, self.timings, topology.device)

    @property
    def left_s(self) -> float:
        """At the time of the `timings`, this much was left before the last step had to end."""
        return self.seconds - self.timings.spent_s - self.timings.closing_s

    @property
    def own_left_s(self) -> float:
        """What is left of the budget by this rank's clock, which may differ a little from the others'."""
        return self.seconds - self.timer.spent_s

    def planned_steps(self, is_extended: bool) -> int:
        """The stand-in length for which the phases are planned. Those of an extended run lie in its first length."""
        return int(self.fit.step / self.fit.progress) + 1 if is_extended else UNTIMED_STEPS

    def position(self, done: int, planned_steps: int) -> int:
        """The step at which a run of `planned_steps` has come equally far."""
        return int(self.fit.progress_at(done) * planned_steps)

    def refit(self, done: int, seconds: float) -> None:
        """Has the rest of the schedule take `seconds`, from the time of the `timings` on."""
        progress, step_s = self.fit.progress_at(done), self.timings.step_s
        in_time = int(self.timings.step) + round(seconds / step_s)
        soonest = done + math.ceil(self._least_s(progress) / step_s)
        self.fit = Fit(done, progress, max(in_time, soonest))

    def require_time(self) -> None:
        """Refuses a budget that the start-up has used up. All ranks must call this."""
        own = self.timer.read(self.fit.step, 0.0)
        self.timings = timings = Timings(*map(max, zip(*self._topology.gather(own), strict=True)))
        if self._is_fresh and self.left_s < self._least_s(self.fit.progress):
            needed_s = timings.spent_s + timings.closing_s
            sooner = ", or lower eval.bank and eval.queries" if timings.evaluation_s > needed_s / 10 else ""
            started_s = timings.spent_s - self.fit.progress * self.seconds
            raise UsageError(
                f"{option('minutes', self._minutes)} leaves no time to train: starting took "
                f"{format_duration(started_s)}, and ending takes {format_duration(timings.closing_s)} or more. Pass at "
                f"least {option('minutes', math.ceil((needed_s + started_s) / 60))}{sooner}."
            )

    def describe(self) -> str:
        """Words the budget, for the overview."""
        whole, left_s = self._in_words, self.seconds - self.timings.spent_s
        if not self.fit.step:
            return whole
        if self.left_s <= 0:
            return f"{whole}, which are used up, so it only cools down"
        return f"{whole}, with {format_duration(left_s)} left"

    def closing_words(self) -> str:
        spent_s = self.timer.spent_s
        took = f"The run took {format_duration(spent_s)} of its {self._in_words}"
        if spent_s <= (1 + _TOLERANCE) * self.seconds:
            return f"{took}."
        return (
            f"Warning: {took}. It always cools down and is evaluated, and that did not fit: it was held up, or a "
            "single step or evaluation takes too much of such a budget."
        )

    def fixed_metadata(self) -> dict[str, Any]:
        return {"spent_before_commands": self._spent_before}

    def metadata(self, done: int) -> dict[str, Any]:
        """What a checkpoint of this step holds. It must have a small, bounded size, since snapshots hold it too."""
        spent_s = self.timings.spent_s + (done - self.timings.step) * self.timings.step_s
        state = {"progress": self.fit.progress_at(done), "end": self.fit.end, "evaluated_at": self.evaluated_at}
        timings = self.timings._replace(step=done, spent_s=spent_s)._asdict()
        return {"total_steps": self.fit.end if done else None, "time_budget": state | {"timings": timings}}

    def _least_s(self, progress: float) -> float:
        return (1 - progress) * _SHORTEST_RUN * self.seconds

    def _resume(self, checkpoint: Checkpoint, is_newly_extended: bool) -> None:
        """One node may have saved this step from its snapshot, and another just after a fit, so rank 0's counts."""
        step, metadata = checkpoint.step, checkpoint.metadata
        saved, self._spent_before = self._topology.gather((metadata["time_budget"], metadata["spent_before_commands"]))[
            0
        ]
        self.fit, self.evaluated_at = Fit(step, saved["progress"], saved["end"]), saved["evaluated_at"]
        self.timings = Timings(**saved["timings"])
        if is_newly_extended:
            earlier_s = 60 * metadata["settings"]["minutes"]
            self.evaluated_at = earlier_s / self.seconds
            self.fit = Fit(step, self.evaluated_at, step + UNTIMED_STEPS)
            self.timings, self._spent_before = self.timings._replace(spent_s=earlier_s), {}

    def _join_commands(self, launcher: str, started_at: float) -> float:
        """Returns the time on this node's clock at which nothing was spent.

        The clock runs on while a command that the checkpoint knows starts its ranks anew, as when nodes leave or join.
        Otherwise it runs from the start of the first of the nodes' commands.
        """
        own = (launcher, monotonic() - started_at) if self._topology.leads_node else None
        ages = dict(filter(None, self._topology.gather(own)))
        known = [self._spent_before[name] + age for name, age in ages.items() if name in self._spent_before]
        spent_s = max(known or [self.timings.spent_s + max(ages.values())])
        self._spent_before = {name: spent_s - age for name, age in ages.items()}
        self.timings = self.timings._replace(spent_s=spent_s)
        return monotonic() - spent_s
