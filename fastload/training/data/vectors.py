"""Training on the vectors of a backbone that never changes, so that each image is read and computed only once."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastload.errors import UsageError
from fastload.hardware.budget import ranks_on_this_node, usable_memory
from fastload.loader.augment.recipes import Recipe
from fastload.loader.batch import Batch
from fastload.loader.pipeline.requests import Request
from fastload.training.data.labelled import LabelledData
from fastload.training.data.training_data import Advise, BatchLoader
from fastload.training.method import Method
from fastload.transfer import upload
from fastload.wording import counted, format_bytes, option

_MOST_MEMORY = 0.5  # The ranks of a node may fill this share of its memory with vectors.


class VectorData(LabelledData):
    """A batch's `images` are vectors. `vectors` has a row for each labelled image, once the trainer has filled it."""

    vectors: Tensor

    def __init__(self, data: LabelledData, width: int) -> None:
        vars(self).update(vars(data))
        self._width = width
        needed = 4 * width * len(self) * (ranks_on_this_node() or 1)
        if needed > _MOST_MEMORY * usable_memory():
            raise UsageError(
                f"The vectors of {counted(len(self), 'image')} would take {format_bytes(needed)} on this node, over "
                f"half of its memory. Pass a lower {option('procs_per_node')}, or {option('adapt', 'lora')}."
            )

    def batch_of(self, indices: np.ndarray, vectors: Tensor, device: torch.device, dtype: torch.dtype) -> Batch:
        labels = upload(torch.from_numpy(self.images.labels(indices)), device)
        return Batch(upload(vectors, device).to(dtype), labels, torch.from_numpy(indices))

    def open_loader(
        self, method: Method, recipe: Recipe, batch_size: int, decoder: str, advise: Advise | None
    ) -> BatchLoader:
        return _VectorLoader(self, method.device, method.execution.dtype)

    def example_batch(self, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Any:
        vectors = torch.randn(count, self._width, generator=torch.Generator().manual_seed(seed))
        return self.batch_of(np.resize(self.labelled, count), vectors, device, dtype)


class _VectorLoader:
    wait_s = network_wait_s = 0.0

    def __init__(self, data: VectorData, device: torch.device, dtype: torch.dtype) -> None:
        self._data, self._device, self._dtype = data, device, dtype

    def batches(self, requests: Iterator[Request]) -> Generator[Batch, None, None]:
        for request in requests:
            rows = np.searchsorted(self._data.labelled, request.indices)
            yield self._data.batch_of(request.indices, self._data.vectors[rows], self._device, self._dtype)

    def stats(self) -> dict[str, Any]:
        return {}

    def describe(self) -> str:
        return "each image's vector is computed once, and kept in memory"
