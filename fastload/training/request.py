"""What a launcher hands to its ranks. Only the ranks import the trainer itself, which takes seconds."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastload.data.data_set import DataSet
from fastload.storage.urls import Location
from fastload.training.checkpoint.initial_weights import Origins
from fastload.training.checkpoint.snapshot import Snapshot
from fastload.training.config.settings import RunSettings
from fastload.training.data.samples import Data, Name, open_own_data
from fastload.training.method import Method


class EvaluationData(NamedTuple):
    queries: DataSet
    bank: DataSet | None = None  # With None, the training data votes.


class HandedData:
    """The very parts that the launcher saw, whatever is appended later. It holds no index and no open file."""

    def __init__(self, names: Sequence[Name], data: Data, evaluation: EvaluationData | None = None) -> None:
        self._names = names
        self._pickled = pickle.dumps((data if isinstance(data, DataSet) else None, evaluation))

    def open(self, method: Method) -> tuple[Data, EvaluationData | None]:
        data, evaluation = pickle.loads(self._pickled)
        opened = open_own_data(method, self._names) if data is None else data
        assert opened is not None
        return opened, evaluation


@dataclass(frozen=True)
class RunRequest:
    method: Method
    settings: RunSettings
    data: HandedData
    out: Path
    stop_after: int | None = None
    extend: bool = False
    profile: bool = False
    add_new_data: bool = False
    mirror: Location | None = None
    live: Snapshot | None = None
    origins: Origins = field(default_factory=dict)  # These are only those that this start names.


def carry_out(request: RunRequest) -> None:
    from fastload.training.loop import run_rank

    run_rank(request)
