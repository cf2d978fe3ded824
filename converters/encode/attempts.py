"""Starting a conversion again when a sample does not fit the form that was chosen from earlier ones."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from fastload.converters.encode.fields import OutgrownError, Schema
from fastload.converters.encode.rasters.survey import PixelWishes

Result = TypeVar("Result")


class Attempt(NamedTuple):
    """What the user asked for, and what earlier attempts have learnt about the samples."""

    schema: Schema
    pixel_wishes: PixelWishes


def until_all_samples_fit(
    write: Callable[[Attempt], Result], wishes: PixelWishes, tell: Callable[[str], None]
) -> Result:
    """Each new attempt stores some key in a wider form, or gives it up, so there are few."""
    attempt = Attempt(Schema(), wishes)
    while True:
        try:
            return write(attempt)
        except OutgrownError as error:
            tell(str(error))
            attempt = attempt._replace(schema=error.schema)
