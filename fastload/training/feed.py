"""This rank's micro-batches from a given step on: crops, masks and drop-path seeds, with no pause between epochs."""

from collections.abc import Callable, Generator
from contextlib import closing

import torch
import torch.nn.functional as F
from torch import Tensor

from fastload.dinov2 import masking
from fastload.dinov2.objective import MicroBatch
from fastload.loader import paging
from fastload.loader.image_set import ImageSet
from fastload.loader.order import Order, RandomOrder
from fastload.loader.pipeline import Pipeline
from fastload.loader.requests import Request
from fastload.randomness import derive_key
from fastload.training.learner import Execution
from fastload.training.settings import TrainSettings


class Feed:
    def __init__(
        self,
        images: ImageSet,
        settings: TrainSettings,
        slots: list[range],
        device: torch.device,
        execution: Execution,
        on_advice: Callable[[str], None] | None,
    ) -> None:
        """`slots` are this rank's parts of the global batch. `settings.data` has no "auto" order left."""
        self._settings, self.slots, self._device = settings, slots, device
        self._pads = execution.compiled  # a compiled step has fixed shapes, and micro-batches may differ by an image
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
            dtype=execution.dtype,
            on_advice=on_advice,
        )

    @property
    def decoder(self) -> str:
        return str(self.pipeline.stats()["decoder"])

    @property
    def decoder_to_reuse(self) -> str:
        """For the run's other loaders, so that they do not try again the decoders that this one passed over."""
        return (
            "cpu"
            if self.decoder == "cpu" and self.pipeline.stats()["renderer"] == "triton"
            else self._settings.data.decoder
        )

    def micro_batches(self, steps: range) -> Generator[MicroBatch, None, None]:
        settings, total = self._settings, self._settings.batch_size
        requests = (self._request(step, slots) for step in steps for slots in self.slots)
        own = range(self.slots[0].start, self.slots[-1].stop)
        longest = max(map(len, self.slots))
        capacity = masking.capacity(settings.masks, settings.grid, total, longest)
        with closing(self.pipeline.batches(requests)) as batches:
            for step in steps:
                cells = masking.draw_masks(settings.masks, settings.grid, settings.seed, step, total, own)
                for slots, part in zip(self.slots, cells.split(list(map(len, self.slots)), 1), strict=True):
                    padding = longest - len(slots) if self._pads else 0
                    global_crops, local_crops = (_padded(views, padding) for views in next(batches).images)
                    masks = masking.Masks.pack(_padded(part, padding), capacity, self._device)
                    seed = derive_key(settings.seed, "drop path", step, slots.start)
                    yield MicroBatch(global_crops, local_crops, masks, len(slots) / total, seed, padding)

    def _request(self, step: int, slots: range) -> Request:
        epoch, step_in_epoch = divmod(step, self._steps_per_epoch)
        start = step_in_epoch * self._settings.batch_size
        return Request.at(self._order, epoch, start + slots.start, start + slots.stop)


def _padded(views: Tensor, images: int) -> Tensor:
    """(views, batch, ...) with that many images of zeros at the end of each view."""
    return F.pad(views, (0, 0) * (views.ndim - 2) + (0, images)) if images else views


def random_batch(
    settings: TrainSettings, images: int, device: torch.device, dtype: torch.dtype, step: int = 0
) -> MicroBatch:
    """A micro-batch with the shapes of the run's own. Each image is a colour with noise, so that features differ."""
    generator = torch.Generator(device).manual_seed(step)
    colours = torch.randn(images, 3, 1, 1, generator=generator, device=device)
    global_crops, local_crops = (
        torch.randn(views, images, 3, size, size, generator=generator, device=device).add_(colours).to(dtype)
        for views, size in settings.crops.view_groups()
    )
    shape = settings.masks, settings.grid
    cells = masking.draw_masks(*shape, settings.seed, step, settings.batch_size, range(images))
    masks = masking.Masks.pack(cells, masking.capacity(*shape, settings.batch_size, images), device)
    return MicroBatch(global_crops, local_crops, masks, 1.0, step)
