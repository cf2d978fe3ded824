"""Comparing a CUDA graph's replays with the uncaptured step, over several steps from all parts of the run.

It runs on the run's own ranks, so the graph holds the same kinds of collectives as the run's will.
"""

import gc
import time

import torch

from fastload.cluster.supervision.hangs import HangWatch
from fastload.training import method_calls
from fastload.training.checks.trial import Outcome, Trial, relative_errors, worst_beyond
from fastload.training.compilation.cuda_graph import explained
from fastload.training.compilation.graph_inputs import GraphFailure
from fastload.training.config.settings import Execution
from fastload.training.data.feed import Phase
from fastload.training.parallel.topology import Topology
from fastload.training.planning.costs import Costs
from fastload.wording import option

# The kernels are the same, so only the order of their atomic additions makes the two differ.
_TOLERANCE, _NEGLIGIBLE_SHARE = 0.03, 0.01
_TIMES_THE_UNCAPTURED = 20  # A replay hangs if it takes this many times as long as a step without the graph.
_LEAST_LIMIT_S = 60.0
_ADVICE = f"The same steps ended without a graph, so pass {option('set', {'compute.cuda_graphs': False})}."


def find_problem(costs: Costs, topology: Topology, execution: Execution, phase: Phase, watch: HangWatch) -> str | None:
    """Why a graph cannot be trusted, or None. All ranks must call this."""
    total = costs.method.total_steps
    # The first warms up, and the second is captured. By the last two, every schedule has moved.
    steps = [0, min(1, total - 1), total // 2, total - 1]
    try:
        trial, expected, seconds = Trial(costs, topology, execution), [], 0.0
        for step in steps:
            started = time.monotonic()
            expected.append((step, trial.step(trial.micro_batches(phase.recipe, phase.slots, step))))
            seconds = time.monotonic() - started
        del trial
        gc.collect()  # Hooks and compiled regions keep a trial in cycles.
        trial = Trial(costs, topology, execution._replace(captured=True))
        topology.barrier()  # The time limit starts once every rank has built its model.
        limit_s = max(_LEAST_LIMIT_S, _TIMES_THE_UNCAPTURED * seconds)
        return _compare(trial, phase, expected, watch, limit_s)
    except GraphFailure as failure:
        return failure.reason
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # The method's own code may raise anything, given a graph's inputs.
        return explained(failure)


def _compare(
    trial: Trial, phase: Phase, expected: list[tuple[int, Outcome]], watch: HangWatch, limit_s: float
) -> str | None:
    """Every step is taken even after a difference, since the other ranks may have seen none."""
    problems, graph = [], trial.train_step.graph
    assert graph
    try:
        for step, reference in expected:
            micro_batches = trial.micro_batches(phase.recipe, phase.slots, step)
            host_state = method_calls.host_random_state()
            with watch.doing("a step of the CUDA graph's check", limit_s, _ADVICE):
                outcome = trial.step(micro_batches, reference)
            errors = relative_errors(outcome, reference, _NEGLIGIBLE_SHARE)
            if method_calls.host_random_state() != host_state and not graph.lacks_room:
                problems.append(
                    "the step draws random numbers on the host, which a graph would repeat. Draw on the GPU"
                )
            if name := worst_beyond(errors, dict.fromkeys(errors, _TOLERANCE)):
                difference = f"at step {step + 1:,}, {name} differs from the uncaptured one by {errors[name]:.0%}"
                problems.append(f"{difference}. Whatever changes must reach the loss in the batch, or change in place")
        if graph.lacks_room:
            return "its check needs more memory than is free"
    finally:
        graph.release()
    return next(iter(problems), None)
