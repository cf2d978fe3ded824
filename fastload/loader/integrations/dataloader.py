"""The face of a torch DataLoader, for trainers that accept nothing else, or that take one apart and rebuild it.

The parts are real: a plain DataLoader that is built from `dataset`, `batch_sampler` and `collate_fn` runs the Loader's
own loop. The batch sampler yields that loop's steps, and the data set gives each step's batch.
"""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from fastload.errors import UsageError
from fastload.loader.integrations import accelerate
from fastload.loader.pipeline.epoch_runner import EpochRunner

_CANNOT_REBUILD = (
    "A Loader shuffles, splits its batches among the ranks and loads in threads by itself, so its data set cannot take "
    "another sampler or worker processes. Use the Loader itself, or `loader.beton` for single samples. With "
    "accelerate, call `prepare` before `skip_first_batches`."
)
# This says how to load each list of indices that a batch sampler is yielding just now, by the list's identity. The
# lists themselves stay plain, since Lightning gives them to users' prediction writers.
_offered_steps: dict[int, Callable[[], Any]] = {}


class AsDataLoader(DataLoader[Any]):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """Lightning rebuilds a DataLoader by calling its class with its parts, and gets a plain one here."""
        if isinstance(dataset := keywords.get("dataset"), Samples) and keywords.get("batch_sampler") is not None:
            return DataLoader(dataset, batch_sampler=keywords["batch_sampler"], collate_fn=_unchanged)
        return super().__new__(cls)

    def __init__(self, runner: EpochRunner) -> None:
        super().__init__(Samples(runner), collate_fn=_unchanged)
        # Lightning notes the arguments of a DataLoader that is made in one of its hooks, and would rebuild it from
        # those. Without the note it uses the attributes, as it does for any other.
        vars(self).pop("__pl_saved_args", None)
        self._attach(runner)

    def _attach(self, runner: EpochRunner) -> None:
        """The parts refer to the runner and not to this object, so that no cycle keeps files and buffers alive."""
        self._runner, sampler = runner, Positions(runner)
        vars(self).update(  # DataLoader refuses assignments to these.
            dataset=sampler.dataset,
            sampler=sampler,
            batch_sampler=StepSampler(sampler, runner.batch_size, runner.drop_last),
            batch_size=runner.batch_size,
            drop_last=runner.drop_last,
        )

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks this when it prepares a DataLoader, and at no other time."""
        self._runner.is_accelerated |= accelerate.has_accelerator()
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass


class Samples(Dataset[Any]):
    def __init__(self, runner: EpochRunner) -> None:
        self.runner = runner

    def __len__(self) -> int:
        return len(self.runner.data)

    def __getitem__(self, index: int) -> Any:
        raise UsageError(_CANNOT_REBUILD)

    def __getitems__(self, indices: list[int]) -> Any:
        if id(indices) not in _offered_steps:
            raise UsageError(_CANNOT_REBUILD)
        return _offered_steps[id(indices)]()


class Positions(DistributedSampler[int]):
    """This rank's samples in the next epoch. Its base class tells trainers that they are split among the ranks."""

    def __init__(self, runner: EpochRunner) -> None:
        self.runner, self.dataset = runner, Samples(runner)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.runner.ranks.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.runner.ranks.world_size

    def __len__(self) -> int:
        steps = self.runner.steps_from(0)
        return sum(len(steps.positions_of_rank(step, self.rank)) for step in range(len(steps)))

    def __iter__(self) -> Iterator[int]:
        return (index for indices in self.runner.next_indices() for index in indices)

    def set_epoch(self, epoch: int) -> None:
        self.runner.follow_trainer(epoch)


class StepSampler:
    """The steps of the next epoch, from its start. Each is a list of its samples' indices."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        """Lightning calls this to keep the last batch when it predicts, and to stop shuffling when it overfits."""
        if isinstance(sampler, Positions):
            runner = sampler.runner
        elif isinstance(sampler, SequentialSampler) and isinstance(sampler.data_source, Samples):
            runner = sampler.data_source.runner.variant(order="sequential")
        elif isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Samples) and not sampler.shuffle:
            runner = sampler.dataset.runner.variant(order="sequential")
        else:
            raise UsageError(_CANNOT_REBUILD)
        if (batch_size, drop_last) != (runner.batch_size, runner.drop_last):
            runner = runner.variant(batch_size=batch_size, drop_last=drop_last)
        self.sampler, self.batch_size, self.drop_last = Positions(runner), batch_size, drop_last

    @property
    def even_batches(self) -> bool:
        """accelerate's `join_uneven_inputs` turns the padding off through this."""
        return self.sampler.runner.even_batches

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.sampler.runner.even_batches = value

    def __len__(self) -> int:
        return len(self.sampler.runner.steps_from(0))

    def __iter__(self) -> Iterator[list[int]]:
        with closing(_LoopOnDemand(self.sampler.runner)) as loop:
            for number, indices in enumerate(self.sampler.runner.next_indices()):
                try:
                    _offered_steps[id(indices)] = functools.partial(loop.batch_of, number)
                    yield indices
                finally:
                    _offered_steps.pop(id(indices), None)
            loop.finish(len(self))


class _LoopOnDemand:
    """It starts at the first step whose batch is asked for, so that skipped steps are never loaded."""

    def __init__(self, runner: EpochRunner) -> None:
        self._runner = runner
        self._batches: Generator[Any, None, None] | None = None
        self._next_step = 0

    def batch_of(self, step: int) -> Any:
        if self._batches is None:
            self._batches = self._runner.loop(first_step=step)
        elif step != self._next_step:
            raise UsageError(_CANNOT_REBUILD)
        self._next_step = step + 1
        return next(self._batches)

    def finish(self, steps: int) -> None:
        """Lets the loop see its end, so that the next epoch follows, even if all its steps were skipped."""
        if self._batches is None or self._next_step == steps:
            next(self._batches or self._runner.loop(first_step=steps), None)

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()


def _unchanged(batch: Any) -> Any:
    return batch
