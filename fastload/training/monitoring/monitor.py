"""Turning steps into metric lines and the progress text. Reading the measures here is the loop's only device wait."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.errors import FastloadError
from fastload.hardware.gpus import peak_tflops
from fastload.runs.metrics import TRAINER_KEYS, Line
from fastload.terminal import PROGRESS_COLUMNS
from fastload.training.data.feed import Phase
from fastload.training.data.training_data import TrainingData
from fastload.training.train_step import TrainStep
from fastload.wording import format_duration

_NOTABLE_WAIT = 0.05


class Clock(NamedTuple):
    """A rank's running totals."""

    wall_s: float
    data_wait_s: float
    network_wait_s: float
    communication_s: float

    def since(self, earlier: "Clock") -> "Clock":
        return Clock(*(now - then for now, then in zip(self, earlier, strict=True)))


class Monitor:
    def __init__(self, train_step: TrainStep, data: TrainingData) -> None:
        topology = train_step.topology
        self._train_step, self._topology, self._noun = train_step, topology, data.noun
        self._global_batch = train_step.method.settings.batch_size
        self._period, self._is_remote = data.periods[-1], data.is_remote
        on_tensor_cores = topology.device.type == "cuda" and train_step.execution.dtype != torch.float32
        peaks = topology.gather(peak_tflops(torch.cuda.get_device_name()) if on_tensor_cores else None)
        self._peak_tflops = sum(peaks) if all(peaks) else None  # This is the peak of all GPUs together.
        self._pending: list[Tensor] = []
        self._mark = Clock(time.perf_counter(), 0.0, 0.0, 0.0)
        self._step_s = 0.0
        self.skipped_in_a_row = 0

    def record(self, measures: Tensor) -> None:
        self._pending.append(measures)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving are not training time."""
        started = time.perf_counter()
        yield
        self._topology.barrier()  # The pause includes the wait for the rank that writes.
        self._mark = self._mark._replace(wall_s=self._mark.wall_s + time.perf_counter() - started)

    def line(self, step: int, phase: Phase, waits: tuple[float, float]) -> Line:
        """Losses are those of `step`; times cover the steps since the last line. All ranks must call this."""
        rows, self._pending = torch.stack(self._pending).tolist(), []
        for *_, skipped in rows:
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        now = Clock(time.perf_counter(), *waits, self._train_step.communication.total_s())
        clocks, last_rows = zip(*self._topology.gather((now.since(self._mark), rows[-1])), strict=True)
        ranks, self._mark = [Clock(*clock) for clock in clocks], now
        step_s = ranks[0].wall_s / len(rows)
        is_as_usual = step_s / 2 < self._step_s < 2 * step_s
        self._step_s = (self._step_s + step_s) / 2 if is_as_usual else step_s
        # The measures are averaged over the ranks, because they differ between nodes that take local steps.
        measures = self._summarised([sum(column) / len(column) for column in zip(*last_rows, strict=True)])
        tflops = self._global_batch / step_s * phase.cost.flops_per_sample / 1e12
        peak = {"mfu": tflops / self._peak_tflops} if self._peak_tflops else {}
        network = {"network_wait": max(r.network_wait_s / r.wall_s for r in ranks)} if self._is_remote else {}
        return {
            "step": step,
            "epoch": self._period.epochs_done(step, self._global_batch),
            **measures,
            "images_per_s": self._global_batch / step_s,
            "global_batch": self._global_batch,
            "world_size": self._topology.world_size,
            "skipped": int(sum(row[-1] for row in rows)),
            "lr": self._train_step.values_at(step - 1)["lr"],
            "tflops": tflops,
            **peak,
            "data_wait": max(rank.data_wait_s / rank.wall_s for rank in ranks),
            **network,
            "rank_compute": [round(max(1 - (r.data_wait_s + r.communication_s) / r.wall_s, 0), 4) for r in ranks],
            "rank_data_wait": [round(rank.data_wait_s / rank.wall_s, 4) for rank in ranks],
            "rank_communication": [round(rank.communication_s / rank.wall_s, 4) for rank in ranks],
        }

    def describe(self, line: Line, total_steps: int, left_s: float | None) -> str:
        """What does not fit in the line is left out. A run with a time budget knows `left_s`, but not yet its steps."""
        step = f"step {line['step']:,}"
        if left_s is None:
            step, left_s = f"{step}/{total_steps:,}", (total_steps - line["step"]) * self._step_s
        rate = f"{line['images_per_s']:,.{1 if line['images_per_s'] < 10 else 0}f}"
        parts = {
            "step": step,
            "loss": f"loss {line['loss']:.4g}",
            "rate": f"{rate} {self._noun}/s",
            "mfu": f"MFU {line['mfu']:.0%}" if "mfu" in line else "",
            "wait": f"data wait {line['data_wait']:.0%}",
            "left": f"{format_duration(max(left_s, 0))} left",
        }
        for least_useful in ("mfu", "wait") if line["data_wait"] >= _NOTABLE_WAIT else ("wait", "mfu"):
            if len("  ".join(filter(None, parts.values()))) > PROGRESS_COLUMNS:
                parts[least_useful] = ""
        return "  ".join(filter(None, parts.values()))

    def _summarised(self, values: list[float]) -> dict[str, float]:
        method, measures = self._train_step.method, dict(zip(self._train_step.measure_names, values, strict=True))
        own = method.summarise({name: measures.pop(name) for name in method.measure_names})
        if taken := sorted(own.keys() & TRAINER_KEYS):
            raise FastloadError(f"The trainer logs {taken[0]!r} itself. Give the method's measure another name.")
        return own | measures
