"""What a rank does before its first step that does not depend on the other nodes, done before the nodes meet."""

import sys
from functools import partial

import torch

from fastload import jit
from fastload.cluster.rank import Warming
from fastload.loader.native import loading
from fastload.loader.native.jpeg import decoding
from fastload.loader.order.shuffle import shuffle
from fastload.runs.preview import contact_sheet
from fastload.training.advanced_method import AdvancedMethod, RunContext, bind
from fastload.training.data.training_data import TrainingData
from fastload.training.request import RunRequest


def warming_for(request: RunRequest, ranks: int, world_size: int, use_gpus: bool) -> Warming:
    """This node has that many `ranks`, out of `world_size` when all nodes are there."""
    # Ranks need what their launcher has imported, but a user's modules may open files or start CUDA as they load.
    modules = [
        *(name for name in sys.modules if name.startswith("fastload.") or name == "timm"),
        "fastload.training.loop",
    ]
    compiles = use_gpus if request.settings.compute.compile == "auto" else request.settings.compute.compile
    compile_step = partial(_compile_step, request, (world_size - ranks, ranks), use_gpus) if compiles else None
    return Warming(modules, _start_compilers, partial(_fill_numbas_cache, request), compile_step)


def _start_compilers() -> None:
    """Each of them takes a second the first time that it is used."""
    torch.compiler.disable(lambda: None)  # This imports Dynamo, which FSDP and counting a step's arithmetic need too.
    loading.load([shuffle])


def _fill_numbas_cache(request: RunRequest, _local_rank: int) -> None:
    """A machine that replaces another has compiled nothing yet."""
    jit.load_entry_points()
    if request.data.has_betons:
        method, data = _open(request)
        assert data.images is not None
        contact_sheet(data.images, method.recipe(), 1)
        loading.load([decoding.decode] if data.images.image.facts.has_jpegs else [])


def _compile_step(request: RunRequest, node_sizes: tuple[int, int], use_gpus: bool, local_rank: int) -> None:
    """Fills torch's caches, for the micro-batches of the whole job. The other nodes count as one, before this one.

    The check of the compiled step does that, and needs no other rank. The job will run it again for its verdict.
    """
    # Only ranks import the planner, which takes seconds.
    from fastload.training.checks import compiled
    from fastload.training.parallel.topology import Topology, shards_for
    from fastload.training.planning import execution
    from fastload.training.planning.costs import Costs

    device = torch.device("cuda", local_rank) if use_gpus else torch.device("cpu")
    topology = Topology(
        device, node_sizes[0] + local_rank, node_sizes, shards_for(request.settings.sharding, node_sizes)
    )
    costs = Costs(*_open(request), device)
    chosen, phases = execution.choose(costs, topology, lambda _: None, first_step=None)
    if chosen.compiled:  # A node does not know yet how far the job is, so it takes the likeliest phase.
        compiled.find_problem(costs, topology, chosen, max(phases, key=lambda phase: len(phase.steps)))


def _open(request: RunRequest) -> tuple[AdvancedMethod, TrainingData]:
    data = request.data.open(request.method)[0].with_settings(request.settings)
    run = RunContext(
        request.settings,
        request.settings.total_steps(len(data)),
        data.classes,
        data.pixels,
        label_counts=data.label_counts,
    )
    return bind(request.method, run), data
