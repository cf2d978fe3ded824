"""What `compute.*` comes to where it says "auto". All ranks agree on each choice, so these are collectives."""

import math
import socket
from collections.abc import Callable

import torch

from fastload.errors import FastloadError
from fastload.hardware.compilers import missing_for_triton
from fastload.training import compile_check, memory
from fastload.training.learner import Execution
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

_OLDEST_COMPILED_GPU = (7, 0)  # Triton has no code for older ones


def choose(
    settings: TrainSettings, topology: Topology, say: Callable[[str], None], will_step: bool = True
) -> tuple[Execution, list[range]]:
    """How the step is computed, and this rank's micro-batches as slots of the global batch."""
    execution = Execution(agree_on_precision(settings, topology), _wants_compiling(settings, topology))
    budget = memory.budget(topology)
    if execution.compiled and settings.compute.compile == "auto" and not _fits(settings, topology, execution, budget):
        execution = execution._replace(compiled=False)
        if _fits(settings, topology, execution, budget):
            say("The step runs uncompiled, since only then does a micro-batch fit in memory.")
    memory.require_fit(settings, topology, execution, budget)
    execution, slots = _split(settings, topology, execution, budget)
    if not (execution.compiled and will_step):
        return execution, slots
    where = f"{topology.world_size} rank(s) on {topology.device.type}, {execution.precision}"
    say(f"{where}: compiling the step and checking it against the eager one. At first this takes a few minutes.")
    problem = compile_check.find_problem(settings, topology.device, execution, max(map(len, slots)))
    problems = topology.gather(problem and f"on rank {topology.rank} ({socket.gethostname()}), {problem}")
    if not (first := next(filter(None, problems), None)):
        return execution, slots
    if settings.compute.compile is True:
        raise FastloadError(f"The compiled step cannot be used: {first}. Pass --set compute.compile=false.")
    say(f"Warning: the step runs uncompiled, which is slower: {first}. compute.compile=false skips this attempt.")
    return _split(settings, topology, execution._replace(compiled=False), budget)


def agree_on_precision(settings: TrainSettings, topology: Topology) -> str:
    """The best that every rank has. Ranks that differed would sum gradients at different loss scales."""
    if settings.compute.precision != "auto":
        return settings.compute.precision
    if topology.device.type != "cuda":
        return "fp32"
    return "bf16" if all(topology.gather(torch.cuda.is_bf16_supported(including_emulation=False))) else "fp16"


def _wants_compiling(settings: TrainSettings, topology: Topology) -> bool:
    if settings.compute.compile != "auto":
        return settings.compute.compile
    if topology.device.type != "cuda":
        return False
    # A missing compiler has been reported by the loader, which needs it too.
    return all(topology.gather(not missing_for_triton() and torch.cuda.get_device_capability() >= _OLDEST_COMPILED_GPU))


def _fits(settings: TrainSettings, topology: Topology, execution: Execution, budget: float) -> bool:
    needs = memory.needs(settings, topology, execution)
    images = min(largest_micro_batch(settings, needs, budget), math.ceil(settings.batch_size / topology.world_size))
    return needs.images_within(budget) >= images


def largest_micro_batch(settings: TrainSettings, needs: memory.Needs, budget: float) -> int:
    if settings.compute.micro_batch == "auto":
        return max(needs.images_within(budget), 2)
    return settings.compute.micro_batch


def _split(
    settings: TrainSettings, topology: Topology, execution: Execution, budget: float
) -> tuple[Execution, list[range]]:
    """Weights are held between micro-batches if memory allows it without making more of them."""
    needs = memory.needs(settings, topology, execution)
    slots = topology.micro_batches(settings.batch_size, largest_micro_batch(settings, needs, budget))
    longest = max(topology.gather(max(map(len, slots))))
    return execution._replace(holds_weights=needs.images_within(budget - needs.holding) >= longest), slots
