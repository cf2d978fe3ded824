"""The seam between the trainer and what it trains. docs/methods.md is the guide to it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError
from fastload.loader.augment.recipes import CenterCrop, Recipe, Supervised
from fastload.loader.augment.resolving import suited
from fastload.training import modules
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions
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


class Cost(NamedTuple):
    """What a step needs beside the weights, their gradients and the optimiser's state."""

    flops_per_sample: float
    bytes_per_sample: float
    fixed_bytes: float = 0.0
    summed_bytes: tuple[int, ...] = ()  # These are the sizes of a micro-batch's calls of `sum_over_ranks`.


class Method:
    """What is learnt. A subclass writes `build` and `loss`; everything else has a default.

    The trainer works on copies of the object, one on each rank, and gives them attributes such as `settings` and
    `model`.
    """

    Group: TypeAlias = Group
    Cost: TypeAlias = Cost
    Settings: ClassVar[type[RunSettings]] = OwnMethodSettings  # A subclass of it adds further settings.
    defaults: ClassVar[Mapping[str, Any]] = {}  # These replace the settings' defaults, by dotted key.
    keeps_average = False  # If true, `averaged` follows `model` with the schedule's "momentum".
    after_step_changes_weights = True  # If false, the trainer saves the work of looking for such changes.
    uses_autocast = True  # If false, all weights are cast to the step's precision, which is faster.
    # If true, a GPU may replay the loss's kernels without calling it again. Then whatever changes from step to step
    # must reach the loss as a tensor on the device, of a fixed shape: in the batch, or changed in place.
    allows_cuda_graph = False

    # These are set before `build` is called.
    settings: Any
    classes: list[str]
    total_steps: int
    pixel_format: PixelFormat = RGB  # Its `bands` name the images' channels.
    # These are set before `setup` is called.
    model: Any
    averaged: Any
    frozen: Any
    device: torch.device
    execution: Execution
    sum_over_ranks: Callable[[Tensor], object]  # It works in place, and every rank must call it equally often.

    measure_names: tuple[str, ...] = ()
    earlier_lengths: tuple[int, ...] = ()  # The run had finished at these steps, and was then made longer.

    # ---- The modules

    def build(self) -> nn.Module:
        """The module that learns, on the CPU. Parameters that do not require a gradient stay as they are."""
        raise FastloadError(f"{type(self).__name__} needs a `build` method that returns the module to train.")

    def initial_value(self, name: str, shape: torch.Size) -> Tensor:
        """Gives the value of a parameter that `build` left on the meta device, so that no rank holds them all."""
        raise FastloadError(f"{name} is on the meta device. Build it on the CPU, or write `initial_value`.")

    def build_frozen(self) -> nn.Module | None:
        """A module that never changes, such as a teacher. It is not saved, but built again on resuming."""
        return None

    def origin_tensors(self) -> Mapping[str, Tensor] | None:
        """The weights that the settings' `origin_key` names, if any. Resuming with other ones is refused."""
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

    def weighted_loss(self, batch: Any, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
        """The micro-batch's part of the step's loss, and a vector of statistics that add up over the global batch.

        The vector starts with the values of `measure_names`. A method that needs more in `after_step` overrides this.
        """
        result = self.loss(batch)
        loss, others = result if isinstance(result, tuple) else (result, {})
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            raise FastloadError(
                f"{type(self).__name__}.loss must return one number, as a tensor computed by self.model."
            )
        measures = {name: torch.as_tensor(value, device=self.device) for name, value in others.items()}
        measures = {"loss": loss} | measures
        if self.measure_names not in ((), tuple(measures)):
            raise FastloadError(
                f"{type(self).__name__}.loss gave the measures {self.measure_names}, and then {tuple(measures)}. "
                "Give the same ones for every batch."
            )
        self.measure_names = tuple(measures)
        values = torch.stack([value.detach().float().mean() for value in measures.values()])
        return loss.float() * micro_step.share, values * micro_step.share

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
        """Follows each optimiser step, with the statistics of `weighted_loss` summed over the global batch."""

    # ---- Watching and evaluating

    def describe(self) -> str:
        """Words the model in one line, for the overview at the start of a run."""
        return type(self).__name__

    def summarise(self, measures: dict[str, float]) -> dict[str, float]:
        """What is logged of a step's measures. It must include "loss"."""
        return measures

    def warnings(self, line: Mapping[str, Any]) -> dict[str, str]:
        """What is wrong in a line of metrics, by kind. A kind that persists is told to the user, once."""
        return {}

    def backbone(self) -> nn.Module | None:
        """The part of `model` or `averaged` to evaluate and export: a timm model, or any that gives image vectors."""
        return None

    def evaluation_view(self) -> CenterCrop:
        """The crop on which `backbone` is evaluated."""
        recipe = suited(self.recipe(), self.pixel_format)
        normalisation: dict[str, Any] = {"mean": recipe.mean, "std": recipe.std, "bands": recipe.bands}
        return CenterCrop(size=recipe.largest_size, resize=self.settings.eval.resize, **normalisation)

    def baselines(self) -> dict[str, tuple[nn.Module, CenterCrop]]:
        """Unchanging backbones whose k-NN accuracy is shown beside that of `backbone`, each with its view."""
        return {}

    # ---- Settings, speed and memory

    def choose_settings(self, options: ConfigOptions) -> RunSettings:
        """Runs once on each node, before any rank starts, so it is the place to refuse what cannot work."""
        defaults = config_files.nested(self.defaults.items())
        return self.Settings(**config_files.layered(defaults, options.preset, options.file, options.changes))

    def cost(self, recipe: Recipe, execution: Execution) -> Cost | None:
        """Estimates a step's arithmetic and memory. With None, the trainer measures those on a few samples."""
        return None

    def regions(self) -> list[tuple[object, str]]:
        """The functions to compile, as (owner, attribute). None may hold a collective.

        By default they are each module's stacked blocks, or the whole module if it has none.
        """
        stacks = {module: self.stacks(module) for module in (self.model, self.averaged) if module is not None}
        if self.frozen is not None:
            stacks[self.frozen] = modules.find_stacks(self.frozen)
        blocks = [block for module, found in stacks.items() for stack in found or [[module]] for block in stack]
        return [(block, "forward") for block in blocks]

    def stand_in(self) -> RunSettings:
        """Settings for a small run with the same regions, on which the fast step is checked against the plain one."""
        return self.settings

    def smaller_models(self) -> Iterator[tuple[str, RunSettings]]:
        """What to suggest if the model does not fit in memory, in words and as settings. The largest comes first."""
        return iter(())

    # ---- For the trainer

    def bound(self, settings: RunSettings, total_steps: int, classes: Sequence[str] = ()) -> Self:
        """A copy that knows its run."""
        method = copy.copy(self)
        method.settings, method.total_steps, method.classes = settings, total_steps, list(classes)
        return method

    def bound_to_pixels(self, pixels: PixelFormat) -> Self:
        """A copy that knows its data's format too."""
        method = copy.copy(self)
        method.pixel_format = pixels.only(self.settings.chosen_bands)
        return method

    def extended_after(self, earlier_lengths: Sequence[int]) -> Self:
        """A copy that knows its run's history too."""
        method = copy.copy(self)
        method.earlier_lengths = tuple(earlier_lengths)
        return method

    def with_settings(self, settings: RunSettings) -> Self:
        return self.bound(settings, self.total_steps, self.classes)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The steps that the run was first given, then those after each extension."""
        return *self.earlier_lengths, self.total_steps
