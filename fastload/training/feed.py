"""This rank's micro-batches from a given step on: crops, masks and drop-path seeds, with no pause between epochs."""

from collections.abc import Callable, Generator
from contextlib import closing

import torch

from fastload.dinov2 import masking
from fastload.dinov2.objective import MicroBatch
from fastload.loader import paging
from fastload.loader.image_set import ImageSet
from fastload.loader.order import Order, RandomOrder
from fastload.loader.pipeline import Pipeline
from fastload.loader.requests import Request
from fastload.randomness import derive_key
from fastload.training.settings import TrainSettings


class Feed:
    def __init__(
        self,
        images: ImageSet,
        settings: TrainSettings,
        slots: list[range],
        device: torch.device,
        dtype: torch.dtype,
        on_advice: Callable[[str], None] | None,
    ) -> None:
        """`slots` are this rank's parts of the global batch. `settings.data` has no "auto" order left."""
        self._settings, self.slots, self._device = settings, slots, device
        self._steps_per_epoch = len(images) // settings.batch_size
        data = settings.data
        self._order: Order = RandomOrder(len(images), settings.seed)
        if data.order == "paged":
            self._order = paging.checked_order(
                images, settings.seed, settings.batch_size, data.shuffle_window_mb, warn=bool(on_advice)
            )
        self.pipeline = Pipeline(
            images,
            settings.crops,
            batch_size=max(map(len, slots)),
            seed=settings.seed,
            order=data.order,
            num_workers=data.num_workers,
            device=device,
            decoder=data.decoder,
            dtype=dtype,
            on_advice=on_advice,
        )

    def micro_batches(self, steps: range) -> Generator[MicroBatch, None, None]:
        settings, total = self._settings, self._settings.batch_size
        requests = (self._request(step, slots) for step in steps for slots in self.slots)
        own = range(self.slots[0].start, self.slots[-1].stop)
        capacity = masking.capacity(settings.masks, settings.grid, total, max(map(len, self.slots)))
        with closing(self.pipeline.batches(requests)) as batches:
            for step in steps:
                cells = masking.draw_masks(settings.masks, settings.grid, settings.seed, step, total, own)
                for slots, part in zip(self.slots, cells.split(list(map(len, self.slots)), 1), strict=True):
                    masks = masking.Masks.pack(part, capacity, self._device)
                    seed = derive_key(settings.seed, "drop path", step, slots.start)
                    yield MicroBatch(*next(batches).images, masks, len(slots) / total, seed)  # type: ignore[call-arg]

    def _request(self, step: int, slots: range) -> Request:
        epoch, step_in_epoch = divmod(step, self._steps_per_epoch)
        start = step_in_epoch * self._settings.batch_size
        return Request.at(self._order, epoch, start + slots.start, start + slots.stop)
