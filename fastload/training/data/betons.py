"""Training on the images of betons."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from fastload.data.classes import numbered
from fastload.data.data_set import DataSet
from fastload.data.finding import data_name
from fastload.data.mixture import checked_weights
from fastload.data.possession import private_digest
from fastload.errors import UsageError
from fastload.loader.augment import resolving
from fastload.loader.augment.recipes import Recipe
from fastload.loader.batch import Batch
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order import epochs
from fastload.loader.order.shuffle import Order
from fastload.loader.outputs.choice import require_large_enough
from fastload.loader.pipeline import throughput
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.loader.pipeline.requests import Request
from fastload.runs.checkpoints import Checkpoint
from fastload.training.config.settings import RunSettings
from fastload.training.data import history, ordering
from fastload.training.data.history import DataPeriod
from fastload.training.data.micro_batches import on_device
from fastload.training.data.training_data import Advise, BatchLoader, ResumedData, TrainingData
from fastload.training.method import Method
from fastload.training.parallel.topology import Topology
from fastload.weights.descriptions import pixels_in
from fastload.wording import counted, option

_MOST_LISTED_SOURCES = 10


class BetonData(TrainingData):
    noun = "images"
    betons: DataSet
    images: ImageSet

    def __init__(self, betons: DataSet) -> None:
        self.betons, self.is_remote = betons, betons.is_remote

    def __len__(self) -> int:
        return len(self.betons)

    def __str__(self) -> str:
        return str(self.betons)

    def with_settings(self, settings: RunSettings) -> Self:
        data = copy.copy(self)
        if settings.data.weights:
            data.betons = self.betons.mixed(checked_weights(settings.data.weights, len(self.betons.sources)))
        data.images = images_of(data.betons, settings, settings.data.fields)
        data.pixels = data.images.pixels
        return data

    @property
    def name(self) -> str:
        return "+".join(data_name(source.path) for source in self.betons.sources[:3])

    @property
    def classes(self) -> list[str]:
        if self.betons.classes or self.betons.parts_without_checksums:
            return self.betons.classes
        return numbered(ImageSet(self.betons).class_count - 1)

    @property
    def fingerprint(self) -> str:
        return self.betons.fingerprint

    def job_key(self) -> bytes:
        return private_digest(self.betons) + self.fingerprint.encode()

    @cached_property
    def periods(self) -> list[DataPeriod]:
        return [DataPeriod(0, 0, len(self), self.betons.source_fingerprints, self.betons.weights)]

    def resumed(self, checkpoint: Checkpoint, adds_new_data: bool) -> ResumedData:
        """A run keeps its images until it is told to take in those that were appended."""
        present, (periods, fingerprints) = self.betons, history.saved_in(checkpoint)
        betons, news = present.as_it_was(fingerprints), ""
        if betons is None:
            order = ", or on the same in another order" if len(fingerprints) > 1 else ""
            raise history.other_data_error(checkpoint, f"{present}{order}", may_change=True)
        periods = periods or type(self)(betons).periods
        if added := len(present) - len(betons):
            classes = len(present.classes) - len(betons.classes)
            news = f"{present} has gained {counted(added, 'image')}" + (
                f" and {counted(classes, 'class')}" if classes else ""
            )
            if adds_new_data:
                news += f". They are used from step {checkpoint.step + 1:,} on, which begins a new epoch."
                return ResumedData(self._following(periods, checkpoint), news, has_grown=True)
            news += f". The run goes on without them; {option('add_new_data', True)} takes them in from the next step."
        data = self._in_run(betons, periods, checkpoint)
        if adds_new_data:  # Another split alone may have brought a class.
            data._require_labels_of(checkpoint)
        return ResumedData(data, news, has_grown=bool(added))

    def replacing_that_of(self, checkpoint: Checkpoint, settings: RunSettings) -> ResumedData:
        """The command that has changed a run's data must also resume it."""
        present, (periods, fingerprints) = self.betons, history.saved_in(checkpoint)
        if (present.source_fingerprints, present.weights) == (fingerprints, tuple(history.weights_in(checkpoint))):
            return self.resumed(checkpoint, adds_new_data=False)
        if not periods:
            raise UsageError(
                f"{checkpoint.path} is from a release that did not note the size of the data. Resume the run on its "
                f"own data for a step, and then pass {option('change_data', True)}."
            )
        _require_same_pixels(present, settings, checkpoint)
        weights = f", with the weights {', '.join(f'{each:g}' for each in present.weights)}" if present.weights else ""
        news = f"From step {checkpoint.step + 1:,} on, which begins a new epoch, the run trains on {present}{weights}."
        return ResumedData(self._following(periods, checkpoint), news, is_changed=True)

    def _following(self, periods: Sequence[DataPeriod], checkpoint: Checkpoint) -> Self:
        """Gives all of this data, for the steps after the checkpoint."""
        present = self.betons
        periods = history.followed_by(periods, checkpoint, len(self), present.source_fingerprints, present.weights)
        data = self._in_run(present, periods, checkpoint)
        data._require_labels_of(checkpoint)
        return data

    def _in_run(self, betons: DataSet, periods: list[DataPeriod], checkpoint: Checkpoint) -> Self:
        """Whatever classes the sources have gained or lost, the run's keep their numbers."""
        if betons.classes or len(periods) > 1:
            betons = betons.numbered_after(checkpoint.metadata.get("classes", ()))
        data = type(self)(betons)
        data.periods = periods
        return data

    def _require_labels_of(self, checkpoint: Checkpoint) -> None:
        """Raises if the run's head cannot learn this data's labels. Without a head, any will do."""

    def describe(self, recipe: Recipe, drawn: int | None) -> Iterator[tuple[str, str]]:
        sources = self.betons.sources
        if len(sources) > 1 and (self.betons.weights or len(sources) <= _MOST_LISTED_SOURCES):
            for source, passes in zip(sources, self.betons.passes_per_epoch, strict=True):
                size = f"{counted(len(source), 'image')}, {passes * len(source) / len(self.betons):.1%} of each batch"
                seen = f"each seen {passes:,.2f}× an epoch"
                if drawn and len(self.periods) == 1:  # Earlier periods had other shares.
                    seen += f" and {passes * drawn / len(self):,.2f}× in the run"
                yield "", f"{source.path}: {size}, {seen}"
        if text := resolving.describe(resolving.resolve_recipe(recipe, self.pixels), self.pixels):
            yield "pixels", text

    def resolve_order(self, settings: RunSettings, topology: Topology) -> tuple[RunSettings, str]:
        return ordering.with_order(settings, self.images, topology)

    def order(self, settings: RunSettings, recipes: Sequence[Recipe], warn: bool) -> Order:
        for recipe in recipes:  # A later phase's larger crops should not be what ends a run.
            require_large_enough(self.images, recipe)
        name, window_mb = "paged" if settings.data.order == "paged" else "random", settings.data.shuffle_window_mb
        return epochs.order_for(self.images, name, settings.seed, settings.batch_size, window_mb, warn=warn)

    def open_loader(
        self, method: Method, recipe: Recipe, batch_size: int, decoder: str, advise: Advise | None
    ) -> BatchLoader:
        return _BetonLoader(
            self.images,
            recipe,
            batch_size=batch_size,
            seed=method.settings.seed,
            order=method.settings.data.order,
            num_workers=method.settings.data.num_workers,
            device=method.device,
            decoder=decoder,
            dtype=method.execution.dtype,
            on_advice=advise,
        )

    def example_batch(self, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Any:
        batch = random_images(resolving.resolve_recipe(recipe, self.pixels), count, device, dtype, seed)
        # Only the loader knows the shapes of such labels and fields.
        if recipe.mixing or self.images.fields or self.images.has_other_labels:
            pipeline = Pipeline(self.images, recipe, batch_size=count, num_workers=1, dtype=dtype)
            with closing(pipeline.batches(iter([Request(0, np.arange(count) % len(self.images))]))) as batches:
                real = next(batches)
            batch.labels, batch.fields = on_device((real.labels, real.fields), device)
        return batch

    def measure_loader(self, method: Method, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        decoder = method.settings.data.decoder
        return throughput.measure(self.images, method.recipe(), 1.0, device=device, dtype=dtype, decoder=decoder)


class _BetonLoader(Pipeline):
    def describe(self) -> str:
        stats = self.stats()
        return (
            f"{stats['decoder']} decoder, {stats['renderer']} renderer, starting with "
            f"{counted(stats['num_workers'], 'worker')} a rank"
        )


def _require_same_pixels(data: DataSet, settings: RunSettings, checkpoint: Checkpoint) -> None:
    """The statistics of native images count too, since they normalise what the model sees."""
    run, saved = checkpoint.path.parent.parent, pixels_in(checkpoint.metadata, checkpoint.path)
    given = data.pixels_of(settings.data.image_field)
    given.require_fit_for(saved, run, data)
    if not (chosen := given.only(settings.chosen_bands)).is_like(saved):
        raise UsageError(f"{run} takes {saved}, and {data} holds {chosen}. Convert it as the run's data was.")
    if (chosen.ranges, chosen.mean, chosen.std) != (saved.ranges, saved.mean, saved.std):
        raise UsageError(
            f"The first data set's band statistics normalise all images, and those of {data.path} are not the run's. "
            f"Name the run's first data set first, or a selection of it. Or start a new run with {option('out')}, from "
            f"this one's weights: {option('init', run)}."
        )


def images_of(data: DataSet, settings: RunSettings, fields: Sequence[str] = ()) -> ImageSet:
    """Our own files, such as --eval-data beside one of FFCV's, keep their own names where they lack the given ones."""
    names = [settings.data.image_field, settings.data.label_field]
    if not data.parts_without_checksums:
        names = [name if name in data.parts[0].facts.fields else None for name in names]
    return ImageSet(data, names[0], names[1], fields)


def random_images(recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Batch:
    """Each image is a colour with noise, so that their features differ."""
    generator = torch.Generator(device).manual_seed(seed)
    bands = len(recipe.mean)
    colours = torch.randn(count, bands, 1, 1, generator=generator, device=device)
    groups = [
        torch.randn(crops, count, bands, height, width, generator=generator, device=device).add_(colours).to(dtype)
        for crops, height, width in (view.group for view in recipe.views())
    ]
    images = groups[0][0] if recipe.gives_one_tensor else tuple(groups)
    return Batch(images, torch.zeros(count, dtype=torch.int64, device=device), torch.arange(count))
