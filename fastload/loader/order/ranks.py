"""Who this process is among the ranks, and which part of each global batch it takes."""

import os
from typing import Any

import torch
import torch.distributed as dist

from fastload.errors import UsageError, require_integer
from fastload.hardware import budget
from fastload.wording import counted


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if in_process_group():
        if world_size is None:
            world_size = dist.get_world_size()
        if rank is None and world_size != 1:
            rank = dist.get_rank()
    elif rank is None and world_size is None and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        # This is torchrun before init_process_group. Ignoring its variables would give every rank the same batches.
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world_size = require_integer("world_size", 1 if world_size is None else world_size, 1)
    if rank is None and world_size > 1:
        raise UsageError(f"world_size is {world_size}, but the rank is unknown. Pass rank= too.")
    return require_integer("rank", rank or 0, 0, world_size - 1), world_size


class Ranks:
    """It follows the process group once there is one. Under Lightning, or by pickling, a loader comes before that."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given = rank, world_size
        self._last_known = resolve_rank(rank, world_size)

    @property
    def rank(self) -> int:
        return self._resolved()[0]

    @property
    def world_size(self) -> int:
        return self._resolved()[1]

    def _resolved(self) -> tuple[int, int]:
        if in_process_group():
            self._last_known = resolve_rank(*self._given)
        return self._last_known

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy may be in another process, with another rank."""
        return Ranks, self._given


def cores_for_this_rank() -> float:
    ranks = budget.ranks_on_this_node()
    if ranks is None:  # The ranks were started by hand or by torch.multiprocessing.spawn.
        world_size = dist.get_world_size() if in_process_group() else 1
        ranks = min(world_size, torch.cuda.device_count() or world_size) if world_size > 1 else 1
    return budget.rank_cores(ranks)


def step_starts(count: int, batch_size: int, world_size: int, drop_last: bool) -> range:
    """The position at which each global batch of an epoch begins."""
    global_batch = batch_size * world_size
    if drop_last:
        require_one_batch(count, batch_size, world_size)
    return range(0, count - count % global_batch if drop_last else count, global_batch)


def require_one_batch(count: int, batch_size: int, world_size: int) -> None:
    if count < batch_size * world_size:
        raise UsageError(
            f"The data has {counted(count, 'sample')}, fewer than one global batch of {batch_size} × "
            f"{counted(world_size, 'rank')}. Lower batch_size, or pass drop_last=False."
        )


def require_one_sample(count: int, world_size: int) -> None:
    if 0 < count < world_size:
        raise UsageError(
            f"The data has {counted(count, 'sample')} for {counted(world_size, 'rank')}, so some ranks would get "
            "none. Pass world_size=1 to give every rank all of them, or use fewer ranks."
        )
