"""Timing a run's first steps, to tell whether its nodes together are slower than one of them would be alone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fastload.training.data.feed import Phase
from fastload.training.monitoring.slower_than_one import Comparison, RankTimes
from fastload.training.monitoring.stopwatch import Stopwatch
from fastload.training.planning.scaling import ScalingModel, Step
from fastload.training.train_step import TrainStep

# The steps are timed in stretches that double. A short one may be slow by accident, and the first also warms up.
_SHORTEST_S, _SHORTEST_FIRST_S, _LAST_S = 4.0, 15.0, 20.0
_LEAST_COMPUTE_S = 1e-6  # It is a difference of two times, which a GPU's coarse clock can make 0.


class _Totals(NamedTuple):
    steps: int = 0
    wall_s: float = 0.0  # This leaves out saving and evaluating.
    passes_s: float = 0.0  # This covers the forward and backward passes, with their waits.
    waiting_s: float = 0.0


class SpeedCheck:
    """All ranks must use it together. Each gives `warn` the same text, at most once."""

    def __init__(self, train_step: TrainStep, phase: Phase, samples: int, warn: Callable[[str], None]) -> None:
        self._samples = samples
        self._train_step, self._topology, self._phase, self._warn = train_step, train_step.topology, phase, warn
        settings, device, link = train_step.method.settings, self._topology.device, self._topology.link
        # Only the model's link is used, since the times are measured here.
        self._model = ScalingModel(
            settings, self._topology.node_sizes, device.type == "cuda", Step.of(train_step, phase, 0, 0, 1), link
        )
        self._is_over, self._was_uneven = link is None, False
        self._passes, self._passes_began = Stopwatch(device), 0.0
        self._steps, self._merges, self._wall_s, self._mark = 0, 0, 0.0, _Totals()
        choice = self._model.as_given._replace(sync_overlap=0)
        sending_s = self._model.link_s(self._topology.nodes, choice, 0, len(phase.slots)) * choice.sync_every
        if sending_s > _SHORTEST_FIRST_S and self._topology.nodes_hold_whole_model:
            train_step.after_first_backward = self._look_ahead

    @contextmanager
    def step(self, done: int) -> Iterator[None]:
        started, merges = time.perf_counter(), self._train_step.merges
        yield
        if self._is_over:
            return
        self._steps += 1
        self._wall_s += time.perf_counter() - started
        if not merges.is_merge(done):
            return
        if done <= merges.warmup_steps or done in merges.further:  # The run merges more often than it will later.
            self._mark = self._totals()
            return
        self._merges += 1
        if self._merges.bit_count() == 1:
            self._end_stretch()

    @contextmanager
    def passes(self) -> Iterator[None]:
        if self._is_over:
            yield
            return
        self._passes_began = time.perf_counter()
        with self._passes.running():
            yield

    def _totals(self) -> _Totals:
        """The host may be ahead of its GPU, so the wait for the stopwatches belongs to the steps."""
        started = time.perf_counter()
        passes_s, waiting_s = self._passes.total_s(), self._train_step.communication.total_s()
        self._wall_s += time.perf_counter() - started
        return _Totals(self._steps, self._wall_s, passes_s, waiting_s)

    def _end_stretch(self) -> None:
        earlier, self._mark = self._mark, self._totals()
        steps = self._mark.steps - earlier.steps
        wall_s, passes_s, waiting_s = (
            (now - then) / steps for now, then in zip(self._mark[1:], earlier[1:], strict=True)
        )
        # Nodes that take local steps wait for each other in the update, and others in the passes.
        compute_s = passes_s if self._train_step.is_local else passes_s - waiting_s
        comparison = self._compare(compute_s, waiting_s, max(wall_s - compute_s - waiting_s, 0))
        length_s = steps * comparison.step_s
        self._is_over = self._merges > 2 and length_s > _LAST_S
        if length_s > (_SHORTEST_FIRST_S if self._merges == 1 else _SHORTEST_S):
            # A node that is slow only once may have been compiling, or waiting for its first data.
            self._judge(comparison if self._was_uneven else comparison.evened())
        self._was_uneven = comparison.is_uneven

    def _look_ahead(self) -> None:
        """The first gradient or merge will take long to cross, so the link's measured speed stands in for the wait."""
        if self._topology.device.type == "cuda":  # The sums are on other streams, and are not waited for.
            torch.cuda.current_stream().synchronize()
        compute_s = time.perf_counter() - self._passes_began - self._train_step.communication.total_s()
        waiting_s = self._model.link_s(self._topology.nodes, self._model.as_given, compute_s, len(self._phase.slots))
        self._judge(self._compare(compute_s, waiting_s, 0).evened())

    def _compare(self, compute_s: float, waiting_s: float, fixed_s: float) -> Comparison:
        topology, compute_s = self._topology, max(compute_s, _LEAST_COMPUTE_S)
        own = RankTimes(topology.node, self._train_step.node_share, compute_s, waiting_s, fixed_s)
        ranks = [RankTimes(*each) for each in topology.gather(own)]
        return Comparison(ranks, self._model, len(self._phase.slots), self._samples)

    def _judge(self, comparison: Comparison) -> None:
        if comparison.is_slower:
            self._is_over = True
            self._warn(comparison.warning())
