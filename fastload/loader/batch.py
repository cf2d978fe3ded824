"""What the Loader yields."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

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
    """The samples' indices in the beton, on the CPU."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The further fields that were asked for, by name."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int) -> Any:
        return (self.images, self.labels)[position]

    def __len__(self) -> int:
        return 2
