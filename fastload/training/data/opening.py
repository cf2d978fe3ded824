"""Opening what a run trains on: the method's own data set if it has one, and otherwise betons."""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastload.data.data_set import DataSet
from fastload.data.finding import only_converted_set, open_data
from fastload.errors import FastloadError, UsageError
from fastload.storage.cache import Cache
from fastload.storage.urls import Url, location_of
from fastload.training.advanced_method import advanced_copy
from fastload.training.data.betons import BetonData
from fastload.training.data.indexed import IndexedData
from fastload.training.data.labelled import LabelledData
from fastload.training.data.masked import MaskedData
from fastload.training.data.training_data import TrainingData
from fastload.training.method import Method

Name = str | os.PathLike[str] | Url


class EvaluationData(NamedTuple):
    queries: DataSet
    bank: DataSet | None = None  # With None, the training data votes.


class DataHandle:
    """How a launcher hands its data to the ranks. It holds no index and no open file.

    The ranks get the very parts that the launcher saw, whatever is appended later.
    """

    def __init__(self, names: Sequence[Name], data: TrainingData, evaluation: EvaluationData | None = None) -> None:
        self._names, self.has_betons = names, data.betons is not None
        self._pickled = pickle.dumps((data.betons, evaluation))

    def open(self, method: Method) -> tuple[TrainingData, EvaluationData | None]:
        betons, evaluation = pickle.loads(self._pickled)
        data = open_own_data(method, self._names) if betons is None else _for_method(method, betons)
        assert data is not None
        return data, evaluation


def open_training_data(method: Method, names: Sequence[Name], cache: Cache) -> TrainingData:
    own = open_own_data(method, names)
    return _for_method(method, open_data(list(names) or only_converted_set(), cache)) if own is None else own


def _for_method(method: Method, betons: DataSet) -> BetonData:
    advanced = advanced_copy(method)
    if advanced.needs_masks:
        return MaskedData(betons)
    return LabelledData(betons) if advanced.needs_labels else BetonData(betons)


def open_own_data(method: Method, names: Sequence[Name]) -> IndexedData | None:
    path = Path(names[0].with_secrets if isinstance(names[0], Url) else names[0]) if names else None
    shown = path and location_of(path)
    try:
        own = method.dataset(path)
    except OSError as error:
        name = shown if isinstance(shown, Url) else error.filename or shown
        raise FastloadError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None
    if own is not None and len(names) > 1:
        raise UsageError(f"{type(method).__name__} has a data set of its own, which takes one path. Name only one.")
    return None if own is None else IndexedData(own, method.collate, shown)
