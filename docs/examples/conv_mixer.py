"""A backbone in one file: a small ConvMixer (Trockman and Kolter, 2022, arXiv 2201.09792).

Copy it to fastload/models/, and add `"conv_mixer": ConvMixerSettings` to BACKBONES in registry.py there. Then:

fastload train betons/photos --teacher facebook/dinov2-small --student conv_mixer --out runs/mixer
fastload export runs/mixer --format onnx --out mixer.onnx
"""

from torch import Tensor, nn

from fastload.models.architecture import Architecture


class ConvMixerSettings(Architecture):
    """Checkpoints store these fields. Their defaults are the shape that the name in the registry stands for."""

    width: int = 64
    depth: int = 4
    patch_size: int = 4

    def build(self, bands: int) -> "ConvMixer":
        return ConvMixer(self, bands)

    def features(self, module: "ConvMixer", images: Tensor) -> tuple[Tensor, Tensor]:
        """Gives (images, width), and the grid as (images, rows, columns, width)."""
        grid = module(images).permute(0, 2, 3, 1)
        return grid.mean((1, 2)), grid

    # The rest is optional.

    def size_multiple(self) -> int:
        return self.patch_size

    def first_convolutions(self) -> tuple[str, ...]:
        return ("stem.0",)

    def prefers_channels_last(self) -> bool:
        return True


class ConvMixer(nn.Module):
    def __init__(self, settings: ConvMixerSettings, bands: int) -> None:
        super().__init__()
        self.settings = settings  # By this attribute, fastload knows how to run the module and how to save it.
        self.stem = activated(nn.Conv2d(bands, settings.width, settings.patch_size, stride=settings.patch_size))
        # The trainer shards and compiles a list of blocks of one type.
        self.blocks = nn.Sequential(*(Block(settings.width) for _ in range(settings.depth)))

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(self.stem(images))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix_places = activated(nn.Conv2d(width, width, 5, padding=2, groups=width))
        self.mix_channels = activated(nn.Conv2d(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.mix_channels(x + self.mix_places(x))


def activated(convolution: nn.Conv2d) -> nn.Module:
    return nn.Sequential(convolution, nn.GELU(), nn.BatchNorm2d(convolution.out_channels))
