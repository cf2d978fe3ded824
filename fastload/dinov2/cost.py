"""The arithmetic of a training step."""

from fastload.dinov2.head import HeadSettings
from fastload.dinov2.vit import ViTSettings


def flops_per_image(
    model: ViTSettings, heads: tuple[HeadSettings, HeadSettings], crops: list[tuple[int, int]], masked_patches: float
) -> float:
    """Of the matrix products that the method needs: the teacher's forward pass, and the student's forward and backward.

    `crops` are (views, size), the global ones first; `heads` are for CLS rows and for patches.
    """

    def backbone(views: int, size: int, kept: float) -> float:
        patches = (size // model.patch_size) ** 2
        tokens = patches + 1 + model.registers
        block = 2 * tokens * model.width * ((4 + 2 * model.mlp_ratio) * model.width + 2 * tokens)
        return views * (kept * model.depth * block + 2 * patches * 3 * model.patch_size**2 * model.width)

    def head(rows: float, shape: HeadSettings) -> float:
        mlp = shape.hidden * (model.width + (shape.layers - 2) * shape.hidden + shape.bottleneck)
        return 2 * rows * (max(mlp, 0) + shape.bottleneck * shape.prototypes)

    patch_head = head(masked_patches, heads[1])
    teacher = backbone(*crops[0], 1.0) + head(2, heads[0]) + patch_head
    student = sum(backbone(*group, 1 - model.drop_path) + head(group[0], heads[0]) for group in crops) + patch_head
    return teacher + 3 * student
