"""What `compute.*` comes to where it says "auto". All ranks agree on each choice, so all must call these."""

import math
import socket
from collections.abc import Callable, Sequence

import torch

from fastload.errors import FastloadError, UsageError
from fastload.hardware.compilers import missing_for_triton
from fastload.loader.recipes import Recipe
from fastload.training import balancing, compile_check, memory
from fastload.training.costs import Costs
from fastload.training.feed import Phase, phase_of
from fastload.training.learner import Learner
from fastload.training.method import Method
from fastload.training.settings import Execution, RunSettings
from fastload.training.topology import Topology

_OLDEST_COMPILED_GPU = (7, 0)  # Triton has no code for older ones.
_ENOUGH_TO_TIME = 8  # A step on fewer samples says little about a rank's speed.


def choose(
    costs: Costs,
    topology: Topology,
    say: Callable[[str], None],
    first_step: int | None = 0,
    speeds: Sequence[float] = (),
) -> tuple[Execution, list[Phase]]:
    """How the step is computed, and the run's phases. `first_step` is None if no step will be taken.

    With each rank's speed, batches are shared by speed and memory. Without, they are shared evenly.
    """
    settings, budget = costs.method.settings, memory.budget(topology)
    execution = Execution(agree_on_precision(settings, topology), _wants_compiling(costs, topology))
    if execution.compiled and settings.compute.compile == "auto" and not _fits(costs, topology, execution, budget):
        execution = execution._replace(compiled=False)
        if _fits(costs, topology, execution, budget):
            say("The step runs uncompiled, since only then does a micro-batch fit in memory.")
    for recipe in _steps_and_recipes(costs.method).values():
        memory.require_fit(costs, recipe, topology, execution, budget)
    if costs.called_from_outside and topology.shards > 1:
        raise UsageError(
            f"The loss calls the layer {costs.called_from_outside[0]} directly, but sharded weights exist only inside "
            "a call of self.model itself. Move that work into its forward, or pass --sharding none."
        )
    execution, phases = _split(costs, topology, execution, speeds)
    if not execution.compiled or first_step is None:
        return execution, phases
    where = f"{topology.world_size} rank(s) on {topology.device.type}, {execution.precision}"
    say(f"{where}: compiling the step and checking it against the eager one. At first this takes a few minutes.")
    problem = compile_check.find_problem(costs, topology.device, execution, phase_of(phases, first_step))
    problems = topology.gather(problem and f"on rank {topology.rank} ({socket.gethostname()}), {problem}")
    if not (first := next(filter(None, problems), None)):
        return execution, phases
    if settings.compute.compile is True:
        raise FastloadError(f"The compiled step cannot be used: {first}. Pass --set compute.compile=false.")
    say(f"Warning: the step runs uncompiled, which is slower: {first}. compute.compile=false skips this attempt.")
    return _split(costs, topology, execution._replace(compiled=False), speeds)


def measure_speeds(costs: Costs, topology: Topology) -> list[float]:
    """Times each rank's eager step, which spares compiling it for sizes that the run will not use.

    A rank is timed alone if every rank can hold the whole model, and otherwise together with its node.
    """
    settings, recipes = costs.method.settings, _steps_and_recipes(costs.method)
    recipe, execution = recipes[max(recipes, key=len)], Execution(agree_on_precision(settings, topology))
    memory.require_fit(costs, recipe, topology, execution, memory.budget(topology))
    alone, budget = Topology(topology.device), memory.own_budget(topology)
    largest = topology.gather(largest_micro_batch(settings, memory.needs(costs, recipe, topology, execution), budget))
    room = topology.gather(memory.needs(costs, recipe, alone, execution).samples_within(budget))
    if min(room) >= _ENOUGH_TO_TIME:
        learner, largest = Learner(costs.method, alone, execution), list(map(min, largest, room))
    elif topology.shards <= topology.ranks_per_node:
        learner = Learner(costs.method, topology.of_node(), execution)
    else:
        raise UsageError("--balance times each node on its own, so it needs a model that fits one. Leave it out.")
    learner.initialise()
    return balancing.measure_speeds(learner, costs.samples, recipe, largest, topology)


def agree_on_precision(settings: RunSettings, topology: Topology) -> str:
    """The best that every rank has. Ranks that differed would sum gradients at different loss scales."""
    if settings.compute.precision != "auto":
        return settings.compute.precision
    if topology.device.type != "cuda":
        return "fp32"
    return "bf16" if all(topology.gather(torch.cuda.is_bf16_supported(including_emulation=False))) else "fp16"


def largest_micro_batch(settings: RunSettings, needs: memory.Needs, budget: float) -> int:
    if settings.compute.micro_batch == "auto":
        return max(needs.samples_within(budget), 2)
    return settings.compute.micro_batch


def _wants_compiling(costs: Costs, topology: Topology) -> bool:
    wanted = costs.method.settings.compute.compile
    if wanted is True and not costs.can_compile:
        raise UsageError(f"{costs.method.describe()} names no regions to compile. Leave compute.compile on auto.")
    if wanted != "auto":
        return wanted
    return costs.can_compile and _compiles_by_default(topology)


def _compiles_by_default(topology: Topology) -> bool:
    if topology.device.type != "cuda":
        return False
    # A missing compiler has been reported by the loader, which needs it too.
    return all(topology.gather(not missing_for_triton() and torch.cuda.get_device_capability() >= _OLDEST_COMPILED_GPU))


def _steps_and_recipes(method: Method) -> dict[range, Recipe]:
    name = type(method).__name__
    if not isinstance(method.recipe(), Recipe):
        raise FastloadError(
            f"{name}.recipe must return one of fastload's recipes, such as Supervised. A transform of your own "
            "can be an operation of a View."
        )
    if not isinstance(given := method.recipes(), dict) or 0 not in given:
        raise FastloadError(f"{name}.recipes replaces Method.recipes, so it must give recipes by step, from step 0.")
    recipes = {step: recipe for step, recipe in sorted(given.items()) if step < method.total_steps}
    ends = [*list(recipes)[1:], method.total_steps]
    return {range(start, end): recipes[start] for start, end in zip(recipes, ends, strict=True)}


def _fits(costs: Costs, topology: Topology, execution: Execution, budget: float) -> bool:
    settings = costs.method.settings
    own_share = math.ceil(settings.batch_size / topology.world_size)
    each = (memory.needs(costs, recipe, topology, execution) for recipe in _steps_and_recipes(costs.method).values())
    return all(
        needs.samples_within(budget) >= min(largest_micro_batch(settings, needs, budget), own_share) for needs in each
    )


def _split(
    costs: Costs, topology: Topology, execution: Execution, speeds: Sequence[float]
) -> tuple[Execution, list[Phase]]:
    """Weights are held between micro-batches if memory allows it without making more of them."""
    settings, phases, can_hold = costs.method.settings, [], True
    budget = memory.own_budget(topology)
    for steps, recipe in _steps_and_recipes(costs.method).items():
        needs = memory.needs(costs, recipe, topology, execution)
        largest = topology.gather(largest_micro_batch(settings, needs, budget))
        if speeds:
            slots = topology.slots_of(*balancing.deal(settings.batch_size, speeds, largest))
        else:
            slots = topology.micro_batches(settings.batch_size, min(largest))
        shares = tuple(topology.gather(sum(map(len, slots))))
        has_room = needs.samples_within(budget - needs.holding) >= max(map(len, slots))
        can_hold = all(topology.gather(can_hold and has_room))
        phases.append(Phase(steps, recipe, slots, costs.of(recipe, execution), shares))
    return execution._replace(holds_weights=can_hold), phases
