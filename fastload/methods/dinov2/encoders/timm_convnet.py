"""timm's ResNets and ConvNeXts.

As in DINO (Caron et al., 2021, arXiv 2104.14294), batch norm takes each size of crops by itself, and the teacher too
normalises by its batch and keeps running statistics of its own. Only the global crops move those statistics, since
evaluation and exports see images of that size.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastload.loader.augment.views import Shape, sides_of
from fastload.methods.dinov2.encoders.timm_encoder import TimmEncoder, refusal, skeleton_of
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.timm_layers import normalise_by_batch
from fastload.training.config.settings import Execution

_OUTPUTS_IN_FLIGHT = 4  # A layer's backward pass holds a few tensors of its output's size that nothing saves.


class TimmConvNet(TimmEncoder):
    has_tokens = False
    patch_size = 1

    def __init__(self, architecture: TimmArchitecture) -> None:
        super().__init__(architecture)
        skeleton = skeleton_of(architecture)
        self.width, self.has_batch_norm = skeleton.head_hidden_size, bool(_batch_norms(skeleton))
        if architecture.arguments.get("global_pool", "avg") not in ("avg", "max", "avgmax"):
            raise refusal(architecture, "its global_pool is none of avg, max and avgmax")

    @abstractmethod
    def stem(self, backbone: Any) -> list[nn.Module]:
        """The layers before the blocks."""

    def vectors(self, backbone: Any, features: Tensor) -> Tensor:
        """Takes what the last block gives."""
        return backbone.forward_head(features, pre_logits=True)

    def setup(self, backbone: Any, execution: Execution) -> None:
        for block in self.blocks(backbone):
            block.forward = MethodType(_forward_of_block, block)
        for layer in backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.forward = MethodType(normalise_by_batch, layer)  # type: ignore[method-assign]
                continue
            for name, constant in layer.named_buffers(recurse=False):  # The filter of a blurring layer is one.
                setattr(layer, name, constant.to(execution.dtype) if constant.is_floating_point() else constant)
            if hasattr(layer, "drop_prob"):  # With one rate, as in DINOv2, the blocks of a stage compile once.
                layer.drop_prob = self.architecture.arguments.get("drop_path_rate", layer.drop_prob)

    def is_in_first_layer(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.architecture.first_convolutions()

    def rows(self, network: Any, crops: Sequence[Tensor], patches: Tensor, **options: Any) -> Tensor:
        features = self.embed(network.backbone, crops)
        for block in self.blocks(network.backbone):
            features = block(*features)
        return self.pool(network.backbone, features)

    def embed(self, backbone: Any, crops: Sequence[Tensor]) -> tuple[Tensor, ...]:
        dtype = next(backbone.parameters()).dtype
        features = tuple(images.to(dtype).contiguous(memory_format=torch.channels_last) for images in crops)
        for layer in self.stem(backbone):
            features = _on_each_size(layer, layer, features)
        return features

    def pool(self, backbone: Any, features: Sequence[Tensor]) -> Tensor:
        return torch.cat([self.vectors(backbone, each) for each in features])

    def flops(self, size: Shape, is_student: bool) -> float:
        calls = self._calls(size)
        products = [(layer, result) for layer, result in calls if isinstance(layer, nn.Conv2d | nn.Linear)]
        return sum(2 * result.numel() * layer.weight[0].numel() for layer, result in products)

    def activations(self, size: Shape, execution: Execution, is_checkpointed: bool) -> float:
        """A layer's result is kept for the next layer's backward pass. One that works in place gives no new tensor."""
        blocks = self.blocks(skeleton_of(self.architecture))
        results: dict[Tensor, int] = {}
        of_blocks, largest_block, before_block = 0, 0, 0
        for layer, result in self._calls(size):
            if layer in blocks:
                so_far = sum(results.values())
                of_blocks, largest_block = of_blocks + result.numel(), max(largest_block, so_far - before_block)
                before_block = so_far
            if layer in blocks or not list(layer.children()):
                # ConvNeXt V2's response norm also keeps a product of its result's size.
                results[result] = result.numel() * (2 if type(layer).__name__ == "GlobalResponseNorm" else 1)
        # With checkpoints, one block at a time is whole. The first block's count includes the stem.
        if is_checkpointed:
            return of_blocks + largest_block + _OUTPUTS_IN_FLIGHT * max(results.values())
        # The largest results are the first layers', and the backward pass has freed most others when it gets there.
        return sum(results.values()) + _OUTPUTS_IN_FLIGHT / 2 * max(results.values())

    def _calls(self, size: Shape) -> list[tuple[nn.Module, Tensor]]:
        """Each layer with its result for one crop, in the order in which they end. Nothing is computed."""
        skeleton, calls = skeleton_of(self.architecture), []
        with ExitStack() as hooks, torch.no_grad():
            for layer in skeleton.modules():
                hooks.enter_context(layer.register_forward_hook(lambda layer, _, result: calls.append((layer, result))))
            skeleton(torch.empty(1, self.architecture.arguments.get("in_chans", 3), *sides_of(size), device="meta"))
        return calls


class TimmResNet(TimmConvNet):
    def stem(self, backbone: Any) -> list[nn.Module]:
        return [backbone.conv1, backbone.bn1, backbone.act1, backbone.maxpool]

    def blocks(self, backbone: Any) -> list[nn.Module]:
        return [*backbone.layer1, *backbone.layer2, *backbone.layer3, *backbone.layer4]

    def stand_in(self) -> dict[str, Any]:
        return self._with_arguments(zero_init_last=False)


class TimmConvNeXt(TimmConvNet):
    def __init__(self, architecture: TimmArchitecture) -> None:
        super().__init__(architecture)
        self.smallest_side = skeleton_of(architecture).feature_info[-1]["reduction"]  # Its strides have no padding.

    def stem(self, backbone: Any) -> list[nn.Module]:
        return [backbone.stem]

    def blocks(self, backbone: Any) -> list[nn.Module]:
        """The layers that halve the sides count as blocks."""
        layers = [layer for stage in backbone.stages for layer in (stage.downsample, *stage.blocks)]
        return [layer for layer in layers if not isinstance(layer, nn.Identity)]

    def vectors(self, backbone: Any, features: Tensor) -> Tensor:
        return super().vectors(backbone, backbone.norm_pre(features))

    def stand_in(self) -> dict[str, Any]:
        has_layer_scale = any(name.endswith(".gamma") for name in self._layers_above)
        return self._with_arguments(**{"ls_init_value": 0.5} if has_layer_scale else {})


def _batch_norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


def _forward_of_block(block: nn.Module, *features: Tensor) -> tuple[Tensor, ...]:
    return _on_each_size(block, partial(type(block).forward, block), features)


def _on_each_size(
    module: nn.Module, forward: Callable[[Tensor], Tensor], features: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The global crops' features come first. The local ones leave the module's running statistics as they are."""
    of_global_crops = forward(features[0])
    if len(features) == 1:
        return (of_global_crops,)
    norms = _batch_norms(module)
    for norm in norms:
        norm.track_running_stats = False
    try:
        return of_global_crops, forward(features[1])
    finally:  # A block that runs again for the backward pass is ended early, by an exception.
        for norm in norms:
            norm.track_running_stats = True
