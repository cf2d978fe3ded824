"""Comparing the compiled step with the eager one before a run relies on it.

The proof runs on the method's stand-in, such as two blocks of the run's own shapes, on this rank alone. So it needs no
collective that a failure could leave hanging, and the run reuses the kernels that it compiled.
"""

import gc
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.training.costs import Costs
from fastload.training.feed import Phase
from fastload.training.learner import Learner, MicroBatch
from fastload.training.method import MicroStep
from fastload.training.samples import example_batch
from fastload.training.settings import Execution
from fastload.training.topology import Topology

# Relative errors. In 16 bits the two differ by their rounding, since fused kernels keep more in fp32.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.15, "fp16": 0.15}
# With these, one step moves every weight by far more than its rounding.
_LARGE_STEP = {"optim.peak_lr": 1e-3, "optim.warmup_steps": 0, "optim.weight_decay": (0.1, 0.1), "extended_from": ()}
# A gradient below this share of the whole is only rounding, as is that of a bias before BatchNorm.
_NEGLIGIBLE_SHARE = 1e-5


class _Outcome(NamedTuple):
    gradient: Tensor
    results: dict[str, Tensor]  # These are compared, and a message calls them by these names.


def find_problem(costs: Costs, device: torch.device, execution: Execution, phase: Phase) -> str | None:
    """Why the compiled step cannot be trusted for the micro-batches of this phase, or None."""
    try:
        error, name = largest_error(costs, device, execution, phase)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Dynamo, Inductor, Triton and a C compiler each have errors of their own.
        lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
        return f"it failed to compile ({type(failure).__name__}: {' '.join(lines[:2])[:300]})"
    finally:
        gc.collect()  # Hooks and compiled regions keep the stand-ins in cycles.
    if not error <= _TOLERANCE[execution.precision]:
        return f"{name} differs from the eager step's by {error:.0%}"
    return None


def largest_error(costs: Costs, device: torch.device, execution: Execution, phase: Phase) -> tuple[float, str]:
    eager = _take_step(costs, device, execution._replace(compiled=False), phase, None)
    compiled = _take_step(costs, device, execution, phase, eager.gradient)
    least = (_NEGLIGIBLE_SHARE * eager.gradient.norm()).clamp(min=1e-12)
    errors = [
        (compiled.results[name] - value).norm() / value.norm().clamp(min=least if "gradient" in name else 1e-12)
        for name, value in eager.results.items()
    ]
    pairs = zip(torch.stack(errors).tolist(), eager.results, strict=True)
    return max(pairs, key=lambda pair: math.inf if math.isnan(pair[0]) else pair[0])


def _take_step(
    costs: Costs, device: torch.device, execution: Execution, phase: Phase, applied: Tensor | None
) -> _Outcome:
    """The update takes the gradient `applied`, if given: Adam's first step would magnify any rounding in its own."""
    stand_in = costs.method.with_settings(costs.method.stand_in().changed(_LARGE_STEP))
    learner, count = Learner(stand_in, Topology(device), execution), max(map(len, phase.slots))
    learner.initialise()
    learner.optimizer.loss_scale.clamp_(max=256)  # A run's first scale is meant to overflow.
    method, weights, micro_step = learner.method, learner.trained.moving, MicroStep(0, range(count), count, 1.0)
    batch = method.prepare(example_batch(costs.samples, phase.recipe, count, device, execution.dtype), micro_step)
    gradient, statistics = learner.accumulate_gradients(iter([MicroBatch(batch, micro_step)]), 1)
    before = weights.master.clone()
    learner.update((gradient if applied is None else applied).clone(), statistics, 0)
    results = {f"the gradient of {name}": part for name, part in weights.layout.views(gradient).items()}
    results |= {"the measures": statistics[: len(method.measure_names)], "the update": weights.master - before}
    return _Outcome(gradient, results | {name: tensor.float() for name, tensor in method.state().items()})
