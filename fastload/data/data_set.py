"""An ordered list of betons that is used as one. Its indices count through its sources and their parts."""

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastload.beton.layout import ABSENT, UNKNOWN, Field
from fastload.beton.mask_format import MaskFormat
from fastload.beton.pixels import RGB, PixelFormat
from fastload.beton.reader import Beton, position_of
from fastload.data.classes import join_classes, numbered
from fastload.data.facts import facts_of, listing_of
from fastload.data.index import Entries, HeldIndex, Index, Integers, PagedIndex
from fastload.data.parts import Part
from fastload.errors import FastloadError, UsageError
from fastload.storage.cache import Cache
from fastload.storage.urls import Location, Url
from fastload.wording import option

Numbers = tuple[int, ...] | None  # These map one list's class numbers to another's. None keeps them.


@dataclass(frozen=True)
class Source:
    """One split of a converted folder or of a selection, or a lone beton."""

    path: Location  # This is the beton if it is a lone one, and otherwise the folder.
    parts: tuple[Part, ...]
    classes: Sequence[str]
    pixels: PixelFormat
    mask_format: MaskFormat | None = None
    base: "Source | None" = None  # A selection was made from this.
    drops_classes: bool = False  # If true, it is a selection of only some of the base's classes.

    @classmethod
    def of(cls, beton: Beton, cache: Cache, stays_open: bool = True) -> Self:
        """FFCV's files always stay open, since nothing but their status shows that they are unchanged."""
        held = beton if stays_open or beton.structure.catalog is None else None
        facts = listing_of(beton, beton.path.name) if held is None else facts_of(beton)
        part = Part(beton.path, facts, tuple(beton.structure.fields.values()), cache, held)
        return cls(beton.path, (part,), beton.classes, beton.pixels, beton.mask_format)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def is_lone(self) -> bool:
        return self.path == self.parts[0].path

    @cached_property
    def fingerprints(self) -> list[str]:
        """Lists the fingerprint of the first part alone, of the first two, and so on.

        Appending adds to this list, and changes no earlier entry. A selection never grows, so it has only one.
        """
        if not self.drops_classes and all(part.kept is None for part in self.parts):
            return self.beton_fingerprints
        kept = (hashlib.sha256(part.kept or b"").hexdigest() for part in self.parts)
        classes = json.dumps(list(self.classes) if self.drops_classes else None)
        return [_digest("selection", self.beton_fingerprints[-1], *kept, classes)]

    @property
    def beton_fingerprints(self) -> list[str]:
        """Lists the `fingerprints` of the whole betons, which for a selection are its base's."""
        return list(accumulate((part.facts.fingerprint for part in self.parts), _digest))

    @property
    def class_names(self) -> list[str]:
        """Classes without names go by their numbers."""
        return list(self.classes) or numbered(self.highest_label)

    @property
    def highest_label(self) -> int:
        """Gives the highest value of the field "label", or in FFCV's files of any field of whole numbers."""
        return max(
            (
                facts.highest
                for part in self.parts
                for name, facts in part.facts.fields.items()
                if name == "label" or not part.has_checksums
            ),
            default=-1,
        )

    def as_it_was(self, fingerprint: str) -> "Source | None":
        """Leaves out the parts that were appended since it had that fingerprint. None if it never had it."""
        if fingerprint == self.fingerprints[-1]:
            return self
        if fingerprint not in self.fingerprints:
            return None
        parts = self.parts[: self.fingerprints.index(fingerprint) + 1]
        classes = self.classes[: max(part.facts.known_classes for part in parts)]
        masks = self.mask_format and self.mask_format.first(len(parts[-1].facts.mask_pixels) - 1)
        return replace(self, parts=parts, classes=classes, mask_format=masks)


