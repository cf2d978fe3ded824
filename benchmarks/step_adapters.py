"""The step of this tree and that of the first release, behind one interface for benchmarks/step_worker.py.

Only one of the two can be imported in a process, so each imports what it needs when it is made.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from fastload.training.config import config_files
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

_STEP, _TOTAL_STEPS = 20, 1000


def _inputs(settings: Any, masking: Any, images: int, device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    """The global crops, the local crops and the masks."""
    torch.manual_seed(0)
    shape = settings.masks, settings.grid
    crops = [torch.randn(n, images, 3, size, size, device=device).to(dtype) for n, size in settings.crops.view_groups()]
    cells = masking.draw_masks(*shape, 0, 0, settings.batch_size, range(images))
    return *crops, masking.Masks.pack(cells, masking.capacity(*shape, settings.batch_size, images), device)


def settings_values(preset: str, changes: dict[str, Any]) -> dict[str, Any]:
    return config_files.merged(config_files.read_config(preset), changes)


class Current:
    def __init__(self, values: dict[str, Any], images: int, device: torch.device, dtype: torch.dtype) -> None:
        from fastload.methods.dinov2 import cost, masking
        from fastload.methods.dinov2.method import Dinov2

        self._settings = settings = Dinov2.Settings(**values)
        self._method, self.flops_per_image = Dinov2().bound(settings, _TOTAL_STEPS), cost.flops_per_image(settings)
        *self._crops, self._masks = _inputs(settings, masking, images, device, dtype)

    def start(self, topology: Topology) -> None:
        from fastload.training.config.settings import Execution

        on_gpu, compute = topology.device.type == "cuda", self._settings.compute
        compiled, captured = (on_gpu if each == "auto" else each for each in (compute.compile, compute.cuda_graphs))
        self._train_step = TrainStep(
            self._method, topology, Execution("bf16" if on_gpu else "fp32", compiled, True, captured)
        )
        self._train_step.initialise()

    def step(self) -> None:
        self._train_step.step(self._batches(), 1, _STEP)

    def release(self) -> None:
        self._train_step.release_graph()

    def _batches(self) -> Iterator[Any]:
        """Drawing the masks and the drop path is a part of every step."""
        from fastload.training.data.micro_batches import MicroBatch
        from fastload.training.method import MicroStep

        images = self._crops[0].shape[1]
        micro_step = MicroStep(_STEP, range(images), images, images / self._settings.batch_size)
        yield MicroBatch(self._train_step.method.prepare(SimpleNamespace(images=self._crops), micro_step), micro_step)

    def plain_step(self) -> Callable[[], object]:
        """The same step in plain PyTorch."""
        from benchmarks import plain_dinov2

        student = plain_dinov2.Network(self._settings)
        student.load_state_dict({n: self._method.initial_value(n, p.shape) for n, p in student.named_parameters()})
        trainer = plain_dinov2.Trainer(self._settings, student.to(self._crops[0].device))
        values = self._method.schedule(_STEP)
        return partial(trainer.step, *self._crops, self._masks.cells, values)


class FirstRelease:
    def __init__(self, values: dict[str, Any], images: int, device: torch.device, dtype: torch.dtype) -> None:
        from fastload.dinov2 import masking
        from fastload.dinov2.objective import MicroBatch
        from fastload.dinov2.schedule import values_at

        from fastload.training.config.settings import TrainSettings

        self._settings = settings = TrainSettings(**values)
        self.flops_per_image = settings.flops_per_image
        self._values = values_at(_STEP, _TOTAL_STEPS, settings.batch_size, settings.optim, settings.teacher)
        batch = MicroBatch(*_inputs(settings, masking, images, device, dtype), images / settings.batch_size, 0)
        self._batches = itertools.repeat(batch)

    def start(self, topology: Topology) -> None:
        self._train_step = TrainStep(self._settings, topology)
        self._train_step.initialise()

    def step(self) -> None:
        self._train_step.step(self._batches, 1, self._values)
