"""Starting a conversion again when a sample does not fit the form that was chosen from earlier ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fastload.converters.encode.fields import OutgrownError, Schema
from fastload.converters.encode.rasters.lossless import UnforeseenImageError
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.errors import FastloadError
from fastload.wording import option

Result = TypeVar("Result")


class Attempt(NamedTuple):
    """What the user asked for, and what earlier attempts have learnt about the samples."""

    schema: Schema
    pixel_options: PixelOptions


def until_all_samples_fit(
    write: Callable[[Attempt], Result], pixel_options: PixelOptions, tell: Callable[[str], None]
) -> Result:
    """Each new attempt stores some key or the pixels in a wider form, or gives up, so there are few."""
    attempt = Attempt(Schema(), pixel_options)
    while True:
        try:
            return write(attempt)
        except OutgrownError as error:
            tell(str(error))
            attempt = attempt._replace(schema=error.schema)
        except UnforeseenImageError as error:
            if error.name in (known := attempt.pixel_options.unforeseen):  # Appending keeps the data set's format.
                pixels, effect = (
                    ("native", "leave such images out")
                    if error.is_native
                    else ("rgb8", "reduce such images to 8-bit RGB")
                )
                raise FastloadError(
                    f"{error} Convert it to another {option('out')}, or pass {option('pixels', pixels)} to {effect}."
                ) from None
            tell(f"{error} Starting again.")
            attempt = attempt._replace(pixel_options=replace(pixel_options, unforeseen=(*known, error.name)))
