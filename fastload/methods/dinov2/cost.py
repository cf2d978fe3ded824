"""The arithmetic and the memory of a step, from the settings alone."""

from fastload.methods.dinov2.head import HeadSettings
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.training.config.settings import Execution
from fastload.training.method import Cost


def estimate(settings: Dinov2Settings, execution: Execution) -> Cost:
    heads = [settings.head, settings.ibot_head] if settings.separate_ibot_head else [settings.head]
    # The prototypes exist again at unit length, and have gradients there.
    fixed = sum((3 * execution.dtype.itemsize + 12) * head.prototypes * head.bottleneck for head in heads)
    fixed += 16 * min(4096 * max(head.prototypes for head in heads), 1 << 26)  # This is one chunk of logits.
    one_iteration = 8 * (settings.head.prototypes + settings.patch_head.prototypes)
    summed = (one_iteration,) * 3 if settings.loss.centering == "sinkhorn_knopp" else ()
    return Cost(flops_per_image(settings), _bytes_per_image(settings, execution), fixed, summed)


def flops_per_image(settings: Dinov2Settings) -> float:
    """Counts the matrix products of the teacher's forward pass, and of the student's forward and backward passes."""
    model, crops = settings.model, settings.crops.view_groups()
    # A backward pass costs twice the forward pass, or as much as it where the weights need no gradient.
    backbone_passes = 2 + 1 / model.depth if settings.adapt == "lora" else 3

    def backbone(views: int, size: int | tuple[int, int], kept: float) -> float:
        patches = settings.patches_in(size)
        tokens = patches + 1 + model.registers
        block = 2 * tokens * model.width * ((4 + 2 * model.mlp_ratio) * model.width + 2 * tokens)
        return views * (
            kept * model.depth * block + 2 * patches * settings.band_count * model.patch_size**2 * model.width
        )

    def head(rows: float, shape: HeadSettings) -> float:
        mlp = shape.hidden * (model.width + (shape.layers - 2) * shape.hidden + shape.bottleneck)
        return 2 * rows * (max(mlp, 0) + shape.bottleneck * shape.prototypes)

    patch_head = head(_masked_patches(settings), settings.patch_head)
    teacher = backbone(*crops[0], 1.0) + head(2, settings.head) + patch_head
    student_backbone = sum(backbone(*group, 1 - model.drop_path) for group in crops)
    student_heads = sum(head(views, settings.head) for views, _ in crops) + patch_head
    return teacher + backbone_passes * student_backbone + 3 * student_heads


def _masked_patches(settings: Dinov2Settings) -> float:
    """Counts the masked patches of one image, on average."""
    return settings.patches_in(settings.crops.global_size) * settings.masks.probability * sum(settings.masks.ratio)


def _bytes_per_image(settings: Dinov2Settings, execution: Execution) -> float:
    model, crops, itemsize = settings.model, settings.crops, execution.dtype.itemsize
    patches = sum(count * settings.patches_in(size) for count, size in crops.view_groups())
    tokens = patches + (2 + crops.local_crops) * (1 + model.registers)
    # These count a token's values in multiples of the width. A block makes `made` and keeps `saved` for its backward.
    made = 11 + model.mlp_ratio * (2 if model.ffn == "mlp" else 8 / 3)
    if settings.compute.activation_checkpointing:
        saved = 1.0
    else:  # See models/recomputing.py.
        hidden = model.mlp_ratio * (1 if model.ffn == "mlp" else 2)
        turned = 2 if model.is_rotary and not execution.compiled else 0  # A compiled block turns q and k again.
        saved = (hidden + turned + (9 if execution.precision == "fp16" else 7)) * (1 - model.drop_path)
    activations = tokens * model.width * itemsize * (model.depth * saved + made)
    masked = _masked_patches(settings)
    patch_logits = masked * settings.patch_head.prototypes
    logits: float = 4 * settings.head.prototypes * 8  # These are the targets of CLS.
    if settings.loss.centering == "sinkhorn_knopp":
        logits += 4 * patch_logits
    pixels = settings.band_count * patches * model.patch_size**2 * itemsize * 6  # This counts the batches in flight.
    return activations + logits + pixels + masked * 4 * settings.patch_head.hidden * itemsize
