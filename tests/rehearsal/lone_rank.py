"""The first of several ranks, without the others. The stand-in's NCCL sends nothing, so it needs no peers."""

import torch
import torch.distributed as dist

from fastload.training.parallel.topology import Topology

GPU = torch.device("cuda", 0)


class _LoneRank(Topology):
    def gather(self, value):
        return [value] * self.world_size


def topology(shards=1, nodes=1):
    if not dist.is_initialized():
        dist.init_process_group("nccl", rank=0, world_size=64, store=dist.HashStore())
    inside, across, everyone = (dist.new_group(list(range(size))) for size in (shards, nodes, shards * nodes))
    return _LoneRank(GPU, 0, shards * nodes, shards, shards, inside, across if nodes > 1 else None, everyone)
