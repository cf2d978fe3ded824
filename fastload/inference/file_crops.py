"""From one unconverted file to its evaluation crop, which depends on no other file."""

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastload.beton import layout, packing
from fastload.beton.pixels import RGB, Bands, PixelFormat, Range, Rgb8
from fastload.converters.encode.images import Encoding, Prepared, reading_errors
from fastload.converters.encode.parallel import prepare_item
from fastload.converters.encode.rasters import reading, survey
from fastload.converters.encode.rasters.eight_bits import ALL_KINDS
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.errors import BadImageError
from fastload.converters.raster import EIGHT_BITS, Content, Raster
from fastload.converters.samples import Samples
from fastload.converters.source import Item
from fastload.evaluation.whole_images import WholeImage
from fastload.inference import large_jpegs
from fastload.loader.augment.operations.cropping import Placement
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.augment.views import sides_of
from fastload.wording import option

_LARGE_SIDE = 1024  # From this short side on, decoding a JPEG in full would take longer than the model.


class Crop(NamedTuple):
    image: Tensor  # The shape is (bands, height, width). RGB comes as bytes, and native bands as normalised floats.
    remarks: tuple[str, ...]  # Each continues "Some images ...".


def _placement(view: CenterCrop, width: int, height: int) -> Placement:
    rows, columns = sides = sides_of(view.size)
    return Placement(*map(int, view.operation.placement(width, height, columns, rows, sides)))


@dataclass(frozen=True)
class _Decoding(Encoding):
    """Leaves an image at its size, unless it is so large that it must be reduced while it is decoded."""

    view: CenterCrop | None = None  # Without one, nothing is reduced.
    always_reduces_jpegs: ClassVar = True

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        if not (self.view and self.may_reduce(width, height)):
            return width, height
        place = _placement(self.view, width, height)
        return place.resized_width, place.resized_height

    def may_reduce(self, width: int, height: int) -> bool:
        """The converter resizes with the bicubic filter, and before it turns an image upright."""
        view = self.view
        is_alike = view is not None and view.interpolation == "bicubic" and len(set(sides_of(view.size))) == 1
        return is_alike and min(width, height) >= _LARGE_SIDE

    def decode_jpeg(self, content: bytes, size: tuple[int, int], shrink: int) -> NDArray[np.uint8]:
        # Small files gain too little to wait for the decoder to be compiled.
        pixels = large_jpegs.decode(content, size, shrink) if self.may_reduce(*size) else None
        return super().decode_jpeg(content, size, shrink) if pixels is None else pixels


def crop_of(samples: Samples, item: Item, view: CenterCrop, pixels: PixelFormat) -> Crop | str:
    """Gives the crop, or why the file has none. `pixels` is the format to read it in."""
    prepared = _decoded(samples, item, view, pixels)
    if isinstance(prepared, str):
        return prepared
    width, height = prepared.info.width, prepared.info.height
    place = _placement(view, width, height)
    if max(place.resized_width, place.resized_height) > layout.MAX_SIDE:
        return f"{width}×{height} is too narrow to be resized to a short side of {view.short_side}"
    resized = {Rgb8: _resized_picture, Bands: _resized_bands}[type(pixels)](prepared, view, place, pixels)
    rows, columns = sides_of(view.size)
    return Crop(resized.narrow(1, place.offset_y, rows).narrow(2, place.offset_x, columns).clone(), prepared.remarks)


def whole_image_of(
    samples: Samples, item: Item, view: CenterCrop, pixels: PixelFormat
) -> tuple[WholeImage, tuple[str, ...]] | str:
    """As `crop_of`, but the image keeps its size and its type. It comes with the remarks."""
    prepared = _decoded(samples, item, None, pixels)
    if isinstance(prepared, str):
        return prepared
    if pixels.is_like(RGB):
        values = np.frombuffer(prepared.stored, np.uint8).reshape(prepared.info.height, prepared.info.width, 3)
        return WholeImage(values, pixels, view), prepared.remarks
    values, no_data = packing.unpack(prepared.stored)
    return WholeImage(values, pixels, view, no_data), prepared.remarks


def normalised(crops: Tensor, view: CenterCrop, like: Tensor) -> Tensor:
    """Makes a model's input of a Crop's image or a stack of them, with the device and the type of `like`."""
    crops = crops.to(like.device)
    if crops.dtype == torch.uint8:
        mean, std = (torch.tensor(values, device=like.device)[:, None, None] for values in (view.mean, view.std))
        crops = (crops / 255 - mean) / std
    return crops.to(like.dtype)


def _decoded(samples: Samples, item: Item, view: CenterCrop | None, pixels: PixelFormat) -> Prepared | str:
    """With a `view`, a large picture may come already resized for it."""
    prepared: Prepared | str = ""
    if pixels.is_native:
        prepared = prepare_item(samples, item, Encoding(format="raw", pixels=pixels), skips_unreadable=False)
    if pixels.is_like(RGB) and isinstance(prepared, str):  # A model of native 8-bit RGB takes any other picture too.
        prepared = _as_picture(samples, item, view, pixels.scaled)
    return prepared


def _as_picture(samples: Samples, item: Item, view: CenterCrop | None, scaled: dict[str, Range]) -> Prepared | str:
    """A deep image of a kind that `scaled` has no range for gets the one that converting it alone would give."""
    read_once = functools.cache(lambda: _content_of(samples, item))
    alone, remarks = replace(samples, splits={"": [item]}, read=lambda _: read_once()), []
    with suppress(BadImageError, OSError, MemoryError):  # `prepare_item` meets these again, and deals with them.
        raster = read_once()
        if isinstance(raster, Raster) and raster.kind not in (EIGHT_BITS, *scaled) and ALL_KINDS not in scaled:
            scaled = survey.choose(alone, PixelOptions("rgb8"), workers=1, visible=False).scaled
            remarks.append(
                f"are {raster.kind}, and are each scaled by their own range; {option('range')} gives all one"
            )
    decoding = _Decoding(format="raw", pixels=Rgb8(scaled=scaled), view=view)
    prepared = prepare_item(alone, item, decoding, skips_unreadable=False)
    return prepared if isinstance(prepared, str) else prepared._replace(remarks=(*prepared.remarks, *remarks))


def _content_of(samples: Samples, item: Item) -> Content:
    """A deep image is decoded here, so that measuring it and scaling it share that work."""
    content = samples.record(item).image
    with suppress(BadImageError, OSError), reading_errors():  # `prepare_item` words what is wrong with the file.
        return reading.read(content) or content
    return content


def _resized_picture(prepared: Prepared, view: CenterCrop, place: Placement, _: PixelFormat) -> Tensor:
    picture = Image.frombytes("RGB", (prepared.info.width, prepared.info.height), prepared.stored)
    picture = picture.resize((place.resized_width, place.resized_height), Image.Resampling[view.interpolation.upper()])
    return torch.from_numpy(np.array(picture)).movedim(2, 0)


def _resized_bands(prepared: Prepared, view: CenterCrop, place: Placement, pixels: PixelFormat) -> Tensor:
    values, no_data = packing.unpack(prepared.stored)
    values = values[..., pixels.places_of(view.bands)]
    is_present = (values != no_data) & (np.abs(values, dtype=float) < packing.LARGEST_VALUE)
    image = torch.from_numpy(np.where(is_present, (values - view.mean) / view.std, 0)).float().movedim(2, 0)
    sides = place.resized_height, place.resized_width
    return F.interpolate(image[None], sides, mode=view.interpolation, antialias=True)[0]
