"""What `embed`, `predict`, `similar` and `show` share: a model on every GPU, its images, and a place to work."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import torch
from torch import nn
from xxhash import xxh3_128

from fastload.arguments import AnyPath
from fastload.beton.pixels import PixelFormat
from fastload.data.finding import open_data
from fastload.errors import FastloadError, UsageError
from fastload.evaluation.devices import allowing_tf32, inference_devices, spread
from fastload.evaluation.features import batch_size_for, tuned_for_inference
from fastload.files import exclusive_use, make_output_folder
from fastload.inference.inputs import Crops, Indices, Inputs, StoredInputs, is_converted
from fastload.inference.plain_files import PlainFiles
from fastload.models.architecture import Tensors
from fastload.storage.cache import Cache
from fastload.storage.urls import location_of
from fastload.terminal import say
from fastload.training.config.settings import DTYPES
from fastload.weights import reader
from fastload.weights.sizes import GivenSize
from fastload.wording import option

Result = TypeVar("Result")


class ModelOptions(NamedTuple):
    """The options of a command that say which model it runs, and how."""

    model: AnyPath
    size: GivenSize | None
    heads: int | None
    precision: str = "fp32"
    whole: bool = False


class Job:
    def __init__(self, options: ModelOptions, folder: Path, cleanup: ExitStack) -> None:
        self.name, self.options, self.folder, self._cleanup = os.fspath(options.model), options, folder, cleanup
        self.weights = reader.read_named(self.name, heads=options.heads, size=options.size, whole=options.whole)
        self.view, self.devices = self.weights.view(), inference_devices()
        cleanup.enter_context(allowing_tf32(False))

    @classmethod
    @contextmanager
    def started(cls, options: ModelOptions, out: Path | None, *suffixes: str, appends: bool = False) -> Iterator[Self]:
        """`out` is what is to come, and exists only if the job `appends`. It must have one of any `suffixes`."""
        require_suffix(out, suffixes)
        with working_folder(out, appends) as folder, ExitStack() as cleanup:
            yield cls(options, folder, cleanup)

    @cached_property
    def models(self) -> list[nn.Module]:
        """One copy for each device."""
        return [tuned_for_inference(self._build(each).to(DTYPES[self.options.precision])) for each in self.devices]

    def _build(self, device: torch.device) -> nn.Module:
        return self.weights.build(device)

    def _tensors(self) -> Tensors:
        return self.weights.tensors

    @property
    def rgb_bands(self) -> list[str]:
        """The bands that the model's run showed as red, green and blue, if it named any."""
        return list((self.weights.run_settings or {}).get("data", {}).get("rgb_bands", ()))

    @cached_property
    def weights_hash(self) -> str:
        """Files of `embed` store it, so it must stay the same in every release."""
        digest = xxh3_128()
        for _, tensor in sorted(self._tensors().items()):
            digest.update(tensor.detach().float().reshape(-1).contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Holds all that decides an image's result, so that only the same work is resumed."""
        view = self.view.model_dump(mode="json")
        return json.dumps([self.weights_hash, repr(self.weights.architecture), view, self.options.precision])

    def open(self, name: AnyPath, split: str | None, cache: Cache) -> Inputs:
        return open_inputs(name, split, cache, self.name, self.weights.pixels, self.folder, self._cleanup)

    def run(
        self, function: Callable[[nn.Module, Crops], Result], inputs: Inputs, indices: Sequence[int] | Indices
    ) -> Generator[tuple[int, Result], None, None]:
        """For each batch in order, how many of `indices` are done, and the function's result."""
        size = batch_size_for(self.models[0], self.view)

        def work(place: int, starts: range) -> Generator[Result, None, None]:
            batches = (torch.as_tensor(indices[start : start + size]).numpy() for start in starts)
            with closing(inputs.crops(self.models[place], self.view, size, batches)) as loaded:
                for crops in loaded:
                    yield function(self.models[place], crops)

        starts = range(0, len(indices), size)
        with closing(spread(work, starts, self.devices)) as results:
            for start, result in zip(starts, results, strict=True):
                yield min(start + size, len(indices)), result


class PredictingJob(Job):
    """A job whose models have their head, and so give logits in place of vectors."""

    def _build(self, device: torch.device) -> nn.Module:
        return self.weights.build_predictor(device)

    def _tensors(self) -> Tensors:
        return self.weights.tensors | {f"after {name}": tensor for name, tensor in self.weights.head_tensors.items()}


class Wanted(NamedTuple):
    """The options of `predict` that say what to write."""

    out: Path | None
    top: int | None
    threshold: float | None


def open_inputs(
    name: AnyPath, split: str | None, cache: Cache, model: str, pixels: PixelFormat, scratch: Path, cleanup: ExitStack
) -> Inputs:
    """Opens images for the model of that name, which takes those `pixels`."""
    data = location_of(name)
    inputs: Inputs
    if isinstance(data, Path) and not is_converted(data):
        inputs = PlainFiles.open(data, split, pixels, scratch, cleanup)
    else:
        inputs = StoredInputs(open_data(data, cache, split), str(data))
    if not len(inputs):
        raise FastloadError(f"{data} holds no images. Name a folder that has some.")
    inputs.pixels.require_fit_for(pixels, model, data)
    return inputs


def require_suffix(out: Path | None, suffixes: Sequence[str]) -> None:
    if out and suffixes and out.suffix.lower() not in suffixes:
        raise UsageError(f"{option('out')} must name a {' or '.join(suffixes)} file, and not {out}.")


@contextmanager
def working_folder(out: Path | None, appends: bool = False) -> Iterator[Path]:
    """Yields a hidden folder beside `out`.

    If it holds any work when an error comes, it stays, so that the work can resume.
    """
    if out is None:
        with tempfile.TemporaryDirectory(prefix="fastload-") as name:
            yield Path(name)
        return
    if out.exists() and not appends:
        raise FastloadError(f"{out} already exists. Remove it, or name another {option('out')}.")
    make_output_folder(folder := out.with_name(f".{out.name}.unfinished"))
    with exclusive_use(folder, "command"):
        is_done = False
        try:
            yield folder
            is_done = True
        finally:
            if is_done or (out.exists() and not appends) or not any(folder.glob("*/progress.json")):
                shutil.rmtree(folder, ignore_errors=True)
            else:
                say(f"The work so far is kept in {folder}. The same command resumes it.")
