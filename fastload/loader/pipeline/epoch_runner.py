"""The inside of a Loader: epochs, ranks and resuming, over a Pipeline."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np

from fastload.data.data_set import DataSet
from fastload.errors import FastloadError, UsageError, require_integer
from fastload.loader import log
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.resolving import resolve_recipe
from fastload.loader.batch import Batch
from fastload.loader.integrations import accelerate
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order import epochs
from fastload.loader.order.cursors import Cursor, Cursors
from fastload.loader.order.ranks import Ranks, require_one_batch, require_one_sample
from fastload.loader.order.shuffle import Order
from fastload.loader.order.steps import Steps
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.loader.pipeline.requests import Request
from fastload.wording import counted

STATE_VERSION = 2  # Version 1 lacks the sources and the classes.
_STATE_KEYS = {"version", "data", "seed", "order", "epoch", "position", "paged"}


@dataclass(frozen=True)
class LoaderOptions:
    """A Loader's arguments, checked, and with their defaults filled in."""

    recipe: Recipe
    batch_size: int
    order: str
    seed: int
    drop_last: bool
    window_mb: float | None
    fields: tuple[str | None, str | None, Sequence[str]]  # The image's name, the label's, and the further ones.
    transform: Callable[[Batch], Any] | None
    pipeline_keywords: dict[str, Any]


