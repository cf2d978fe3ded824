"""Telling the user how the pixels are stored."""

import re
from collections.abc import Iterator

from fastload.beton.pixels import RGB, PixelFormat, Range
from fastload.converters.encode.rasters import slides
from fastload.converters.samples import Samples
from fastload.terminal import counted, examples
from fastload.wording import option

_BAND_IN_NAME = re.compile(r"(?:^|[/_-])(B\d\d?A?|ch\d\d?|w\d)(?!\d)[^/]*$")


def describe_pixels(pixels: PixelFormat, given_range: Range | None) -> list[str]:
    if pixels.is_native:
        unclipped = (
            f"{option('range')} only sets their black and white; to clip to it, pass {option('pixels', 'rgb8')}."
        )
        for_rgb = f"To evaluate a model of photographs on them, pass {option('pixels', 'rgb8')}."
        advice = f" {unclipped}" if given_range else f" {for_rgb}" if RGB.adapts_to(pixels) else ""
        return [f"Storing {pixels} without loss.{advice}", *pixels.table()[1:]]
    ranges = (f"{kind} images from {low:g}:{high:g}" for kind, (low, high) in pixels.scaled.items())
    advice = f"{option('range')} chooses another range, and {option('pixels', 'native')} keeps their values."
    return [f"Scaling to 8-bit RGB: {', '.join(ranges)}. {advice}"] if pixels.scaled else []


def forgotten_options(samples: Samples, pixels: PixelFormat) -> Iterator[str]:
    """Hints at --tile or --bands where the files' names suggest that the user has forgotten them."""
    items = list(samples.items())
    if whole := [item.name for item in items if item.name.lower().endswith(slides.SUFFIXES) and item.size]:
        yield (
            f"{counted(len(whole), 'slide')}, such as {whole[0]}, would be stored whole. {option('tile', 256)} cuts "
            "slides up."
        )
    if len(pixels.bands) == 1 or pixels.scaled:
        bands = {found and found[1] for found in (_BAND_IN_NAME.search(item.name) for item in items[:1000])}
        if None not in bands and len(bands) > 1:
            yield (
                f"Each file becomes a sample. If {examples(sorted(map(str, bands)))} are bands, {option('bands')} "
                "joins them."
            )
