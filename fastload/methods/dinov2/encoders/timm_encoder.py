"""What timm's ViTs and ConvNets share."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError
from fastload.methods import backbones
from fastload.methods.dinov2.encoders.encoder import Encoder
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.training.config.settings import RunSettings
from fastload.weights import reader
from fastload.wording import option

SET_BY_THE_RUN = ("num_classes", "img_size", "in_chans")  # The setting `timm` holds none of these arguments.


def skeleton_of(architecture: TimmArchitecture) -> Any:
    """The module without its weights. Callers share it, so none may change it."""
    return _skeleton(architecture.model_dump_json())


@lru_cache(maxsize=16)
def _skeleton(architecture: str) -> nn.Module:
    with torch.device("meta"):
        return TimmArchitecture.model_validate_json(architecture).build(3).eval()  # Its arguments name other bands.


def refusal(model: object, reason: str) -> UsageError:
    return UsageError(
        f"DINOv2's method cannot train {model}: {reason}. It trains its own ViT, and timm's plain ViTs, ConvNeXts and "
        f"ResNets. For other models, pass {option('method', 'contrastive')} or {option('method', 'distill')}."
    )


class TimmEncoder(Encoder):
    def __init__(self, architecture: TimmArchitecture) -> None:
        self.architecture, skeleton = architecture, skeleton_of(architecture)
        blocks = self.blocks(skeleton)
        self.depth = len(blocks)
        # Parameters are defined in the order of their use. One between two blocks counts with the second.
        numbers = {parameter: number for number, block in enumerate(blocks) for parameter in block.parameters()}
        self._layers_above, next_block = dict[str, int](), -1
        for name, parameter in skeleton.named_parameters():
            self._layers_above[name] = self.depth - numbers.get(parameter, next_block)
            next_block = numbers[parameter] + 1 if parameter in numbers else next_block

    def __str__(self) -> str:
        return str(self.architecture)

    def build(self, init: str | None, pixels: PixelFormat, settings: RunSettings) -> nn.Module:
        architecture, weights = self.architecture, reader.read_once(init) if init else None
        if weights:  # A classifier is loaded whole, and then loses its last layer.
            assert isinstance(weights.architecture, TimmArchitecture)
            architecture = architecture.for_classes(weights.architecture.arguments["num_classes"])
        return backbones.build(architecture, weights, pixels, settings).train()

    def initial_value(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """timm has filled the backbone. The heads and the mask token start as they do on our ViT."""
        return ViTSettings().initial_value(name, shape, seed)

    def layers_above(self, name: str) -> int:
        return self._layers_above.get(name, self.depth + 1)  # The mask token is not among them.

    def regions(self, backbone: Any) -> list[tuple[object, str]]:
        """Each network has its own copy of this object."""
        return [(self, "embed"), (self, "pool")]

    def _with_arguments(self, **changes: Any) -> dict[str, Any]:
        arguments = self.architecture.arguments | changes
        return {"timm": {key: value for key, value in arguments.items() if key not in SET_BY_THE_RUN}}
