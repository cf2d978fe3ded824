"""What the Loader yields."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(eq=False)
class Batch:
    """What a Loader yields. It unpacks as `images, labels`, and also has the samples' `indices` and further `fields`.

    It stays valid for as long as it, or any of its tensors, is referenced.
    """

    images: Any
    """(batch, bands, height, width). MultiCrop and Views give a tuple with (count, batch, ...) for each view."""
    labels: Tensor
    """On the images' device; -1 where there is none. With mixup or CutMix they are (batch, classes) of shares."""
    indices: Tensor
    """The samples' indices in the beton. They are on the CPU, until `to` moves them."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The further fields that were asked for, by name."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int) -> Any:
        return (self.images, self.labels)[position]

    def __len__(self) -> int:
        return 2

    def to(self, device: str | int | torch.device, non_blocking: bool = False) -> Self:
        """Gives a batch with all the tensors on that device."""
        device = torch.device(device)  # This refuses a dtype, which would round the labels and the indices.
        return self._with_each(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Gives a batch with the CPU's tensors in pinned memory."""
        return self._with_each(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> Self:
        other = copy.copy(self)  # A transform may have added attributes.
        vars(other).update(map_tensors(change, vars(self)))
        return other


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Goes through mappings, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


# This makes a batch a node of torch's pytrees.
torch.export.register_dataclass(Batch, serialized_type_name="fastload.Batch")
