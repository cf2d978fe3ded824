"""Many tensors laid end to end in one vector, so that one operation serves them all."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# Each tensor starts at a multiple of this many elements. The vector is then a matrix whose every row belongs to one
# tensor, and each tensor is aligned as a GPU's matrix products want it.
ROW = 64


class FlatLayout:
    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._shapes = dict(shapes)
        self._lengths = {name: math.prod(shape) for name, shape in shapes.items()}
        self._gaps = {name: -length % ROW for name, length in self._lengths.items()}
        self.spans: dict[str, slice] = {}  # Each span covers a tensor and the gap of zeros after it.
        self.size = 0
        for name, length in self._lengths.items():
            self.spans[name] = slice(self.size, self.size + length + self._gaps[name])
            self.size = self.spans[name].stop
        self._fillers: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat[span][: self._lengths[name]].view(self._shapes[name]) for name, span in self.spans.items()}

    def pieces(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Flat views of consecutive tensors, with zeros for the gaps. Joined, they give that part of the vector."""
        pieces = []
        for name, tensor in tensors.items():
            if self._lengths[name]:
                pieces.append(tensor.reshape(-1))
            if gap := self._gaps[name]:
                key = gap, tensor.dtype, tensor.device
                if key not in self._fillers:
                    self._fillers[key] = tensor.new_zeros(gap)
                pieces.append(self._fillers[key])
        return pieces


def joined(tensors: list[Tensor]) -> Tensor:
    """Lays the tensors end to end without gaps, in fp32."""
    return torch.cat([tensor.flatten() for tensor in tensors]).float()


def copy_back(values: Tensor, tensors: list[Tensor]) -> None:
    """Undoes `joined`."""
    if all(tensor.dtype == values.dtype and tensor.ndim == 1 for tensor in tensors):  # One launch serves them all.
        torch.split_with_sizes_copy(values, [len(tensor) for tensor in tensors], out=tensors)
        return
    for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))
