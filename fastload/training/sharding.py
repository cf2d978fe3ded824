"""A Network split among ranks by FSDP2, and this rank's part of its weights in fp32."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fastload.dinov2.network import Network
from fastload.training.flat import FlatLayout
from fastload.training.stopwatch import Stopwatch
from fastload.training.topology import Topology

# Each unit costs the host a few milliseconds a step, and small messages use a link badly, so small blocks share one.
_ENOUGH_PARAMETERS, _FEWEST_UNITS_OF_BLOCKS = 10_000_000, 2


class ShardedNetwork:
    """The optimiser works on `master`, a flat fp32 vector. The network computes with a copy in its own precision.

    Matrices are sharded over `topology.shard_group`, and lie first in the vector. Biases, norms and tokens follow,
    whole on every rank: they are most of the tensors, each of which costs FSDP time on the host, but almost none of
    the weights. With one shard everything is whole, and FSDP is left out.
    """

    def __init__(self, network: Network, topology: Topology, dtype: torch.dtype, waiting: Stopwatch) -> None:
        """`network` is on the meta device. The time spent waiting for gathered weights goes to `waiting`."""
        self.network, self.topology, self._dtype = network.to(dtype), topology, dtype
        self._trains = any(parameter.requires_grad for parameter in network.parameters())
        self.whole_shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
        names = {parameter: name for name, parameter in network.named_parameters()}
        ready_first = dict.fromkeys(names[p] for module in _ready_first(network) for p in module.parameters())
        sharded = [name for name in ready_first if self._is_sharded(name)]
        whole = [name for name in ready_first if not self._is_sharded(name)]
        self.layout = FlatLayout({name: self._own_shape(name) for name in sharded + whole})
        self.first_whole = self.layout.spans[whole[0]].start
        self.master = torch.zeros(self.layout.size, device=topology.device)

        if sharded:
            self._shard({network.get_parameter(name) for name in whole}, waiting)
        self._whole_copy = self.master[self.first_whole :].to(dtype)  # in fp32, this is the master itself
        views = FlatLayout({name: self.whole_shapes[name] for name in whole}).views(self._whole_copy)
        network.load_state_dict(views, strict=False, assign=True)
        # During a step FSDP swaps a module's own attributes for gathered weights, so the shards are noted here.
        self.parameters = {name: network.get_parameter(name) for name in self.layout.spans}
        with torch.no_grad():
            self._shard_copies = self.layout.pieces({name: local(self.parameters[name]) for name in sharded})

    @torch.no_grad()
    def refresh(self) -> None:
        """Gives the network the master's values."""
        if self._shard_copies:
            sizes = [piece.numel() for piece in self._shard_copies]
            torch.split_with_sizes_copy(self.master[: self.first_whole].to(self._dtype), sizes, out=self._shard_copies)
        if self._dtype != self.master.dtype:
            self._whole_copy.copy_(self.master[self.first_whole :])

    def own_rows(self, name: str) -> slice:
        """FSDP2 splits the first dimension as torch.chunk does, so the last shards may be short or empty."""
        length = self.whole_shapes[name][0]
        if not self._is_sharded(name):
            return slice(0, length)
        rows, number = math.ceil(length / self.topology.shards), self.topology.shard_number
        return slice(min(number * rows, length), min((number + 1) * rows, length))

    def whole(self, name: str, rows: Tensor) -> Tensor:
        """From this rank's rows of that parameter, or of anything shaped like it. A collective over the shard group."""
        if not self._is_sharded(name):
            return rows
        sharded = self.parameters[name]
        assert isinstance(sharded, DTensor)
        spread = DTensor.from_local(
            rows, sharded.device_mesh, sharded.placements, shape=sharded.shape, stride=sharded.stride()
        )
        return spread.full_tensor()

    def hold(self, more_micro_batches: bool) -> None:
        """While more micro-batches follow, weights stay gathered and gradients stay unreduced."""
        network: nn.Module = self.network
        if isinstance(network, FSDPModule) and self._trains:
            network.set_reshard_after_backward(not more_micro_batches)
            network.set_requires_gradient_sync(not more_micro_batches)
        elif isinstance(network, FSDPModule):
            network.set_reshard_after_forward(not more_micro_batches)

    def _is_sharded(self, name: str) -> bool:
        shape = self.whole_shapes[name]
        return self.topology.shards > 1 and len(shape) > 1 and shape[0] > 1

    def _own_shape(self, name: str) -> tuple[int, ...]:
        rows = self.own_rows(name)
        return rows.stop - rows.start, *self.whole_shapes[name][1:]

    def _shard(self, left_whole: set[nn.Parameter], waiting: Stopwatch) -> None:
        options: dict[str, Any] = {
            "mesh": DeviceMesh.from_group(self.topology.shard_group, self.topology.device.type),
            "mp_policy": MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "ignored_params": left_whole,
            # The student keeps its weights for the backward pass. A teacher left gathered would miss its next update.
            "reshard_after_forward": not self._trains,
        }
        for unit in units(self.network):
            fully_shard(unit if len(unit) > 1 else unit[0], **options)
            unit[0].register_forward_pre_hook(waiting.mark, prepend=True)  # on either side of FSDP's own, which gathers
            unit[0].register_forward_pre_hook(waiting.mark)
        self.network.to_empty(device=self.topology.device)


def units(network: Network) -> list[list[nn.Module]]:
    """The modules whose weights are gathered at once. The root comes last, and holds the rest."""
    blocks = list(network.backbone.blocks)
    enough = math.ceil(_ENOUGH_PARAMETERS / sum(parameter.numel() for parameter in blocks[0].parameters()))
    size = min(enough, math.ceil(len(blocks) / _FEWEST_UNITS_OF_BLOCKS))
    runs = [blocks[start : start + size] for start in range(0, len(blocks), size)]
    alone: list[nn.Module | None] = [network.dino_head, network.ibot_head, network]
    return runs + [[module] for module in alone if module is not None]


def _ready_first(network: Network) -> list[nn.Module]:
    """In the order in which their gradients become ready."""
    heads = [head for head in (network.ibot_head, network.dino_head) if head]
    return [*heads, *reversed(network.backbone.blocks), network]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
