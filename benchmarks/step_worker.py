"""One contender of benchmarks/step.py, in a process of its own.

Its argument is a Contender as JSON. It answers each line on standard input with the figures of one turn.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

from benchmarks import plain_dinov2
from benchmarks.step import Contender
from fastload.methods.dinov2 import cost, masking
from fastload.methods.dinov2.method import Dinov2
from fastload.training.advanced_method import RunContext, bind
from fastload.training.config import config_files
from fastload.training.config.settings import Execution
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.method import MicroStep
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

_STEP, _TOTAL_STEPS = 20, 1000


class Workload:
    """One step of DINOv2 on random crops."""

    def __init__(self, contender: Contender) -> None:
        self._contender, images, on_cpu = contender, contender.images, contender.machine == "cpu"
        changes = {**contender.changes, "batch_size": images * contender.shards}
        values = config_files.merged(config_files.read_config(contender.preset), changes)
        self.settings = settings = Dinov2.Settings(**values)
        self._method = bind(Dinov2(), RunContext(settings, _TOTAL_STEPS))
        self._device = torch.device("cpu") if on_cpu else torch.device("cuda", 0)
        torch.manual_seed(0)
        self._crops = [
            torch.randn(count, images, 3, size, size, device=self._device).to(
                torch.float32 if on_cpu else torch.bfloat16
            )
            for count, size in settings.crops.view_groups()
        ]

    def train_step(self) -> TrainStep:
        on_gpu, compute = self._device.type == "cuda", self.settings.compute
        compiled, captured = (on_gpu if each == "auto" else each for each in (compute.compile, compute.cuda_graphs))
        execution = Execution("bf16" if on_gpu else "fp32", compiled, True, captured)
        train_step = TrainStep(self._method, self._topology(), execution)
        train_step.initialise()
        return train_step

    def take_step(self, train_step: TrainStep) -> None:
        train_step.step(self._micro_batches(train_step), 1, _STEP)

    def plain_step(self) -> Callable[[], object]:
        """The same step in plain PyTorch."""
        settings, images = self.settings, self._contender.images
        student: plain_dinov2.Network
        if isinstance(settings.model, str):
            from benchmarks import plain_timm

            student = plain_timm.Network(settings)
        else:
            student = plain_dinov2.Network(settings)
            student.load_state_dict({n: self._method.initial_value(n, p.shape) for n, p in student.named_parameters()})
        trainer = plain_dinov2.Trainer(settings, student.to(self._device))
        cells = torch.zeros(2, images, 0, dtype=torch.bool)
        if settings.encoder.has_tokens:
            cells = masking.draw_masks(settings.masks, student.grid, 0, 0, settings.batch_size, range(images))
        return partial(trainer.step, *self._crops, cells.flatten(0, 1).to(self._device), self._method.schedule(_STEP))

    def _micro_batches(self, train_step: TrainStep) -> Iterator[MicroBatch]:
        """Drawing the masks and the drop path is a part of every step."""
        images = self._contender.images
        micro_step = MicroStep(_STEP, range(images), images, images / self.settings.batch_size)
        yield MicroBatch(train_step.method.prepare(SimpleNamespace(images=self._crops), micro_step), micro_step)

    def _topology(self) -> Topology:
        if self._contender.machine != "stand-in":
            return Topology(self._device)
        from tests.rehearsal import lone_rank

        return lone_rank.topology(self._contender.shards)


def _turn(step: Callable[[], object], steps: int, on_cpu: bool) -> dict[str, float]:
    wait = (lambda: None) if on_cpu else torch.cuda.synchronize
    for _ in range(0 if on_cpu else 2):  # These refill the allocator's cache, or warm up and capture a graph.
        step()
    wait()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    seconds = (time.perf_counter() - started) / steps
    if on_cpu:
        return {"seconds": seconds, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
    return {"seconds": seconds, "peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def _write_profile(step: Callable[[], object], path: str, on_cpu: bool) -> None:
    with torch.profiler.profile(acc_events=True) as profiler:
        step()
    key = "self_cpu_time_total" if on_cpu else "self_device_time_total"
    Path(path).write_text(profiler.key_averages().table(sort_by=key, row_limit=120, max_name_column_width=110))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    contender = Contender(**json.loads(sys.argv[1]))
    on_cpu, imports_gb = contender.machine == "cpu", psutil.Process().memory_info().rss / 1e9
    torch.backends.mkldnn.enabled = contender.uses_onednn
    workload = Workload(contender)
    constant = {"imports_gb": imports_gb, "flops_per_image": cost.flops_per_image(workload.settings)}
    train_step = None if contender.is_plain else workload.train_step()
    step = partial(workload.take_step, train_step) if train_step else workload.plain_step()
    for line in sys.stdin:
        request = json.loads(line)
        figures = constant | _turn(step, request["steps"], on_cpu)
        if contender.machine == "stand-in":
            from tests.rehearsal.stand_in import count

            figures |= count(step)
        if request["profile"]:
            _write_profile(step, request["profile"], on_cpu)
        if not on_cpu:  # The contenders share the GPU.
            if train_step:
                train_step.release_graph()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        print(json.dumps(figures), file=answers)
    os._exit(0)  # a process group of absent peers cannot be closed


if __name__ == "__main__":
    main()
