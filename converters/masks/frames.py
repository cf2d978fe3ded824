"""How an image or a mask lies, and whether the two cover the same pixels."""

import io
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from fastload.converters.encode import pictures
from fastload.converters.encode.rasters import reading
from fastload.converters.errors import BadImageError
from fastload.converters.masks.options import UnclearMasksError
from fastload.converters.raster import SWAPS_SIDES, UPRIGHT, Content
from fastload.wording import option

_ORIENTATION, _PIXEL_SCALE, _TIE_POINT, _TRANSFORMATION = 274, 33550, 33922, 34264


class Frame(NamedTuple):
    size: tuple[int, int]  # These are the width and the height as the file stores them.
    turn: Image.Transpose | None = None  # This brings it upright.
    # A GeoTIFF has the map's x and y at three of its corners.
    corners: tuple[tuple[float, float], ...] = ()

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.turn in SWAPS_SIDES else self.size


def frame_of(content: Content) -> Frame:
    if isinstance(content, bytes):
        if content.startswith(reading.TIFF_SIGNATURES):
            return frame_of_tiff(io.BytesIO(content))
        with suppress(BadImageError):  # Pillow does not open every raster.
            content = pictures.open_image(content)
    if isinstance(content, Image.Image):
        return Frame(content.size, pictures.turn_of(content))
    raster = reading.read_any(content)
    return Frame((raster.width, raster.height))


def frame_of_tiff(file: IO[bytes]) -> Frame:
    import tifffile

    file.seek(0)
    page: Any = tifffile.TiffFile(file, _multifile=False).pages.first
    width, height, tag = page.imagewidth, page.imagelength, page.tags.valueof
    pixels, corners = np.array([[0, 0], [width, 0], [0, height]]), np.empty((0, 2))
    if (matrix := tag(_TRANSFORMATION)) is not None:
        matrix = np.reshape(matrix, (4, 4))
        corners = pixels @ matrix[:2, :2].T + matrix[:2, 3]
    elif (scale := tag(_PIXEL_SCALE)) is not None and (point := tag(_TIE_POINT)) is not None:
        corners = (pixels - point[:2]) * (scale[0], -scale[1]) + point[3:5]
    return Frame((width, height), UPRIGHT.get(tag(_ORIENTATION)), tuple((x, y) for x, y in corners.tolist()))


def turn_of_mask(mask: Frame, image: Frame, orientation: str | None, name: str) -> Image.Transpose | None:
    """Gives the turn that lays the mask on the upright image. Raises BadImageError if none does.

    Some annotation tools show an image as its EXIF orientation says, and others as it is stored. A mask without an
    orientation of its own shows which only by its shape, and then only if the turn swaps unequal sides.
    """
    turns = {"stored": image.turn, "upright": None}
    candidates = {mask.turn} if mask.turn is not None else {turns[orientation]} if orientation else {*turns.values()}
    fitting = [turn for turn in candidates if Frame(mask.size, turn).upright_size == image.upright_size]
    if not fitting:
        raise BadImageError("it is {}×{}, and the image {}×{}".format(*mask.upright_size, *image.upright_size))
    if len(fitting) > 1:
        raise UnclearMasksError(
            f"{name} is turned by its EXIF orientation, and its mask does not show which way it was drawn. Pass "
            f"{option('mask_orientation', 'upright')} if the masks fit the images as a viewer shows them, or "
            f"{option('mask_orientation', 'stored')} if they fit the pixels as the files store them."
        )
    if mask.corners and image.corners:
        pixel = np.hypot(*np.subtract(image.corners[1], image.corners[0])) / image.size[0]
        # This allows for one file that counts from a pixel's centre, where the other counts from its corner.
        if np.abs(np.subtract(mask.corners, image.corners)).max() > 0.75 * pixel:
            raise BadImageError("its georeference is not the image's; warp it to that grid")
    return fitting[0]
