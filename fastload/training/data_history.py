"""Which data a run has used from which step. A run keeps its data until it is told to take in what was appended."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastload.data.data_set import DataSet
from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.samples import Data


class Era(NamedTuple):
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
    eras: list[Era]
    news: str = ""  # This tells the user of images that have been appended since the checkpoint.


def first_era(data: Data) -> Era:
    return Era(0, 0, len(data), _fingerprints(data))


def continued(present: Data, checkpoint: Checkpoint, adds_new_data: bool) -> DataInUse:
    metadata, run = checkpoint.metadata, checkpoint.path.parent.parent
    eras = [Era(**era) for era in metadata.get("data_history", ())]
    fingerprints = eras[-1].sources if eras else [metadata["data"]]
    if isinstance(present, DataSet):
        saved: Data | None = present.as_it_was(fingerprints)
    else:
        saved = present if _fingerprints(present) == list(fingerprints) else None
    if saved is None:
        order = ", or on the same in another order" if len(fingerprints) > 1 else ""
        raise UsageError(f"{run} holds a run on other data than {present}{order}. Start a new run with --out.")
    eras, data, news = eras or [first_era(saved)], saved, ""
    if added := len(present) - len(saved):
        classes = len(present.classes) - len(saved.classes)
        news = f"{present} has gained {added:,} images" + (f" and {classes:,} classes" if classes else "")
        if adds_new_data:
            epoch = math.ceil(eras[-1].epochs_done(checkpoint.step, metadata["settings"]["batch_size"]))
            data, eras = present, [*eras, Era(checkpoint.step, epoch, len(present), _fingerprints(present))]
            news += f". They are used from step {checkpoint.step + 1:,} on, which begins a new epoch."
        else:
            news += ". The run goes on without them; --add-new-data takes them in from the next step."
    if isinstance(data, DataSet) and data.classes:
        # A class that one source has gained must not renumber those of the sources after it.
        data = data.numbered_after(metadata.get("classes", ()))
    return DataInUse(data, eras, news)


def _fingerprints(data: Data) -> list[str]:
    return data.source_fingerprints if isinstance(data, DataSet) else [data.fingerprint]
