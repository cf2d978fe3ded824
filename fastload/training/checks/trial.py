"""Steps of a method's stand-in, such as two blocks of the run's own shapes, and the comparison of their results."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.loader.augment.recipes import Recipe
from fastload.training.advanced_method import AdvancedMethod, bind
from fastload.training.config.settings import Execution
from fastload.training.data.micro_batches import MicroBatch, StepSums
from fastload.training.method import MicroStep
from fastload.training.parallel.topology import Topology
from fastload.training.planning.costs import Costs
from fastload.training.train_step import TrainStep

# With these, one step moves every weight by far more than its rounding.
_LARGE_STEP = {"optim.peak_lr": 1e-3, "optim.warmup_steps": 0, "optim.weight_decay": (0.1, 0.1)}


class Outcome(NamedTuple):
    sums: StepSums
    gradients: dict[str, Tensor]  # These are views of the flat gradient. A message calls them by these names.
    others: dict[str, Tensor]


def stand_in_of(method: AdvancedMethod) -> AdvancedMethod:
    settings = method.stand_in().changed(_LARGE_STEP)
    return bind(method, method.run_context._replace(settings=settings, earlier_lengths=()))


class Trial:
    def __init__(self, costs: Costs, topology: Topology, execution: Execution) -> None:
        self._data, self._ranks = costs.data, topology.world_size
        self.train_step = TrainStep(stand_in_of(costs.method), topology, execution)
        self.train_step.initialise()
        self.train_step.optimizer.loss_scale.clamp_(max=256)  # A run's first scale is meant to overflow.

    def micro_batches(self, recipe: Recipe, all_slots: Sequence[range], step: int) -> list[MicroBatch]:
        """Other steps and other slots get other images."""
        method, found = self.train_step.method, []
        samples, longest = sum(map(len, all_slots)) * self._ranks, max(map(len, all_slots))
        for slots in all_slots:
            micro_step = MicroStep(step, slots, longest, len(slots) / samples)
            seed = step * method.settings.batch_size + slots.start
            batch = self._data.example_batch(recipe, len(slots), method.device, method.execution.dtype, seed)
            found.append(MicroBatch(method.prepare(batch, micro_step), micro_step))
        return found

    def step(self, micro_batches: list[MicroBatch], reference: Outcome | None = None) -> Outcome:
        """The update takes the reference's gradient, if given: Adam's first steps would magnify any rounding."""
        train_step, method, weights = self.train_step, self.train_step.method, self.train_step.trained.moving
        sums = train_step.accumulate_gradients(iter(micro_batches), len(micro_batches))
        before, applied = weights.master.clone(), reference.sums if reference else sums
        gradient, squared_norms = (
            part.to(method.device, copy=True) for part in (applied.gradient, applied.squared_norms)
        )
        train_step.update(gradient, sums.statistics, squared_norms, micro_batches[0].micro_step.step)
        others = {"the measures": sums.statistics[: len(method.measure_names)], "the update": weights.master - before}
        others |= {"the gradient's norm": sums.squared_norms.sqrt(), **method.state()}
        # The results wait on the host, since the next trial may need all of the device's memory.
        sums = StepSums(*(tensor.to("cpu", copy=True) for tensor in sums))
        return Outcome(
            sums,
            {f"the gradient of {name}": part for name, part in weights.layout.views(sums.gradient).items()},
            {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in others.items()},
        )


def relative_errors(found: Outcome, expected: Outcome, negligible_share: float) -> dict[str, float]:
    """A gradient below `negligible_share` of the whole is only rounding, as is that of a bias before BatchNorm."""
    least = max(negligible_share * float(expected.sums.gradient.norm()), 1e-12)
    return _errors(found.gradients, expected.gradients, least) | _errors(found.others, expected.others, 1e-12)


def worst_beyond(errors: Mapping[str, float], limits: Mapping[str, float]) -> str | None:
    """The name of the largest error among those beyond their limits, or None. An error that is NaN is beyond any."""
    beyond = [name for name, error in errors.items() if not error <= limits[name]]
    return max(beyond, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name], default=None)


def _errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], least: float) -> dict[str, float]:
    return {
        name: float((found[name] - value).norm() / value.norm().clamp(min=least)) for name, value in expected.items()
    }