class DataSet:
    """`data[i]` is a dict of every field, as from a Beton."""

    def __init__(
        self, sources: Sequence[Source], weights: Sequence[float] = (), first_classes: Sequence[str] = ()
    ) -> None:
        """With `weights` it is a mixture. `first_classes` keep their numbers, whatever the sources call them by."""
        if weights and (empty := [source.path for source in sources if not len(source)]):
            raise FastloadError(f"{empty[0]} holds no images. Leave it out of the mixture.")
        self.sources, self.weights, self._first_classes = list(sources), tuple(weights), list(first_classes)
        self.parts = [part for source in sources for part in source.parts]
        self.starts = np.cumsum([0, *map(len, self.parts)])  # This has each part's first index, and then the length.
        self.classes, self._class_numbers = _join_classes(self.sources, first_classes)
        self.pixels = _common_pixels(self.sources)
        self.is_remote = any(part.is_remote for part in self.parts)
        self.is_multi_label = any(part.facts.multi_label for part in self.parts)
        self.parts_without_checksums = [part for part in self.parts if not part.has_checksums]
        self._last_whole: tuple[Part, Beton] | None = None

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        number, place = self._locate_one(index)
        sample = self._whole(number)[place]
        if self.is_multi_label:
            sample["label"] = self.label_vectors(np.array([position_of(index, len(self))]))[0]
        elif isinstance(sample.get("label"), int):
            sample["label"] = int(self.renumbered(np.array([sample["label"]]), np.array([number]))[0])
        return sample

    def __reduce__(self) -> tuple[Any, ...]:
        return DataSet, (self.sources, self.weights, self._first_classes)

    def __str__(self) -> str:
        names = [str(source.path) for source in self.sources]
        return " + ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

    @property
    def hub_commits(self) -> list[str]:
        """Those at which its sources on Hugging Face are read."""
        paths = ((source.base or source).path for source in self.sources)
        return [path.repository.commit() for path in paths if isinstance(path, Url) and path.repository]

    @property
    def path(self) -> Location:
        return self.sources[0].path

    @property
    def source_fingerprints(self) -> list[str]:
        return [source.fingerprints[-1] for source in self.sources]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same samples in the same order, wherever they lie. A lone beton's is its own."""
        first, *others = self.source_fingerprints
        return _digest("sources", first, *others) if others else first

    @property
    def passes_per_epoch(self) -> list[float]:
        """How often an epoch goes through each source."""
        if not self.weights:
            return [1.0] * len(self.sources)
        shares = (weight / sum(self.weights) for weight in self.weights)
        return [share * len(self) / len(source) for share, source in zip(shares, self.sources, strict=True)]

    @cached_property
    def mask_format(self) -> MaskFormat | None:
        """It is None unless every source has masks of classes.

        Sources that disagree are refused only here, so that they can still be joined for their images alone.
        """
        formats = [(source.path, source.mask_format) for source in self.sources if source.mask_format]
        if not formats:
            return None
        widest_path, widest = max(formats, key=lambda pair: len(pair[1].classes))
        for path, own in formats:
            if not own.agrees_with(widest):
                raise UsageError(
                    f"{widest_path} has {widest}, and {path} has {own}. Convert them with the same "
                    f"{option('mask_classes')}, or add one to the other with {option('append', True)}."
                )
        return widest if len(formats) == len(self.sources) else None

    @property
    def mask_pixels(self) -> Integers:
        """Counts the pixels of each class of `mask_format`, and last the ignored ones."""
        assert self.mask_format is not None
        total = np.zeros(len(self.mask_format.classes) + 1, np.int64)
        for *counts, ignored in (part.facts.mask_pixels for part in self.parts):
            total[: len(counts)] += counts
            total[-1] += ignored
        return total

    def pixels_of(self, field: str | None) -> PixelFormat:
        """Gives the pixel format of the field that is chosen as the image. A further picture is always RGB."""
        is_further = field != "image" and any(field in part.facts.fields for part in self.parts[:1])
        return RGB if is_further else self.pixels

    def source(self, index: int) -> str | None:
        """The sample's path within what was converted."""
        beton, place = self.find(index)
        return beton.source(place)

    def find(self, index: int) -> tuple[Beton, int]:
        """The beton that has the sample, and its index there. Its labels are that beton's own."""
        number, place = self._locate_one(index)
        return self._whole(number), place

    def as_it_was(self, source_fingerprints: Sequence[str]) -> "DataSet | None":
        """Leaves out the parts that were appended since it had those fingerprints. None if it never had them."""
        if len(source_fingerprints) != len(self.sources):
            return None
        earlier = []
        for source, fingerprint in zip(self.sources, source_fingerprints, strict=True):
            if (shorter := source.as_it_was(fingerprint)) is None:
                return None
            earlier.append(shorter)
        return self if earlier == self.sources else DataSet(earlier, self.weights, self._first_classes)

    def numbered_after(self, classes: Sequence[str]) -> "DataSet":
        """Gives a copy in which those classes keep their numbers, and its other classes follow them."""
        return self if self.classes[: len(classes)] == list(classes) else DataSet(self.sources, self.weights, classes)

    def mixed(self, weights: Sequence[float]) -> "DataSet":
        return self if tuple(weights) == self.weights else DataSet(self.sources, weights, self._first_classes)

    def fair_sample(self, count: int) -> Integers:
        """At most that many indices, in order. Our files are stored shuffled, so these are each part's first ones."""
        count = min(count, len(self))
        shares = np.diff(self.starts * count // max(len(self), 1))
        return np.concatenate([start + np.arange(share) for start, share in zip(self.starts, shares, strict=False)])

    def locate(self, indices: Integers) -> tuple[Integers, Integers]:
        """The number of each sample's part, and its place in that part's beton."""
        if len(self.parts) == 1:
            parts, places = np.zeros(len(indices), np.int64), indices
        else:
            parts = np.searchsorted(self.starts, indices, "right") - 1
            places = indices - self.starts[parts]
        if self._kept_places is None:
            return parts, places
        table, firsts = self._kept_places
        rows, places = np.flatnonzero(firsts[parts] >= 0), places.astype(np.int64)
        places[rows] = table[firsts[parts[rows]] + places[rows]]
        return parts, places

    def entries(
        self, parts: Integers, places: Integers, cancel: threading.Event | None = None
    ) -> Iterator[tuple[int, Any, Entries]]:
        """For each of `indexes` that has some of the samples: its number, which those are, and their entries."""
        index_of_part, within_index = self._placement
        if len(self.indexes) == 1:
            yield 0, slice(None), self.indexes[0].entries(within_index[parts], places, cancel)
            return
        numbers = index_of_part[parts]
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            yield number, rows, self.indexes[number].entries(within_index[parts[rows]], places[rows], cancel)

    @cached_property
    def indexes(self) -> list[Index]:
        """The parts of one index have the same fields. Empty parts are in none."""
        alike: dict[tuple[Field, ...] | int, list[Part]] = {}
        for number, part in enumerate(self.parts):
            if len(part):
                alike.setdefault(part.fields if part.beton is None else number, []).append(part)
        return [PagedIndex(parts) if parts[0].beton is None else HeldIndex(parts[0]) for parts in alike.values()]

    def renumbered(self, labels: NDArray[np.int64], parts: Integers) -> NDArray[np.int64]:
        """Maps labels from each part's own class numbers to the data set's."""
        if self._renumbering is None:
            return labels
        table, firsts, counts = self._renumbering
        is_class = (labels >= 0) & (labels < counts[parts])
        return np.where(is_class, table[np.where(is_class, firsts[parts] + labels, 0)], labels)

    def label_vectors(self, indices: Integers) -> NDArray[np.int8]:
        """(samples, classes) of 1, 0, and -1 for unknown. A class that only other sources have is unknown."""
        vectors = np.full((len(indices), len(self.classes)), UNKNOWN, np.int8)
        source_ends = np.cumsum([len(source.parts) for source in self.sources])
        for number, rows, places in self._by_part(indices):
            part, source = self.parts[number], int(np.searchsorted(source_ends, number, "right"))
            own = part.label_vectors[places]
            if part.facts.multi_label != "columns":
                of_source = self._class_numbers[source] or range(len(self.sources[source].classes))
                vectors[np.ix_(rows[(own != UNKNOWN).any(1)], np.array(of_source, np.int64))] = ABSENT
            columns = self.renumbered(np.arange(own.shape[1]), np.full(own.shape[1], number))
            vectors[np.ix_(rows, columns[columns >= 0])] = own[:, columns >= 0]
        return vectors

    def groups(self, indices: Integers) -> Integers:
        """A whole number for each sample, which is equal within a group and unique otherwise. They are not dense."""
        numbers = np.empty(len(indices), np.int64)
        for number, rows, places in self._by_part(indices):
            numbers[rows] = self.parts[number].group_numbers[places]
        return np.where(numbers < 0, indices, numbers)

    def _by_part(self, indices: Integers) -> Iterator[tuple[int, Integers, Integers]]:
        """For each part that has some of the samples: its number, which those are, and their places in it."""
        parts, places = self.locate(indices)
        for number in np.unique(parts).tolist():
            rows = np.flatnonzero(parts == number)
            yield number, rows, places[rows]

    @cached_property
    def _kept_places(self) -> tuple[NDArray[np.unsignedinteger[Any]], Integers] | None:
        """One table of all places that selections keep, and where each part's begin there, or -1 for a whole part."""
        selected = [number for number, part in enumerate(self.parts) if part.kept is not None]
        if not selected:
            return None
        element = np.min_scalar_type(max(part.facts.samples for part in self.parts))
        table = np.concatenate([self.parts[number].places().astype(element) for number in selected])
        firsts = np.full(len(self.parts), -1)
        firsts[selected] = np.cumsum([0, *(len(self.parts[number]) for number in selected[:-1])])
        return table, firsts

    @cached_property
    def _placement(self) -> tuple[Integers, Integers]:
        places = {part: (n, k) for n, index in enumerate(self.indexes) for k, part in enumerate(index.parts)}
        index_of_part, within_index = np.array([places.get(part, (0, 0)) for part in self.parts]).T
        return index_of_part, within_index

    @cached_property
    def _renumbering(self) -> tuple[Integers, Integers, Integers] | None:
        """One table of all different maps, and for each part where its map starts there and how long it is."""
        table: list[int] = []
        spans: dict[tuple[int, Numbers], tuple[int, int]] = {}
        of_parts = []
        for number, (source, outer) in enumerate(zip(self.sources, self._class_numbers, strict=True)):
            for inner in (part.facts.class_numbers for part in source.parts):
                if (number, inner) not in spans:
                    own = outer or inner or ()
                    if outer and inner:
                        own = tuple(outer[each] if each >= 0 else -1 for each in inner)
                    spans[number, inner] = len(table), len(own)
                    table += own
                of_parts.append(spans[number, inner])
        firsts, counts = np.array(of_parts).T
        return (np.array(table), firsts, counts) if table else None

    def _locate_one(self, index: int) -> tuple[int, int]:
        parts, places = self.locate(np.array([position_of(index, len(self))]))
        return int(parts[0]), int(places[0])

    def _whole(self, number: int) -> Beton:
        last, part = self._last_whole, self.parts[number]
        if last is None or last[0] is not part:
            last = self._last_whole = part, part.whole()
        return last[1]


def _digest(*fingerprints: str) -> str:
    return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:32]


def _common_pixels(sources: Sequence[Source]) -> PixelFormat:
    """The first source's statistics normalise all."""
    first, *others = sources
    for other in others:
        if not other.pixels.is_like(first.pixels):
            raise UsageError(
                f"{first.path} holds {first.pixels}, and {other.path} holds {other.pixels}. Convert them alike, with "
                f"{option('pixels')} and {option('band_names')}, or use them apart."
            )
    return first.pixels


def _join_classes(sources: Sequence[Source], first: Sequence[str]) -> tuple[list[str], list[Numbers]]:
    """If no source names its classes, the labels stay as they are."""
    classes, numbers = list(first), list[Numbers]()
    has_names = bool(first) or any(source.classes for source in sources)
    for source in sources:
        classes, own = join_classes(classes, source.classes or (numbered(source.highest_label) if has_names else ()))
        numbers.append(own)
    return classes, numbers
