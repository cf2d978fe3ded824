"""Which ranks share a model's shards, which hold replicas, and how a global batch is split among them."""

import json
import math
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from fastload.cluster import exchange
from fastload.cluster.rank import COLLECTIVE_TIMEOUT, current_device
from fastload.cluster.rendezvous import gloo_ports
from fastload.cluster.supervision import collective_check
from fastload.cluster.supervision.hangs import GLOO_ADVICE, HangWatch
from fastload.training.parallel.link import Link
from fastload.wording import counted


@dataclass(frozen=True)
class Topology:
    """The default is one process with no process group.

    Nodes may have different numbers of ranks. Every replica of the model has equally many shards, so a larger node
    holds more replicas.
    """

    device: torch.device
    rank: int = 0
    node_sizes: tuple[int, ...] = (1,)  # This has each node's number of ranks.
    shards: int = 1
    shard_group: Any = None  # This group exists even if it has only one member.
    # These ranks, one of each node, send the same piece of the same shard. It is None on a rank that sends nothing.
    replica_group: Any = None
    local_replica_group: Any = None  # These ranks of this node hold the same shard. It is None if only one does.
    node_group: Any = None  # These are all ranks of this node.
    leader_group: Any = None  # These are the first ranks of the nodes. It is None on other ranks, and on one node.
    step_group: Any = None  # These ranks take a step together. It is None if all ranks do.
    control_group: Any = None  # This group joins all ranks on the CPU, for everything that is not part of a step.
    # This lists the ranks node after node. It is empty if they are already numbered that way.
    by_node: tuple[int, ...] = ()
    link: Link | None = None  # This is the link between the nodes, once it has been measured.

    @classmethod
    def join(cls, sharding: str, watch: HangWatch) -> Self:
        """Makes the groups and proves each. All ranks must call this."""
        world_size, device = dist.get_world_size(), current_device()
        node_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        seat = Seat(socket.gethostname(), os.environ.get("LOCAL_RANK"), node_size)
        with (
            watch.doing("connecting the ranks", collective_check.deadline_s(), GLOO_ADVICE),
            gloo_ports.closed_to_strangers(),
        ):
            control_group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
            nodes = ranks_of_nodes([Seat(*each) for each in exchange.gather(seat, control_group)])
            sizes = tuple(map(len, nodes))
            shards = shards_for(sharding, sizes)
            groups = _own_groups(nodes, shards)
        for group in dict.fromkeys([*groups.values(), dist.group.WORLD]):
            if group is not None:
                collective_check.check_all_reduce(group, device, watch)
        by_node = tuple(chain(*nodes))
        return cls(device, dist.get_rank(), sizes, shards, **groups, control_group=control_group, by_node=by_node)

    @cached_property
    def world_size(self) -> int:
        return sum(self.node_sizes)

    @property
    def local_world_size(self) -> int:
        """This counts the ranks of this rank's node."""
        return self.node_sizes[self.node]

    @property
    def nodes(self) -> int:
        return len(self.node_sizes)

    @property
    def position(self) -> int:
        """This rank's number if ranks were counted node after node."""
        return self._position_of(self.rank)

    @property
    def node(self) -> int:
        return self.node_of(self.rank)

    def node_of(self, rank: int) -> int:
        return self._node_at_position[self._position_of(rank)]

    @property
    def local_rank(self) -> int:
        return self.position - sum(self.node_sizes[: self.node])

    @property
    def leads_node(self) -> bool:
        return self.local_rank == 0

    @property
    def replicas(self) -> int:
        return self.world_size // self.shards

    @property
    def local_replica(self) -> int:
        """The number of this rank's replica among those of its node."""
        return self.local_rank // self.shards

    @property
    def sending_replicas(self) -> int:
        """The first so many replicas of each node have a `replica_group`."""
        return min(self.node_sizes) // self.shards if self.nodes > 1 else 0

    @property
    def nodes_hold_whole_model(self) -> bool:
        """It is false if the sharding reaches beyond a node."""
        return self.shards <= min(self.node_sizes)

    @property
    def shard_number(self) -> int:
        """A group numbers its members in the order of their ranks."""
        return self.rank if self.shards == self.world_size else self.position % self.shards

    def describe(self) -> str:
        return f"{self.world_size} = {describe_nodes(self.node_sizes)} on {self.device.type}"

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small value, as JSON gives it back: tuples arrive as lists."""
        if self._is_alone:
            return [json.loads(json.dumps(value))]
        return exchange.gather(value, self.control_group)

    def send(self, value: Any, sender: int, receives: bool) -> Any:
        """For a value that is large, and that few of the other ranks need. All ranks must call this."""
        return None if self._is_alone else exchange.send(value, sender, receives, self.control_group)

    def barrier(self) -> None:
        self.gather(None)

    def any(self, flag: bool) -> bool:
        """Whether it is true on some rank. All ranks must call this."""
        return bool(self.start_max(flag)()[0])

    def start_max(self, *values: float) -> Callable[[], Sequence[float]]:
        """Each value's largest on any rank. Only the function that it returns waits for the other ranks."""
        if self._is_alone:
            return lambda: values
        rows = torch.tensor([values], dtype=torch.float64, device="cpu")
        if self.link and self.link.is_direct:
            copies = rows.repeat(self.control_group.size(), 1)
            rows = torch.empty_like(copies)
            sending: Any = dist.all_to_all_single(rows, copies, group=self.control_group, async_op=True)
        else:
            sending = dist.all_reduce(rows, dist.ReduceOp.MAX, group=self.control_group, async_op=True)

        def answers() -> list[float]:
            sending.wait()
            return rows.amax(0).tolist()

        return answers

    def first_problem(self, own: str | None) -> str | None:
        """The lowest rank's problem, with its place, or None if no rank has one. All ranks must call this."""
        problems = self.gather(own and f"on rank {self.rank} ({socket.gethostname()}), {own}")
        return next(filter(None, problems), None)

    def of_node(self) -> Self:
        """Gives the topology of this node as if it were alone. The sharding must not reach beyond the node.

        `gather` and its like still involve the ranks of all nodes.
        """
        return replace(
            self,
            rank=self.local_rank,
            node_sizes=(self.local_world_size,),
            replica_group=None,
            leader_group=None,
            step_group=self.node_group,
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

    @property
    def _is_alone(self) -> bool:
        return self.control_group is None or self.control_group.size() == 1

    @cached_property
    def _node_at_position(self) -> list[int]:
        return [node for node, size in enumerate(self.node_sizes) for _ in range(size)]

    def _position_of(self, rank: int) -> int:
        return self.by_node.index(rank) if self.by_node else rank


def describe_nodes(sizes: Sequence[int]) -> str:
    """For example, "2 nodes × 8" or "3 nodes of 8 + 4 + 1"."""
    if len(set(sizes)) == 1:
        return f"{counted(len(sizes), 'node')} × {sizes[0]}"
    return f"{counted(len(sizes), 'node')} of {' + '.join(map(str, sizes))}"


class Seat(NamedTuple):
    """Where a rank runs, as its launcher has told it."""

    host: str
    local_rank: str | None
    node_size: int


def shards_for(sharding: str, node_sizes: Sequence[int]) -> int:
    return {"hybrid": math.gcd(*node_sizes), "full": sum(node_sizes), "none": 1}[sharding]


def ranks_of_nodes(seats: Sequence[Seat]) -> list[list[int]]:
    """Each node's ranks. A launcher may deal ranks to the hosts in any order.

    Several nodes can share a host name. Each local rank occurs once on a node, so its second occurrence is on the
    second of those nodes of that size. Where that gives nodes of other sizes than their ranks were told, as with a
    container for each rank, the ranks are taken to be numbered node after node.
    """
    nodes: dict[tuple[str, int, int], list[int]] = defaultdict(list)
    occurrences: Counter[Seat] = Counter()
    for rank, seat in enumerate(seats):
        nodes[seat.host, seat.node_size, occurrences[seat]].append(rank)
        occurrences[seat] += 1
    if all(len(ranks) == size for (_, size, _), ranks in nodes.items()):
        return list(nodes.values())
    in_order: list[list[int]] = []
    for rank in range(len(seats)):
        if not in_order or len(in_order[-1]) == seats[in_order[-1][0]].node_size:
            in_order.append([])
        in_order[-1].append(rank)
    return in_order


def _own_groups(nodes: list[list[int]], shards: int) -> dict[str, Any]:
    """This rank's groups, by the names of Topology's fields. All ranks must call this."""

    def own_among(groups: list[list[int]]) -> Any:
        return dist.new_subgroups_by_enumeration(groups, timeout=COLLECTIVE_TIMEOUT)[0] if groups else None

    ranks = list(chain(*nodes))
    replicas = [ranks[start : start + shards] for start in range(0, len(ranks), shards)]
    inside = [node[shard::shards] for node in nodes if len(node) > shards for shard in range(shards)]
    # A node's first ranks send, as many as the smallest node has.
    across = [list(each) for each in zip(*nodes, strict=False)] if len(nodes) > 1 and len(replicas) > 1 else []
    shard_group, local_replica_group = own_among(replicas), own_among(inside)
    # A group is reused where it can be, since each costs time to connect and, on a GPU, memory.
    node_group = shard_group if nodes == replicas else local_replica_group if nodes == inside else own_among(nodes)
    leaders = [[node[0] for node in nodes]] if len(nodes) > 1 else []
    return {
        "shard_group": shard_group,
        "replica_group": own_among(across),
        "local_replica_group": local_replica_group,
        "node_group": node_group,
        "leader_group": dist.group.WORLD if leaders == [ranks] else own_among(leaders),
    }


def part(whole: range, number: int, parts: int) -> range:
    return whole[number * len(whole) // parts : (number + 1) * len(whole) // parts]
