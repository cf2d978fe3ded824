"""Comparing the compiled step with the eager one.

It runs on this rank alone. So it needs no collective that a failure to compile could leave hanging, and the run reuses
the kernels that it compiled.
"""

import gc

import torch

from fastload.errors import summary_of
from fastload.training import memory
from fastload.training.checks.trial import Outcome, Trial, largest_error, stand_in_of
from fastload.training.costs import Costs
from fastload.training.feed import Phase
from fastload.training.settings import Execution
from fastload.training.topology import Topology

# Relative errors. In 16 bits the two differ by their rounding, since fused kernels keep more in fp32.
_TOLERANCE = {"fp32": 0.01, "bf16": 0.15, "fp16": 0.15}
_NEGLIGIBLE_SHARE = 1e-5


def find_problem(costs: Costs, topology: Topology, execution: Execution, phase: Phase) -> str | None:
    """Why the compiled step cannot be trusted for the micro-batches of this phase, or None."""
    alone, count = Topology(topology.device), max(map(len, phase.slots))
    if topology.shards > 1:  # A model that is its own stand-in may not fit in one rank's memory.
        needs = memory.needs(costs.of_variant(stand_in_of(costs.method).settings), phase.recipe, alone, execution)
        if (room := needs.samples_within(memory.own_budget(topology))) < min(count, 2):
            return "the check needs the model to fit on one rank, or a smaller one from the method's `stand_in`"
        count = min(count, room)

    def take_step(how: Execution, reference: Outcome | None = None) -> Outcome:
        gc.collect()  # Hooks and compiled regions keep an earlier trial in cycles.
        trial = Trial(costs, alone, how)
        return trial.step(trial.micro_batches(phase.recipe, [range(count)], 0), reference)

    try:
        eager = take_step(execution._replace(compiled=False))
        error, name = largest_error(take_step(execution, eager), eager, _NEGLIGIBLE_SHARE)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Dynamo, Inductor, Triton and a C compiler each have errors of their own.
        return f"it failed to compile ({summary_of(failure)})"
    finally:
        gc.collect()
    return None if error <= _TOLERANCE[execution.precision] else f"{name} differs from the eager step's by {error:.0%}"
