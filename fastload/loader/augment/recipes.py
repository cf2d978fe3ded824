"""What to make of each image. A recipe is a list of views; the named ones are short ways to write such lists."""

from collections.abc import Sequence
from types import FunctionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from fastload.beton.pixels import MOST_BANDS
from fastload.errors import UsageError
from fastload.loader.augment.operations import bands, colours, cropping, turning
from fastload.loader.augment.operations.base import Operation
from fastload.loader.augment.operations.erasing import RandomErasing
from fastload.loader.augment.operations.randaugment import Layers, Magnitude, RandAugment
from fastload.loader.augment.views import Shape, View, sides_of
from fastload.settings import Names, PositiveRange, Settings, Share

Deviation = Annotated[float, Field(gt=0)]
Alpha = Annotated[float, Field(ge=0, le=100)]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MOST_CROPS = 1024
_CODE = (FunctionType, classmethod, property)


class Mixing(NamedTuple):
    mixup: float
    cutmix: float
    probability: float


class Recipe(Settings):
    """The base of all recipes. A subclass adds its settings, and writes `views`."""

    # For 8-bit RGB these are shares of 255. For other native images they are in the stored values' units. Native
    # images have their stored statistics as the default.
    mean: tuple[float, ...] = Field(default=IMAGENET["mean"], min_length=1, max_length=MOST_BANDS)
    std: tuple[Deviation, ...] = Field(default=IMAGENET["std"], min_length=1, max_length=MOST_BANDS)
    bands: Names = Field(default=(), max_length=MOST_BANDS)  # Of native images, these are taken. The default is all.
    # If true, a recipe of just one crop gives one tensor of (batch, bands, height, width), in place of a tuple.
    unwraps_one_crop: ClassVar[bool] = False

    def views(self) -> Sequence[View]:
        """The views to make of each image. Everything else follows from these."""
        raise UsageError(f"{type(self).__name__} has no views. Write a `views` method that returns a list of View.")

    @model_validator(mode="after")
    def _can_be_rendered(self) -> Self:
        self._refuse_what_would_be_ignored()
        views = self.views()
        if not isinstance(views, list | tuple) or not all(isinstance(view, View) for view in views):
            raise ValueError(f"{type(self).__name__}.views must return a list of fastload.View, not {views!r:.80}")
        if not 0 < (crops := sum(view.count for view in views)) <= _MOST_CROPS:
            raise ValueError(f"A recipe needs 1 to {_MOST_CROPS:,} crops of each image, and this one has {crops:,}")
        return self

    def _refuse_what_would_be_ignored(self) -> None:
        kind = type(self)
        ours = next(
            base for base in kind.__mro__ if issubclass(base, Recipe) and base.__module__.startswith("fastload.")
        )
        if callable(self) and kind is not ours:
            raise ValueError(f"{kind.__name__}.__call__ is never used. Make it an operation of a View, in `views`")
        # Any code of the subclass, such as a validator, may use its settings. pydantic writes each class a __hash__.
        members = [member for base in set(kind.__mro__) - set(ours.__mro__) for member in vars(base).items()]
        has_code = any(isinstance(code, _CODE) and name != "__hash__" for name, code in members)
        if not has_code and (new := [name for name in kind.model_fields if name not in ours.model_fields]):
            raise ValueError(f"{kind.__name__} adds the setting '{new[0]}', but no `views` method that uses it")

    def view_groups(self) -> list[tuple[int, Any]]:
        """The count and the size of each view."""
        return [(view.count, view.size) for view in self.views()]

    @property
    def largest_size(self) -> int:
        """The longest side of any crop."""
        return max(max(sides_of(view.size)) for view in self.views() if view.count)

    @property
    def gives_one_tensor(self) -> bool:
        return self.unwraps_one_crop and [view.count for view in self.views()] == [1]

    @property
    def mixing(self) -> Mixing | None:
        """Any recipe that has the settings of `ForTraining` mixes."""
        mixup, cutmix = getattr(self, "mixup", 0), getattr(self, "cutmix", 0)
        return Mixing(mixup, cutmix, getattr(self, "mix_probability", 1)) if mixup or cutmix else None

    def resized(self, size: int, multiple: int) -> "Recipe":
        """With `size` as the longest side. Other sides keep their proportion, to the nearest `multiple`."""
        views = [view.model_copy(update={"size": self._scaled(view.size, size, multiple)}) for view in self.views()]
        shared = {name: getattr(self, name) for name in Views.model_fields if name in self._settled}
        return Views(**shared | {"listed": views})

    @property
    def _settled(self) -> set[str]:
        """All settings but a normalisation that is still left to the data."""
        left = {name for name, usual in IMAGENET.items() if getattr(self, name) == usual} - self.model_fields_set
        return type(self).model_fields.keys() - left

    def _scaled(self, shape: int | tuple[int, int], size: int, multiple: int) -> int | tuple[int, int]:
        longest = self.largest_size
        height, width = (
            size if side == longest else max(round(side * size / longest / multiple), 1) * multiple
            for side in sides_of(shape)
        )
        return height if isinstance(shape, int) else (height, width)


