"""A method's own data set, in place of a beton, and the loader for it."""

import hashlib
import reprlib
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastload.errors import FastloadError
from fastload.loader.batch import map_tensors
from fastload.loader.order.ranks import cores_for_this_rank
from fastload.loader.pipeline.requests import Request
from fastload.randomness import derive_key
from fastload.storage.urls import Location
from fastload.training.method_context import seed_host
from fastload.transfer import upload

FINGERPRINTED_SAMPLES, _MOST_AUTOMATIC_WORKERS = 32, 4


class IndexedData(Dataset[Any]):
    """Indexed by a loader's request, it gives the collated batch."""

    def __init__(self, samples: Any, collate: Callable[[list[Any]], Any], path: Location | None, seed: int = 0) -> None:
        if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
            raise FastloadError(
                f"A method's `dataset` must return an object with `len` and integer indexing, not a "
                f"{type(samples).__name__}. Exact resuming needs to reach any sample directly."
            )
        self._samples, self._collate, self.seed = samples, collate, seed
        self.path = path or Path(type(samples).__name__)
        self.classes: list[str] = list(getattr(samples, "classes", ()))
        self.identity = _identity_of(samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __str__(self) -> str:
        return str(self.path)

    def __getitem__(self, request: Request) -> Any:
        return self._batch(request.indices.tolist(), derive_key(self.seed, "samples", request.epoch))

    def example(self, count: int) -> Any:
        return self._batch([index % len(self) for index in range(count)], 0)

    @property
    def fingerprint(self) -> str:
        if self.identity is None:
            return self.fingerprint_of_samples()
        return hashlib.sha256(f"{len(self)} samples of ".encode() + self.identity).hexdigest()

    def fingerprint_of_samples(self) -> str:
        """Hashes the length and a few samples. Real numbers count in 16 bits, since CPUs may round them differently."""
        digest = hashlib.sha256(str(len(self)).encode())

        def add(tensor: Tensor) -> Tensor:
            values = tensor.bfloat16().float() if tensor.is_floating_point() else tensor
            digest.update(values.contiguous().numpy().tobytes())
            return tensor

        for index in range(0, len(self), max(len(self) // FINGERPRINTED_SAMPLES, 1)):
            map_tensors(add, self._batch([index], 0))
        return digest.hexdigest()

    def _batch(self, indices: list[int], key: int) -> Any:
        """Each sample has a seed of its own, so its random changes do not depend on the rank or the worker."""
        samples = []
        for index in indices:
            seed_host(derive_key(key, "sample", index))
            samples.append(self._samples[index])
        return self._collate(samples)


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


class IndexedPipeline:
    """It serves a `Feed` as the image loader's `Pipeline` does."""

    def __init__(self, data: IndexedData, workers: int, device: torch.device) -> None:
        self._data, self.workers, self._device = data, workers, device
        self.wait_s = self.network_wait_s = 0.0

    def batches(self, requests: Iterator[Request]) -> Generator[Any, None, None]:
        # Forked workers share the data set, where spawned ones would each get a copy of it.
        context = "fork" if self.workers else None
        loader = DataLoader(
            self._data, None, sampler=requests, num_workers=self.workers, multiprocessing_context=context
        )
        asked = time.perf_counter()
        for batch in loader:
            self.wait_s += time.perf_counter() - asked
            yield on_device(batch, self._device)
            asked = time.perf_counter()


def worker_processes(wanted: int | str, device: torch.device) -> int:
    """With 0, a rank makes its samples itself. That is the choice on a CPU, where the model needs every core."""
    if isinstance(wanted, int):
        return wanted
    return min(max(int(cores_for_this_rank()) - 1, 0), _MOST_AUTOMATIC_WORKERS) if device.type == "cuda" else 0


def on_device(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: upload(tensor, device), batch)
