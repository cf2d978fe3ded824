"""Which ranks share a model's shards, which hold replicas, and how a global batch is split among them."""

import json
import math
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist

from fastload.cluster import exchange
from fastload.cluster.rank import COLLECTIVE_TIMEOUT, current_device
from fastload.cluster.rendezvous import gloo_ports
from fastload.cluster.supervision import collective_check
from fastload.cluster.supervision.hangs import GLOO_ADVICE, HangWatch
from fastload.wording import counted


@dataclass(frozen=True)
class Topology:
    """The default is one process with no process group.

    All nodes have equally many ranks. No code outside this file may rely on that: it asks for what it needs.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # This counts the ranks of this rank's node.
    shards: int = 1
    shard_group: Any = None  # This group exists even if it has only one member.
    replica_group: Any = None  # These ranks hold the same shard as this rank.
    step_group: Any = None  # These ranks take a step together. It is None if all ranks do.
    control_group: Any = None  # This group joins all ranks on the CPU, for everything that is not part of a step.
    # This lists the ranks node after node. It is empty if they are already numbered that way.
    by_node: tuple[int, ...] = ()

    @classmethod
    def join(cls, sharding: str, watch: HangWatch) -> Self:
        """Makes the groups and proves each. All ranks must call this."""
        rank, world_size, device = dist.get_rank(), dist.get_world_size(), current_device()
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        shards = {"hybrid": per_node, "full": world_size, "none": 1}[sharding]

        def own_group(members: torch.Tensor) -> Any:
            return dist.new_subgroups_by_enumeration(members.tolist(), timeout=COLLECTIVE_TIMEOUT)[0]

        with (
            watch.doing("connecting the ranks", collective_check.deadline_s(), GLOO_ADVICE),
            gloo_ports.closed_to_strangers(),
        ):
            control_group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            seats = exchange.gather((socket.gethostname(), os.environ.get("LOCAL_RANK")), control_group)
            by_node = ranks_by_node(seats, per_node)
            grid = torch.tensor(by_node).view(-1, shards)
            shard_group = own_group(grid)
            replica_group = own_group(grid.T) if len(grid) > 1 else None
        for group in (shard_group, replica_group, dist.group.WORLD):
            if group is not None:
                collective_check.check_all_reduce(group, device, watch)
        return cls(device, rank, world_size, per_node, shards, shard_group, replica_group, None, control_group, by_node)

    @property
    def nodes(self) -> int:
        return self.world_size // self.local_world_size

    @property
    def position(self) -> int:
        """This rank's number if ranks were counted node after node."""
        return self._position_of(self.rank)

    @property
    def node(self) -> int:
        return self.node_of(self.rank)

    def node_of(self, rank: int) -> int:
        return self._position_of(rank) // self.local_world_size

    @property
    def local_rank(self) -> int:
        return self.position % self.local_world_size

    @property
    def leads_node(self) -> bool:
        return self.local_rank == 0

    @property
    def replicas(self) -> int:
        return self.world_size // self.shards

    @property
    def nodes_hold_whole_model(self) -> bool:
        """It is false if the sharding reaches beyond a node."""
        return self.shards <= self.local_world_size

    @property
    def shard_number(self) -> int:
        """A group numbers its members in the order of their ranks."""
        return self.rank if self.shards == self.world_size else self.position % self.shards

    def describe(self) -> str:
        return f"{self.world_size} = {counted(self.nodes, 'node')} × {self.local_world_size} on {self.device.type}"

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small value, as JSON gives it back: tuples arrive as lists."""
        if self.world_size == 1:
            return [json.loads(json.dumps(value))]
        return exchange.gather(value, self.control_group)

    def barrier(self) -> None:
        self.gather(None)

    def any(self, flag: bool) -> bool:
        """Whether it is true on some rank. All ranks must call this."""
        return self.start_any(flag)()[0]

    def start_any(self, *flags: bool) -> Callable[[], Sequence[bool]]:
        """Like `any` for each flag, but only the function that it returns waits for the other ranks."""
        if self.world_size == 1:
            return lambda: flags
        counts = torch.tensor(flags, dtype=torch.float32, device="cpu")
        counting: Any = dist.all_reduce(counts, group=self.control_group, async_op=True)

        def answers() -> list[bool]:
            counting.wait()
            return counts.bool().tolist()

        return answers

    def first_problem(self, own: str | None) -> str | None:
        """The lowest rank's problem, with its place, or None if no rank has one. All ranks must call this."""
        problems = self.gather(own and f"on rank {self.rank} ({socket.gethostname()}), {own}")
        return next(filter(None, problems), None)

    def of_node(self) -> Self:
        """Gives the topology of this node as if it were alone. The sharding must not reach beyond the node."""
        rank, group = self.position % self.shards, self.shard_group
        return replace(
            self,
            rank=rank,
            world_size=self.shards,
            local_world_size=self.shards,
            replica_group=None,
            step_group=group,
            by_node=(),
        )

    def slots_of(self, rank_batches: Sequence[int], count: int) -> list[range]:
        """This rank's `count` micro-batches, given how many samples each rank takes. A node's slots lie together."""
        start = sum(size for rank, size in enumerate(rank_batches) if self._position_of(rank) < self.position)
        return [part(range(start, start + rank_batches[self.rank]), n, count) for n in range(count)]

    def node_share(self, rank_batches: Sequence[int] = ()) -> float:
        """The share of a global batch that this node takes. By default, all ranks take equally many samples."""
        sizes = rank_batches or [1] * self.world_size
        return sum(size for rank, size in enumerate(sizes) if self.node_of(rank) == self.node) / sum(sizes)

    def micro_batches(self, global_batch: int, largest: int) -> list[range]:
        """This rank's slots of the global batch. Ranks may differ by one sample, but have equally many parts."""
        most = math.ceil(global_batch / self.world_size)
        count = min(math.ceil(most / largest), global_batch // self.world_size)
        return [part(part(range(global_batch), self.position, self.world_size), n, count) for n in range(count)]

    def _position_of(self, rank: int) -> int:
        return self.by_node.index(rank) if self.by_node else rank


def ranks_by_node(seats: Sequence[tuple[str, str | None]], per_node: int) -> tuple[int, ...]:
    """Lists the ranks node after node, given each one's host and local rank.

    A launcher may deal ranks to the hosts in any order.

    Several nodes can share a host name. Each local rank occurs once on a node, so its second occurrence is on the
    second of those nodes. Where that gives no nodes of equal size, the ranks stay in their own order.
    """
    nodes: dict[tuple[str, int], list[int]] = defaultdict(list)
    occurrences: Counter[tuple[str, str | None]] = Counter()
    for rank, (host, local_rank) in enumerate(seats):
        nodes[host, occurrences[host, local_rank]].append(rank)
        occurrences[host, local_rank] += 1
    if any(len(ranks) != per_node for ranks in nodes.values()):
        return tuple(range(len(seats)))
    return tuple(rank for ranks in nodes.values() for rank in ranks)


def part(whole: range, number: int, parts: int) -> range:
    return whole[number * len(whole) // parts : (number + 1) * len(whole) // parts]