class ForTraining(Recipe):
    """The settings that concern whole samples, not one of their views."""

    mixup: Alpha = 0.0  # A sample's share is drawn from Beta(alpha, alpha). 0 turns this off.
    cutmix: Alpha = 0.0
    mix_probability: Share = 1.0
    mask_fill: int | float = 0  # Masks get this value where a rotation or a shift shows what lies outside them.


class Views(ForTraining):
    """Any views. A batch's `images` is a tuple with one (count, batch, bands, height, width) tensor for each."""

    listed: tuple[Any, ...] = ()

    def __init__(self, /, *views: View, **settings: Any) -> None:
        settings.setdefault("listed", views)
        super().__init__(**settings)

    @model_validator(mode="before")
    @classmethod
    def _lists_views(cls, values: dict[str, Any]) -> dict[str, Any]:
        if wrong := [view for view in values["listed"] if not isinstance(view, View)]:
            raise ValueError(f"Views takes one View after another, as in Views(View(), View()), not {wrong[0]!r:.60}")
        return values

    def views(self) -> Sequence[View]:
        return self.listed


class Augmentation(ForTraining):
    """The operations that MultiCrop and Supervised offer as settings. They run in the order of this list."""

    # A field's usual operations become the defaults of the settings below, once the recipe meets its data.
    augment: Literal["satellite", "microscopy", "xray", "pathology"] | None = None
    resize_crops: bool = True  # If false, a crop is a box of its own size, and scale and ratio do not apply.
    ratio: PositiveRange = (3 / 4, 4 / 3)
    flip_probability: Share = 0.5
    vertical_flip_probability: Share = 0.0
    rotate_probability: Share = 0.0  # This is for one, two or three quarter turns.
    rotate_degrees: turning.Degrees = 0.0  # Every crop is turned by up to this much, either way.
    stain_probability: Share = 0.0
    stain_shift: Share = 0.05
    randaugment: tuple[Layers, Magnitude] | None = None
    jitter_probability: Share = 0.0
    brightness: colours.Strength = 0.4
    contrast: colours.Strength = 0.4
    saturation: colours.Strength = 0.2
    hue: colours.HueStrength = 0.1
    band_jitter_probability: Share = 0.0  # This too has the strengths of brightness and contrast, up to 1.
    band_drop_probability: Share = 0.0
    grey_probability: Share = 0.0
    blur_sigma: PositiveRange = (0.1, 2.0)
    erase_probability: Share = 0.0

    def _operations(self, scale: tuple[float, float], blur: Any, solarize: Any) -> list[Operation]:
        """`blur` and `solarize` are probabilities. Operations that can have no effect are left out."""
        layers, magnitude = self.randaugment or (1, 0)
        strengths = {name: getattr(self, name) for name in ("brightness", "contrast", "saturation", "hue")}
        for_bands = {name: min(strengths[name], 1.0) for name in ("brightness", "contrast")}
        operations = [
            cropping.RandomResizedCrop(scale=scale, ratio=self.ratio) if self.resize_crops else cropping.RandomCrop(),
            turning.HorizontalFlip(probability=self.flip_probability),
            turning.VerticalFlip(probability=self.vertical_flip_probability),
            turning.QuarterTurns(probability=self.rotate_probability),
            turning.Rotate(degrees=self.rotate_degrees, probability=1 if self.rotate_degrees else 0),
            colours.StainJitter(shift=self.stain_shift, probability=self.stain_probability),
            RandAugment(layers=layers, magnitude=magnitude, probability=0.5 if self.randaugment else 0),
            colours.ColorJitter(**strengths, probability=self.jitter_probability),
            bands.BandJitter(**for_bands, probability=self.band_jitter_probability),
            bands.BandDrop(probability=self.band_drop_probability),
            colours.Grayscale(probability=self.grey_probability),
            colours.GaussianBlur(sigma=self.blur_sigma, probability=blur),
            colours.Solarize(probability=solarize),
            RandomErasing(probability=self.erase_probability),
        ]
        return [operation for operation in operations if operation.can_happen]


