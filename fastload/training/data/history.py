"""Which state of its data a run has used from which step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastload.errors import UsageError
from fastload.runs import mirror
from fastload.runs.checkpoints import Checkpoint
from fastload.wording import option


class DataPeriod(NamedTuple):
    """The steps that share one state of the data. Its first step begins an epoch."""

    step: int
    epoch: int
    samples: int
    sources: Sequence[str]  # Each source has its fingerprint here.
    weights: Sequence[float] = ()

    def place(self, step: int, global_batch: int) -> tuple[int, int]:
        """The epoch of that step, and its first position there."""
        epochs, step_in_epoch = divmod(step - self.step, self.samples // global_batch)
        return self.epoch + epochs, step_in_epoch * global_batch

    def epochs_done(self, done: int, global_batch: int) -> float:
        return self.epoch + (done - self.step) / (self.samples // global_batch)


def followed_by(
    periods: Sequence[DataPeriod],
    checkpoint: Checkpoint,
    samples: int,
    sources: Sequence[str],
    weights: Sequence[float],
) -> list[DataPeriod]:
    """Adds a period that begins after the checkpoint's step. It replaces one in which no step was taken."""
    epoch = periods[-1].epochs_done(checkpoint.step, checkpoint.metadata["settings"]["batch_size"])
    used = [periods[0], *(period for period in periods[1:] if period.step < checkpoint.step)]
    return [*used, DataPeriod(checkpoint.step, math.ceil(epoch), samples, sources, weights)]


def as_metadata(periods: Sequence[DataPeriod]) -> dict[str, Any]:
    """The weights have a key of their own, since earlier releases allow no further key in a period."""
    history = [period._asdict() for period in periods]
    weights = [period.pop("weights") for period in history]
    return {"data_history": history} | ({"data_weights": weights} if any(weights) else {})


def weights_in(checkpoint: Checkpoint) -> Sequence[float]:
    """Gives those that the run used last."""
    return checkpoint.metadata["settings"].get("data", {}).get("weights", ())


def saved_in(checkpoint: Checkpoint) -> tuple[list[DataPeriod], Sequence[str]]:
    """The run's periods, which old checkpoints lack, and the fingerprints of the data that it used last."""
    history = checkpoint.metadata.get("data_history", ())
    weights = checkpoint.metadata.get("data_weights") or [weights_in(checkpoint)] * len(history)
    periods = [DataPeriod(**period, weights=own) for period, own in zip(history, weights, strict=True)]
    return periods, periods[-1].sources if periods else [checkpoint.metadata["data"]]


def other_data_error(checkpoint: Checkpoint, given: str, may_change: bool = False) -> UsageError:
    run = checkpoint.path.parent.parent
    lines = [f"{run} holds a run on other data than {given}. Start a new run with {option('out')}."]
    if may_change:
        lines.append(f"To go on with this data from the run's next step, pass {option('change_data', True)}.")
    if commits := checkpoint.metadata.get("data_commits"):
        lines.append(f"It read Hugging Face at {' and '.join(commits)}. To resume it, name that commit in the URL.")
    if mirror.has_restored(run):
        lines.append(f"If that run has come from the wrong {option('mirror')}, name another mirror too.")
    return UsageError(*lines)
