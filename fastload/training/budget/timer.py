"""Measuring how long this rank's steps and evaluations take, as the machine's speed changes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

import torch

_WINDOW = 0.04  # A step's time is an average over about this share of the budget.
_EXIT_S = 1.5  # Starting Python, writing the report and ending the processes cannot be timed from inside.


class Timings(NamedTuple):
    """The ranks agree on the largest of each. A time is 0 until it has been measured."""

    step: float = 0  # This many steps were done when the timer was read.
    spent_s: float = 0.0  # This covers all commands of the run.
    step_s: float = 0.0  # This includes a step's share of merging, logging and saving.
    evaluation_s: float = 0.0
    closing_s: float = _EXIT_S  # This passes between the last step and the command's end.
    compiling_s: float = 0.0  # The first step with new shapes takes this long.


class Timer:
    def __init__(self, zero: float, budget_s: float, earlier: Timings, device: torch.device) -> None:
        """`zero` is the time on the monotonic clock at which nothing of the budget was spent."""
        self._zero, self._window_s, self._device = zero, _WINDOW * budget_s, device
        self._compiling_s, self._evaluation_s = earlier.compiling_s, earlier.evaluation_s
        self._step_s_at_evaluation = earlier.step_s
        self._recent_s = self._recent_steps = 0.0  # Both sums forget over the window.
        self._read_at, self._read_step = monotonic(), 0
        self._once_s = 0.0
        self._earlier_step_ended: torch.cuda.Event | None = None

    @property
    def spent_s(self) -> float:
        return monotonic() - self._zero

    @contextmanager
    def step(self, done: int, has_new_shapes: bool) -> Iterator[None]:
        started = monotonic()
        yield
        self._wait_for_earlier_step()
        if not has_new_shapes:
            return
        if self._recent_steps:  # The steps get slower or faster here, but the machine does not.
            self._evaluation_s, self._step_s_at_evaluation = self._expected_evaluation_s(), 0.0
        self._recent_s = self._recent_steps = 0.0
        self._read_at, self._read_step = monotonic(), done
        self._compiling_s = self._read_at - started

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        started, self._once_s = monotonic(), 0.0
        yield
        seconds = monotonic() - started
        self._read_at += seconds
        self._evaluation_s, self._step_s_at_evaluation = seconds - self._once_s, self._settled_step_s()

    @contextmanager
    def only_once(self) -> Iterator[None]:
        """Marks a part of an evaluation that the later ones will not repeat."""
        started = monotonic()
        yield
        self._once_s += monotonic() - started

    def read(self, done: int, saving_s: float) -> Timings:
        """It must be read once between two merges, so that each reading covers one."""
        if self._read_step and done > self._read_step:
            self._average_in(monotonic() - self._read_at, done - self._read_step)
            self._read_at, self._read_step = monotonic(), done
        self._step_s_at_evaluation = self._step_s_at_evaluation or self._settled_step_s()
        evaluation_s = self._expected_evaluation_s()
        closing_s = max(evaluation_s, saving_s) + _EXIT_S  # The copy to a mirror goes on during the evaluation.
        return Timings(done, self.spent_s, self._step_s(), evaluation_s, closing_s, self._compiling_s)

    def _average_in(self, seconds: float, steps: int) -> None:
        if self._recent_steps:  # One long stall says little about the steps to come.
            seconds = min(seconds, max(3 * steps * self._step_s(), self._window_s / 4))
        kept = math.exp(-seconds / self._window_s)
        self._recent_s, self._recent_steps = kept * self._recent_s + seconds, kept * self._recent_steps + steps

    def _step_s(self) -> float:
        return self._recent_s / self._recent_steps if self._recent_steps else 0.0

    def _settled_step_s(self) -> float:
        """It is 0 while too few steps have been timed to tell the machine's speed."""
        return self._step_s() if self._recent_s > self._window_s / 3 else 0.0

    def _expected_evaluation_s(self) -> float:
        """Where the steps have slowed since the last evaluation, the next is taken to slow alike."""
        now, then = self._settled_step_s(), self._step_s_at_evaluation
        return self._evaluation_s * now / then if now and then else self._evaluation_s

    def _wait_for_earlier_step(self) -> None:
        """The host's clock would miss the steps that wait in a GPU's queue. One step there keeps the GPU busy."""
        if self._device.type == "cuda":
            if self._earlier_step_ended:
                self._earlier_step_ended.synchronize()
            self._earlier_step_ended = torch.cuda.current_stream(self._device).record_event()