class MultiCrop(Augmentation):
    """DINOv2's augmentation: two global crops and several local ones."""

    global_size: Shape = 224
    local_size: Shape = 96
    local_crops: int = Field(default=8, ge=0, le=256)
    global_scale: PositiveRange = (0.32, 1.0)  # A scale is a share of the image's area.
    local_scale: PositiveRange = (0.05, 0.32)
    jitter_probability: Share = 0.8
    grey_probability: Share = 0.2
    # The three values are for the first global crop, the second global crop and the local crops.
    blur_probabilities: tuple[Share, Share, Share] = (1.0, 0.1, 0.5)
    solarize_probabilities: tuple[Share, Share, Share] = (0.0, 0.2, 0.0)

    def views(self) -> Sequence[View]:
        blur, solarize = self.blur_probabilities, self.solarize_probabilities
        for_local_crops = self._operations(self.local_scale, blur[2], solarize[2])
        return [
            View(size=self.global_size, count=2, ops=self._operations(self.global_scale, blur[:2], solarize[:2])),
            View(size=self.local_size, count=self.local_crops, ops=for_local_crops),
        ]

    @property
    def largest_size(self) -> int:
        """The global crops count as the largest, whatever the size of the others."""
        return max(sides_of(self.global_size))

    def resized(self, size: int, multiple: int) -> Self:
        sizes = {name: self._scaled(getattr(self, name), size, multiple) for name in ("global_size", "local_size")}
        return self.model_copy(update=sizes)


class Supervised(Augmentation):
    """One crop of each image: by default a random resized crop and a horizontal flip."""

    size: Shape = 224
    scale: PositiveRange = (0.08, 1.0)
    blur_probability: Share = 0.0
    solarize_probability: Share = 0.0
    unwraps_one_crop: ClassVar = True

    def views(self) -> Sequence[View]:
        return [
            View(size=self.size, ops=self._operations(self.scale, self.blur_probability, self.solarize_probability))
        ]

    def resized(self, size: int, multiple: int) -> Self:
        return self.model_copy(update={"size": self._scaled(self.size, size, multiple)})


class CenterCrop(Recipe):
    """The evaluation view. It resizes the short side to `resize`, or 256/224 of `size`, and keeps the centre.

    `squash`, `interpolation` and `rounding` are those of `ops.CenterCrop`.
    """

    size: Shape = 224
    resize: int | None = Field(default=None, ge=1, le=16_384)
    squash: bool = False
    interpolation: cropping.Interpolation = "bicubic"
    rounding: cropping.Rounding = "even"
    unwraps_one_crop: ClassVar = True

    def views(self) -> Sequence[View]:
        return [View(size=self.size, ops=[self.operation])]

    @property
    def operation(self) -> cropping.CenterCrop:
        return cropping.CenterCrop(**{name: getattr(self, name) for name in cropping.CenterCrop.model_fields})

    @property
    def short_side(self) -> int:
        return self.operation.short_side(*sides_of(self.size))

    def resized(self, size: int, multiple: int) -> Self:
        shape = self._scaled(self.size, size, multiple)
        resize = round(self.short_side * min(sides_of(shape)) / min(sides_of(self.size)))
        return self.model_copy(update={"size": shape, "resize": resize})


NAMED: dict[str, type[Recipe]] = {"multicrop": MultiCrop, "supervised": Supervised, "center": CenterCrop}
