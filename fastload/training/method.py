"""What is learnt, as a user writes it. docs/methods.md is the guide, and advanced_method.py has further members."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from fastload.beton.pixels import PixelFormat
from fastload.errors import FastloadError
from fastload.loader.augment.recipes import Recipe, Supervised
from fastload.training import modules
from fastload.training.config.settings import Execution, OwnMethodSettings, RunSettings
from fastload.training.optim import schedule


class MicroStep(NamedTuple):
    """Where a micro-batch lies in the run."""

    step: int  # The first is 0.
    slots: range  # These are its samples' places in the global batch.
    longest: int  # No micro-batch of this rank and step has more samples.
    share: float  # Its mean loss counts this much in the step's loss.


class Group(NamedTuple):
    """How the optimiser treats a parameter."""

    part: str = "model"  # The gradient of each part is clipped on its own.
    lr_multiplier: float = 1.0
    decays: bool = True
    rate: str = "lr"  # This names the learning rate in the method's schedule.
    # Whether it is the matrix of a hidden layer, which Muon updates in place of AdamW. With None, those are the weights
    # of linear, convolutional, attention and recurrent layers, but for depthwise ones and the model's first and last.
    hidden: bool | None = None


class Cost(NamedTuple):
    """What a step needs beside the weights, their gradients and the optimiser's state."""

    flops_per_sample: float
    bytes_per_sample: float
    fixed_bytes: float = 0.0
    summed_bytes: tuple[int, ...] = ()  # These are the sizes of a micro-batch's calls of `sum_over_ranks`.


class Method:
    """What is learnt. A subclass writes `build` and `loss`; everything else has a default.

    The trainer never changes the object. It works on copies, which know their run as `settings`, `model` and so on.
    """

    Group: TypeAlias = Group
    Cost: TypeAlias = Cost
    Settings: ClassVar[type[RunSettings]] = OwnMethodSettings  # A subclass of it adds further settings.
    defaults: ClassVar[Mapping[str, Any]] = {}  # These replace the settings' defaults, by dotted key.
    keeps_average = False  # If true, `averaged` follows `model` with the schedule's "momentum".
    # If true, a GPU may replay the loss's kernels without calling it again. Then whatever changes from step to step
    # must reach the loss as a tensor on the device, of a fixed shape: in the batch, or changed in place.
    allows_cuda_graph = False

    # These are known from `build` on.
    settings: Any
    classes: list[str]
    total_steps: int  # Under `minutes`, it changes between steps, so that `step / total_steps` rises smoothly to 1.
    lengths: tuple[int, ...]  # These are the steps that the run was first given, then those after each extension.
    pixel_format: PixelFormat  # Its `bands` name the images' channels.
    # These are known from `setup` on.
    model: Any
    averaged: Any
    frozen: Any
    device: torch.device
    execution: Execution
    sum_over_ranks: Callable[[Tensor], object]  # It works in place, and every rank must call it equally often.

    # ---- The modules

    def build(self) -> nn.Module:
        """The module that learns, on the CPU. Parameters that do not require a gradient stay as they are."""
        raise FastloadError(f"{type(self).__name__} needs a `build` method that returns the module to train.")

    def build_frozen(self) -> nn.Module | None:
        """A module that never changes, such as a teacher. It is not saved, but built again on resuming."""
        return None

    def setup(self) -> None:
        """Makes whatever `state` returns, on `self.device`. The weights are not filled yet."""

    def state(self) -> dict[str, Tensor]:
        """Other tensors to save, such as centres. They must be alike on all ranks, and change only in place."""
        return {}

    def stacks(self, model: nn.Module) -> list[list[nn.Module]]:
        """Lists runs of similar blocks, in the order in which they are called.

        Sharding gathers a few blocks at a time.
        """
        return modules.find_stacks(model)

    def backbone(self) -> nn.Module | None:
        """The part of `model` or `averaged` to evaluate and export: a timm model, or any that gives image vectors."""
        return None

    def describe(self) -> str:
        """Words the model in one line, for the overview at the start of a run."""
        return type(self).__name__

    # ---- The data

    def recipe(self) -> Recipe:
        """What the loader makes of each image. By default it is what the `crops` settings say."""
        crops = getattr(self.settings, "crops", None)
        return crops if isinstance(crops, Recipe) else Supervised()

    def recipes(self) -> dict[int, Recipe]:
        """The recipe from each of these steps on, starting with step 0."""
        recipe, first_length = self.recipe(), self.lengths[0]
        sizes = {round(share * first_length): size for share, size in self.settings.size_schedule}
        return {0: recipe} | {step: recipe.resized(size, self.size_multiple()) for step, size in sizes.items()}

    def size_multiple(self) -> int:
        """When a recipe is resized, its smaller views are rounded to a multiple of this."""
        return 1

    def dataset(self, path: Path | None) -> Any:
        """In place of betons, any object with `len` and integer indexing. `path` is what the user gave as the data."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Joins samples of `dataset` to a batch."""
        return default_collate(samples)

    def prepare(self, batch: Any, micro_step: MicroStep) -> Any:
        """Turns the loader's batch into what the loss gets."""
        return batch

    # ---- A step

    def loss(self, batch: Any) -> Tensor | tuple[Tensor, Mapping[str, Tensor]]:
        """The micro-batch's mean loss, or that and further means to log, by name."""
        raise FastloadError(f"{type(self).__name__} needs a `loss` method that takes a batch.")

    def group(self, name: str, shape: torch.Size) -> Group:
        """Says how the optimiser treats a parameter. By default, biases and norms do not decay."""
        return Group(decays=len(shape) > 1)

    def schedule(self, step: int) -> dict[str, float]:
        """The values "lr" and "weight_decay", any rate that a group names, and "momentum" for an average."""
        optim = self.settings.optim
        return {
            "lr": schedule.learning_rate(step, self.lengths, self.settings.batch_size, optim),
            "weight_decay": schedule.cosine(optim.weight_decay[0], optim.weight_decay[1], step, self.total_steps),
            "momentum": 0.999,
        }

    def after_step(self, statistics: Tensor) -> None:
        """Follows each optimiser step, with the loss and the measures as means over the global batch."""

    def cost(self, recipe: Recipe, execution: Execution) -> Cost | None:
        """Estimates a step's arithmetic and memory. With None, the trainer measures those on a few samples."""
        return None
