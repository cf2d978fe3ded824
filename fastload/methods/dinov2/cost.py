"""The arithmetic and the memory of a step, from the settings alone."""

import math

from fastload.loader.augment.views import sides_of
from fastload.methods.dinov2.head import HeadSettings
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.training.config.settings import Execution
from fastload.training.method import Cost


def estimate(settings: Dinov2Settings, execution: Execution) -> Cost:
    heads = [settings.head, settings.ibot_head] if settings.separate_ibot_head else [settings.head]
    # The prototypes exist again at unit length, and have gradients there.
    fixed = sum((3 * execution.dtype.itemsize + 12) * head.prototypes * head.bottleneck for head in heads)
    fixed += 16 * min(4096 * max(head.prototypes for head in heads), 1 << 26)  # This is one chunk of logits.
    one_iteration = 8 * (settings.head.prototypes + settings.patch_head.prototypes * settings.encoder.has_tokens)
    summed = (one_iteration,) * 3 if settings.loss.centering == "sinkhorn_knopp" else ()
    return Cost(flops_per_image(settings), _bytes_per_image(settings, execution), fixed, summed)


def flops_per_image(settings: Dinov2Settings) -> float:
    """Counts the matrix products of the teacher's forward pass, and of the student's forward and backward passes."""
    encoder, crops = settings.encoder, [group for group in settings.crops.view_groups() if group[0]]
    # A backward pass costs twice the forward pass, or as much as it where the weights need no gradient.
    backbone_passes = 2 + 1 / encoder.depth if settings.adapt == "lora" else 3

    def head(rows: float, shape: HeadSettings) -> float:
        mlp = shape.hidden * (encoder.width + (shape.layers - 2) * shape.hidden + shape.bottleneck)
        return 2 * rows * (max(mlp, 0) + shape.bottleneck * shape.prototypes)

    patch_head = head(_masked_patches(settings), settings.patch_head)
    teacher = 2 * encoder.flops(crops[0][1], is_student=False) + head(2, settings.head) + patch_head
    student_backbone = sum(views * encoder.flops(size, is_student=True) for views, size in crops)
    student_heads = sum(head(views, settings.head) for views, _ in crops) + patch_head
    return teacher + backbone_passes * student_backbone + 3 * student_heads


def _masked_patches(settings: Dinov2Settings) -> float:
    """Counts the masked patches of one image, on average."""
    encoder = settings.encoder
    patches = math.prod(side // encoder.patch_size for side in sides_of(settings.crops.global_size))
    return encoder.has_tokens * patches * settings.masks.probability * sum(settings.masks.ratio)


def _bytes_per_image(settings: Dinov2Settings, execution: Execution) -> float:
    encoder, itemsize = settings.encoder, execution.dtype.itemsize
    is_checkpointed = settings.compute.activation_checkpointing
    crops = [group for group in settings.crops.view_groups() if group[0]]
    activations = itemsize * sum(views * encoder.activations(size, execution, is_checkpointed) for views, size in crops)
    masked = _masked_patches(settings)
    patch_logits = masked * settings.patch_head.prototypes
    logits: float = 4 * settings.head.prototypes * 8  # These are the targets of CLS.
    if settings.loss.centering == "sinkhorn_knopp":
        logits += 4 * patch_logits
    area = sum(views * math.prod(sides_of(size)) for views, size in crops)
    pixels = settings.band_count * area * itemsize * 6  # This counts the batches in flight.
    return activations + logits + pixels + masked * 4 * settings.patch_head.hidden * itemsize
