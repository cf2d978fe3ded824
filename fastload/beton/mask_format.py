"""What the numbers in a data set's masks mean."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

from fastload.wording import counted, examples

MASK_FIELD = "mask"
MOST_MASK_CLASSES = 4096
Colour = tuple[int, int, int]


class MaskFormat(BaseModel):
    """The field "mask" holds class numbers from 0, and `ignored` where no class counts."""

    model_config = ConfigDict(frozen=True)

    classes: tuple[str, ...]
    colours: tuple[Colour, ...]  # Each class has one, to be drawn in.
    ignored: int = 255  # It is 65,535 if there are more than 255 classes.

    def __str__(self) -> str:
        return f"{counted(len(self.classes), 'mask class')} ({examples(self.classes, 8)})"

    def first(self, count: int) -> "MaskFormat":
        """Gives the format as it was before further classes were appended."""
        return self.model_copy(update={"classes": self.classes[:count], "colours": self.colours[:count]})

    def agrees_with(self, other: "MaskFormat") -> bool:
        """Whether each number that both have means the same. One of them may have further classes."""
        return self.ignored == other.ignored and all(a == b for a, b in zip(self.classes, other.classes, strict=False))


def default_colour(number: int) -> Colour:
    """PASCAL VOC's palette, which deals the number's bits out to the channels, from their highest bits down."""
    red, green, blue = (sum((number >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3))
    return red, green, blue


def describe_shares(classes: Sequence[str], pixels: Sequence[int], most: int = 12) -> str:
    """`pixels` has a count for each class, and then that of the ignored ones. The largest shares come first."""
    total, (*counts, ignored) = max(sum(pixels), 1), pixels
    present = sorted(((count, name) for name, count in zip(classes, counts, strict=True) if count), reverse=True)
    parts = [examples((f"{name} {100 * count / total:.3g}%" for count, name in present), most)] if present else []
    parts += [f"ignored {100 * ignored / total:.3g}%"] if ignored else []
    absent = [name for name, count in zip(classes, counts, strict=True) if not count]
    return "; ".join([*parts, *([f"none of {examples(absent)}"] if absent else [])])
