"""Where some samples' bytes are, in the form that the workers take, and the values that their rows hold."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Located:
    indices: NDArray[np.int64]
    parts: NDArray[np.int64]
    samples: dict[str, NDArray[np.void]]  # Each field with blobs has a worker.SAMPLE for each index.
    numbers: dict[str, NDArray[Any]]  # These are the fields that a row holds itself.
    # The samples point into these rows and fetched bytes, so this must outlive the workers' use of them.
    memory: list[object] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice) -> "Located":
        return Located(
            self.indices[rows],
            self.parts[rows],
            {name: samples[rows] for name, samples in self.samples.items()},
            {name: numbers[rows] for name, numbers in self.numbers.items()},
            self.memory,
        )
