"""The built-in operations, for the `ops` of a View. Both renderers fuse them. docs/recipes.md describes them."""

from fastload.loader.operations.bands import BandDrop, BandJitter
from fastload.loader.operations.colours import ColorJitter, GaussianBlur, Grayscale, Solarize, StainJitter
from fastload.loader.operations.cropping import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from fastload.loader.operations.erasing import RandomErasing
from fastload.loader.operations.randaugment import RandAugment
from fastload.loader.operations.turning import HorizontalFlip, QuarterTurns, Rotate, VerticalFlip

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
