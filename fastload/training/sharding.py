"""FSDP2 over a Network, and moving between whole tensors and this rank's rows of them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fastload.dinov2.network import Network
from fastload.training.stopwatch import Stopwatch
from fastload.training.topology import Topology

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision_for(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def units(network: Network) -> list[nn.Module]:
    """What is gathered at once, in the order in which gradients become ready. The root holds the rest."""
    heads = [head for head in (network.ibot_head, network.dino_head) if head]
    return [*heads, *reversed(network.backbone.blocks), network]


def shard(network: Network, topology: Topology, dtype: torch.dtype, waiting: Stopwatch, *, trains: bool) -> None:
    """Shards over `topology.shard_group` only. GradientSync joins the replicas."""
    if topology.shards == 1 and dtype == torch.float32:  # nothing to gather and nothing to cast
        return
    mesh = DeviceMesh.from_group(topology.shard_group, topology.device.type)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in units(network):
        # The student keeps its weights for the backward pass. A teacher left gathered would miss its next update.
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=not trains)
        unit.register_forward_pre_hook(waiting.mark, prepend=True)  # on either side of FSDP's own, which gathers
        unit.register_forward_pre_hook(waiting.mark)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(length: int, topology: Topology) -> slice:
    """FSDP2 splits the first dimension as torch.chunk does, so the last shards may be short or empty."""
    rows, shard_number = -(-length // topology.shards), topology.rank % topology.shards
    return slice(min(shard_number * rows, length), min((shard_number + 1) * rows, length))


def whole(rows: Tensor, shape: torch.Size, topology: Topology) -> Tensor:
    """A collective over the shard group."""
    if topology.shards == 1:
        return rows
    pieces = rows.new_zeros(topology.shards, -(-shape[0] // topology.shards), *shape[1:])
    own = torch.zeros_like(pieces[0])
    own[: len(rows)] = rows
    dist.all_gather(list(pieces), own, topology.shard_group)
    return pieces.flatten(0, 1)[: shape[0]]
