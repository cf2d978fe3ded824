"""Proving the compiled step against the eager one before a run relies on it.

The proof runs on a stand-in: two blocks of the run's own shapes, on this rank alone. So it needs no collective that a
failure could leave hanging, and the run reuses the kernels that it compiled. The run's own weights would prove little,
since at first a layer scale of 1e-5 hides whatever the blocks compute.
"""

import gc
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.dinov2.objective import MEASURES
from fastload.dinov2.schedule import StepValues
from fastload.training.feed import random_batch
from fastload.training.learner import Execution, Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

# Relative errors. In 16 bits the two differ by their rounding, since fused kernels keep more in fp32.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.15, "fp16": 0.15}
_VALUES = StepValues(1e-3, 1e-3, 1e-3, weight_decay=0.1, teacher_momentum=0.9, teacher_temperature=0.07)


class _Outcome(NamedTuple):
    gradient: Tensor
    results: dict[str, Tensor]  # what is compared, by the name that a message gives it


def find_problem(settings: TrainSettings, device: torch.device, execution: Execution, images: int) -> str | None:
    """Why the compiled step cannot be trusted for micro-batches of this many images, or None."""
    try:
        error, name = largest_error(settings, device, execution, images)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Dynamo, Inductor, Triton and a C compiler each have errors of their own
        lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
        return f"it failed to compile ({type(failure).__name__}: {' '.join(lines[:2])[:300]})"
    finally:
        gc.collect()  # hooks and compiled regions keep the stand-ins in cycles
    if not error <= _TOLERANCE[execution.precision]:
        return f"{name} differs from the eager step's by {error:.0%}"
    return None


def largest_error(
    settings: TrainSettings, device: torch.device, execution: Execution, images: int
) -> tuple[float, str]:
    model = settings.model.model_copy(update={"depth": min(settings.model.depth, 2), "layerscale": 0.5})
    # KoLeo's gradient jumps where rounding changes a nearest neighbour, so it is kept from mattering.
    loss = settings.loss.model_copy(update={"koleo_weight": 1e-6})
    stand_in = settings.model_copy(update={"model": model, "loss": loss})
    eager = _take_step(stand_in, device, execution._replace(compiled=False), images, None)
    compiled = _take_step(stand_in, device, execution, images, eager.gradient)
    errors = torch.stack(
        [
            (compiled.results[name] - value).norm() / value.norm().clamp(min=1e-12)
            for name, value in eager.results.items()
        ]
    ).tolist()
    return max(zip(errors, eager.results, strict=True), key=lambda pair: torch.inf if pair[0] != pair[0] else pair[0])


def _take_step(
    settings: TrainSettings, device: torch.device, execution: Execution, images: int, applied: Tensor | None
) -> _Outcome:
    """The update takes the gradient `applied`, if given: Adam's first step would magnify any rounding in its own."""
    learner = Learner(settings, Topology(device), execution)
    learner.initialise()
    learner.optimizer.loss_scale.clamp_(max=256)  # a run's first scale is meant to overflow
    batch = random_batch(settings, images, device, execution.dtype)
    gradient, statistics = learner.accumulate_gradients(iter([batch]), 1, _VALUES.teacher_temperature)
    before = learner.student.master.clone()
    learner.update((gradient if applied is None else applied).clone(), statistics, _VALUES)
    results = {f"the gradient of {name}": part for name, part in learner.student.layout.views(gradient).items()}
    results |= {f"the {name} term": value for name, value in zip(MEASURES, statistics, strict=False) if name != "koleo"}
    results |= {"the update": learner.student.master - before, "a centre": torch.cat(learner.objective.centres)}
    return _Outcome(gradient, results)
