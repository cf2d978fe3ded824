"""DINOv3's ConvNeXts in transformers' layout. They are plain ConvNeXts, so timm builds them."""

import torch
from pydantic import PositiveInt

from fastload.models.architecture import Tensors
from fastload.models.timm_architecture import TimmArchitecture
from fastload.weights import sizes
from fastload.weights.configs import Config, Positive, Side
from fastload.weights.layouts import names, shapes
from fastload.weights.weights import Weights

TYPE = "dinov3_convnext"
_ForEachStage = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
# These lead from transformers' names to timm's, in this order.
_NAMES = {
    "^model.": "^",
    "^stages.0.downsample_layers.": "^stem.",
    "^layer_norm.": "^head.norm.",
    ".downsample_layers.": ".downsample.",
    ".layers.": ".blocks.",
    ".depthwise_conv.": ".conv_dw.",
    ".layer_norm.": ".norm.",
    ".pointwise_conv": ".mlp.fc",
}


def from_transformers(config: Config, tensors: Tensors, origin: object) -> tuple[Weights, int]:
    """Also gives the number of channels that the model takes."""
    arguments = {
        "depths": list(config.take("depths", _ForEachStage, (3, 3, 9, 3))),
        "dims": list(config.take("hidden_sizes", _ForEachStage, (96, 192, 384, 768))),
        "norm_eps": config.take("layer_norm_eps", Positive, 1e-6),
        "num_classes": 0,
    }
    bands = config.take("num_channels", PositiveInt, 3)
    config.require("hidden_act", "gelu", "gelu_python")
    config.pass_over({"layer_scale_init_value", "drop_path_rate", *names.FOR_DENSE_HEADS})
    # The arguments override the whole shape of the model that is named.
    architecture = TimmArchitecture(name="convnext_tiny", arguments=arguments).for_bands(bands)
    tensors = names.renamed(tensors, _NAMES)
    with torch.device("meta"):
        shapes.require_same_shapes(tensors, architecture.build(bands), origin)
    size = sizes.parsed(config.take("image_size", Side | tuple[Side, Side], 224))
    return Weights(architecture, tensors, size), bands
