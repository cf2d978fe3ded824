"""Comparing the compiled step with the eager one.

It runs on this rank alone. So it needs no collective that a failure to compile could leave hanging, and the run reuses
the kernels that it compiled.
"""

import gc

import torch

from fastload.errors import summary_of
from fastload.training.checks.trial import Outcome, Trial, relative_errors, stand_in_of, worst_beyond
from fastload.training.config.settings import Execution
from fastload.training.data.feed import Phase
from fastload.training.parallel.topology import Topology
from fastload.training.planning import memory
from fastload.training.planning.costs import Costs

# Relative errors. In 16 bits the two differ by their rounding, since fused kernels keep more in fp32.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.15, "fp16": 0.15}
# Deep networks with ReLU and BatchNorm magnify that rounding: a ResNet-18's first gradients move by half. So the
# tolerance grows by this many times what the eager step itself loses in 16 bits. Two such errors make √2 times one.
_TIMES_THE_ROUNDING = 1.5
_NEGLIGIBLE_SHARE = 1e-5


def find_problem(costs: Costs, topology: Topology, execution: Execution, phase: Phase) -> str | None:
    """Why the compiled step cannot be trusted for the micro-batches of this phase, or None."""
    alone, count = Topology(topology.device), max(map(len, phase.slots))
    if topology.shards > 1:  # A model that is its own stand-in may not fit in one rank's memory.
        needs = memory.needs(costs.of_variant(stand_in_of(costs.method).settings), phase.recipe, alone, execution)
        if (room := needs.samples_within(memory.own_budget(topology))) < min(count, 2):
            return "the check needs the model to fit on one rank, or a smaller one from the method's `stand_in`"
        count = min(count, room)

    def differences(reference: Execution, other: Execution, samples: int) -> dict[str, float]:
        outcomes: list[Outcome] = []
        for how in (reference, other):
            gc.collect()  # Hooks and compiled regions keep an earlier trial in cycles.
            trial = Trial(costs, alone, how)
            outcomes.append(trial.step(trial.micro_batches(phase.recipe, [range(samples)], 0), *outcomes))
            del trial
        return relative_errors(outcomes[1], outcomes[0], _NEGLIGIBLE_SHARE)

    eager = execution._replace(compiled=False)
    try:
        errors = differences(eager, execution, count)
        limits = dict.fromkeys(errors, _TOLERANCE[execution.precision])
        if worst_beyond(errors, limits) and execution.precision != "fp32":
            # Half as many samples take as much memory in fp32.
            rounding = differences(eager._replace(precision="fp32"), eager, max(count // 2, min(count, 2)))
            limits = {name: limit + _TIMES_THE_ROUNDING * rounding[name] for name, limit in limits.items()}
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Dynamo, Inductor, Triton and a C compiler each have errors of their own.
        return f"it failed to compile ({summary_of(failure)})"
    finally:
        gc.collect()
    name = worst_beyond(errors, limits)
    return name and f"{name} differs from the eager step's by {errors[name]:.0%}"
