"""What "auto" comes to. Choices that affect results are agreed by all ranks, saved, and reused on resume."""

from typing import Any

import torch

from fastload.errors import UsageError
from fastload.hardware.budget import usable_memory
from fastload.loader import paging
from fastload.loader.image_set import ImageSet
from fastload.terminal import format_bytes
from fastload.training.learner import build_network
from fastload.training.settings import TrainSettings, may_change_on_resume
from fastload.training.topology import Topology

_CACHEABLE_SHARE = 0.6  # of memory; the model, the batches and a checkpoint's copy need the rest


def continued(settings: TrainSettings, saved: TrainSettings, run: object) -> tuple[TrainSettings, list[str]]:
    """`settings` with the saved run's automatic choices, and the harmless changes. Raises if there are others."""
    choices: dict[str, Any] = {"order": saved.data.order} if settings.data.order == "auto" else {}
    if settings.data.shuffle_window_mb is None:
        choices["shuffle_window_mb"] = saved.data.shuffle_window_mb
    settings = settings.model_copy(update={"data": settings.data.model_copy(update=choices)})
    before, now = saved.flat(), settings.flat()
    changed = {
        key: f"  {key}: was {before[key]}, is now {now[key]}"
        for key in now
        if now[key] != before[key] and key != "init"
    }
    if refused := [text for key, text in changed.items() if not may_change_on_resume(key)]:
        advice = "Restore them to resume, or start a new run with --out."
        raise UsageError("\n".join([f"{run} holds a run with other settings:", *refused[:20], advice]))
    return settings, ["Resuming with these changes:", *changed.values()] if changed else []


def with_order(settings: TrainSettings, images: ImageSet, topology: Topology) -> tuple[TrainSettings, str]:
    """The settings with a definite order, and a sentence on it. A collective."""
    memory = min(topology.gather(usable_memory()))
    data, reason = settings.data, ""
    if data.order == "auto":
        fits = images.stored_bytes <= _CACHEABLE_SHARE * memory
        data = data.model_copy(update={"order": "random" if fits else "paged"})
        reason = (
            f", as {format_bytes(images.stored_bytes)} {'fit' if fits else 'do not fit'} in {format_bytes(memory)} "
            "of memory"
        )
    if data.order == "paged":
        window_mb = data.shuffle_window_mb or min(paging.default_window_mb(images), memory * topology.nodes / 8e6)
        data = data.model_copy(update={"shuffle_window_mb": window_mb})
        reason = f" in windows of {window_mb:,.0f} MB{reason}"
    if len(orders := set(topology.gather((data.order, data.shuffle_window_mb)))) > 1:
        raise UsageError(f"The nodes differ in data.order or data.shuffle_window_mb: {orders}. Make them the same.")
    return settings.model_copy(update={"data": data}), f"{data.order} order{reason}"


def largest_micro_batch(settings: TrainSettings, topology: Topology, itemsize: int) -> int:
    """From an estimate of the memory that a step needs, and the smallest memory of any rank. A collective."""
    if settings.compute.micro_batch != "auto":
        return settings.compute.micro_batch
    if topology.device.type == "cuda":
        memory = torch.cuda.get_device_properties(topology.device).total_memory - (3 << 30)  # CUDA, NCCL, decoding
    else:
        memory = usable_memory() // 2 // topology.ranks_per_node
    fixed, per_image = memory_needs(settings, topology.shards, itemsize)
    return max(int((0.85 * min(topology.gather(memory)) - fixed) / per_image), 2)


def memory_needs(settings: TrainSettings, shards: int, itemsize: int) -> tuple[float, float]:
    """Bytes on a rank: whatever the batch, and for each image of a micro-batch."""
    model, crops = settings.model, settings.crops
    parameters = sum(parameter.numel() for parameter in build_network(settings).parameters())
    prototypes = max(settings.head.prototypes, settings.patch_head.prototypes)
    # Student, teacher, gradient and two moments in fp32 shards; gathered student and evaluation copy; logit chunks.
    fixed = parameters * (22 / shards + 2 * itemsize) + 16 * min(4096 * prototypes, 1 << 26)
    fixed += 16 * prototypes * settings.head.bottleneck * (1 + settings.separate_ibot_head)
    patches = 2 * settings.grid**2 + crops.local_crops * (crops.local_size // model.patch_size) ** 2
    tokens = patches + (2 + crops.local_crops) * (1 + model.registers)
    # In widths per token. A block makes `block` and saves `saved`; under torch.compile it may save them all.
    block = 9 + model.mlp_ratio * (2 if model.ffn == "mlp" else 8 / 3)
    saved = block if settings.compute.compile else 6 + model.mlp_ratio * (1 if model.ffn == "mlp" else 4 / 3)
    kept = model.depth * (1 if settings.compute.activation_checkpointing else (saved + 2) * (1 - model.drop_path))
    activations = tokens * model.width * itemsize * (kept + 2 * block)
    masked = settings.masked_patches
    targets = 4 * prototypes * (8 + masked * (settings.loss.centering == "sinkhorn_knopp"))
    pixels = 3 * patches * model.patch_size**2 * itemsize * 6  # with the batches in flight
    return fixed, activations + targets + pixels + masked * 4 * settings.head.hidden * itemsize
