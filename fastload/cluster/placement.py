"""Where a job's ranks go: from the arguments, this machine's GPUs, and any launcher that started this process."""

from typing import NamedTuple

import torch.distributed as dist

from fastload.cluster import environments
from fastload.errors import UsageError, require_integer
from fastload.wording import counted, option


class Placement(NamedTuple):
    nodes: int
    node_rank: int | None
    ranks_per_node: int
    addr: str | None  # The nodes meet here. It is None if there is nobody to meet.
    task: environments.Task | None  # It is set if this process is itself a rank, started by another launcher.


def place(nodes: int, addr: str | None, node_rank: int | None, procs_per_node: int | None, gpus: int) -> Placement:
    nodes = require_integer(option("nodes"), nodes, 1, 512)
    if node_rank is not None:
        node_rank = require_integer(option("node_rank"), node_rank, 0, nodes - 1)
    ranks = max(gpus, 1) if procs_per_node is None else procs_per_node
    ranks = require_integer(option("procs_per_node"), ranks, 1, 256)
    if task := _external_task(nodes):
        placement = _under_launcher(task, addr, ranks)
    elif nodes > 1 and addr is None:
        raise UsageError(
            f"{option('nodes', nodes)} needs {option('addr', 'HOST')}: the address of one of the nodes, the same on "
            "all."
        )
    else:
        placement = Placement(nodes, node_rank, ranks, addr if nodes > 1 else None, None)
    _require_a_gpu_each(placement, gpus)
    return placement


def _external_task(nodes: int) -> environments.Task | None:
    task = None if dist.is_initialized() else environments.find_task()
    if task is None:
        return None
    # A lone task is only a shell inside a scheduler's job, not a rank.
    if task.size == 1 and (task.launcher != "torchrun" or nodes > 1):
        return None
    if nodes not in (1, task.nodes):
        raise UsageError(f"{option('nodes')} is {nodes}, but {task.launcher} started {task.nodes}. Leave it out.")
    return task


def _under_launcher(task: environments.Task, addr: str | None, ranks: int) -> Placement:
    """With one task on each node and several ranks to run there, that task becomes the node's launcher."""
    is_rank = task.local_size > 1 or ranks == 1
    has_own_store = is_rank and task.launcher == "torchrun"
    rendezvous_address = task.rendezvous_address(addr) if task.size > 1 and not has_own_store else None
    if is_rank:
        return Placement(task.nodes, task.rank, task.local_size, rendezvous_address, task)
    return Placement(task.nodes, task.rank, ranks, rendezvous_address, None)


def _require_a_gpu_each(placement: Placement, gpus: int) -> None:
    may_see_only_its_own = placement.task is not None and placement.task.launcher != "torchrun"
    if 0 < gpus < placement.ranks_per_node and not may_see_only_its_own:
        raise UsageError(
            f"This node has {counted(placement.ranks_per_node, 'rank')}, but {counted(gpus, 'GPU')}, and ranks cannot "
            'share one. Start fewer, or run on the CPU with CUDA_VISIBLE_DEVICES="".'
        )
