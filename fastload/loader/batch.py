"""What the Loader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class Batch:
    """Unpacks as `images, labels`. It stays valid for as long as it, or any of its tensors, is referenced."""

    images: Any
    """(batch, 3, size, size); for MultiCrop a pair, global and local, of (views, batch, 3, size, size)."""
    labels: Tensor
    """On the images' device; -1 where there is none."""
    indices: Tensor
    """The samples' indices in the beton, on the CPU."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.images, self.labels))

    def __getitem__(self, position: int) -> Any:
        return (self.images, self.labels)[position]

    def __len__(self) -> int:
        return 2
