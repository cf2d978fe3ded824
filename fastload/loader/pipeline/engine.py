"""Engines turn samples and their plan into tensors, in the background. This one does it all in the native workers."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.augment.operations.cropping import draw_boxes
from fastload.loader.augment.plan import GEOMETRY
from fastload.loader.native import loading, worker
from fastload.loader.native.jpeg import decoding
from fastload.loader.native.pool import ScratchSizes, Task, WorkerPool
from fastload.loader.order.shuffle import shuffle
from fastload.loader.outputs.base import Output
from fastload.loader.pipeline.buffers import BufferPool


class Work(NamedTuple):
    """What one batch cost. Seconds are summed over threads."""

    read_s: float = 0.0
    decode_s: float = 0.0
    render_s: float = 0.0
    worker_s: float = 0.0  # The workers spent this part of the three times above.
    cpu_s: float = 0.0  # This is the part of `worker_s` in which they ran on a core.
    unusual_jpegs: int = 0  # The workers' own decoder left this many to a library.

    @classmethod
    def of(cls, task: Task) -> "Work":
        read_s, decode_s, render_s, cpu_s = (
            int(task.record[f"{n}_ns"]) / 1e9 for n in ("read", "decode", "render", "cpu")
        )
        return cls(read_s, decode_s, render_s, read_s + decode_s + render_s, cpu_s, int(task.record["unusual_jpegs"]))

    def plus(self, other: "Work") -> "Work":
        return Work._make(map(operator.add, self, other))


Pending = Callable[[], tuple[list[torch.Tensor], Work]]


class NativeEngine:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self._buffers = {output: [BufferPool(spare=4) for _ in output.groups] for output in outputs}
        self._sizes = ScratchSizes(*map(max, zip(*(output.scratch_sizes() for output in outputs), strict=True)))
        # The order and the plan need the first two next, and here their compiling is shared with the rest.
        self._routines = [
            shuffle,
            draw_boxes,
            worker.serve,
            *(routine for output in outputs for routine in output.routines()),
        ]
        self._routines += [worker.first_damaged] if outputs[0].column.data.is_remote else []
        self._has_jpegs = any(output.column.facts.has_jpegs for output in outputs)
        self._records: dict[Output, NDArray[np.void]] = {}
        self._pool: WorkerPool | None = None

    def set_workers(self, count: int) -> None:
        """Starts the engine if it is stopped."""
        if not self._records:
            loading.load(self._routines, later=[decoding.decode] if self._has_jpegs else [])
            self._records = {output: output.native_record() for output in self._buffers}
        self._pool = self._pool or WorkerPool(self._sizes)
        self._pool.resize(count)

    def submit(self, output: Output, samples: NDArray[np.void], plan: NDArray[np.void]) -> Pending:
        """Returns at once. Calling the result waits for the output's tensors, one for each view.

        Failures of single samples are left in `samples["status"]`.
        """
        pool = self._pool
        assert pool is not None
        output.choose_shrink(samples, plan)
        crops = [
            buffers.tensor(output.shape(group, len(samples)), output.dtype)
            for buffers, group in zip(self._buffers[output], output.groups, strict=True)
        ]
        targets = [t.data_ptr() + view * t.stride(0) * t.itemsize for t in crops for view in range(len(t))]
        arrays = {"view_targets": np.array(targets, np.int64), "output": self._records[output]}
        task = Task(worker.RENDER, samples, plan, **arrays)
        task.memory = crops
        self._post(task)

        def result() -> tuple[list[torch.Tensor], Work]:
            pool.wait(task)
            return crops, Work.of(task)

        return result

    def run(self, last_stage: int, output: Output, samples: NDArray[np.void], plan: NDArray[np.void] | None) -> Work:
        """Reads or decodes into each sample's `target`, and waits."""
        assert self._pool is not None
        plan = np.zeros((len(samples), 0), GEOMETRY) if plan is None else plan
        task = Task(last_stage, samples, plan, output=self._records[output])
        self._post(task)
        self._pool.wait(task)
        return Work.of(task)

    def _post(self, task: Task) -> None:
        assert self._pool is not None
        if self._has_jpegs:
            task.record["own_decoder"] = loading.load_if_ready(decoding.decode)
        self._pool.submit(task)

    def stop(self) -> None:
        """Drops unfinished work and ends every thread. If it is interrupted, it may be called again."""
        if self._pool:
            self._pool.close()
        self._pool = None
