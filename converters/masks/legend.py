"""Deciding which class each of the masks' values is. Where the files leave a doubt, the user is asked."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from fastload.beton.mask_format import MOST_MASK_CLASSES, Colour, MaskFormat, default_colour
from fastload.converters.errors import BadImageError
from fastload.converters.masks import values
from fastload.converters.masks.class_tables import ClassTable, MaskClass
from fastload.converters.masks.options import UnclearMasksError
from fastload.converters.masks.survey import WHITES, Survey
from fastload.converters.masks.values import Values
from fastload.data.classes import join_classes
from fastload.errors import UsageError, suggestion
from fastload.wording import counted, examples, option

_BINARY = ("background", "object")
_NAMES_OF_IGNORED = ("ignore", "ignored", "void")
_VOCS_VOID = values.of_colour((224, 224, 192))
_NEARLY_WHITE = range(250, 255)  # Blurring a mask of 0 and 255 gives these, and numbering classes seldom does.


@dataclass(frozen=True)
class Legend:
    format: MaskFormat
    numbers: Mapping[int, int]  # Each value has its class's number, or the format's `ignored`.
    is_by_colour: bool  # If true, a palette's colours count, and not its indices.
    meaning: str  # This is for the plan.

    @property
    def element(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.format.ignored)

    def apply(self, own: Values, palette: Values | None = None) -> NDArray[Any]:
        """Gives each pixel's class number."""
        run_values, lengths = values.runs_of(own)
        if self.is_by_colour and palette is not None:
            run_values = palette[run_values]
        distinct, places = np.unique(run_values, return_inverse=True)
        if unknown := [value for value in distinct.tolist() if value not in self.numbers]:
            raise BadImageError(f"it holds {values.spelled(unknown[0])}, which it did not when it was first read")
        numbers = np.array([self.numbers[value] for value in distinct.tolist()], self.element)[places]
        return np.repeat(numbers, lengths).reshape(own.shape)


