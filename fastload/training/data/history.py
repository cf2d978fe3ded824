"""Which data a run has used from which step. A run keeps its data until it is told to take in what was appended."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastload.data.data_set import DataSet
from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.data.indexed import FINGERPRINTED_SAMPLES, IndexedData
from fastload.training.data.samples import Data


class DataPeriod(NamedTuple):
    """The steps that share one state of the data. Its first step begins an epoch."""

    step: int
    epoch: int
    samples: int
    sources: Sequence[str]  # Each source has its fingerprint here.

    def place(self, step: int, global_batch: int) -> tuple[int, int]:
        """The epoch of that step, and its first position there."""
        epochs, step_in_epoch = divmod(step - self.step, self.samples // global_batch)
        return self.epoch + epochs, step_in_epoch * global_batch

    def epochs_done(self, done: int, global_batch: int) -> float:
        return self.epoch + (done - self.step) / (self.samples // global_batch)


class DataInUse(NamedTuple):
    data: Data
    periods: list[DataPeriod]
    news: str = ""  # This tells the user of appended images, or of how little could be compared.
    has_grown: bool = False


def first_period(data: Data) -> DataPeriod:
    return DataPeriod(0, 0, len(data), _fingerprints(data))


def continued(present: Data, checkpoint: Checkpoint, adds_new_data: bool) -> DataInUse:
    metadata, run = checkpoint.metadata, checkpoint.path.parent.parent
    periods = [DataPeriod(**period) for period in metadata.get("data_history", ())]
    fingerprints = periods[-1].sources if periods else [metadata["data"]]
    if isinstance(present, IndexedData):
        return _continued_on_own_data(present, fingerprints[0], run)
    saved = present.as_it_was(fingerprints)
    if saved is None:
        order = ", or on the same in another order" if len(fingerprints) > 1 else ""
        raise UsageError(f"{run} holds a run on other data than {present}{order}. Start a new run with --out.")
    periods, data, news = periods or [first_period(saved)], saved, ""
    if added := len(present) - len(saved):
        classes = len(present.classes) - len(saved.classes)
        news = f"{present} has gained {added:,} images" + (f" and {classes:,} classes" if classes else "")
        if adds_new_data:
            epoch = math.ceil(periods[-1].epochs_done(checkpoint.step, metadata["settings"]["batch_size"]))
            data, periods = (
                present,
                [*periods, DataPeriod(checkpoint.step, epoch, len(present), _fingerprints(present))],
            )
            news += f". They are used from step {checkpoint.step + 1:,} on, which begins a new epoch."
        else:
            news += ". The run goes on without them; --add-new-data takes them in from the next step."
    if data.classes:
        # A class that one source has gained must not renumber those of the sources after it.
        data = data.numbered_after(metadata.get("classes", ()))
    return DataInUse(data, periods, news, has_grown=bool(added))


def _continued_on_own_data(data: IndexedData, saved_fingerprint: str, run: Path) -> DataInUse:
    """A data set may gain an identity in mid-run. Its samples are then compared one last time."""
    period, by_samples = first_period(data), f"its length and the tensors of about {FINGERPRINTED_SAMPLES} samples"
    if data.identity is not None and period.sources[0] == saved_fingerprint:
        return DataInUse(data, [period])
    if saved_fingerprint != (period.sources[0] if data.identity is None else data.fingerprint_of_samples()):
        compared = by_samples if data.identity is None else "its length and its `identity`"
        raise UsageError(f"{run} holds a run on other data than {data}, by {compared}. Start a new run with --out.")
    advice = " To have any change noticed, give the data set an `identity`." if data.identity is None else ""
    return DataInUse(data, [period], f"Resuming has compared {data} only by {by_samples}.{advice}")


def _fingerprints(data: Data) -> list[str]:
    return data.source_fingerprints if isinstance(data, DataSet) else [data.fingerprint]
