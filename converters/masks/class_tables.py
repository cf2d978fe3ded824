"""What names a mask's values: a table, a list in an option, or a public data set's own convention."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fastload.converters.labels import parsing
from fastload.converters.labels.names import class_name, words
from fastload.converters.labels.tables import Table
from fastload.converters.masks import values
from fastload.errors import UsageError
from fastload.wording import option

# CVAT, Roboflow, CamVid and DeepGlobe, ADE20K and labelme define these files as the classes of their masks.
STANDARD_NAMES = ("labelmap.txt", "_classes.csv", "class_dict.csv", "objectInfo150.txt", "class_names.txt")
CITYSCAPES_ENDING = "_gtFine_labelIds.png"
_CITYSCAPES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"},
    **{27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}
_VOC = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
# Where several columns could play a role, the earlier heading wins.
_HEADINGS = {
    "value": ("pixelvalue", "value", "pixel", "index", "idx", "id", "classid", "labelid"),
    "name": ("name", "classname", "class", "labelname", "label", "category"),
    "colour": ("colour", "color", "rgb", "colorrgb", "hex"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}
_LABELMAP_LINE = re.compile(r"([^:]+):\s*(\d+\s*,\s*\d+\s*,\s*\d+)\s*(:.*)?")
_FORMS = "Give it the headings value,name or name,r,g,b, or lines such as road:128,64,128, or only a name on each line."


class MaskClass(NamedTuple):
    name: str
    value: int | None = None  # This is its index or its grey.
    colour: int | None = None  # This is the colour's value.


class ClassTable(NamedTuple):
    origin: str  # This continues "named by ...".
    classes: Sequence[MaskClass]
    ignored: Collection[int] = ()


def of_list(entries: Sequence[str], origin: str) -> ClassTable:
    """Either each entry is VALUE=NAME, or they are the names of 0, 1, 2 and so on."""
    pairs = [(values.parsed(value.strip()), name.strip()) for value, _, name in (e.partition("=") for e in entries)]
    if not any("=" in entry for entry in entries):
        pairs = list(enumerate(entries))
    for entry, (value, name) in zip(entries, pairs, strict=True):
        if value is None or not name:
            raise UsageError(
                f"{origin} has the entry {entry!r}. List names, as in background,road, or give each its value or "
                "colour, as in 0=background,255=road or #000000=background,#804080=road."
            )
    by_colour = any(entry.startswith("#") and "=" in entry for entry in entries)
    classes = [MaskClass(name, None, value) if by_colour else MaskClass(name, value) for value, name in pairs]
    return joined([ClassTable(origin, classes)])


def read(table: Table) -> ClassTable:
    try:
        classes = _classes_in(parsing.read_text(table))
    except (ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read the masks' classes from {table}: {error}") from None
    return joined([ClassTable(table.name, classes)])


def joined(tables: Sequence[ClassTable]) -> ClassTable:
    """Several values may have one name, and are then one class. One value cannot have two."""
    seen: dict[tuple[int, bool], tuple[str, str]] = {}
    classes = [(each._replace(name=class_name(each.name)), table.origin) for table in tables for each in table.classes]
    for each, origin in classes:
        value, is_colour = (each.colour, True) if each.value is None else (each.value, False)
        assert value is not None
        name, first_origin = seen.setdefault((value, is_colour), (each.name, origin))
        if name != each.name:
            raise UsageError(
                f"{values.spelled(value, is_colour)} is {name!r} in {first_origin}, and {each.name!r} in {origin}. "
                f"Give each value one name, in a table for {option('mask_classes')}."
            )
    return ClassTable(tables[0].origin, list(dict.fromkeys(each for each, _ in classes)), tables[0].ignored)


def of_public_set(mask_names: Collection[str], found: ClassTable | None) -> ClassTable | None:
    """Nothing in their pixels tells these conventions, but the names of their files do."""
    if all(name.endswith(CITYSCAPES_ENDING) for name in mask_names):
        classes = [MaskClass(name, index) for index, name in _CITYSCAPES.items()]
        return found or ClassTable("Cityscapes' convention", classes, sorted(set(range(34)) - set(_CITYSCAPES)))
    if all(re.search(r"(^|/)ADE_(train|val)_\d{8}\.png$", name) for name in mask_names):
        numbered = ClassTable("ADE20K's convention", [MaskClass(str(index), index) for index in range(1, 151)])
        return (found or numbered)._replace(ignored=[0])
    if all(re.search(r"SegmentationClass(Aug)?/(20(0[7-9]|1[0-2])_\d{6})\.png$", name) for name in mask_names):
        return found or of_list(_VOC, "PASCAL VOC's convention")._replace(ignored=[255])
    return found


def _classes_in(text: str) -> list[MaskClass]:
    """Raises ValueError."""
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;"')]
    for separator in ",\t;|":
        if classes := _under_headings(text, separator):
            return classes
    lines = [(number, line) for number, line in lines if not line.startswith("#")]
    if not lines:
        raise ValueError(f"it has none. {_FORMS}")
    is_labelmap = any(_LABELMAP_LINE.fullmatch(line) for _, line in lines)
    classes = []
    if not is_labelmap:  # A name's place is its value, so a heading or a gap would shift all that follow.
        if any("".join(words(lines[0][1])) in _HEADINGS[role] for role in ("name", "value")):
            raise ValueError(f"it has only the heading {lines[0][1]!r}. {_FORMS}")
        if lines[-1][0] - lines[0][0] >= len(lines):
            raise ValueError("a line among its names has none. Remove that line, or give it a name.")
    for number, line in lines:
        if found := _LABELMAP_LINE.fullmatch(line):
            classes.append(MaskClass(found[1].strip(), None, _colour(found[2], number)))
        # A line with a number or a separator may well give its own value, so its place says nothing.
        elif is_labelmap or re.search(r"[,;:=|\t{]|^-?\d+\s|\s\d+$", line):
            raise ValueError(f"line {number} is {line!r}. {_FORMS}")
        elif line != "__ignore__" or classes:  # In labelme's list it comes first, and has no number.
            classes.append(MaskClass(line.strip('"'), len(classes)))
    return classes


def _under_headings(text: str, separator: str) -> list[MaskClass]:
    """It is empty if no row has the headings of a name, and of a value or a colour."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    columns: dict[str, int] = {}
    for cells in reader:
        headings = ["".join(words(cell)) for cell in cells]
        columns = {r: headings.index(h) for r, own in _HEADINGS.items() for h in reversed(own) if h in headings}
        if "name" in columns and (columns.keys() & {"value", "colour"} or columns.keys() >= {"red", "green", "blue"}):
            break
    classes = []
    for cells in reader:
        if not "".join(cells).strip() or ["".join(words(cell)) for cell in cells] == headings:
            continue
        row = {role: cells[column].strip() if column < len(cells) else "" for role, column in columns.items()}
        value = values.parsed(row["value"]) if "value" in row else None
        if not row["name"] or ("value" in row and value is None) or any(map(str.strip, cells[len(headings) :])):
            raise ValueError(f"line {reader.line_num} is {separator.join(cells)!r}, which does not fit the headings.")
        colour_text = row.get("colour") or " ".join(row.get(channel, "") for channel in ("red", "green", "blue"))
        colour = _colour(colour_text, reader.line_num) if colour_text.strip() or value is None else None
        is_colour = row.get("value", "").startswith("#")
        classes.append(MaskClass(row["name"], None, value) if is_colour else MaskClass(row["name"], value, colour))
    is_by_value = all(each.value is not None for each in classes)
    return sorted(classes, key=lambda each: each.value or 0) if is_by_value else classes


def _colour(text: str, line: int) -> int:
    if text.startswith("#") and (value := values.parsed(text)) is not None:
        return value
    levels = [values.parsed(part) for part in re.split(r"[\s,;]+", text.strip("()[] "))]
    if len(levels) != 3 or not all(level is not None and 0 <= level <= 255 for level in levels):
        raise ValueError(f"line {line} has the colour {text!r}. Give three numbers from 0 to 255, or #rrggbb.")
    red, green, blue = (level or 0 for level in levels)
    return values.of_colour((red, green, blue))
