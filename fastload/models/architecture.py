"""The interface of a backbone. docs/extending.md shows how to add one."""

from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from fastload.errors import FastloadError, summary_of
from fastload.settings import Settings

Tensors = dict[str, Tensor]
# These are one vector for each image, (images, width), and the grid of tokens, (images, rows, columns, width), if any.
VectorsAndGrid = tuple[Tensor, Tensor | None]


class Translation(NamedTuple):
    """A model in another library's terms."""

    tensors: Tensors
    config: dict[str, Any]  # For timm these are the fields of TimmArchitecture, and for transformers its config.json.
    notes: tuple[str, ...] = ()  # The user is told these.


class Architecture(Settings):
    """A kind of backbone in one shape. Checkpoints store its fields, and build the module again from them.

    A subclass writes `build` and `features`. The module stays a plain one, and keeps this object as its `settings`.
    Widths are not declared, but read off the features of a blank image. The trainer finds the blocks by itself.

    The defaults describe any module that maps images to vectors.
    """

    def __str__(self) -> str:
        return type(self).__name__

    # ---- Building

    def build(self, bands: int) -> nn.Module:
        """A module with random weights, for images of that many bands."""
        raise FastloadError(f"{self} needs a `build` method that returns its module.")

    def build_seeded(self, bands: int, seed: int) -> nn.Module:
        """The trainer seeds torch's generator, so only a module that draws from others needs the run's seed."""
        return self.build(bands)

    def load(self, bands: int, tensors: Tensors) -> nn.Module:
        """A module in fp32 with these weights. It may share their memory."""
        module = self.build(bands)
        try:
            module.load_state_dict(tensors)
        except RuntimeError as error:
            raise FastloadError(
                f"The saved weights do not fit {self!r} ({summary_of(error)}). Use the code and the size that they "
                "were trained with."
            ) from None
        return module

    def confirmed(self, module: nn.Module, size: int, bands: int) -> Self | None:
        """The architecture that builds `module` again, or None if there is none."""
        return self

    def drop_unused(self, module: nn.Module) -> None:
        """Removes or freezes the parameters that `features` does not use, before the module is trained through it."""

    # ---- The images that it takes

    def size_multiple(self) -> int:
        """Its patch or stride, if the sides of an image must be multiples of that."""
        return 1

    def has_fixed_size(self) -> bool:
        """Whether a module takes only the size that `at_size` was given."""
        return False

    def at_size(self, size: int) -> Self:
        """The architecture for square images of that side."""
        return self

    def first_convolutions(self) -> tuple[str, ...]:
        """The layers that see the image. With their names, weights for RGB can be adapted to other bands."""
        return ()

    def prefers_channels_last(self) -> bool:
        """Convolutions train fastest on images in that memory format."""
        return False

    # ---- What it gives

    def features(self, module: Any, images: Tensor) -> VectorsAndGrid:
        """`images` are normalised, and have the shape (images, bands, height, width)."""
        return module(images), None

    def vectors(self, module: Any, images: Tensor) -> Tensor:
        """Override this only where the vectors alone cost less than `features`."""
        return self.features(module, images)[0]

    def vectors_without_layout(self, module: Any, images: Tensor) -> Tensor:
        """What is compared between crops. Override this where `vectors` also say where in the image things are."""
        return self.vectors(module, images)

    def last_blocks(self, module: Any, images: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
        """The vectors and the grid after each of the last blocks, for the linear probe. It can do without them."""
        return []

    def attention(self, module: Any, images: Tensor) -> Tensor | None:
        """(images, rows × columns): how much each token of the grid counts in the vector, for `show`."""
        return None

    # ---- Other libraries

    def translate(self, library: str, tensors: Tensors) -> Translation | None:
        """The model as "timm" or "huggingface" names it, if that library can build it. ONNX needs no names."""
        return None
