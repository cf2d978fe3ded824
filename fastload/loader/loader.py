"""The public Loader: epochs, ranks and resuming, over a Pipeline."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self
from weakref import WeakSet

import torch

from fastload.beton.reader import Beton
from fastload.data.data_set import DataSet
from fastload.data.finding import open_data
from fastload.data.mixture import Mixture
from fastload.errors import FastloadError, UsageError, require_choice, require_integer
from fastload.keywords import naming_keywords
from fastload.loader import epochs
from fastload.loader.batch import Batch
from fastload.loader.image_set import ImageSet
from fastload.loader.loops import Loops, Place
from fastload.loader.order import ORDERS, Order
from fastload.loader.pipeline import Pipeline
from fastload.loader.ranks import in_process_group, require_one_batch, resolve_rank, steps_in
from fastload.loader.recipes import CenterCrop, MultiCrop, Recipe
from fastload.loader.requests import Request
from fastload.loader.suiting import suited
from fastload.storage.cache import Cache

STATE_VERSION = 2  # The state of one source without weights is still written as version 1, which has all that it needs.
_STATE_KEYS = {"version", "data", "seed", "order", "epoch", "position", "paged"}

Named = str | os.PathLike[str] | Beton


class Loader:
    """Batches of augmented crops from betons. Each loop over it is one epoch; several may run at once.

    At each step the ranks' batches, joined in rank order, are the batch that one rank would get with
    `batch_size × world_size`. Workers, ranks and timing never change a batch.

    Args:
        path: a beton from `convert` or from FFCV, a folder that `convert` wrote, a URL of either, a list of
            these, or a `Mixture`.
        recipe: `MultiCrop()` (the default), `Supervised()`, `CenterCrop()` or `Views(...)`.
        batch_size: the samples in one rank's batch.
        seed: it decides the order and the augmentation.
        device: where the batches are made and delivered.
        order: "random", "paged" for data larger than memory (the default with URLs), or "sequential" (the default with
            CenterCrop).
        drop_last: drop the last short global batch; true except with CenterCrop. Otherwise each sample comes exactly
            once, and a rank's last batch may be short or empty.
        num_workers: the number of threads. "auto" measures how many are needed.
        decoder: "auto", "cpu", "dali" or "nvimgcodec".
        dtype: floats are normalised; torch.uint8 gives plain pixels of 8-bit RGB.
        rank, world_size: by default from torch.distributed.
        image_field, label_field: the fields to take, in betons that have several of a kind.
        transform: called with each Batch in the consumer's thread; the loop yields what it returns.
        shuffle_window_mb: for the paged order, what all ranks together shuffle at a time. Two windows are in memory,
            or up to three from object storage.
        fields: further fields for `batch.fields`. Pictures and masks follow the image's geometry.
        split: which split of a folder to take: "train" (the default), "val" or "test".
        cache_dir, cache_gb: where fetched data is kept, and at most how much. By default it is in ~/.cache/fastload,
            and takes up to half of the free space.
    """

    @naming_keywords
    def __init__(
        self,
        path: Named | Sequence[Named] | Mixture,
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
        fields: Sequence[str] = (),
        split: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_gb: float | None = None,
    ) -> None:
        self.recipe = MultiCrop() if recipe is None else recipe
        if not isinstance(self.recipe, Recipe):
            raise UsageError(
                f"recipe must be MultiCrop(), Supervised(), CenterCrop() or Views(View(...)), not {recipe!r}."
            )
        evaluating = isinstance(self.recipe, CenterCrop)
        if order is not None:
            require_choice("order", order, ORDERS)
        self.batch_size = require_integer("batch_size", batch_size, 1)
        self._given_ranks = rank, world_size
        self._data = self._all_data = open_data(path, Cache(cache_dir, cache_gb), split)
        self._order_name = order or ("sequential" if evaluating else epochs.default_order(self._data))
        if shuffle_window_mb is not None and not (self._order_name == "paged" and 0 < shuffle_window_mb < float("inf")):
            raise UsageError('shuffle_window_mb must be a positive number, and goes with order="paged".')
        self._fields = image_field, label_field, fields
        self._drop_last = not evaluating if drop_last is None else drop_last
        self._seed = require_integer("seed", seed, -(2**63), 2**64)
        self._window_mb, self._transform = shuffle_window_mb, transform
        self._pipeline_options: dict[str, Any] = {
            "num_workers": num_workers,
            "device": device,
            "decoder": decoder,
            "dtype": dtype,
        }
        self._loops = Loops()
        self._open()
        self.recipe = suited(self.recipe, self._images.pixels)
        # Building these here reports bad arguments now, not in the first loop.
        self._order()
        self._idle_pipelines.append(self._new_pipeline())

    @property
    def beton(self) -> Beton | DataSet:
        """The data as single samples.

        It is a Beton, or for several parts an object with a Beton's public attributes.
        """
        lone = self._data.lone_beton
        return self._data if lone is None else lone

    @property
    def classes(self) -> list[str]:
        """The classes' names, by label."""
        return list(self._data.classes)

    @property
    def rank(self) -> int:
        """This process's rank: the one that was given, or else that of torch.distributed."""
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks that share each global batch."""
        return self._ranks()[1]

    @property
    def sampler(self) -> Self:
        """The loader itself, for trainers such as Lightning that call `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        """Steps in a whole epoch; the same on every rank."""
        return self._steps_from(0)

    def __iter__(self) -> Iterator[Any]:
        loop = self._run_epoch()
        self._generators.add(loop)
        return loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The copy continues from `state_dict()`. Threads, devices and the file's index are opened anew."""
        local = ("_loops", "_images", "_orders", "_pipelines", "_idle_pipelines", "_generators", "_last_ranks")
        return {name: value for name, value in vars(self).items() if name not in local} | {"state": self.state_dict()}

    def __setstate__(self, values: dict[str, Any]) -> None:
        state = values.pop("state")
        vars(self).update(values, _loops=Loops())
        self._open()
        self.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next loop's epoch. A position that was just loaded for this very epoch is kept."""
        epoch, chosen = require_integer("epoch", epoch, 0), self._loops.chosen
        if chosen is None or chosen.epoch != epoch:
            self._loops.choose(Place(epoch))
        self._epoch_was_named = True

    def state_dict(self) -> dict[str, Any]:
        """Gives the place after the last batch handed out, as a few plain values that are the same on every rank."""
        place = self._loops.current
        where = {
            "epoch": place.epoch,
            "position": place.position,
            "paged": epochs.layout_of(place.order or self._order()),
        }
        state = {"version": 1, "data": self._data.fingerprint, **self._identity(), **where}
        if len(self._data.sources) > 1 or self._data.weights:
            state |= {"version": STATE_VERSION, "sources": self._data.source_fingerprints, "classes": self.classes}
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, add_new_data: bool = False) -> None:
        """The next loop continues from `state`. The number of ranks and the batch size may differ.

        If parts have been appended since, the loader goes on without them. With `add_new_data`, it starts the next
        epoch with them instead.
        """
        if isinstance(state, Mapping) and state.get("version", 1) not in range(1, STATE_VERSION + 1):
            raise FastloadError(f"This loader state has version {state['version']!r}. Upgrade fastload to read it.")
        if not isinstance(state, Mapping) or not state.keys() >= _STATE_KEYS:
            raise UsageError("That is not a loader state. Pass what Loader.state_dict() returned.")
        saved = self._all_data.as_it_was(state.get("sources", [state["data"]]))
        ours = {"data": (saved or self._all_data).fingerprint, "weights": None, **self._identity()}
        for name, value in ours.items():
            if saved is None or state.get(name) != value:
                raise UsageError(
                    f"This state was saved with {name} {state.get(name)!r}, and this loader has {value!r}. "
                    f"Use the same {name}, or start at an epoch with set_epoch()."
                )
        assert saved is not None
        place = Place(
            require_integer("The state's epoch", state["epoch"], 0),
            require_integer("The state's position", state["position"], 0, len(saved)),
        )
        if (added := len(self._all_data) - len(saved)) and add_new_data:
            saved, place = self._all_data, Place(place.epoch + bool(place.position))
        elif added and self.rank == 0:
            logging.getLogger("fastload").warning(
                f"{str(saved)!r} has gained {added:,} images since this state was saved, and they are left out. To "
                "take them in, pass add_new_data=True to load_state_dict."
            )
        self._use(saved.numbered_after(state.get("classes", ())))
        if place.position:  # An epoch ends in the layout in which it began.
            place.order = epochs.with_layout(self._order(), state["paged"])
        self._loops.choose(place)
        self._epoch_was_named = False

    def stats(self) -> dict[str, Any]:
        """Gives the seconds spent so far in reading, decoding, rendering and waiting, and what was tuned and why.

        The first three are summed over the workers.

        A mixture also has "passes_per_epoch": how often an epoch goes through each of its sources.
        """
        if not self._pipelines:
            self._idle_pipelines.append(self._new_pipeline())
        stats = max((pipeline.stats() for pipeline in self._pipelines), key=lambda stats: stats["images"])
        return stats | ({"passes_per_epoch": self._data.passes_per_epoch} if self._data.weights else {})

    def close(self) -> None:
        """Ends the running loops, if any, and their threads. A later loop starts them again."""
        for loop in list(self._generators):
            loop.close()

    def _use(self, data: DataSet) -> None:
        if (data.fingerprint, data.classes) != (self._data.fingerprint, self._data.classes):
            self.close()
            self._data = data
            self._open()

    def _open(self) -> None:
        self._images = ImageSet(self._data, *self._fields)
        self._orders: dict[int, Order] = {}  # There is one order for each number of ranks.
        self._pipelines: list[Pipeline] = []  # Loops that run at the same time each need a pipeline of their own.
        self._idle_pipelines: list[Pipeline] = []
        # The references are weak, so that `break` frees a loop's generator and ends its threads.
        self._generators: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._last_ranks = resolve_rank(*self._given_ranks)
        self._epoch_was_named = False

    def _ranks(self) -> tuple[int, int]:
        """A loader may be made before its process group, as under Lightning, or be sent to a rank by pickling."""
        if in_process_group():
            self._last_ranks = resolve_rank(*self._given_ranks)
        return self._last_ranks

    def _order(self) -> Order:
        world_size, count = self.world_size, len(self._images)
        if self._drop_last:
            require_one_batch(count, self.batch_size, world_size)
        if world_size not in self._orders:
            layout = self._order_name, self._seed, self.batch_size * world_size, self._window_mb
            self._orders[world_size] = epochs.order_for(
                self._images, *layout, drop_last=self._drop_last, warn=self.rank == 0
            )
        return self._orders[world_size]

    def _new_pipeline(self) -> Pipeline:
        pipeline = Pipeline(
            self._images,
            self.recipe,
            batch_size=self.batch_size,
            seed=self._seed,
            order=self._order_name,
            on_advice=logging.getLogger("fastload").warning if self.rank == 0 else None,
            **self._pipeline_options,
        )
        self._pipelines.append(pipeline)
        return pipeline

    def _identity(self) -> dict[str, Any]:
        weights = {"weights": list(self._data.weights)} if self._data.weights else {}
        return {"seed": self._seed, "order": self._order_name, **weights}

    def _steps_from(self, position: int) -> int:
        return steps_in(len(self._images) - position, self.batch_size * self.world_size, self._drop_last)

    def _run_epoch(self) -> Generator[Any, None, None]:
        """A generator does nothing before its first batch is asked for, so an unused `iter()` takes no epoch."""
        chosen = self._loops.chosen
        # A finished epoch is skipped, unless the caller named it. Such a caller counts epochs itself, and gets what is
        # left of that epoch, even if that is nothing.
        if chosen and not self._steps_from(chosen.position) and not self._epoch_was_named:
            self._loops.choose(Place(chosen.epoch + 1))
        pipeline = self._idle_pipelines.pop() if self._idle_pipelines else self._new_pipeline()
        place, exhausted = self._loops.begin(), False
        count, global_batch = len(self._images), self.batch_size * self.world_size
        try:
            with closing(pipeline.batches(self._requests(place))) as batches:
                for batch in batches:
                    self._loops.advance(place, min(place.position + global_batch, count))
                    changed = self._transform(batch) if self._transform else None
                    yield batch if changed is None else changed
            exhausted = True
        finally:
            self._loops.end(place, exhausted)
            self._idle_pipelines.append(pipeline)

    def _requests(self, place: Place) -> Iterator[Request]:
        count, global_batch = len(self._images), self.batch_size * self.world_size
        order, first = place.order or self._order(), place.position + self.rank * self.batch_size
        starts = range(first, first + self._steps_from(place.position) * global_batch, global_batch)
        return (Request.at(order, place.epoch, start, min(start + self.batch_size, count)) for start in starts)
