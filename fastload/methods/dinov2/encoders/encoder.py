"""All that DINOv2's method knows of its backbone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.loader.augment.views import Shape
from fastload.models.drop_path import KeptCrops
from fastload.training.config.settings import Execution, RunSettings


class Encoder(ABC):
    """A backbone of one shape, and how it takes the crops of a step. It holds no weights."""

    has_tokens: ClassVar[bool] = True  # Without tokens, nothing can be masked, and there is no patch loss.
    adds_mask_token: ClassVar[bool] = False  # If true, the network holds one, since the backbone has none.

    width: int  # A crop's vector has this many values.
    depth: int  # This counts the blocks.
    patch_size: int  # The sides of crops are multiples of this.
    smallest_side = 1  # A smaller crop would shrink to nothing on its way through the layers.
    has_batch_norm = False

    # ---- The module

    @abstractmethod
    def build(self, init: str | None, pixels: PixelFormat, settings: RunSettings) -> nn.Module:
        """Parameters that it leaves on the meta device get their values from `initial_value`, or from `init`."""

    @abstractmethod
    def initial_value(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """The value of such a parameter, or of one of the heads' linear layers."""

    def setup(self, backbone: Any, execution: Execution) -> None:  # noqa: B027
        """Changes the student's or the teacher's backbone for `rows`. The copies that are evaluated stay plain."""

    def blocks(self, backbone: Any) -> list[nn.Module]:
        """`rows` calls each of them once, with the crops of all sizes, so that sharding gathers and reduces once."""
        return list(backbone.blocks)

    @abstractmethod
    def layers_above(self, name: str) -> int:
        """For layer-wise decay, by a parameter's name in the backbone. The last block has 1, and what follows it 0."""

    def is_in_first_layer(self, name: str) -> bool:
        return name.startswith("patch_embed.")

    # ---- A step

    def draw_drop_path(
        self, backbone: Any, crops: Sequence[Tensor], seed: int, is_real: NDArray[np.bool_]
    ) -> KeptCrops | None:
        return None

    def draw_position_scales(self, backbone: Any, crops: Sequence[Tensor], seed: int) -> Tensor | None:
        return None

    @abstractmethod
    def rows(self, network: Any, crops: Sequence[Tensor], patches: Tensor, **options: Any) -> Tensor:
        """The vector of every crop, then the features of `patches`, as (rows, width).

        The arguments are those of `ViT.forward`. Only the student gets options: the masks, and what was drawn above.
        """

    # ---- Speed and memory

    @abstractmethod
    def regions(self, backbone: Any) -> list[tuple[object, str]]:
        """The functions to compile beside the blocks, as (owner, attribute)."""

    @abstractmethod
    def stand_in(self) -> dict[str, Any]:
        """Changes of the run's settings that give a small model, in which every branch of a block counts at once."""

    @abstractmethod
    def flops(self, size: Shape, is_student: bool) -> float:
        """Counts the products of one crop's forward pass."""

    @abstractmethod
    def activations(self, size: Shape, execution: Execution, is_checkpointed: bool) -> float:
        """Counts the values that the student holds for one crop at the peak of a step."""
