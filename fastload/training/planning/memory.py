"""An estimate of a step's memory, which sizes micro-batches and refuses a model that cannot fit."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fastload.cluster.unsuited_nodes import UnsuitedNodesError
from fastload.hardware.budget import usable_memory
from fastload.loader.augment.recipes import Recipe
from fastload.training.config.settings import Execution, RunSettings
from fastload.training.parallel.topology import Topology, describe_nodes
from fastload.training.planning.costs import Costs
from fastload.wording import counted, format_bytes, option

_OUTSIDE_TORCH = 3 << 30  # CUDA's context, NCCL's buffers and decoding take this much.
_USABLE_SHARE = 0.85  # The allocator loses the rest between its blocks.
_FEWEST_SAMPLES = 2  # BatchNorm, and losses that compare samples, need a second one.


class Needs(NamedTuple):
    """The bytes that a step needs on one rank."""

    fixed: float
    per_sample: float
    holding: float  # This much more is needed if weights stay gathered, and gradients unreduced, between micro-batches.

    def samples_within(self, budget: float) -> int:
        return int((budget - self.fixed) // self.per_sample)


def budget(topology: Topology) -> float:
    """The bytes that a step may plan with, on the rank that has the fewest. All ranks must call this."""
    return min(topology.gather(own_budget(topology)))


def own_budget(topology: Topology) -> float:
    if topology.device.type == "cuda":
        memory = torch.cuda.get_device_properties(topology.device).total_memory - _OUTSIDE_TORCH
    else:
        memory = usable_memory() // 2 // topology.local_world_size
    return _USABLE_SHARE * memory


def needs(costs: Costs, recipe: Recipe, topology: Topology, execution: Execution, shards: int | None = None) -> Needs:
    """Estimates a step's memory, for the topology's own number of shards unless `shards` is given."""
    method, sizes, cost = costs.method, costs.sizes, costs.of(recipe, execution)
    shards, itemsize = shards or topology.shards, execution.dtype.itemsize
    parameters, copies = sizes.moving + sizes.fixed, 2 if method.keeps_average else 1
    # Each copy of the model has master weights in fp32, and may have others to compute with.
    weight_bytes = copies * (4 + (itemsize if shards > 1 or itemsize < 4 else 0))
    # The gradient and the optimiser's state are in fp32. One bucket of gradients exists twice, until it is collected.
    rule = method.settings.optim.update_rule()
    learning_bytes = 4 * (1 + len(rule.state_names)) + itemsize / 4
    if topology.world_size > shards:
        learning_bytes += _bytes_for_the_link(method.settings)
    fixed = (parameters * weight_bytes + sizes.moving * learning_bytes) / shards + sizes.frozen * itemsize
    fixed += rule.working_bytes(sizes.moving / shards, sizes.largest_unit, topology, execution.dtype)
    if shards > 1:  # The model stays gathered, and the largest unit passes through buffers on its way in and out.
        fixed += parameters * itemsize + 12 * sizes.largest_unit
    holding = 4 * sizes.moving + parameters * itemsize if shards > 1 else 0
    return Needs(fixed + cost.fixed_bytes, cost.bytes_per_sample, holding)


def _bytes_for_the_link(settings: RunSettings) -> int:
    """Counts the bytes that merging and rounding hold for each weight that learns."""
    on_the_wire = 4 if settings.compute.wire.startswith("int") else 2  # The 4 are what rounding has left unsent.
    anchor_and_change = 8 if settings.sync_every > 1 else 0
    return on_the_wire + anchor_and_change + (4 if settings.sync_overlap else 0)


def require_fit(costs: Costs, recipe: Recipe, topology: Topology, execution: Execution, budget: float) -> None:
    """Raises if the step cannot run even on the fewest samples. The same estimate checks each piece of advice."""
    settings, own = costs.method.settings, needs(costs, recipe, topology, execution)
    # The budget is cautious, so a model is refused only where it exceeds the memory itself.
    limit = (
        budget / _USABLE_SHARE + _OUTSIDE_TORCH / 2 if topology.device.type == "cuda" else budget / _USABLE_SHARE * 2
    )
    if own.samples_within(limit) >= _FEWEST_SAMPLES:
        return

    def fits(shards: int, variant: Costs = costs, its_recipe: Recipe = recipe) -> bool:
        return needs(variant, its_recipe, topology, execution, shards).samples_within(budget) >= _FEWEST_SAMPLES

    remedies, kind = [], "GPU" if topology.device.type == "cuda" else "rank"
    if fits(topology.shards, costs.of_variant(settings.changed({"compute.activation_checkpointing": True}))):
        remedies.append(f"pass {option('set', {'compute.activation_checkpointing': True})}")
    sizes = topology.node_sizes
    hybrid_fits = fits(math.gcd(*sizes))
    if not hybrid_fits and (evened := _evened_out(sizes, fits)):
        remedies.append(
            f"use {describe_nodes([size for size in evened if size])}, with {option('procs_per_node')}"
            + " and without the smaller nodes" * (0 in evened)
        )
    if hybrid_fits:
        remedies.append(f"pass {option('sharding', 'hybrid')}")
    elif fits(topology.world_size):
        remedies.append(
            f"pass {option('sharding', 'full')}"
            + (f" without {option('sync_every')}" if settings.sync_every > 1 else "")
        )
    elif enough := next((count for count in (2, 3, 4, 6, 8, 16, 32, 64) if fits(count)), None):
        remedies.append(f"use {enough} such {kind}s, in one node or in several with {option('sharding', 'full')}")
    for advice, smaller in costs.method.smaller_models():
        variant = costs.of_variant(smaller)
        if fits(topology.shards, variant, variant.method.recipe()):
            remedies.append(f"train a smaller model, such as {advice}")
            break
    sharing = f"With {counted(topology.shards, kind)} sharing it"
    if len(set(sizes)) > 1 and settings.sharding == "hybrid":
        sharing += f", the most that divides {describe_nodes(sizes)}"
    raise UnsuitedNodesError(
        f"The model does not fit. {sharing}, each needs "
        f"{format_bytes(own.fixed)} for weights, gradients, optimiser state and buffers, and "
        f"{format_bytes(_FEWEST_SAMPLES * own.per_sample)} for the smallest micro-batch, but the smallest has "
        f"{format_bytes(limit)}. To make it fit, {'; or '.join(remedies or ['use more memory'])}.",
        nodes=_nodes_to_do_without(sizes, fits) if settings.sharding == "hybrid" else (),
    )


def _evened_out(sizes: Sequence[int], fits: Callable[[int], bool]) -> list[int] | None:
    """The most ranks for each node, up to its `sizes`, with which a model `fits` under hybrid sharding."""
    choices = ([size - size % shards for size in sizes] for shards in range(2, max(sizes) + 1) if fits(shards))
    return max(choices, key=sum, default=None)


def _nodes_to_do_without(sizes: Sequence[int], fits: Callable[[int], bool]) -> list[int]:
    """The nodes with the fewest ranks without which a model `fits` under hybrid sharding. Node 0 is never one."""
    counts = (shards for shards in range(2, sizes[0] + 1) if sizes[0] % shards == 0 and fits(shards))
    choices = ([node for node, size in enumerate(sizes) if size % shards] for shards in counts)
    return min(choices, key=lambda nodes: sum(sizes[node] for node in nodes), default=[])
