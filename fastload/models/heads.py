"""What follows a backbone, so that the model gives answers in place of features."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fastload.errors import FastloadError
from fastload.models.decoder import Decoder
from fastload.models.registry import architecture_of
from fastload.models.scale import Scale
from fastload.settings import Settings


class Head(Settings):
    """A kind of head in one shape. Checkpoints store its fields, and build its layers again from them."""

    classes: tuple[str, ...]

    def build(self) -> nn.Module:
        """The layers that follow the backbone, with their starting values."""
        raise NotImplementedError

    def logits(self, backbone: nn.Module, layers: nn.Module, images: Tensor) -> Tensor:
        """(images, classes), or (images, classes, height, width) for a head that labels pixels."""
        raise NotImplementedError

    def takes_weights_of(self, other: "Head | None") -> bool:
        """Whether the other's layers compute the same kind of answer."""
        return other == self


class ClassHead(Head):
    width: PositiveInt  # The backbone's vectors have this many values.
    is_multi_label: bool = False  # If true, each class has a sigmoid of its own, in place of one softmax over all.

    def build(self) -> "Classifier":
        return Classifier(self.width, len(self.classes))

    def logits(self, backbone: nn.Module, layers: nn.Module, images: Tensor) -> Tensor:
        """In place of images, it also takes the backbone's vectors of them."""
        return layers(images if images.ndim == 2 else architecture_of(backbone).vectors(backbone, images))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.is_multi_label else logits.softmax(1)


class Classifier(nn.Module):
    """A linear layer on standardised vectors, so that one learning rate suits every backbone."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.linear((vectors - self.centre) / self.spread)

    def standardise_for(self, vectors: Tensor) -> None:
        """One spread serves all values, since scaling each by its own would amplify those that hardly vary."""
        self.centre.copy_(vectors.float().mean(0))
        self.spread.fill_(float((vectors - vectors.float().mean(0)).square().mean().sqrt()) or 1.0)

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of one plain layer that computes the same."""
        weight = self.linear.weight.detach() / self.spread
        return weight, self.linear.bias.detach() - weight @ self.centre


class PixelHead(Head):
    width: PositiveInt  # The backbone's tokens have this many values.
    bands: PositiveInt
    decoder_widths: tuple[PositiveInt, ...]
    # The remaining fields shape no layer. They say how whole images are shown to the model, and how masks look.
    window: tuple[PositiveInt, PositiveInt]  # It was trained on crops of this height and width.
    scale: Scale = Scale()
    colours: tuple[tuple[int, int, int], ...] = ()  # If the training masks had colours, each class has its own here.

    def build(self) -> Decoder:
        return Decoder(self.width, self.bands, self.decoder_widths, len(self.classes))

    def logits(self, backbone: nn.Module, layers: nn.Module, images: Tensor) -> Tensor:
        """Images are padded to whole patches with their mean colour, so that the grid lies exactly over them."""
        architecture, (height, width) = architecture_of(backbone), images.shape[2:]
        patch = architecture.size_multiple()
        if height % patch or width % patch:
            padded = F.pad(images, (0, -width % patch, 0, -height % patch))
            return self.logits(backbone, layers, padded)[..., :height, :width]
        return layers(architecture.features(backbone, images)[1], images)

    def takes_weights_of(self, other: Head | None) -> bool:
        shaping = {"classes", "width", "bands", "decoder_widths"}
        return isinstance(other, PixelHead) and other.model_dump(include=shaping) == self.model_dump(include=shaping)


class Predictor(nn.Module):
    """From normalised images to logits."""

    def __init__(self, backbone: nn.Module, head_settings: Head) -> None:
        super().__init__()
        self.backbone, self.head, self.head_settings = backbone, head_settings.build(), head_settings

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 4 and architecture_of(self.backbone).prefers_channels_last():
            images = images.contiguous(memory_format=torch.channels_last)
        return self.head_settings.logits(self.backbone, self.head, images)


# Checkpoints store these names, so none may change.
HEADS: dict[str, type[Head]] = {"classes": ClassHead, "pixels": PixelHead}


def entry_for(head: Head) -> dict[str, Any]:
    [name] = (name for name, kind in HEADS.items() if type(head) is kind)
    return {name: head.model_dump(mode="json")}


def from_entry(entry: dict[str, Any], origin: object) -> Head:
    [(name, fields)] = entry.items()
    if name not in HEADS:
        raise FastloadError(f"{origin} holds a head of the kind {name!r}. Read it with a fastload that has that.")
    return HEADS[name](**fields)
