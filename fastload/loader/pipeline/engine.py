"""Engines turn samples and their plan into tensors, in the background. This one does it all in the native workers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.augment.operations.cropping import draw_boxes
from fastload.loader.augment.plan import GEOMETRY
from fastload.loader.layers import Layer
from fastload.loader.native import loading, worker
from fastload.loader.native.jpeg import baseline
from fastload.loader.native.pool import Parcel, ScratchSizes, WorkerPool
from fastload.loader.order.shuffle import shuffle
from fastload.loader.pipeline.buffers import BufferPool


class Work(NamedTuple):
    """Seconds that one batch cost, summed over threads."""

    read_s: float = 0.0
    decode_s: float = 0.0
    render_s: float = 0.0
    worker_s: float = 0.0  # The workers spent this part of the three times above.
    cpu_s: float = 0.0  # This is the part of `worker_s` in which they ran on a core.

    @classmethod
    def of(cls, parcel: Parcel) -> "Work":
        read_s, decode_s, render_s, cpu_s = (
            int(parcel.record[f"{n}_ns"]) / 1e9 for n in ("read", "decode", "render", "cpu")
        )
        return cls(read_s, decode_s, render_s, read_s + decode_s + render_s, cpu_s)

    def plus(self, other: "Work") -> "Work":
        return Work(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


Pending = Callable[[], tuple[list[torch.Tensor], Work]]


class Engine(Protocol):
    def set_workers(self, count: int) -> None:
        """Starts the engine if it is stopped."""

    def submit(self, layer: Layer, samples: NDArray[np.void], plan: NDArray[np.void]) -> Pending:
        """Returns at once. Calling the result waits for the layer's tensors, one for each view.

        Failures of single samples are left in `samples["status"]`.
        """

    def stop(self) -> None:
        """Drops unfinished work and ends every thread. If it is interrupted, it may be called again."""


class NativeEngine:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._buffers = {layer: [BufferPool(spare=4) for _ in layer.groups] for layer in layers}
        self._sizes = ScratchSizes(*map(max, zip(*(layer.scratch_sizes() for layer in layers), strict=True)))
        # The order and the plan need the first two next, and here their compiling is shared with the rest.
        self._routines = [
            shuffle,
            draw_boxes,
            worker.serve,
            *(routine for layer in layers for routine in layer.routines()),
        ]
        self._routines += [worker.first_damaged] if layers[0].column.data.is_remote else []
        self._has_jpegs = any(layer.column.facts.has_jpegs for layer in layers)
        self._outputs: dict[Layer, NDArray[np.void]] = {}
        self._pool: WorkerPool | None = None

    def set_workers(self, count: int) -> None:
        if not self._outputs:
            loading.load(self._routines, later=[baseline.decode] if self._has_jpegs else [])
            self._outputs = {layer: layer.output_record() for layer in self._buffers}
        self._pool = self._pool or WorkerPool(self._sizes)
        self._pool.resize(count)

    def submit(self, layer: Layer, samples: NDArray[np.void], plan: NDArray[np.void]) -> Pending:
        pool = self._pool
        assert pool is not None
        layer.choose_shrink(samples, plan)
        crops = [
            buffers.tensor(layer.shape(group, len(samples)), layer.dtype)
            for buffers, group in zip(self._buffers[layer], layer.groups, strict=True)
        ]
        targets = [t.data_ptr() + view * t.stride(0) * t.itemsize for t in crops for view in range(len(t))]
        arrays = {"view_targets": np.array(targets, np.int64), "output": self._outputs[layer]}
        parcel = Parcel(worker.RENDER, samples, plan, **arrays)
        parcel.memory = crops
        self._post(parcel)

        def result() -> tuple[list[torch.Tensor], Work]:
            pool.wait(parcel)
            return crops, Work.of(parcel)

        return result

    def run(self, last_stage: int, layer: Layer, samples: NDArray[np.void], plan: NDArray[np.void] | None) -> Work:
        """Reads or decodes into each sample's `target`, and waits."""
        assert self._pool is not None
        plan = np.zeros((len(samples), 0), GEOMETRY) if plan is None else plan
        parcel = Parcel(last_stage, samples, plan, output=self._outputs[layer])
        self._post(parcel)
        self._pool.wait(parcel)
        return Work.of(parcel)

    def _post(self, parcel: Parcel) -> None:
        assert self._pool is not None
        if self._has_jpegs:
            parcel.record["own_decoder"] = loading.load_if_ready(baseline.decode)
        self._pool.submit(parcel)

    def stop(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool = None
