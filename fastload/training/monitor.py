"""Turning steps into metric lines and the progress text. Reading the measures here is the loop's only device wait."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.dinov2.objective import TERMS
from fastload.dinov2.schedule import StepValues
from fastload.runs.metrics import Line
from fastload.terminal import format_duration
from fastload.training.topology import Topology


class Clock(NamedTuple):
    """A rank's running totals."""

    wall_s: float
    data_wait_s: float
    communication_s: float

    def since(self, earlier: "Clock") -> "Clock":
        return Clock(*(now - then for now, then in zip(self, earlier, strict=True)))


class Monitor:
    def __init__(self, names: list[str], topology: Topology, global_batch: int, steps_per_epoch: int, total_steps: int):
        self._names, self._topology = names, topology
        self._global_batch, self._steps_per_epoch, self._total_steps = global_batch, steps_per_epoch, total_steps
        self._pending: list[Tensor] = []
        self._mark = Clock(time.perf_counter(), 0.0, 0.0)
        self._step_s = 0.0
        self.skipped_in_a_row = 0

    def record(self, measures: Tensor) -> None:
        self._pending.append(measures)

    def leave_out(self, seconds: float) -> None:
        """Evaluating and saving are not training time."""
        self._mark = self._mark._replace(wall_s=self._mark.wall_s + seconds)

    def line(self, step: int, values: StepValues, data_wait_s: float, communication_s: float) -> Line:
        """Losses are those of `step`; times cover the steps since the last line. A collective."""
        rows, self._pending = torch.stack(self._pending).tolist(), []
        for *_, skipped in rows:
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        now = Clock(time.perf_counter(), data_wait_s, communication_s)
        ranks: list[Clock] = self._topology.gather(now.since(self._mark))
        self._mark = now
        step_s = ranks[0].wall_s / len(rows)
        self._step_s = 0.5 * (self._step_s + step_s) if step_s < self._step_s * 2 < step_s * 4 else step_s
        measures = dict(zip(self._names, rows[-1], strict=True))
        return {
            "step": step,
            "epoch": step / self._steps_per_epoch,
            "loss": sum(measures[term] for term in TERMS),
            "images_per_s": self._global_batch / step_s,
            "global_batch": self._global_batch,
            "world_size": self._topology.world_size,
            "prototypes_used": math.exp(measures.pop("batch_entropy")),
            **measures,
            "skipped": int(sum(row[-1] for row in rows)),
            "lr": values.lr,
            "data_wait": max(rank.data_wait_s / rank.wall_s for rank in ranks),
            "rank_data_wait": [round(rank.data_wait_s / rank.wall_s, 4) for rank in ranks],
            "rank_communication": [round(rank.communication_s / rank.wall_s, 4) for rank in ranks],
        }

    def describe(self, line: Line) -> str:
        left = format_duration((self._total_steps - line["step"]) * self._step_s)
        return (
            f"step {line['step']:,}/{self._total_steps:,}  loss {line['loss']:.3f}  global batch "
            f"{self._global_batch:,}  "
            f"{line['images_per_s']:,.0f} images/s  data wait {line['data_wait']:.0%}  {left} left"
        )