class EpochRunner:
    """Its public methods are described at those of `Loader`."""

    def __init__(self, data: DataSet, options: LoaderOptions, ranks: Ranks) -> None:
        self.data = self._all_data = data
        self._options, self.ranks = options, ranks
        self.batch_size, self.drop_last = options.batch_size, options.drop_last
        self.is_accelerated, self.even_batches = False, True  # accelerate sets these two.
        self._cursors = Cursors()
        self._epoch_was_named = False
        self._user_chose = False  # It is true while a cursor that the user chose or loaded awaits its loop.
        self._trainers_first_epoch = 0  # A trainer calls this epoch 0.
        self._open()
        self.recipe = resolve_recipe(options.recipe, self._images.pixels)
        # Building these here reports bad arguments now, not in the first loop.
        self._order()
        self._idle_pipelines.append(self._new_pipeline())

    def __getstate__(self) -> dict[str, Any]:
        """The copy continues from `state_dict()`. Threads, devices and the file's index are opened anew."""
        local = ("_cursors", "_images", "_orders", "_pipelines", "_idle_pipelines", "_generators")
        return {name: value for name, value in vars(self).items() if name not in local} | {"state": self.state_dict()}

    def __setstate__(self, values: dict[str, Any]) -> None:
        state = values.pop("state")
        vars(self).update(values, _cursors=Cursors())
        self._open()
        self.load_state_dict(state)
        self._user_chose = values["_user_chose"]

    def variant(self, **changes: Any) -> "EpochRunner":
        """Makes a runner of the same data with other options, which starts at the first epoch."""
        return EpochRunner(self.data, replace(self._options, **changes), self.ranks)

    def set_epoch(self, epoch: int) -> None:
        epoch, chosen = require_integer("epoch", epoch, 0), self._cursors.chosen
        if chosen is None or chosen.epoch != epoch:
            self._cursors.choose(Cursor(epoch))
        self._epoch_was_named = self._user_chose = True

    def follow_trainer(self, count: int) -> None:
        """Chooses the epoch that a trainer names through the sampler.

        Lightning names the true epoch. Fabric counts the loops since its own start, also after a state was loaded. So a
        count that lies before the user's choice is taken to count from that choice.
        """
        count, chosen = require_integer("epoch", count, 0), self._cursors.chosen if self._user_chose else None
        if chosen and count <= chosen.epoch:
            cursor = chosen if count == chosen.epoch else self._next_cursor()
        else:
            cursor, self._user_chose = Cursor(count + (0 if chosen else self._trainers_first_epoch)), False
        self._cursors.choose(cursor)
        self._trainers_first_epoch, self._epoch_was_named = cursor.epoch - count, True

    def state_dict(self) -> dict[str, Any]:
        cursor, (first, *others) = self._cursors.current, self.data.sources
        is_plain = not (others or self.data.weights or first.base) and self.data.classes == list(first.classes)
        return {
            "version": STATE_VERSION,
            "data": self.data.fingerprint,
            # One converted data set has neither key: torch.distributed.checkpoint could not load a stored state of it.
            **({} if is_plain else {"sources": self.data.source_fingerprints, "classes": list(self.data.classes)}),
            **self._identity(),
            "epoch": cursor.epoch,
            "position": cursor.position,
            "paged": epochs.layout_of(cursor.order or self._order()),
        }

    def load_state_dict(self, state: Mapping[str, Any], add_new_data: bool = False, change_data: bool = False) -> None:
        if isinstance(state, Mapping) and state.get("version", 1) not in range(1, STATE_VERSION + 1):
            raise FastloadError(f"This loader state has version {state['version']!r}. Upgrade fastload to read it.")
        if not isinstance(state, Mapping) or not state.keys() >= _STATE_KEYS:
            raise UsageError("That is not a loader state. Pass what Loader.state_dict() returned.")
        given = self._all_data
        if change_data and (state["data"], state.get("weights")) != (given.fingerprint, list(given.weights) or None):
            _require_saved_with(state, {"seed": self._options.seed})
            data, cursor = given.numbered_after(self._classes_of(state)), _epoch_after(_cursor_in(state))
        else:
            data, cursor = self._continued(state, add_new_data)
        if (data.fingerprint, data.classes) != (self.data.fingerprint, self.data.classes):
            self.close()
            self.data = data
            self._open()
        if cursor.position:  # An epoch ends in the layout in which it began.
            cursor.order = epochs.with_layout(self._order(), state["paged"])
        self._cursors.choose(cursor)
        self._epoch_was_named, self._user_chose = False, True

    def stats(self) -> dict[str, Any]:
        if not self._pipelines:
            self._idle_pipelines.append(self._new_pipeline())
        stats = max((pipeline.stats() for pipeline in self._pipelines), key=lambda stats: stats["images"])
        return stats | ({"passes_per_epoch": self.data.passes_per_epoch} if self.data.weights else {})

    def close(self) -> None:
        for loop in list(self._generators):
            loop.close()

    def steps_from(self, position: int) -> Steps:
        pads = self.is_accelerated and self.even_batches
        return Steps(position, len(self._images), self.batch_size, self.ranks.world_size, self.drop_last, pads)

    def next_indices(self) -> Iterator[list[int]]:
        """This rank's samples at each step of the next loop's epoch, from its start. Nothing is loaded or used up."""
        return (request.indices.tolist() for request in self._requests(self._next_cursor(), self.steps_from(0)))

    def loop(self, first_step: int | None = None) -> Generator[Any, None, None]:
        """Runs the next epoch, from where a loaded state left it, or else from `first_step`."""
        loop = self._run_epoch(first_step)
        self._generators.add(loop)
        return loop

    def _continued(self, state: Mapping[str, Any], add_new_data: bool) -> tuple[DataSet, Cursor]:
        """Gives the data and the place to go on from, for a state of this loader's data, which may have grown."""
        saved = self._all_data.as_it_was(state.get("sources", [state["data"]]))
        ours = {"data": (saved or self._all_data).fingerprint, "weights": None, **self._identity()}
        _require_saved_with(state, ours)
        if saved is None:
            raise UsageError("That is not a loader state. Pass what Loader.state_dict() returned.")
        cursor = _cursor_in(state, len(saved))
        if (added := len(self._all_data) - len(saved)) and add_new_data:
            saved, cursor = self._all_data, _epoch_after(cursor)
        elif added and self.ranks.rank == 0:
            log.warn(
                f"{str(saved)!r} has gained {counted(added, 'image')} since this state was saved, and they are left "
                "out. To take them in, pass add_new_data=True to load_state_dict."
            )
        return saved.numbered_after(state.get("classes", ())), cursor

    def _classes_of(self, state: Mapping[str, Any]) -> Sequence[str]:
        """A state of one data set names no classes. They are known if that, or a selection of it, is still in use."""
        if "classes" in state:
            return list(state["classes"])
        for source in self._all_data.sources:
            for candidate in (source, source.base or source):
                if (earlier := candidate.as_it_was(state["data"])) is not None:
                    return earlier.classes
        if self._all_data.classes:
            raise UsageError(
                f"This state is of a data set that {self._all_data} does not include, and names no classes, so labels "
                'might change their meaning. Pass state | {"classes": names}, with the earlier `loader.classes`, or '
                "with [] if no label is used."
            )
        return ()

    def _open(self) -> None:
        self._images = ImageSet(self.data, *self._options.fields)
        self._orders: dict[int, Order] = {}  # There is one order for each number of ranks.
        self._pipelines: list[Pipeline] = []  # Loops that run at the same time each need a pipeline of their own.
        self._idle_pipelines: list[Pipeline] = []
        # The references are weak, so that `break` frees a loop's generator and ends its threads.
        self._generators: WeakSet[Generator[Any, None, None]] = WeakSet()

    def _order(self) -> Order:
        options, world_size, count = self._options, self.ranks.world_size, len(self._images)
        if self.drop_last:
            require_one_batch(count, self.batch_size, world_size)
        require_one_sample(count, world_size)
        if world_size not in self._orders:
            layout = options.order, options.seed, self.batch_size * world_size, options.window_mb
            self._orders[world_size] = epochs.order_for(
                self._images, *layout, drop_last=self.drop_last, warn=self.ranks.rank == 0
            )
        return self._orders[world_size]

    def _new_pipeline(self) -> Pipeline:
        pipeline = Pipeline(
            self._images,
            self.recipe,
            batch_size=self.batch_size,
            seed=self._options.seed,
            order=self._options.order,
            on_advice=log.warn if self.ranks.rank == 0 else None,
            **self._options.pipeline_keywords,
        )
        self._pipelines.append(pipeline)
        return pipeline

    def _identity(self) -> dict[str, Any]:
        weights = {"weights": list(self.data.weights)} if self.data.weights else {}
        return {"seed": self._options.seed, "order": self._options.order, **weights}

    def _next_cursor(self) -> Cursor:
        """A finished epoch is skipped, unless the caller named it.

        Such a caller counts epochs itself, and gets what is left of that epoch, even if that is nothing.
        """
        chosen = self._cursors.chosen
        if chosen and not self.steps_from(chosen.position) and not self._epoch_was_named:
            return Cursor(chosen.epoch + 1)
        return self._cursors.upcoming()

    def _run_epoch(self, first_step: int | None) -> Generator[Any, None, None]:
        """A generator does nothing before its first batch is asked for, so an unused `iter()` takes no epoch."""
        pipeline = self._idle_pipelines.pop() if self._idle_pipelines else self._new_pipeline()
        cursor, exhausted, self._user_chose = self._next_cursor(), False, False
        if first_step is not None:
            cursor.position = self.steps_from(0).start_of(first_step)
        steps = self.steps_from(cursor.position)
        try:
            try:
                self._cursors.begin(cursor)
                with (
                    closing(pipeline.batches(self._requests(cursor, steps))) as batches,
                    accelerate.delivering(steps) if self.is_accelerated else nullcontext() as deliver,
                ):
                    for step, batch in enumerate(batches):
                        item, stop = self._transformed(batch), steps.positions(step).stop
                        item = deliver(step, item) if deliver else item
                        self._cursors.note_step(cursor)
                        # The state moves on only as the batch is handed over. No exception can come between two
                        # statements like these on one line, not even a Ctrl-C under a debugger.
                        cursor.position = stop; yield item  # fmt: skip  # noqa: E702
                exhausted = True
            finally:
                self._cursors.end(cursor, exhausted)
        finally:
            self._cursors.end(cursor, exhausted)  # This does nothing, unless a Ctrl-C landed in the call above.
            self._idle_pipelines.append(pipeline)

    def _transformed(self, batch: Batch) -> Any:
        changed = self._options.transform(batch) if self._options.transform else None
        return batch if changed is None else changed

    def _requests(self, cursor: Cursor, steps: Steps) -> Iterator[Request]:
        order, rank = cursor.order or self._order(), self.ranks.rank
        return (_request(order, cursor.epoch, steps.positions_of_rank(n, rank), steps.count) for n in range(len(steps)))


def _require_saved_with(state: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    for name, value in ours.items():
        if state.get(name) != value:
            change = " To go on with this loader's, pass change_data=True." if name in ("data", "weights") else ""
            raise UsageError(
                f"This state was saved with {name} {state.get(name)!r}, and this loader has {value!r}. "
                f"Use the same {name}, or start at an epoch with set_epoch().{change}"
            )


def _cursor_in(state: Mapping[str, Any], samples: int = 2**63 - 1) -> Cursor:
    epoch = require_integer("The state's epoch", state["epoch"], 0)
    return Cursor(epoch, require_integer("The state's position", state["position"], 0, samples))


def _epoch_after(cursor: Cursor) -> Cursor:
    """Other data begins with an epoch. One that has not begun yet will do."""
    return Cursor(cursor.epoch + bool(cursor.position))


def _request(order: Order, epoch: int, positions: range, count: int) -> Request:
    if positions.stop <= count:
        return Request.at(order, epoch, positions.start, positions.stop)
    # The padding repeats the epoch's last sample.
    samples = order.samples(epoch, min(positions.start, count - 1), count)
    return Request(epoch, np.pad(samples, (0, len(positions) - len(samples)), "edge"))
