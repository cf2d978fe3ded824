"""How large a segmenter sees an image. Training, evaluation and prediction all go by this one rule."""

from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from fastload.settings import Settings

# A narrower image counts as if it had this proportion. Otherwise a sliver would be enlarged beyond any memory.
_MOST_PROPORTION = 32


class Scale(Settings):
    # A photograph shows the same things whatever its size, so its shorter side is brought to this length.
    short_side: PositiveInt | None = None
    # Without that, a pixel has a size of its own, as on a map or a slide, and every image is enlarged by this factor.
    zoom: PositiveFloat = 1.0

    def __str__(self) -> str:
        if self.short_side:
            return f"at a short side of {self.short_side} px"
        return "at their own resolution" if self.zoom == 1 else f"at {self.zoom:g} times their own resolution"

    def seen_size(self, height: Any, width: Any) -> tuple[Any, Any]:
        """Takes and gives whole numbers, or arrays of them."""
        shorter = np.maximum(np.minimum(height, width), np.maximum(height, width) / _MOST_PROPORTION)
        factor = self.short_side / shorter if self.short_side else self.zoom
        seen_height, seen_width = (np.maximum(np.rint(side * factor), 1).astype(int) for side in (height, width))
        return seen_height, seen_width
