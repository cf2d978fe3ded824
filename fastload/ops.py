"""The built-in operations, for the `ops` of a View. Both renderers fuse them. docs/recipes.md describes them."""

from fastload.loader.augment.operations.bands import BandDrop, BandJitter
from fastload.loader.augment.operations.colours import ColorJitter, GaussianBlur, Grayscale, Solarize, StainJitter
from fastload.loader.augment.operations.cropping import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from fastload.loader.augment.operations.erasing import RandomErasing
from fastload.loader.augment.operations.randaugment import RandAugment
from fastload.loader.augment.operations.turning import HorizontalFlip, QuarterTurns, Rotate, VerticalFlip

__all__ = [
    "BandDrop",
    "BandJitter",
    "CenterCrop",
    "ColorJitter",
    "GaussianBlur",
    "Grayscale",
    "HorizontalFlip",
    "QuarterTurns",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomResizedCrop",
    "Resize",
    "Rotate",
    "Solarize",
    "StainJitter",
    "VerticalFlip",
]
