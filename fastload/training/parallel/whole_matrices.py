"""Applying a costly function to whole matrices, where the ranks hold only rows of them, or hold the same ones."""

import heapq
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:  # They take a second to import, and a launcher needs only what an optimiser declares.
    from fastload.training.parallel.flat_params import FlatParams
    from fastload.training.parallel.topology import Topology

_VALUES_IN_A_BATCH = 1 << 25  # This many keep a GPU busy, and more would only take memory.

Shape = tuple[int, int]
Lengths = Sequence[Sequence[int]]  # These are the lengths of a vector's pieces, which lie in it row after row.


class WholeMatrices:
    """Each matrix goes to one rank of the node, or of the shard group where that reaches beyond the node.

    A step has at most three collectives for that. An all-to-all brings each rank the rows of its matrices from the
    other shards, a second one returns the results, and an all-gather joins those of the node's replicas.
    """

    def __init__(
        self, params: "FlatParams", names: Sequence[str], ranks: "Topology", function: Callable[[Tensor], None]
    ) -> None:
        """`ranks` take each step together. `function` changes a batch of (count, rows, columns) in place.

        A parameter with more than two dimensions counts as a matrix of (outputs, all the rest).
        """
        self._ranks, self._function, self._size = ranks, function, params.layout.size
        self.count = len(names)
        self.sent_dtype: torch.dtype | None = None  # If it is set, one node sends its results to the others.
        shapes = {name: (params.whole_shapes[name][0], params.whole_shapes[name][1:].numel()) for name in names}
        shards, replicas = ranks.shards, ranks.local_replica_group.size() if ranks.local_replica_group else 1
        dealt = _deal(shapes, shards * replicas)
        by_replica = [dealt[start : start + shards] for start in range(0, len(dealt), shards)]
        own = by_replica[ranks.local_replica][ranks.shard_number]

        def length(name: str, shard: int = ranks.shard_number) -> int:
            rows = params.own_rows(name, shard)
            return (shapes[name][0] if rows is None else rows.stop - rows.start) * shapes[name][1]

        # These are this rank's rows in the flat vector, as (start, length), by the replica that works on them.
        self._spans = [[(params.layout.spans[n].start, length(n)) for n in chain(*each)] for each in by_replica]
        self._sent = [sum(map(length, of_shard)) for of_shard in by_replica[ranks.local_replica]]
        self._received = [[length(name, shard) for name in own] for shard in range(shards)]
        self._batches = _batches([shapes[name] for name in own])

    def compare_nodes(self, dtype: torch.dtype, wire: str) -> None:
        """Finds out whether each node can work for itself. All ranks must call this.

        Other processors, libraries or numbers of threads sum a product in another order, and replicas that took their
        own results would drift apart. So all transform the same values here. Unless they get the same bits, one node
        sends its results to the others in every step.
        """
        ranks = self._ranks
        if not ranks.sending_replicas:
            return
        # Unlike random real numbers, whole ones are the same on every CPU.
        values = torch.randint(-128, 128, (self._size,), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
        values = values.to(ranks.device).to(dtype)
        self.transform(values)
        checksum = zlib.crc32(values.cpu().view(torch.uint8).numpy().data)
        # In 16 bits, the results for small matrices could be equal by chance.
        gpu = torch.cuda.get_device_name() if values.is_cuda else None
        results = {tuple(result) for result in ranks.gather((ranks.shard_number, checksum, gpu))}
        if len(results) > ranks.shards:
            self.sent_dtype = dtype if wire == "fp32" else torch.bfloat16

    def transform(self, flat: Tensor) -> None:
        """Works in place on a vector that is laid out like the weights. All of `ranks` must call this."""
        ranks = self._ranks
        pieces = [[flat.narrow(0, *span) for span in spans] for spans in self._spans]
        values = self._transformed(_joined(pieces[ranks.local_replica], flat))
        if ranks.local_replica_group:
            lengths = [sum(length for _, length in spans) for spans in self._spans]
            padded = flat.new_empty(len(lengths), max(lengths))
            padded[ranks.local_replica, : len(values)] = values
            dist.all_gather(list(padded), padded[ranks.local_replica], group=ranks.local_replica_group)
            values = torch.cat([row[:length] for row, length in zip(padded, lengths, strict=True)])
        _copy_into(list(chain(*pieces)), values)
        if self.sent_dtype:
            self._take_from_first_node(flat, self.sent_dtype)

    def _take_from_first_node(self, flat: Tensor, dtype: torch.dtype) -> None:
        # Nodes of other sizes deal the matrices otherwise, so these go in the vector's own order.
        ranks, pieces = self._ranks, [flat.narrow(0, *span) for span in sorted(chain(*self._spans))]
        values = torch.cat(pieces).to(dtype)
        if ranks.local_replica == 0:
            dist.broadcast(values, group=ranks.replica_group, group_src=0)
        if ranks.local_replica_group:
            dist.broadcast(values, group=ranks.local_replica_group, group_src=0)
        _copy_into(pieces, values.to(flat.dtype))

    def _transformed(self, values: Tensor) -> Tensor:
        """`values` are this rank's rows of its replica's matrices, in the order of the shards that work on them."""
        is_sharded, received = self._ranks.shards > 1, [sum(of_shard) for of_shard in self._received]
        if is_sharded:
            values = self._all_to_all(values, self._sent, received)
            values = _transposed(values, self._received)
        batches = values.split([shape.numel() for shape in self._batches]) if self._batches else ()
        for batch, shape in zip(batches, self._batches, strict=True):
            self._function(batch.view(shape))
        if is_sharded:
            values = _transposed(values, list(zip(*self._received, strict=True)))
            values = self._all_to_all(values, received, self._sent)
        return values

    def _all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values, received, sent, group=self._ranks.shard_group)
        return result


