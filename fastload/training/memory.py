"""An estimate of a step's memory, which sizes micro-batches and refuses a model that cannot fit."""

from typing import NamedTuple

import torch

from fastload.errors import UsageError
from fastload.hardware.budget import usable_memory
from fastload.terminal import format_bytes
from fastload.training import config_files
from fastload.training.learner import Execution, build_network
from fastload.training.settings import TrainSettings
from fastload.training.sharding import units
from fastload.training.topology import Topology

_OUTSIDE_TORCH = 3 << 30  # CUDA's context, NCCL's buffers and decoding
_USABLE_SHARE = 0.85  # the allocator loses the rest between its blocks
_FEWEST_IMAGES = 2  # KoLeo needs a neighbour


class Needs(NamedTuple):
    """Bytes on one rank."""

    fixed: float  # whatever the batch
    per_image: float  # of a micro-batch
    holding: float  # more, if weights stay gathered and gradients unreduced between micro-batches

    def images_within(self, budget: float) -> int:
        return int((budget - self.fixed) // self.per_image)


def budget(topology: Topology) -> float:
    """The bytes that a step may plan with, on the rank that has the fewest. A collective."""
    if topology.device.type == "cuda":
        memory = torch.cuda.get_device_properties(topology.device).total_memory - _OUTSIDE_TORCH
    else:
        memory = usable_memory() // 2 // topology.ranks_per_node
    return _USABLE_SHARE * min(topology.gather(memory))


def needs(settings: TrainSettings, topology: Topology, execution: Execution, shards: int | None = None) -> Needs:
    """For the topology's own number of shards, unless `shards` is given."""
    shards, itemsize = shards or topology.shards, execution.dtype.itemsize
    network = build_network(settings)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    # Student, teacher, gradient and two moments are in fp32, and both networks have a copy to compute with.
    sharded_bytes = 20 + (2 * itemsize if shards > 1 or itemsize < 4 else 0)
    if topology.world_size > shards:  # a merge keeps an anchor and a change; a sum keeps what is on the wire
        sharded_bytes += 6 if settings.sync_every > 1 else 2
    fixed = parameters * sharded_bytes / shards
    fixed += parameters * itemsize / 4 / shards  # a bucket of gradients, before it joins the flat vector
    if shards > 1:  # the student stays gathered, and the largest unit passes through buffers on its way in and out
        largest = max(sum(p.numel() for module in unit for p in module.parameters()) for unit in units(network)[:-1])
        fixed += parameters * itemsize + 12 * largest
    heads = [settings.head, settings.ibot_head] if settings.separate_ibot_head else [settings.head]
    fixed += sum((3 * itemsize + 12) * head.prototypes * head.bottleneck for head in heads)  # normed, and gradients
    if not execution.compiled:  # the loss works on a chunk of logits at a time
        fixed += 16 * min(4096 * max(head.prototypes for head in heads), 1 << 26)
    holding = parameters * (4 + itemsize) if shards > 1 else 0
    return Needs(fixed, _bytes_per_image(settings, execution), holding)


def _bytes_per_image(settings: TrainSettings, execution: Execution) -> float:
    model, crops, itemsize = settings.model, settings.crops, execution.dtype.itemsize
    patches = 2 * settings.grid**2 + crops.local_crops * (crops.local_size // model.patch_size) ** 2
    tokens = patches + (2 + crops.local_crops) * (1 + model.registers)
    # These count a token's values in multiples of the width. A block makes `made` and keeps `saved` for its backward.
    made = 11 + model.mlp_ratio * (2 if model.ffn == "mlp" else 8 / 3)
    saved = made * (1 - model.drop_path)
    if settings.compute.activation_checkpointing:
        saved = 1
    elif not execution.compiled:  # see recomputing.slim_blocks
        hidden = model.mlp_ratio * (1 if model.ffn == "mlp" else 2)
        saved = (hidden + (9 if execution.precision == "fp16" else 7)) * (1 - model.drop_path)
    activations = tokens * model.width * itemsize * (model.depth * saved + made)
    masked = settings.masked_patches
    patch_logits = masked * settings.patch_head.prototypes
    logits: float = 4 * settings.head.prototypes * 8  # the targets of CLS
    if execution.compiled:  # both networks' logits and their gradient, all at once
        logits += (8 + itemsize) * ((2 + crops.local_crops) * settings.head.prototypes + patch_logits)
    elif settings.loss.centering == "sinkhorn_knopp":
        logits += 4 * patch_logits
    pixels = 3 * patches * model.patch_size**2 * itemsize * 6  # with the batches in flight
    return activations + logits + pixels + masked * 4 * settings.patch_head.hidden * itemsize


def require_fit(settings: TrainSettings, topology: Topology, execution: Execution, budget: float) -> None:
    """Raises if the step cannot run even on the fewest images. Each piece of advice is checked by the same estimate."""
    own = needs(settings, topology, execution)
    # The budget is cautious, so a model is refused only where it exceeds the memory itself.
    limit = (
        budget / _USABLE_SHARE + _OUTSIDE_TORCH / 2 if topology.device.type == "cuda" else budget / _USABLE_SHARE * 2
    )
    if own.images_within(limit) >= _FEWEST_IMAGES:
        return

    def fits(changed: TrainSettings, shards: int) -> bool:
        return needs(changed, topology, execution, shards).images_within(budget) >= _FEWEST_IMAGES

    remedies, kind = [], "GPU" if topology.device.type == "cuda" else "rank"
    compute = settings.compute.model_copy(update={"activation_checkpointing": True})
    if fits(settings.model_copy(update={"compute": compute}), topology.shards):
        remedies.append("pass --set compute.activation_checkpointing=true")
    if fits(settings, topology.ranks_per_node):
        remedies.append("pass --sharding hybrid")
    elif fits(settings, topology.world_size):
        remedies.append("pass --sharding full" + (" without --sync-every" if settings.sync_every > 1 else ""))
    elif enough := next((count for count in (2, 3, 4, 6, 8, 16, 32, 64) if fits(settings, count)), None):
        remedies.append(f"use {enough} such {kind}s, in one node or in several with --sharding full")
    for preset in ("vitl14", "vitb14", "vits14", "tiny"):
        if fits(TrainSettings(**config_files.read_config(preset)), topology.shards):
            remedies.append(f"train a smaller model, such as --config {preset}")
            break
    raise UsageError(
        f"The model does not fit. With {topology.shards} {kind}(s) sharing it, each needs {format_bytes(own.fixed)} "
        f"for weights, gradients, optimiser state and buffers, and {format_bytes(_FEWEST_IMAGES * own.per_image)} for "
        f"the smallest micro-batch, but the smallest has {format_bytes(limit)}. To make it fit, "
        f"{'; or '.join(remedies or ['use more memory'])}."
    )
