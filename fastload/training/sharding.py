"""A Network split among ranks by FSDP2, and this rank's part of its weights in fp32."""

import math

import torch
import torch.distributed as dist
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

    It is sharded over `topology.shard_group` only; Gradients joins the replicas. With one shard there is nothing to
    gather, so FSDP is left out, and the network's parameters are views of one vector.
    """

    def __init__(self, network: Network, topology: Topology, dtype: torch.dtype, waiting: Stopwatch) -> None:
        """`network` is on the meta device. The time spent waiting for gathered weights goes to `waiting`."""
        self.network, self._dtype = network.to(dtype), dtype
        self._trains = any(parameter.requires_grad for parameter in network.parameters())
        self.whole_shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
        names = {parameter: name for name, parameter in network.named_parameters()}
        ready_first = dict.fromkeys(names[parameter] for module in _ready_first(network) for parameter in module.parameters())
        self.layout = FlatLayout({name: _own_shape(self.whole_shapes[name], topology) for name in ready_first})
        self.master = torch.zeros(self.layout.size, device=topology.device)
        self._working: Tensor | None = None
        if topology.shards == 1:
            self._working = self.master.to(dtype)  # in fp32, this is the master itself
            network.load_state_dict(self.layout.views(self._working), assign=True)
        else:
            self._shard(topology, waiting)
        # During a step FSDP swaps a module's own attributes for gathered weights, so the shards are noted here.
        self.parameters = {name: network.get_parameter(name) for name in ready_first}

    @torch.no_grad()
    def refresh(self) -> None:
        """Gives the network the master's values."""
        if self._working is None:
            pieces = self.layout.pieces({name: local(parameter) for name, parameter in self.parameters.items()})
            torch.split_with_sizes_copy(self.master.to(self._dtype), [piece.numel() for piece in pieces], out=pieces)
        elif self._working is not self.master:
            self._working.copy_(self.master)

    def hold(self, more_micro_batches: bool) -> None:
        """While more micro-batches follow, weights stay gathered and gradients stay unreduced."""
        network: nn.Module = self.network
        if isinstance(network, FSDPModule) and self._trains:
            network.set_reshard_after_backward(not more_micro_batches)
            network.set_requires_gradient_sync(not more_micro_batches)
        elif isinstance(network, FSDPModule):
            network.set_reshard_after_forward(not more_micro_batches)

    def _shard(self, topology: Topology, waiting: Stopwatch) -> None:
        mesh = DeviceMesh.from_group(topology.shard_group, topology.device.type)
        policy = MixedPrecisionPolicy(param_dtype=self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in units(self.network):
            # The student keeps its weights for the backward pass. A teacher left gathered would miss its next update.
            fully_shard(unit if len(unit) > 1 else unit[0], mesh=mesh, mp_policy=policy, reshard_after_forward=not self._trains)
            unit[0].register_forward_pre_hook(waiting.mark, prepend=True)  # on either side of FSDP's own, which gathers
            unit[0].register_forward_pre_hook(waiting.mark)
        self.network.to_empty(device=topology.device)


def units(network: Network) -> list[list[nn.Module]]:
    """The modules whose weights are gathered at once. The root comes last, and holds the rest."""
    blocks = list(network.backbone.blocks)
    enough = math.ceil(_ENOUGH_PARAMETERS / sum(parameter.numel() for parameter in blocks[0].parameters()))
    size = min(enough, math.ceil(len(blocks) / _FEWEST_UNITS_OF_BLOCKS))
    runs = [blocks[start : start + size] for start in range(0, len(blocks), size)]
    return [*runs, *([head] for head in (network.dino_head, network.ibot_head) if head), [network]]


def _ready_first(network: Network) -> list[nn.Module]:
    """In the order in which their gradients become ready."""
    heads = [head for head in (network.ibot_head, network.dino_head) if head]
    return [*heads, *reversed(network.backbone.blocks), network]


def _own_shape(shape: torch.Size, topology: Topology) -> tuple[int, ...]:
    rows = own_rows(shape[0], topology)
    return rows.stop - rows.start, *shape[1:]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(length: int, topology: Topology) -> slice:
    """FSDP2 splits the first dimension as torch.chunk does, so the last shards may be short or empty."""
    rows, shard_number = math.ceil(length / topology.shards), topology.shard_number
    return slice(min(shard_number * rows, length), min((shard_number + 1) * rows, length))


def whole(rows: Tensor, shape: torch.Size, topology: Topology) -> Tensor:
    """A collective over the shard group."""
    if topology.shards == 1:
        return rows
    pieces = rows.new_zeros(topology.shards, math.ceil(shape[0] / topology.shards), *shape[1:])
    own = torch.zeros_like(pieces[0])
    own[: len(rows)] = rows
    dist.all_gather(list(pieces), own, topology.shard_group)
    return pieces.flatten(0, 1)[: shape[0]]
