"""This rank's part of some parameters, as one vector in fp32."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fastload.training.parallel.flat_layout import FlatLayout
from fastload.training.parallel.topology import Topology


class FlatParams:
    """The optimiser works on `master`, the vector in fp32. A module computes with a copy in its own precision.

    Matrices are sharded over `topology.shard_group`, and lie first in the vector. Biases, norms and tokens follow,
    whole on every rank: they are most of the tensors, each of which costs FSDP time on the host, but almost none of
    the weights. With one shard everything is whole.
    """

    def __init__(
        self, shapes: Mapping[str, torch.Size], topology: Topology, sharded_dtype: torch.dtype, whole_dtype: torch.dtype
    ) -> None:
        self.whole_shapes, self.topology, self._sharded_dtype = dict(shapes), topology, sharded_dtype
        self.sharded = [name for name in shapes if self._is_sharded(name)]
        self._whole = [name for name in shapes if not self._is_sharded(name)]
        self.layout = FlatLayout({name: self._own_shape(name) for name in self.sharded + self._whole})
        self.first_whole = self.layout.spans[self._whole[0]].start if self._whole else self.layout.size
        self.master = torch.zeros(self.layout.size, device=topology.device)
        self._whole_copy = self.master[self.first_whole :].to(whole_dtype)  # In fp32, this is the master itself.
        self.parameters: dict[str, nn.Parameter] = {}
        self._shard_copies: list[Tensor] = []

    @property
    def count(self) -> int:
        """The weights of all shards together."""
        return sum(shape.numel() for shape in self.whole_shapes.values())

    def tensors_for_module(self) -> dict[str, Tensor]:
        """The whole tensors themselves, and placeholders for those that FSDP will shard."""
        whole = FlatLayout({name: self.whole_shapes[name] for name in self._whole}).views(self._whole_copy)
        shapes, dtype = self.whole_shapes, self._sharded_dtype
        return whole | {name: torch.empty(shapes[name], dtype=dtype, device="meta") for name in self.sharded}

    @torch.no_grad()
    def attach(self, module: nn.Module) -> None:
        """Notes the module's shards, since during a step FSDP swaps its attributes for gathered weights."""
        self.parameters = {name: module.get_parameter(name) for name in self.layout.spans}
        self._shard_copies = self.layout.pieces({name: local(self.parameters[name]) for name in self.sharded})

    @torch.no_grad()
    def refresh(self) -> None:
        """Gives the module the master's values."""
        if self._shard_copies:
            values = self.master[: self.first_whole].to(self._sharded_dtype)
            torch.split_with_sizes_copy(values, [piece.numel() for piece in self._shard_copies], out=self._shard_copies)
        if self._whole_copy.dtype != self.master.dtype:
            self._whole_copy.copy_(self.master[self.first_whole :])

    @torch.no_grad()
    def adopt_changes(self) -> None:
        """Gives the master those of the module's values that have changed since `refresh`."""
        copies = [*self._shard_copies, self._whole_copy]
        if self._shard_copies or self._whole_copy.dtype != self.master.dtype:
            for values, master in zip(copies, self.master.split([len(values) for values in copies]), strict=True):
                master.copy_(torch.where(values == master.to(values.dtype), master, values))

    def own_rows(self, name: str, shard: int | None = None) -> slice | None:
        """Gives the rows of a parameter that this rank holds, or that `shard` does, or None if it is not sharded.

        FSDP2 splits as torch.chunk does, so the last shards may be short or empty.
        """
        if not self._is_sharded(name):
            return None
        length = self.whole_shapes[name][0]
        rows, number = math.ceil(length / self.topology.shards), self.topology.shard_number if shard is None else shard
        return slice(min(number * rows, length), min((number + 1) * rows, length))

    def whole(self, name: str, rows: Tensor) -> Tensor:
        """Gathers a whole tensor from each rank's rows of that parameter, or of anything shaped like it.

        All ranks of the shard group must call it. DTensor's `full_tensor` is not safe here, because its collective is
        a coalesced one. gloo's threads note each finished collective's name in one string, without a lock. The names
        of the coalesced ones are long enough to lie on the heap, so two in a row can crash the rank.
        """
        if not self._is_sharded(name):
            return rows
        length, shards = self.whole_shapes[name][0], self.topology.shards
        padded = rows.new_zeros(shards, math.ceil(length / shards), *rows.shape[1:])
        own = padded[self.topology.shard_number]
        own[: len(rows)] = rows
        dist.all_gather(list(padded), own, group=self.topology.shard_group)
        return padded.flatten(0, 1)[:length]

    def _is_sharded(self, name: str) -> bool:
        shape = self.whole_shapes[name]
        return self.topology.shards > 1 and len(shape) > 1 and shape[0] > 1

    def _own_shape(self, name: str) -> tuple[int, ...]:
        rows, shape = self.own_rows(name), self.whole_shapes[name]
        return tuple(shape) if rows is None else (rows.stop - rows.start, *shape[1:])


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
