"""What the trainer needs of its data, whatever holds it. `opening.py` chooses the implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch

from fastload.beton.pixels import RGB, PixelFormat
from fastload.data.data_set import DataSet
from fastload.errors import UsageError
from fastload.loader.augment.recipes import Recipe
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order.shuffle import Order
from fastload.loader.pipeline.requests import Request
from fastload.runs.checkpoints import Checkpoint
from fastload.training.advanced_method import LabelCounts
from fastload.training.config.settings import RunSettings
from fastload.training.data.history import DataPeriod
from fastload.training.method import Method
from fastload.training.parallel.topology import Topology
from fastload.wording import option

Advise = Callable[[str], None]


class BatchLoader(Protocol):
    """Turns requests for samples into batches on the device."""

    @property
    def wait_s(self) -> float: ...

    @property
    def network_wait_s(self) -> float: ...

    def batches(self, requests: Iterator[Request]) -> Generator[Any, None, None]: ...

    def stats(self) -> dict[str, Any]:
        """It names the "decoder" and the "renderer", if the loader has them."""

    def describe(self) -> str: ...


class ResumedData(NamedTuple):
    data: "TrainingData"
    news: str = ""  # This tells the user of appended images, or of how little could be compared.
    has_grown: bool = False
    is_changed: bool = False  # If true, this start replaces the run's data or its weights.


class TrainingData(ABC):
    """Its length and identity are known once it is open, since a run's settings are chosen by them.

    Only the copy that `with_settings` gives can make batches.
    """

    noun: ClassVar[str]  # Messages call its samples this.
    pixels: PixelFormat = RGB
    is_remote = False
    # Evaluating, previews and the measuring of storage read stored images themselves, so they need these.
    betons: DataSet | None = None
    images: ImageSet | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def with_settings(self, settings: RunSettings) -> Self:
        """Raises if a setting cannot apply to this data."""

    # ---- Identity and state

    @property
    @abstractmethod
    def name(self) -> str:
        """The folder of a run on this data is called this by default."""

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @cached_property
    def label_counts(self) -> LabelCounts | None:
        return None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """It is equal for the same samples in the same order."""

    @abstractmethod
    def job_key(self) -> bytes | None:
        """The key by which the nodes of a job know each other if there is no FASTLOAD_SECRET.

        It is equal only for equal data, and cannot be derived from anything that is shown or saved. It is None if the
        samples are not fit for that.
        """

    @cached_property
    def periods(self) -> list[DataPeriod]:
        """What the run has trained on from which step. A new run has only this data."""
        return [DataPeriod(0, 0, len(self), [self.fingerprint])]

    @abstractmethod
    def resumed(self, checkpoint: Checkpoint, adds_new_data: bool) -> ResumedData:
        """What the checkpoint's run goes on with. Raises if that run was on other data."""

    def replacing_that_of(self, checkpoint: Checkpoint, settings: RunSettings) -> ResumedData:
        """The checkpoint's run goes on with this data, whatever it had. Raises if its model cannot take that."""
        raise UsageError(
            f"{option('change_data')} is for converted data, and this method has a data set of its own. Leave it out."
        )

    def describe(self, recipe: Recipe, drawn: int | None) -> Iterator[tuple[str, str]]:
        """Further lines for the overview, each with its heading. The run draws `drawn` samples, if that is known."""
        return iter(())

    # ---- Batches

    @abstractmethod
    def resolve_order(self, settings: RunSettings, topology: Topology) -> tuple[RunSettings, str]:
        """The settings with a definite `data.order`, and the words for it. All ranks must call this."""

    @abstractmethod
    def order(self, settings: RunSettings, recipes: Sequence[Recipe], warn: bool) -> Order:
        """Which sample comes at each position of an epoch. Raises if one of the run's recipes cannot take them all."""

    @abstractmethod
    def open_loader(
        self, method: Method, recipe: Recipe, batch_size: int, decoder: str, advise: Advise | None
    ) -> BatchLoader: ...

    @abstractmethod
    def example_batch(self, recipe: Recipe, count: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Any:
        """A batch like the loader's, for measuring and checking."""

    @abstractmethod
    def measure_loader(self, method: Method, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """Loads for a second. The result has at least this rank's "images_per_s"."""
