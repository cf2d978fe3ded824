"""The size of an image that was never converted, as a viewer shows it."""

import numpy as np
from PIL import Image

from fastload.converters.encode import pictures
from fastload.converters.encode.rasters import reading
from fastload.converters.errors import retrying
from fastload.converters.raster import SWAPS_SIDES
from fastload.converters.samples import Samples
from fastload.converters.source import Item


def size_of(samples: Samples, item: Item) -> tuple[int, int]:
    """The height and the width. The image must be known to be usable."""
    content = retrying(lambda: samples.record(item), item.name).image
    if (raster := reading.read(content)) is not None:
        return raster.height, raster.width
    if isinstance(content, np.ndarray):
        return content.shape[0], content.shape[1]
    assert isinstance(content, bytes | Image.Image)
    image = pictures.open_image(content) if isinstance(content, bytes) else content
    # Pillow turns a TIFF itself as it decodes it. Other formats need not be decoded.
    turn = pictures.loaded(image) if image.format == "TIFF" else pictures.turn_of(image)
    return (image.width, image.height) if turn in SWAPS_SIDES else (image.height, image.width)