def working_values(own: float, largest: int, topology: "Topology") -> float:
    """The values that a rank holds meanwhile, if it has `own` weights and no matrix is larger than `largest`.

    These are the matrices on their way, and about three intermediate results of the function for one batch.
    """
    copies = 3 if topology.world_size > 1 else 1
    return copies * own + 3 * max(min(own, _VALUES_IN_A_BATCH), largest)


def _deal(shapes: Mapping[str, Shape], workers: int) -> list[list[str]]:
    """Each matrix goes to the worker that has the least to do, the costliest first. Equal shapes end up together."""
    costs = {name: min(shape) ** 2 * max(shape) for name, shape in shapes.items()}
    dealt: list[list[str]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for name in sorted(shapes, key=lambda name: (costs[name], shapes[name]), reverse=True):
        load, worker = loads[0]
        dealt[worker].append(name)
        heapq.heapreplace(loads, (load + costs[name], worker))
    return dealt


def _batches(shapes: Sequence[Shape]) -> list[torch.Size]:
    batches = []
    for (rows, columns), equal in groupby(shapes):
        count, most = len(list(equal)), max(_VALUES_IN_A_BATCH // (rows * columns), 1)
        batches += [torch.Size((min(most, count - start), rows, columns)) for start in range(0, count, most)]
    return batches


def _transposed(values: Tensor, lengths: Lengths) -> Tensor:
    """The same pieces, column after column."""
    if not len(values):
        return values
    pieces, columns = values.split(list(chain(*lengths))), len(lengths[0])
    return torch.cat([piece for column in range(columns) for piece in pieces[column::columns]])


def _joined(pieces: list[Tensor], like: Tensor) -> Tensor:
    """With more ranks than matrices, some have nothing to do."""
    return torch.cat(pieces) if pieces else like.new_empty(0)


def _copy_into(pieces: list[Tensor], values: Tensor) -> None:
    torch.split_with_sizes_copy(values, [len(piece) for piece in pieces], out=pieces)
