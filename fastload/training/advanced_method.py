"""The optional part of a method, which the built-in ones need for their speed and their settings."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastload.beton.mask_format import MaskFormat
from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.augment.resolving import resolve_recipe
from fastload.runs.charts import Chart
from fastload.training import modules
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions
from fastload.training.config.settings import Execution, RunSettings
from fastload.training.method import Method, MicroStep


class LabelCounts(NamedTuple):
    """How many images of an epoch have each class, and of how many it is known whether they have it."""

    having: Sequence[float]
    known: Sequence[float]
    is_multi_label: bool = False
    mask_format: MaskFormat | None = None  # Where the labels are masks, this describes them, and pixels are counted.


class RunContext(NamedTuple):
    """What a method is told about its run. The defaults serve where it is asked something before there is one."""

    settings: RunSettings
    total_steps: int = 1
    classes: Sequence[str] = ()
    data_pixels: PixelFormat | None = None  # This has all of the data's bands. None stands for RGB.
    earlier_lengths: tuple[int, ...] = ()  # The run had finished at these steps, and was then made longer.
    label_counts: LabelCounts | None = None  # They are known only to a method that needs labels or masks.


class RankContext(NamedTuple):
    """What a method is told once a rank holds its modules."""

    model: nn.Module
    averaged: nn.Module | None
    frozen: nn.Module | None
    device: torch.device
    execution: Execution
    sum_over_ranks: Callable[[Tensor], object]


class AdvancedMethod(Method):
    """All that the trainer asks of a method. A plain `Method` gets these defaults, and may override them too."""

    uses_autocast = True  # If false, all weights are cast to the step's precision, which is faster.
    after_step_changes_weights = True  # If false, the trainer saves the work of looking for such changes.
    # If true, `averaged` keeps running statistics of its own. Otherwise its buffers are copies of the model's.
    average_has_own_buffers = False
    needs_labels = False  # If true, the run leaves out the images that have no class.
    keeps_head = False  # From `build` on, this says whether the starting weights brought a head for these classes.
    needs_masks = False  # If true, the classes are those of the data's masks, which are among each batch's fields.
    calibration_images = 0  # A method that needs labels can have `calibrate` called with at least this many.

    # ---- Settings

    @staticmethod
    def is_implied_by(changes: Mapping[str, Any]) -> bool:
        """Whether these flags and `--set` values mean this built-in method, if no method is named."""
        return False

    def choose_settings(self, options: ConfigOptions) -> RunSettings:
        """Runs once on each node, before any rank starts, so it is the place to refuse what cannot work."""
        defaults = config_files.nested(self.defaults.items())
        return config_files.settings_from(self.Settings, defaults, options.preset, options.file, options.changes)

    def origin_tensors(self) -> Mapping[str, Tensor] | None:
        """The weights that the settings' `origin_key` names, if any. Resuming with other ones is refused."""
        return None

    # ---- The backbone's vectors, for a method that needs labels

    def calibrate(self, vectors: Tensor) -> None:
        """Comes before the first step, with the vectors of some training images. They are alike on all ranks."""

    def frozen_width(self) -> int | None:
        """With the width of a backbone that never changes, a batch's `images` are its vectors, computed once."""
        return None

    # ---- The loss and its measures

    measure_charts: ClassVar[Mapping[str, Chart]] = {}  # By default, the report titles a measure with its name.
    _measures_of_loss: tuple[str, ...] = ()

    @property
    def measure_names(self) -> tuple[str, ...]:
        """Those that `loss` gives are known after its first call. A method with its own `weighted_loss` lists them."""
        return self._measures_of_loss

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
        if self._measures_of_loss not in ((), tuple(measures)):
            raise FastloadError(
                f"{type(self).__name__}.loss gave the measures {self._measures_of_loss}, and then {tuple(measures)}. "
                "Give the same ones for every batch."
            )
        self._measures_of_loss = tuple(measures)
        values = torch.stack([value.detach().float().mean() for value in measures.values()])
        return loss.float() * micro_step.share, values * micro_step.share

    def summarise(self, measures: dict[str, float]) -> dict[str, float]:
        """What is logged of a step's measures. It must include "loss"."""
        return measures

    def warnings(self, line: Mapping[str, Any]) -> dict[str, str]:
        """What is wrong in a line of metrics, by kind. A kind that persists is told to the user, once."""
        return {}

    # ---- Evaluating

    def evaluation_view(self) -> CenterCrop:
        """The crop on which `backbone` is evaluated."""
        recipe = resolve_recipe(self.recipe(), self.pixel_format)
        normalisation: dict[str, Any] = {"mean": recipe.mean, "std": recipe.std, "bands": recipe.bands}
        return CenterCrop(size=recipe.largest_size, resize=self.settings.eval.resize, **normalisation)

    def baselines(self) -> dict[str, tuple[nn.Module, CenterCrop]]:
        """Unchanging backbones whose k-NN accuracy is shown beside that of `backbone`, each with its view."""
        return {}

    # ---- Speed and memory

    def initial_value(self, name: str, shape: torch.Size) -> Tensor:
        """Gives the value of a parameter that `build` left on the meta device, so that no rank holds them all."""
        raise FastloadError(f"{name} is on the meta device. Build it on the CPU, or write `initial_value`.")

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

    # ---- Being told about the run

    def join_run(self, run: RunContext) -> None:
        """Comes before `build`. `bind` calls it on a new copy."""
        self.run_context, self.settings, self.classes = run, run.settings, list(run.classes)
        self.total_steps, self.lengths = run.total_steps, (*run.earlier_lengths, run.total_steps)
        self.pixel_format = run.data_pixels.only(run.settings.chosen_bands) if run.data_pixels else RGB

    def join_rank(self, rank: RankContext) -> None:
        """Comes before `setup`. It makes no copy, since hooks that `build` made may refer to this object."""
        self.model, self.averaged, self.frozen, self.device, self.execution, self.sum_over_ranks = rank


def bind(method: Method, run: RunContext) -> AdvancedMethod:
    """A copy of the method that knows this run."""
    bound = advanced_copy(method)
    bound.join_run(run)
    return bound


def rebind(method: AdvancedMethod, settings: RunSettings) -> AdvancedMethod:
    """A copy for the same run, had it these settings."""
    return bind(method, method.run_context._replace(settings=settings))


def advanced_copy(method: Method) -> AdvancedMethod:
    """The copy of a plain method cannot be pickled, since its class is made here. Send the original to the ranks."""
    copied, kind = copy.copy(method), type(method)
    if not issubclass(kind, AdvancedMethod):
        # It is as if the class had been derived from AdvancedMethod: its own members win, and `super()` finds the rest.
        bases = (AdvancedMethod,) if kind is Method else (kind, AdvancedMethod)
        copied.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    return cast(AdvancedMethod, copied)
