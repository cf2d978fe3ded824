"""Drawing a batch's plan from the operations of some views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.loader.augment.operations.base import Drawing, Stage
from fastload.loader.augment.plan import crop_type
from fastload.loader.augment.views import View
from fastload.randomness import branches, derive_key


class Planner:
    """A sample's crops depend only on the seed, the epoch, its index and its size."""

    def __init__(self, views: Sequence[View], mean: Sequence[float], seed: int) -> None:
        self._seed, self.groups = seed, [view.group for view in views]
        # Native images have no colour. Their renderers fill with each band's mean, whatever the plan says.
        self._mean_colour = tuple(min(max(round(255 * level), 0), 255) for level in np.resize(mean, 3))
        # Turns are drawn first, since they decide the shape of the box to cut out.
        self._ops = [sorted(view.built_in, key=lambda pair: pair[0].stage != Stage.TURN) for view in views]
        self.steps = max(sum(op.step_count for op, _ in ops) for ops in self._ops)
        self.kinds = frozenset(kind for ops in self._ops for op, _ in ops for kind in op.kinds)

    def keys(self, epoch: int, indices: NDArray[Any]) -> NDArray[np.int64]:
        """(samples, crops). All of a crop's random numbers branch from its key."""
        of_samples = branches(np.array([derive_key(self._seed, "plan", epoch)]), indices)
        return branches(of_samples[:, None], np.arange(sum(group.crops for group in self.groups)))

    def draw(self, epoch: int, indices: NDArray[Any], widths: NDArray[Any], heights: NDArray[Any]) -> NDArray[np.void]:
        """(samples, crops), with the crops of view after view."""
        all_keys, first = self.keys(epoch, indices), 0
        plan = np.zeros(all_keys.shape, crop_type(self.steps))
        image_sizes = widths.astype(np.int64)[:, None], heights.astype(np.int64)[:, None]
        for (count, height, width), ops in zip(self.groups, self._ops, strict=True):
            crops, keys, step = plan[:, first : first + count], all_keys[:, first : first + count], 0
            first += count
            stream_keys: dict[int, NDArray[np.int64]] = {}
            for op, stream in ops:
                if op.stage == Stage.CROP:
                    crops["width"] = np.where(crops["transpose"], height, width)
                    crops["height"] = np.where(crops["transpose"], width, height)
                if stream not in stream_keys:
                    stream_keys[stream] = branches(keys, np.array([stream]))
                bits = branches(stream_keys[stream], np.array(op.drawn_counters)[:, None, None])
                steps, step = crops["steps"][..., step : step + op.step_count], step + op.step_count
                op.draw(
                    bits, Drawing(crops, steps, stream_keys[stream], *image_sizes, height, width, self._mean_colour)
                )
        return plan