class LegendMaker:
    def __init__(
        self, survey: Survey, table: ClassTable | None, ignored: Collection[str] | None, known: MaskFormat | None
    ) -> None:
        """`ignored` is what `--mask-ignored` lists, and `known` is the format of the data set that is appended to."""
        self._survey, self._table, self._given_ignored, self._known = survey, table, ignored, known
        # Without a table, a class is named by its value, also one that the data set has already.
        self._known_by_value = {values.parsed(name): name for name in self._known_classes}
        self._knows_colours = table is None and any(name.startswith("#") for name in self._known_classes)
        self._is_by_colour = self._goes_by_colour()
        self._tally = survey.by_colour if self._is_by_colour else survey.by_index
        self._found = set(self._tally.masks)
        self._has_colours = self._knows_colours or any(map(values.is_colour, self._found))

    def make(self) -> Legend:
        self._require_one_palette()
        classes = self._of_table()
        ignored = self._ignored(classes)
        if self._table is None:
            classes = self._named_by_values(self._found - ignored, ignored)
        elif unknown := self._found - classes.keys() - ignored:
            if unknown == {len(classes)} and classes.keys() == set(range(len(classes))):
                fix = f"Names count from 0, so 0 is now {classes[0].name!r}. If 0 is the background, put that first."
            else:
                fix = "Blends along edges come from smoothing or from JPEG; export such masks again."
            raise UnclearMasksError(
                f"The masks hold what {self._table.origin} does not name: {self._whereabouts(unknown)}. {fix} "
                f"Otherwise name it with {option('mask_classes')}, or pass {self._ignoring(unknown)}."
            )
        classes = {value: each for value, each in classes.items() if value not in ignored}
        mask_format = self._format(classes.values())
        number_of = {name: number for number, name in enumerate(mask_format.classes)}
        numbers = {value: number_of[each.name] for value, each in classes.items()}
        numbers |= dict.fromkeys(ignored, mask_format.ignored)
        return Legend(mask_format, numbers, self._is_by_colour, self._meaning(classes, ignored))

    def _goes_by_colour(self) -> bool:
        """Programs that shrink PNGs give each file a palette of its own, so only its colours still mean anything."""
        survey = self._survey
        if self._knows_colours or (self._table and all(each.value is None for each in self._table.classes)):
            return True
        are_grey = bool(survey.palette) and not any(map(values.is_colour, survey.palette.values()))
        is_shrunk = are_grey and (survey.has_plain_masks or survey.palette_conflict is not None)
        return is_shrunk or any(map(values.is_colour, survey.by_index.masks))

    def _require_one_palette(self) -> None:
        if self._survey.palette_conflict and not self._is_by_colour:
            index, name = self._survey.palette_conflict
            raise UnclearMasksError(
                f"The index {index} has one colour in {self._tally.first_in[index]} and another in {name}, so it may "
                f"not mean one class. If the colours do, name them with {option('mask_classes')}, as in "
                "#000000=background,#804080=road. If the indices do, save the masks as grey."
            )

    def _of_table(self) -> dict[int, MaskClass]:
        classes: dict[int, MaskClass] = {}
        for each in self._table.classes if self._table else ():
            value = each.colour if self._is_by_colour and each.colour is not None else each.value
            if value is not None and classes.setdefault(value, each).name != each.name:
                raise UnclearMasksError(
                    f"Both {classes[value].name!r} and {each.name!r} have the colour {self._spelled(value)}, so the "
                    "masks cannot tell them apart. Export them again, with a colour for each class."
                )
        return classes

    def _ignored(self, classes: Mapping[int, MaskClass]) -> set[int]:
        ignored = {values.NOT_A_NUMBER, *(self._table.ignored if self._table else ())} - classes.keys()
        if self._given_ignored is not None:
            return ignored.union(*(self._values_called(text, classes) for text in self._given_ignored))
        ignored |= {value for value, each in classes.items() if each.name.strip("_").lower() in _NAMES_OF_IGNORED}
        unnamed = self._found - classes.keys() - ignored - self._known_by_value.keys()
        if 0 in unnamed & self._survey.no_data:  # Programs copy that mark from the image, even where 0 is background.
            self._ask(0, "The file marks it as no data, but it may be the background")
        ignored |= unnamed & self._survey.no_data
        if (lowest := min(unnamed - ignored, default=0)) < 0:
            self._ask(lowest, "It is below 0")
        white = max(self._found - ignored, default=0)
        is_doubtful = white in WHITES and white in unnamed and not self._has_colours
        return (
            ignored | {white} if is_doubtful and self._is_ignored(white, self._found - ignored - {white}) else ignored
        )

    def _is_ignored(self, white: int, others: set[int]) -> bool:
        """Beside class numbers, white marks what is ignored. Beside only black, it is the object."""
        if self._survey.palette.get(white) == _VOCS_VOID:
            return True
        if others <= {0} and self._table is None and self._known_classes in ((), _BINARY):
            return False
        if self._tally.has_white_beside_a_class and (self._table or self._are_numbers(others)):
            return True
        if self._table is None:
            self._require_sharp(others)
        self._ask(white, "It may be ignored, or be a class")

    def _values_called(self, text: str, classes: Mapping[int, MaskClass]) -> set[int]:
        if (value := values.parsed(text)) is not None:
            return {value}
        if called := {value for value, each in classes.items() if each.name == text}:
            return called
        names = [each.name for each in classes.values()]
        raise UsageError(
            f"{option('mask_ignored', text)} is no value, colour or class of these masks. "
            + (suggestion(text, names) if names else "Give a value such as 255, or a colour such as #e0e0c0.")
        )

    def _named_by_values(self, found: set[int], ignored: set[int]) -> dict[int, MaskClass]:
        known = self._known_classes
        if found <= {0, *WHITES} and len(found) <= 2 and (known == _BINARY or (not known and max(found, default=0))):
            return {value: MaskClass(_BINARY[bool(value)]) for value in sorted({0, *found})}
        if None in self._known_by_value or (known and self._has_colours != self._knows_colours):
            raise UnclearMasksError(
                f"The data set has {self._known}, and nothing says which of them these masks' values are. Name them "
                f"with {option('mask_classes')}."
            )
        if self._are_numbers(found):  # A class that no mask has keeps its number, so the others keep theirs.
            found = set(range(max(found) + 1)) - ignored
        elif len(found) > 2:
            self._require_sharp(found)
        return {
            value: MaskClass(
                self._known_by_value.get(value) or self._spelled(value), colour=value if self._has_colours else None
            )
            for value in sorted(found)
        }

    def _are_numbers(self, found: set[int]) -> bool:
        """Whether the values count from 0 with few gaps, unlike greys that were chosen to be told apart by eye."""
        found = found | {int(name) for name in self._known_classes if name.isdecimal()}
        is_dense = bool(found) and min(found) >= 0 and max(found) <= 2 * len(found) + 1
        return is_dense and not self._has_colours and max(found) not in (*_NEARLY_WHITE, 255)

    def _require_sharp(self, found: set[int]) -> None:
        blends = (found - self._tally.solid) or (found & {*_NEARLY_WHITE} if 255 in self._found else set())
        if blends:
            raise UnclearMasksError(
                f"The masks look blurred, as by JPEG or smoothing: they hold {counted(len(self._found), 'value')}, "
                f"among them {self._whereabouts(blends)}. If they show a bright object on a dark ground, pass "
                f"{option('mask_threshold', 128)}. If each value is a class, name them with {option('mask_classes')}."
            )

    def _format(self, classes: Collection[MaskClass]) -> MaskFormat:
        known, by_name = self._known, {each.name: each for each in reversed(list(classes))}
        names, _ = join_classes(self._known_classes, list(dict.fromkeys(each.name for each in classes)))
        if len(names) < 2:
            raise UnclearMasksError(
                f"The masks have {counted(len(names), 'class')} beside what is ignored, and segmenting needs two. "
                f"Check that they are the right files, or pass {option('mask_ignored', 'none')}."
            )
        most = 255 if known and known.ignored == 255 else MOST_MASK_CLASSES
        if len(names) > most:
            fix = f"Convert all images anew, without {option('append')}." if known else "Number classes, not objects."
            raise UnclearMasksError(f"That makes {len(names):,} mask classes, and the limit is {most:,}. {fix}")
        colours = list(known.colours if known else ())
        colours += [self._colour_of(by_name[name], n) for n, name in enumerate(names) if n >= len(colours)]
        ignored = known.ignored if known else 255 if len(names) <= 255 else 65_535
        return MaskFormat(classes=tuple(names), colours=tuple(colours), ignored=ignored)

    def _colour_of(self, each: MaskClass, number: int) -> Colour:
        """A palette of greys shows nothing to the eye, so it is not kept."""
        palette = self._survey.palette if any(map(values.is_colour, self._survey.palette.values())) else {}
        index = values.parsed(each.name) if each.value is None else each.value
        colour = each.colour if each.colour is not None or index is None else palette.get(index)
        return default_colour(number) if colour is None else values.as_colour(colour)

    def _meaning(self, classes: Mapping[int, MaskClass], ignored: set[int]) -> str:
        if self._table:
            pairs = (f"{self._spelled(value)} is {each.name}" for value, each in classes.items())
            named = f"named by {self._table.origin}: {examples(pairs, 6)}"
        elif any(each.name == _BINARY[1] for each in classes.values()):
            named = f"where 0 is the background and {max(classes)} the object"
        else:
            named = f"each value a class: {examples(map(self._spelled, classes), 8)}"
        listed = sorted(ignored - ({values.NOT_A_NUMBER} - self._found))
        return f"{named}. Ignored: {examples(map(self._spelled, listed), 8) or 'nothing'}"

    @property
    def _known_classes(self) -> tuple[str, ...]:
        return self._known.classes if self._known else ()

    def _ask(self, value: int, doubt: str) -> NoReturn:
        otherwise = f"name it with {option('mask_classes')}, as in 0=background,{value or 1}=object"
        raise UnclearMasksError(
            f"The masks hold {self._whereabouts([value])}. {doubt}. To ignore it, pass {self._ignoring([value])}. If "
            f"it is a class, {otherwise}" + ("." if self._table else f", or pass {option('mask_ignored', 'none')}.")
        )

    def _ignoring(self, own: Iterable[int]) -> str:
        listed = [*(self._given_ignored or ()), *map(self._spelled, sorted(own)[:5])]
        return option("mask_ignored", ",".join(listed))

    def _whereabouts(self, own: Iterable[int]) -> str:
        first_in, masks = self._tally.first_in, self._tally.masks
        others = {value: f" and {masks[value] - 1:,} more" if masks[value] > 1 else "" for value in sorted(own)}
        return examples((f"{self._spelled(value)} (in {first_in[value]}{more})" for value, more in others.items()), 5)

    def _spelled(self, value: int) -> str:
        return values.spelled(value, self._has_colours)
