"""How well the pixels of two images agree, in the place where they agree least.

A model's vector says what an image is about, so it hardly changes when a side or a small subject is replaced. This
measure does change, and it owes nothing to the model's training. The constants were chosen with benchmarks/copies.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 64  # The images come stretched to a square of this side.
_WINDOW = 8  # The side of the places that are judged one by one.
_BLUR = 0.7  # In pixels of the coarser image. It hides the differences between filters for resizing.
_ALIGNING_SIDES = (8, 8, 8, 16, 16, 16, 32, 32)  # A coarse step reaches far, and a fine one is exact.
_LARGEST_CUT = 0.3
_DAMPING = 0.01
# In a plain place, such as the sky, a difference is measured against this fraction of the whole image's variance.
_PLAIN_VARIANCE = 0.3
# An image with less variance than this is blank. The unit is the variance by which images are normalised.
_BLANK_VARIANCE = 1e-5
_TONE_WEIGHT = 0.1


def agreement(firsts: Tensor, seconds: Tensor, first_sizes: Tensor, second_sizes: Tensor) -> Tensor:
    """One number for each pair, which is 1 for equal images, and about 0 or less for unrelated ones.

    The images are (pairs, bands, SIDE, SIDE). The sizes are the heights and widths of their originals.
    """
    sizes = torch.minimum(first_sizes, second_sizes)  # Finer detail than this is in only one of the two.
    seconds = _mirrored_where_closer(firsts, seconds, sizes)
    cuts = _aligning_cuts(firsts.mean(1, keepdim=True), seconds.mean(1, keepdim=True), sizes)
    # Of two tiny images of one size, neither was resized from the other, so their few pixels need not be blurred.
    grey_sizes = torch.where((first_sizes == second_sizes).all(1, keepdim=True), SIDE, sizes)

    def as_compared(images: Tensor, own_cuts: Tensor) -> Tensor:
        """JPEG and WebP keep colour at half the resolution, so it is trusted only that far."""
        grey = images.mean(1, keepdim=True)
        return _shared_part(grey, own_cuts, grey_sizes, SIDE) + _shared_part(images - grey, own_cuts, sizes / 2, SIDE)

    firsts, seconds = as_compared(firsts, cuts), as_compared(seconds, -cuts)
    shared_side = (1 - cuts.abs().sum(2)).prod(1).sqrt()  # A cut costs what it takes from a side, on average.
    return torch.stack([_in_worst_window(firsts, seconds), _in_tone(firsts, seconds), shared_side]).amin(0)


def _shared_part(images: Tensor, cuts: Tensor, sizes: Tensor, side: int) -> Tensor:
    """Cuts the edges off, and resamples the rest to a square of `side` with a Gaussian filter.

    `cuts` is (pairs, 2, 2), with the fractions to cut from the top and bottom, and from the left and right. A negative
    fraction is one that the pair's other image loses. The filter keeps no finer detail than an image of `sizes` has.
    """
    before, after = cuts.clamp(min=0)[..., None, None].unbind(2)
    extent = 1 - before - after
    wanted = before + extent * _centres(side, images)[:, None]
    blur = _BLUR * extent / sizes.clamp(max=side)[..., None, None]
    # The floor keeps the weights clear of denormal numbers, with which a CPU is very slow.
    exponents = (-0.5 * ((wanted - _centres(SIDE, images)) / blur).square()).clamp(min=-30)
    rows, columns = exponents.softmax(-1)[:, :, None].unbind(1)
    return rows @ images @ columns.mT


def _centres(side: int, like: Tensor) -> Tensor:
    return (torch.arange(side, device=like.device) + 0.5) / side


def _variance(images: Tensor) -> Tensor:
    return images.var((2, 3), keepdim=True).mean(1, keepdim=True) + _BLANK_VARIANCE


def _standardised(images: Tensor) -> Tensor:
    """Takes out the brightness of each band, and the contrast of the whole."""
    return (images - images.mean((2, 3), keepdim=True)) / _variance(images).sqrt()


def _mirrored_where_closer(firsts: Tensor, seconds: Tensor, sizes: Tensor) -> Tensor:
    uncut = firsts.new_zeros(len(firsts), 2, 2)
    first, second = (_standardised(_shared_part(images, uncut, sizes, 16)) for images in (firsts, seconds))
    as_it_is, mirrored = ((first * each).sum((1, 2, 3), keepdim=True) for each in (second, second.flip(3)))
    return torch.where(mirrored > as_it_is, seconds.flip(3), seconds)


def _aligning_cuts(firsts: Tensor, seconds: Tensor, sizes: Tensor) -> Tensor:
    """Finds the cuts after which both images show the same, by the steps of Lucas and Kanade."""
    cuts = firsts.new_zeros(len(firsts), 2, 2)
    for side in _ALIGNING_SIDES:
        first = _standardised(_shared_part(firsts, cuts, sizes, side))[:, 0]
        second = _standardised(_shared_part(seconds, -cuts, sizes, side))[:, 0]
        down, across = torch.gradient((first + second) / 2, spacing=1 / side, dim=(1, 2))
        # A cut moves the pixels at its own edge fully, and those at the opposite edge not at all.
        x, y = _centres(side, firsts), _centres(side, firsts)[:, None]
        slopes = torch.stack([down * (1 - y), -down * y, across * (1 - x), -across * x], 1).flatten(2)
        curvature = slopes @ slopes.mT / side**2 + _DAMPING * torch.eye(4, device=firsts.device)
        pull = slopes @ (second - first).flatten(1)[..., None] / side**2
        step, _ = torch.linalg.solve_ex(curvature.cpu(), pull.cpu())  # Four unknowns are not worth a GPU's solver.
        cuts = (cuts + step.to(cuts.device).view(-1, 2, 2)).clamp(-_LARGEST_CUT, _LARGEST_CUT)
    return cuts


def _in_worst_window(firsts: Tensor, seconds: Tensor) -> Tensor:
    def in_windows(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, _WINDOW, _WINDOW // 2)

    firsts, seconds = _standardised(firsts), _standardised(seconds)
    variances = in_windows(firsts**2 + seconds**2) - in_windows(firsts) ** 2 - in_windows(seconds) ** 2
    errors = in_windows((firsts - seconds) ** 2)
    return 1 - (errors.mean(1) / (variances.mean(1) + _PLAIN_VARIANCE)).amax((1, 2))


def _in_tone(firsts: Tensor, seconds: Tensor) -> Tensor:
    """Judges what standardising takes out. Without it, a blank red image would be a copy of a blank blue one."""
    first, second = _variance(firsts).flatten(), _variance(seconds).flatten()
    shifts = (firsts - seconds).mean((2, 3)).square().mean(1) + (first.sqrt() - second.sqrt()).square()
    return 1 - _TONE_WEIGHT * shifts / (first + second)
