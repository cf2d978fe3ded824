"""What an ONNX file computes: its one input, and its outputs by name."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastload.errors import UsageError
from fastload.models import outputs
from fastload.models.heads import ClassHead
from fastload.weights.weights import Weights
from fastload.wording import option


class Interface(NamedTuple):
    """The options of `export` that only ONNX has."""

    patches: bool = False
    normalised: bool = False


class Graph(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, weights: Weights, interface: Interface) -> None:
        super().__init__()
        cpu, self._head, self._interface = torch.device("cpu"), weights.head, interface
        predictor = weights.build_predictor(cpu) if weights.head else None
        self.backbone, self.layers = (
            (predictor.backbone, predictor.head) if predictor else (weights.build(cpu), nn.Identity())
        )
        for name, values in {"mean": weights.mean, "std": weights.std}.items():
            self.register_buffer(name, torch.tensor(values) * weights.pixels.full_scale)
        self._sides, self._has_bands = weights.sides, bool(weights.pixels.recipe_bands)
        self.input_name = "images" if interface.normalised else "pixels"
        self.eval()

    def example(self, count: int) -> Tensor:
        """Random input. Raw pixels have their bands last, as decoders give them."""
        noise = torch.randn(count, *self._sides, len(self.mean), generator=torch.Generator().manual_seed(0))
        if self._interface.normalised:
            return noise.permute(0, 3, 1, 2).contiguous()
        values = noise * self.std + self.mean
        return values if self._has_bands else values.clamp(0, 255).to(torch.uint8)

    def forward(self, given: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.results(given).values())

    def results(self, given: Tensor) -> dict[str, Tensor]:
        images, head = given if self._interface.normalised else self._normalised(given), self._head
        found: dict[str, Tensor] = {}
        if head and not isinstance(head, ClassHead):
            found["logits"] = head.logits(self.backbone, self.layers, images)
            if not self._interface.patches:
                return found
        vectors, grid = outputs.features(self.backbone, images)  # Our ViT's `vectors` would fix the batch size.
        if isinstance(head, ClassHead):
            found["logits"] = self.layers(vectors)
            found["probabilities"] = head.probabilities(found["logits"])
        found["embeddings"] = vectors
        if self._interface.patches:
            if grid is None:
                raise UsageError(f"This model has no features for single patches. Leave out {option('patches', True)}.")
            found["patches"] = grid
        return found

    def _normalised(self, pixels: Tensor) -> Tensor:
        images = (pixels.float() - self.mean) / self.std
        if self._has_bands:  # A missing value becomes its band's mean, as in the loader.
            images = images.masked_fill(images.isnan(), 0)
        return images.permute(0, 3, 1, 2)
