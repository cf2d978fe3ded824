"""The public Loader: epochs, ranks and resuming, over a Pipeline."""

import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Self

import torch

from fastload.beton.reader import Beton
from fastload.errors import FastloadError, UsageError, require_choice, require_integer
from fastload.loader import paging
from fastload.loader.batch import Batch
from fastload.loader.image_set import ImageSet
from fastload.loader.order import ORDERS, Order, PagedOrder, RandomOrder, SequentialOrder
from fastload.loader.pipeline import Pipeline
from fastload.loader.ranks import require_one_batch, resolve_rank, steps_in
from fastload.loader.recipes import CenterCrop, MultiCrop, Recipe
from fastload.loader.requests import Request

STATE_VERSION = 1


class Loader:
    """Batches of augmented crops from a beton file. Each loop over it is one epoch.

    At each step the ranks' batches, joined in rank order, are the batch that one rank would get with
    `batch_size × world_size`. Workers, ranks and timing never change a batch.

    Args:
        path: a beton from `convert` or from FFCV.
        recipe: `MultiCrop()` (the default), `Supervised()` or `CenterCrop()`.
        batch_size: per rank.
        order: "random", "paged" for files larger than memory, or "sequential" (the default with CenterCrop).
        drop_last: drop the last short global batch; true except with CenterCrop. Otherwise each sample comes exactly
            once, and a rank's last batch may be short or empty.
        num_workers: threads; "auto" measures and adapts.
        decoder: "auto", "cpu", "dali" or "nvimgcodec".
        dtype: floats are normalised; torch.uint8 gives plain pixels.
        rank, world_size: by default from torch.distributed.
        image_field, label_field: for betons with several such fields.
        transform: called with each Batch in the consumer's thread; the loop yields what it returns.
        shuffle_window_mb: for the paged order, what all ranks together shuffle at a time. Two windows are in memory.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Beton,
        *,
        recipe: Recipe | None = None,
        batch_size: int = 64,
        order: str | None = None,
        seed: int = 0,
        drop_last: bool | None = None,
        num_workers: int | Literal["auto"] = "auto",
        device: str | int | torch.device = "cpu",
        decoder: str = "auto",
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        image_field: str | None = None,
        label_field: str | None = None,
        transform: Callable[[Batch], Any] | None = None,
        shuffle_window_mb: float | None = None,
    ) -> None:
        self.recipe = MultiCrop() if recipe is None else recipe
        if not isinstance(self.recipe, Recipe):
            raise UsageError(f"recipe must be MultiCrop(), Supervised() or CenterCrop(), not {recipe!r}.")
        evaluating = isinstance(self.recipe, CenterCrop)
        self._order_name = ("sequential" if evaluating else "random") if order is None else order
        require_choice("order", self._order_name, ORDERS)
        if shuffle_window_mb is not None and not (order == "paged" and 0 < shuffle_window_mb < float("inf")):
            raise UsageError('shuffle_window_mb must be a positive number, and goes with order="paged".')
        self.batch_size = require_integer("batch_size", batch_size, 1)
        self.rank, self.world_size = resolve_rank(rank, world_size)
        self.beton = path if isinstance(path, Beton) else Beton(path)
        self._images = ImageSet(self.beton, image_field, label_field)
        self._drop_last = not evaluating if drop_last is None else drop_last
        if self._drop_last:
            require_one_batch(len(self._images), self.batch_size, self.world_size)
        self._seed = require_integer("seed", seed, -(2**63), 2**64)
        self._global_batch = self.batch_size * self.world_size
        self._order = self._make_order(shuffle_window_mb)
        self._transform = transform
        self._pipeline = Pipeline(
            self._images,
            self.recipe,
            batch_size=self.batch_size,
            seed=self._seed,
            order=self._order_name,
            num_workers=num_workers,
            device=device,
            decoder=decoder,
            dtype=dtype,
            on_advice=logging.getLogger("fastload").warning if self.rank == 0 else None,
        )
        # `_position` counts the samples of `_epoch` that all ranks together have handed out, in `_epoch_order`.
        self._epoch, self._position, self._epoch_order = 0, 0, self._order
        self._epoch_begun = False
        self._loop: Callable[[], Generator[Any, None, None] | None] = lambda: None

    def __len__(self) -> int:
        """Steps in a whole epoch; the same on every rank."""
        return steps_in(len(self._images), self._global_batch, self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        self.close()
        if self._epoch_begun:
            self._go_to(self._epoch + 1)
        self._epoch_begun = True
        loop = self._run_epoch()
        self._loop = weakref.ref(loop)  # weak, so that `break` drops the loop and ends its threads
        return loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next loop's epoch. A position that was just loaded for this very epoch is kept."""
        epoch = require_integer("epoch", epoch, 0)
        self.close()
        if epoch != self._epoch or self._epoch_begun:
            self._go_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, the same on every rank: the place after the last batch handed out."""
        order = self._epoch_order
        paged = [order.lanes, order.window_steps, order.run_samples] if isinstance(order, PagedOrder) else None
        place = {"epoch": self._epoch, "position": self._position, "paged": paged}
        return {"version": STATE_VERSION, **self._identity(), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop continues from `state`. The number of ranks and the batch size may differ."""
        if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
            raise FastloadError(f"This loader state has version {state['version']!r}. Upgrade fastload to read it.")
        if not isinstance(state, Mapping) or not state.keys() >= self.state_dict().keys():
            raise UsageError("That is not a loader state. Pass what Loader.state_dict() returned.")
        for name, ours in self._identity().items():
            if state[name] != ours:
                raise UsageError(
                    f"This state was saved with {name} {state[name]!r}, and this loader has {ours!r}. "
                    f"Use the same {name}, or start at an epoch with set_epoch()."
                )
        epoch = require_integer("The state's epoch", state["epoch"], 0)
        position = require_integer("The state's position", state["position"], 0, len(self._images))
        self.close()
        self._go_to(epoch)
        self._position = position
        if position and isinstance(self._order, PagedOrder):  # an epoch ends in the layout in which it began
            lanes, steps, run = (require_integer("The state's layout", value, 1) for value in state["paged"])
            self._epoch_order = replace(self._order, lanes=lanes, window_steps=steps, run_samples=run)

    def stats(self) -> dict[str, Any]:
        """Seconds so far in read, decode and render (summed over workers) and wait; what was chosen, and why."""
        return self._pipeline.stats()

    def close(self) -> None:
        """Ends the running loop, if any, and its threads. A later loop starts them again."""
        if loop := self._loop():
            loop.close()

    def _make_order(self, window_mb: float | None) -> Order:
        if self._order_name != "paged":
            return RandomOrder(len(self._images), self._seed) if self._order_name == "random" else SequentialOrder()
        return paging.checked_order(self._images, self._seed, self._global_batch, window_mb, warn=self.rank == 0)

    def _identity(self) -> dict[str, Any]:
        return {"data": self.beton.fingerprint, "seed": self._seed, "order": self._order_name}

    def _go_to(self, epoch: int) -> None:
        self._epoch, self._position, self._epoch_order, self._epoch_begun = epoch, 0, self._order, False

    def _run_epoch(self) -> Generator[Any, None, None]:
        count, epoch, order = len(self._images), self._epoch, self._epoch_order
        steps = steps_in(count - self._position, self._global_batch, self._drop_last)
        first = self._position + self.rank * self.batch_size
        starts = range(first, first + steps * self._global_batch, self._global_batch)
        requests = (Request.at(order, epoch, start, min(start + self.batch_size, count)) for start in starts)
        with closing(self._pipeline.batches(requests)) as batches:
            for batch in batches:
                self._position = min(self._position + self._global_batch, count)
                changed = self._transform(batch) if self._transform else None
                yield batch if changed is None else changed
        self._go_to(epoch + 1)
