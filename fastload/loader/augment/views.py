"""A view: some crops of one size, and the operations that make them. It is checked when it is built."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from fastload.loader.augment.operations.base import Operation, Stage
from fastload.loader.augment.operations.cropping import CenterCrop, RandomCrop, Resize
from fastload.loader.augment.operations.turning import QuarterTurns
from fastload.settings import Settings
from fastload.wording import counted

Size = Annotated[int, Field(ge=1, le=4096)]
Shape = Size | tuple[Size, Size]  # A pair is the height and the width.

_MOST_OPERATIONS = 64
# The second use of an operation in a view, and each later one, takes a stream this much further on.
STREAMS = 64
_ORDER_OF_STAGES = (
    "A view has one crop, then flips and quarter turns, then Rotate and RandAugment, then RandomErasing, and then your "
    "own operations. Colour changes go anywhere between the crop and RandomErasing"
)


def sides_of(shape: int | tuple[int, int]) -> tuple[int, int]:
    return (shape, shape) if isinstance(shape, int) else shape


def scaled(shape: int | tuple[int, int], factor: float, multiple: int) -> int | tuple[int, int]:
    """Each side goes to the nearest `multiple`."""
    height, width = (max(round(side * factor / multiple), 1) * multiple for side in sides_of(shape))
    return height if isinstance(shape, int) else (height, width)


class Group(NamedTuple):
    """The shape of one view's crops."""

    crops: int
    height: int
    width: int


class View(Settings):
    """`count` crops of `size`, each made by `ops` with its own random choices.

    An operation is one of `fastload.ops`, or a function `(images, random)` of your own, which follows those.
    """

    size: Shape = 224
    count: int = Field(default=1, ge=0, le=256)
    ops: Sequence[Any] = Field(default=(), max_length=_MOST_OPERATIONS)

    def __hash__(self) -> int:
        return hash((self.size, self.count))  # A user's operation need not be hashable.

    @field_validator("ops", mode="before")
    @classmethod
    def _ops_are_listed(cls, ops: Any) -> Any:
        if not isinstance(ops, list | tuple):
            raise ValueError("give a list of operations, as in ops=[ops.RandomResizedCrop(), ops.HorizontalFlip()]")
        return tuple(ops)

    @model_validator(mode="after")
    def _can_be_rendered(self) -> Self:
        for place, op in enumerate(self.ops):
            if isinstance(op, Operation):
                self._check_built_in(op)
            else:
                _check_own(op)
            for earlier in self.ops[:place]:
                if not _may_follow(_stage(op), _stage(earlier)):
                    raise ValueError(f"{name_of(op)} cannot follow {name_of(earlier)}. {_ORDER_OF_STAGES}")
        return self

    def _check_built_in(self, op: Operation) -> None:
        if not type(op).__module__.startswith("fastload."):
            raise ValueError(f"{name_of(op)} is a subclass of a built-in operation. Write a function (images, random)")
        if isinstance(op.chances, tuple) and len(op.chances) != self.count:
            raise ValueError(
                f"{name_of(op)} has {counted(len(op.chances), 'probability')} for {counted(self.count, 'crop')}. Give "
                "one each"
            )
        if isinstance(op, CenterCrop) and op.short_side(*sides_of(self.size)) < min(sides_of(self.size)):
            raise ValueError(f"resize ({op.resize}) must be at least size ({min(sides_of(self.size))})")

    @property
    def group(self) -> Group:
        return Group(self.count, *sides_of(self.size))

    @property
    def built_in(self) -> list[tuple[Operation, int]]:
        """The built-in operations that can have an effect, each with its stream of random numbers."""
        ops = [op for op in self.ops if isinstance(op, Operation)]
        if not any(op.stage == Stage.CROP for op in ops):
            ops.insert(0, Resize())
        uses: Counter[type] = Counter()
        streams = []
        for op in ops:
            streams.append(op.stream + STREAMS * uses[type(op)])
            uses[type(op)] += 1
        return [(op, stream) for op, stream in zip(ops, streams, strict=True) if self.count and op.can_happen]

    @property
    def own(self) -> list[Callable[..., Any]]:
        return [op for op in self.ops if not isinstance(op, Operation)]

    @property
    def smallest_image(self) -> tuple[int, int]:
        """The least height and width that an image must have."""
        kinds, sides = {type(op) for op, _ in self.built_in}, sides_of(self.size)
        if RandomCrop not in kinds:
            return 1, 1
        return (max(sides), max(sides)) if QuarterTurns in kinds else sides


def name_of(op: Any) -> str:
    return getattr(op, "__name__", type(op).__name__)


def _stage(op: Any) -> Stage:
    return op.stage if isinstance(op, Operation) else Stage.OWN


def _may_follow(stage: Stage, earlier: Stage) -> bool:
    if stage == Stage.CROP:
        return False
    return stage >= earlier or (stage, earlier) in ((Stage.TURN, Stage.COLOUR), (Stage.COLOUR, Stage.WARP))


def _check_own(op: Any) -> None:
    if isinstance(op, type):
        raise ValueError(f"{op.__name__} is a class. Write {op.__name__}() to make an operation of it")
    if not callable(op):
        raise ValueError(f"{op!r} is not an operation. Use those of fastload.ops, or a function (images, random)")
    # torchvision's transforms take any arguments, but draw from the global generator, once for the whole batch.
    if type(op).__module__.startswith("torchvision.") or not _takes_two_arguments(getattr(op, "forward", op)):
        raise ValueError(
            f"{name_of(op)} does not take (images, random). Wrap it in a function that does, and that draws any random "
            "numbers from `random`"
        )


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("images", "random")
    except (TypeError, ValueError):
        return False
    return True
