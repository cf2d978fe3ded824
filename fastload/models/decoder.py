"""A light decoder, from any backbone's grid of tokens to logits for every pixel."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn


class Decoder(nn.Module):
    """The tokens say what is where, and a shallow U-Net on the pixels says where exactly it ends.

    A linear layer on the tokens, enlarged, is the usual probe. It cannot draw what is thinner than a patch, so the
    U-Net adds its own logits, and gets the tokens at its coarsest level. Nothing is normalised over a batch or over a
    window, so that a pixel's logits depend on neither.
    """

    def __init__(self, token_width: int, bands: int, widths: Sequence[int], classes: int) -> None:
        """`widths` are the U-Net's channels: at the image's resolution, at half of it, and so on."""
        super().__init__()
        self.stem = nn.Conv2d(bands, widths[0], 3, padding=1)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, padding=1) for fine, coarse in pairwise(widths))
        self.from_tokens = nn.Conv2d(token_width, widths[-1], 1)
        self.mix = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in widths[1:])
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in pairwise(widths))
        self.token_logits = nn.Conv2d(token_width, classes, 1)
        self.pixel_logits = nn.Conv2d(widths[0], classes, 1)
        for name, parameter in self.named_parameters():
            if name.endswith("bias") or "logits" in name:
                nn.init.zeros_(parameter)
            else:  # Each output of `up` sees one place of its input.
                inputs = len(parameter) if name.startswith("up") else parameter[0].numel()
                nn.init.normal_(parameter, std=inputs**-0.5)

    def forward(self, grid: Tensor, images: Tensor) -> Tensor:
        """`grid` is (images, rows, columns, width). Gives (images, classes, height, width)."""
        # With tokens of one length, one learning rate suits every backbone.
        tokens = F.layer_norm(grid, grid.shape[-1:]).permute(0, 3, 1, 2)
        levels = [self.stem(images)]
        for down in self.down:
            levels.append(down(levels[-1].relu()))
        x = levels.pop()
        x = x + _enlarged(self.from_tokens(tokens), x)
        for mix, up in zip(reversed(self.mix), reversed(self.up), strict=True):
            finer = levels.pop()
            x = finer + up(mix(x.relu()).relu())[..., : finer.shape[2], : finer.shape[3]]
        return self.pixel_logits(x.relu()) + _enlarged(self.token_logits(tokens), images)


def _enlarged(coarse: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(coarse, like.shape[2:], mode="bilinear")
