"""COCO's JSON, which iNaturalist and many other sets use too: images, annotations and categories."""

import json
import re
from collections import Counter, defaultdict
from typing import Any

from fastload.converters.labels.names import class_name
from fastload.converters.labels.tables import Row, Sheet
from fastload.wording import counted, option

_KEPT_KEYS = {"images", "annotations", "categories", "id", "file_name", "name", "image_id", "category_id", "area"}


def is_coco(text: str) -> bool:
    has_lists = all(re.search(rf'"{key}"\s*:\s*\[', text) for key in ("images", "categories"))
    return has_lists and bool(re.match(r"\s*\{", text))


def read(text: str, name: str) -> Sheet:
    """An image with objects of several categories gets that of the largest. Raises ValueError."""
    try:
        # The outlines are most of the file. Dropping them while parsing saves gigabytes.
        document = json.loads(text, object_hook=lambda record: {key: record[key] for key in record.keys() & _KEPT_KEYS})
        categories = category_names(document["categories"])
        # For each image and category, this holds the area of the largest object.
        areas: dict[Any, dict[str, float]] = defaultdict(dict)
        for annotation in document.get("annotations", ()):
            own, category = areas[annotation["image_id"]], categories[annotation["category_id"]]
            own[category] = max(own.get(category, 0.0), float(annotation.get("area") or 0))
        rows = [
            Row(number, [str(image["file_name"]), _largest(areas[image["id"]])])
            for number, image in enumerate(document["images"], 1)
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it looks like COCO's JSON, but {error} is missing or of another type.") from None
    notes, any_objects = [], any(areas.values())
    if mixed := sum(len(own) > 1 for own in areas.values()):
        notes.append(
            f"{counted(mixed, 'image has', 'images have')} objects of several categories in {name}. Each gets its "
            "largest object's, or none where the areas do not decide. "
            f"{option('multi_label', True)} keeps them all."
        )
    lists = {number: areas[image["id"]] for number, image in enumerate(document["images"], 1) if any_objects}
    return Sheet(["file_name", "category"], rows, 0, list(categories.values()), notes, lists)


def category_names(categories: list[dict[str, Any]]) -> dict[Any, str]:
    """Names the categories, in the order of their ids. Two categories with one name stay two classes."""
    ordered = sorted(categories, key=lambda category: category["id"])
    names = {category["id"]: class_name(str(category.get("name") or category["id"]).strip()) for category in ordered}
    counts = Counter(names.values())
    return {number: name if counts[name] == 1 else f"{name} ({number})" for number, name in names.items()}


def _largest(areas: dict[str, float]) -> str:
    winners = [category for category, area in areas.items() if area == max(areas.values())]
    return winners[0] if len(winners) == 1 else ""
