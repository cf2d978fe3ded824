"""Training on a method's own data set, which is any object with a length and integer indexing."""

import copy
import hashlib
import reprlib
import time
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastload.data.finding import beton_name
from fastload.errors import FastloadError, UsageError
from fastload.loader.augment.recipes import Recipe
from fastload.loader.batch import map_tensors
from fastload.loader.order.ranks import cores_for_this_rank
from fastload.loader.order.shuffle import Order, RandomOrder
from fastload.loader.pipeline.requests import Request
from fastload.randomness import derive_key
from fastload.runs.checkpoints import Checkpoint
from fastload.storage.urls import Location
from fastload.training.config.settings import RunSettings
from fastload.training.data import history
from fastload.training.data.micro_batches import on_device
from fastload.training.data.training_data import Advise, BatchLoader, ResumedData, TrainingData
from fastload.training.method import Method
from fastload.training.method_calls import seed_host
from fastload.training.parallel.topology import Topology
from fastload.wording import counted, option

_HASHED_SAMPLES, _MOST_AUTOMATIC_WORKERS = 32, 4
_KEY_VALUES_OF_A_TENSOR = 4096
_FEWEST_KEY_BYTES = 256  # Samples that compress to less, such as bare indices or labels, could be guessed.


class IndexedData(TrainingData, Dataset[Any]):
    """Indexed by a loader's request, it gives the collated batch."""

    noun = "samples"

    def __init__(self, samples: Any, collate: Callable[[list[Any]], Any], path: Location | None) -> None:
        if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
            raise FastloadError(
                f"A method's `dataset` must return an object with `len` and integer indexing, not a "
                f"{type(samples).__name__}. Exact resuming needs to reach any sample directly."
            )
        self._samples, self._collate, self._seed = samples, collate, 0
        self._path = path or Path(type(samples).__name__)
        self._identity = _identity_of(samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __str__(self) -> str:
        return str(self._path)

    def __getitem__(self, request: Request) -> Any:
        return self._batch(request.indices.tolist(), derive_key(self._seed, "samples", request.epoch))

    def with_settings(self, settings: RunSettings) -> Self:
        for is_given, purpose in (
            (settings.data.weights, f"{option('weights')} mixes converted data sets"),
            (settings.data.fields, "data.fields names fields of a beton"),
            (settings.size_schedule, "size_schedule resizes the crops of betons"),
        ):
            if is_given:
                raise UsageError(f"{purpose}, and this method has a data set of its own.")
        data = copy.copy(self)
        data._seed = settings.seed
        return data

    @property
    def name(self) -> str:
        return beton_name(self._path)

    @property
    def classes(self) -> list[str]:
        return list(getattr(self._samples, "classes", ()))

    @property
    def fingerprint(self) -> str:
        if self._identity is None:
            return self._fingerprint_of_samples()
        return hashlib.sha256(f"{len(self)} samples of ".encode() + self._identity).hexdigest()

    def job_key(self) -> bytes | None:
        def some_values() -> bytes:
            # The run's seed plays no part, so that nodes which differ only in a setting are told which.
            tensors = self._some_tensors(derive_key(0, "samples", 0))
            thinned = (tensor.flatten()[:: tensor.numel() // _KEY_VALUES_OF_A_TENSOR + 1] for tensor in tensors)
            return b"".join(map(_bytes_of, thinned))

        values = some_values()
        # One pass of zlib leaves a long run of equal values at a thousandth of its length.
        if len(zlib.compress(zlib.compress(values))) < _FEWEST_KEY_BYTES:
            return None
        if values != some_values():  # Samples that differ from one reading to the next differ between the nodes too.
            return None
        # Without the prefix, this could be the very hash that serves as the fingerprint.
        return hashlib.sha256(b"key of a job" + values).digest() + self.fingerprint.encode()

    def resumed(self, checkpoint: Checkpoint, adds_new_data: bool) -> ResumedData:
        """A data set may gain an identity in mid-run. Its samples are then compared one last time."""
        present, saved = self.periods[0].sources[0], history.saved_in(checkpoint)[1][0]
        by_samples = f"its length and the tensors of about {_HASHED_SAMPLES} samples"
        if self._identity is not None and present == saved:
            return ResumedData(self)
        if saved != (present if self._identity is None else self._fingerprint_of_samples()):
            compared = by_samples if self._identity is None else "its length and its `identity`"
            raise history.other_data_error(checkpoint, f"{self}, by {compared}")
        advice = " To have any change noticed, give the data set an `identity`." if self._identity is None else ""
        return ResumedData(self, f"Resuming has compared {self} only by {by_samples}.{advice}")

    def resolve_order(self, settings: RunSettings, topology: Topology) -> tuple[RunSettings, str]:
        if settings.data.order == "paged":
            raise UsageError("data.order=paged is for betons. Leave it out for a method's own data set.")
        return settings.changed({"data.order": "random"}), "random order"

    def order(self, settings: RunSettings, recipes: Sequence[Recipe], warn: bool) -> Order:
        return RandomOrder(len(self), settings.seed)  # This is also the order of RankAwareSampler.

    def open_loader(
        self, method: Method, recipe: Recipe, batch_size: int, decoder: str, advise: Advise | None
    ) -> BatchLoader:
        return _IndexedLoader(self, _worker_processes(method.settings.data.num_workers, method.device), method.device)

    def example_batch(self, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Any:
        return on_device(self._batch([index % len(self) for index in range(count)], 0), device)

    def measure_loader(self, method: Method, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """The rate of one process, times the workers."""
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < 1.0:
            self[Request(0, np.arange(count, count + 32) % len(self))]
            count += 32
        workers = max(_worker_processes(method.settings.data.num_workers, device), 1)
        return {"images_per_s": workers * count / (time.perf_counter() - started)}

    def _fingerprint_of_samples(self) -> str:
        digest = hashlib.sha256(str(len(self)).encode())
        for tensor in self._some_tensors(0):
            digest.update(_bytes_of(tensor))
        return digest.hexdigest()

    def _some_tensors(self, key: int) -> Iterator[Tensor]:
        """The tensors of a few samples from all over the data set."""
        for index in range(0, len(self), max(len(self) // _HASHED_SAMPLES, 1)):
            tensors: list[Tensor] = []
            map_tensors(tensors.append, self._batch([index], key))
            yield from tensors

    def _batch(self, indices: list[int], key: int) -> Any:
        """Each sample has a seed of its own, so its random changes do not depend on the rank or the worker."""
        samples = []
        for index in indices:
            seed_host(derive_key(key, "sample", index))
            samples.append(self._samples[index])
        return self._collate(samples)


def _bytes_of(tensor: Tensor) -> bytes:
    """Real numbers count in 16 bits, since CPUs may round them differently."""
    return (tensor.bfloat16().float() if tensor.is_floating_point() else tensor).numpy(force=True).tobytes()


def _identity_of(samples: Any) -> bytes | None:
    identity = getattr(samples, "identity", None)
    identity = identity() if callable(identity) else identity
    if isinstance(identity, str):
        identity = identity.encode(errors="surrogateescape")
    if not isinstance(identity, bytes | None) or identity == b"":
        raise FastloadError(
            f"{type(samples).__name__}.identity must be a string or bytes that change whenever the samples do, such as "
            f"a hash of their files. It is {reprlib.repr(identity)}. If it means something else, give it another name."
        )
    return identity


class _IndexedLoader:
    def __init__(self, data: IndexedData, workers: int, device: torch.device) -> None:
        self._data, self._workers, self._device = data, workers, device
        self.wait_s = self.network_wait_s = 0.0

    def batches(self, requests: Iterator[Request]) -> Generator[Any, None, None]:
        # Forked workers share the data set, where spawned ones would each get a copy of it.
        context = "fork" if self._workers else None
        loader = DataLoader(
            self._data, None, sampler=requests, num_workers=self._workers, multiprocessing_context=context
        )
        asked = time.perf_counter()
        for batch in loader:
            self.wait_s += time.perf_counter() - asked
            yield on_device(batch, self._device)
            asked = time.perf_counter()

    def stats(self) -> dict[str, Any]:
        return {}

    def describe(self) -> str:
        return f"the method's data set, with {counted(self._workers, 'worker process')} a rank"


def _worker_processes(wanted: int | str, device: torch.device) -> int:
    """With 0, a rank makes its samples itself. That is the choice on a CPU, where the model needs every core."""
    if isinstance(wanted, int):
        return wanted
    return min(max(int(cores_for_this_rank()) - 1, 0), _MOST_AUTOMATIC_WORKERS) if device.type == "cuda" else 0
