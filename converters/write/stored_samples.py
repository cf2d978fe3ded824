"""Going through the samples that a data set holds, one part at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.beton import layout
from fastload.beton.reader import Beton, decode_image
from fastload.beton.writer import Blob
from fastload.converters.encode.digests import digest_of, with_fields
from fastload.data.classes import LabelSet, label_vectors, name_of_label
from fastload.data.groups import stored_groups
from fastload.data.parts import Part


class StoredSample(NamedTuple):
    split: str
    name: str
    group: str | None
    label: str  # This names its class or its classes, if it has any.
    digest: bytes  # This is of its source if it `is_hashed`, and otherwise of what is stored.
    is_hashed: bool
    part: Part
    place: int


def stored_samples(parts: Mapping[str, Sequence[Part]]) -> Iterator[StoredSample]:
    """Earlier releases stored no digests, so the samples of their parts are read in full."""
    for split, part in [(name, each) for name in parts for each in parts[name]]:
        beton = part.whole()
        catalog = beton.intact_catalog()
        digests, groups, labels = catalog.digests() if catalog else [], stored_groups(beton), _label_names(beton)
        for place, name in enumerate(beton.sources()):
            digest = digests[place] if digests else _of_stored(beton, place)
            yield StoredSample(split, name, groups[place], labels[place], digest, bool(digests), part, place)


def _label_names(beton: Beton) -> list[str]:
    if beton.multi_label:
        classes = np.array(beton.classes, object)
        return [name_of_label(LabelSet.of(classes[row]), ()) for row in label_vectors(beton) > 0]
    labels = beton.structure.rows["label"]
    numbers = labels.tolist() if labels.dtype.kind == "i" else [-1] * len(beton)
    names = {number: name_of_label(number, beton.classes) for number in set(numbers)}
    return [names[number] for number in numbers]


def stored_digest(
    stored: NDArray[np.uint8], mode: int, width: int, height: int, values: Mapping[str, Blob | float]
) -> bytes:
    """For a JPEG that was copied, this equals its source's digest.

    Other forms are hashed by their values, since another version of the compressor may pack them otherwise.
    """
    image = stored.tobytes() if mode == layout.JPEG else decode_image(stored, mode, width, height)
    fields = {name: value for name, value in values.items() if name != "label"}
    return with_fields(digest_of(image), fields)


def _of_stored(beton: Beton, place: int) -> bytes:
    row, stored = beton.structure.rows[place], beton.stored_bytes("image", place)
    if not beton.passes_checksum("image", place, stored):
        raise beton.sample_error(place, "it fails its checksum")
    values = {
        name: Blob(beton.stored_bytes(name, place).tobytes()) if field.has_blob else row[name].item()
        for name, field in beton.structure.fields.items()
        if name != "image"
    }
    mode, width, height = (int(row["image"][key]) for key in ("mode", "width", "height"))
    return stored_digest(stored, mode, width, height, values)
