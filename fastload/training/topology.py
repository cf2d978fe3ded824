"""Which ranks share a model's shards, which hold replicas, and how a global batch is split among them."""

import os
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from fastload.cluster.rank import COLLECTIVE_TIMEOUT, current_device


@dataclass(frozen=True)
class Topology:
    """The default is one process with no process group. A group is None where it would have one member."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    ranks_per_node: int = 1
    shards: int = 1
    shard_group: Any = None  # exists even with one member, for FSDP's mixed precision
    replica_group: Any = None  # the ranks that hold this rank's shard
    step_group: Any = None  # the ranks that take a step together, if not all
    control_group: Any = None  # all ranks, on the CPU, for everything that is not part of a step

    @classmethod
    def join(cls, sharding: str) -> Self:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        shards = {"hybrid": per_node, "full": world_size, "none": 1}[sharding]
        grid = torch.arange(world_size).view(-1, shards)

        def own_group(members: torch.Tensor) -> Any:
            return dist.new_subgroups_by_enumeration(members.tolist(), timeout=COLLECTIVE_TIMEOUT)[0]

        shard_group = own_group(grid)
        replica_group = own_group(grid.T) if len(grid) > 1 else None
        control_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        return cls(
            current_device(), rank, world_size, per_node, shards, shard_group, replica_group, None, control_group
        )

    @property
    def nodes(self) -> int:
        return self.world_size // self.ranks_per_node

    @property
    def node(self) -> int:
        return self.rank // self.ranks_per_node

    @property
    def leads_node(self) -> bool:
        return self.rank % self.ranks_per_node == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.control_group)
        return values

    def micro_batches(self, global_batch: int, largest: int) -> list[range]:
        """This rank's slots of the global batch. Shares may differ by one; every rank gets equally many parts."""
        most = -(-global_batch // self.world_size)
        count = min(-(-most // largest), global_batch // self.world_size)
        return [part(part(range(global_batch), self.rank, self.world_size), n, count) for n in range(count)]


def part(whole: range, number: int, parts: int) -> range:
    return whole[number * len(whole) // parts : (number + 1) * len(whole) // parts]
