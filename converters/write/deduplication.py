"""Telling which of a source's samples a data set already holds.

It holds a sample if it has one of the same digest, under any path. Each stored sample stands for only one of the
source's, so a source keeps its duplicates, as in a whole conversion. Paths decide only which of them is the new one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fastload.converters.encode.parallel import Hashed
from fastload.converters.labels.names import class_name
from fastload.converters.source import Item
from fastload.converters.write.shared_folders import LabelledFile, is_grouped_by_file
from fastload.converters.write.stored_samples import StoredSample
from fastload.data.classes import name_of_label
from fastload.data.groups import file_of

# Samples with equal digests are paired by their whole paths first, and then by ever fewer of their last components.
_PATH_ENDS = (0, 3, 2, 1)


class _SplitsByPath:
    """Finds the splits that hold a path, also when the source is now named from further up or further down."""

    def __init__(self) -> None:
        self._whole: dict[str, set[str]] = defaultdict(set)
        self._ends: dict[str, set[str]] = defaultdict(set)

    def add(self, path: str, split: str) -> None:
        if split not in self._whole[path]:
            self._whole[path].add(split)
            for end in endings(path):
                self._ends[end].add(split)

    def get(self, path: str, is_exact: bool) -> set[str] | None:
        if is_exact or path in self._whole:
            return self._whole.get(path)
        return self._ends.get(path) or next((self._whole[end] for end in endings(path) if end in self._whole), None)


class Deduplicator:
    """Samples are known by their places among the items. Of the stored ones, it keeps only those that may matter."""

    def __init__(self, items: Sequence[Item], hashed: Sequence[Hashed], classes: Sequence[str]) -> None:
        self.items, self._hashed, self._classes = items, hashed, classes
        self._places = {id(item): place for place, item in enumerate(items)}
        self.new = dict.fromkeys(range(len(items)))  # This is an ordered set.
        self.relabelled: list[str] = []
        self.stored_though_excluded: list[str] = []
        self.has_unhashed = False
        # These are the stored videos, volumes and slides that are groups of their own, each with its label.
        self.stored_files: set[LabelledFile] = set()
        self._unpaired: dict[bytes, list[StoredSample]] = defaultdict(list)
        self._digests = {place: each.digest for place, each in enumerate(hashed)}
        # These samples are stored under longer paths, so the source is a copy of an inner folder.
        self.from_above: list[tuple[Item, StoredSample]] = []
        # These say which splits hold each digest, each path and each group.
        self._copies: dict[bytes, set[str]] = defaultdict(set)
        self._paths: dict[str, set[str]] = defaultdict(set)
        self._groups, self._unhashed_paths = _SplitsByPath(), _SplitsByPath()

    def look_through(self, stored: Iterable[StoredSample], excluded: Iterable[tuple[str, str]]) -> None:
        digests, names = set(self._digests.values()), {item.name for item in self.items}
        unwanted = {(name, bytes.fromhex(digest)) for name, digest in excluded}
        for sample in stored:
            if not sample.is_hashed:
                self.has_unhashed = True
                self._unhashed_paths.add(sample.name, sample.split)
            if sample.digest in digests or not sample.is_hashed:
                self._unpaired[sample.digest].append(sample)
                self._copies[sample.digest].add(sample.split)
            if sample.name in names:
                self._paths[sample.name].add(sample.split)
            if sample.group:
                self._groups.add(sample.group, sample.split)
                if is_grouped_by_file(sample.name, sample.group):
                    self.stored_files.add((sample.group, class_name(sample.label)))
            if unwanted and (sample.name, sample.digest) in unwanted:
                self.stored_though_excluded.append(sample.name)
        self.pair({})

    def pair(self, other_digests: Mapping[int, bytes]) -> None:
        """Takes from the new samples those that are stored. Some may have other digests to be looked up by."""
        self._digests |= {p: digest for p, digest in other_digests.items() if digest in self._copies}
        for components in _PATH_ENDS:
            self._pair_by(list(self.new), slice(-components, None))
        # Blank tiles are alike in all slides, so a file is stored under another name only if all of its pieces are.
        files = {file_of(self.items[p].name) for p in self.new if not self._unpaired.get(self._digests[p])}
        self._pair_by([p for p in self.new if file_of(self.items[p].name) not in files], slice(0))

    def leave_out(self, is_excluded: Callable[[Item, bytes], bool]) -> int:
        gone = [place for place in self.new if is_excluded(self.items[place], self._hashed[place].digest)]
        for place in gone:
            del self.new[place]
        return len(gone)

    def is_new(self, item: Item) -> bool:
        return self._places[id(item)] in self.new

    def unpaired(self) -> Iterator[StoredSample]:
        return (sample for samples in self._unpaired.values() for sample in samples)

    def count_namesakes(self) -> int:
        return sum(self.items[place].name in self._paths for place in self.new if self._digests[place])

    def sides(self, source_has_splits: bool) -> Callable[[Item, str], str]:
        """Gives the split of a new sample, from the one that it would otherwise go to.

        A group stays with its stored members, and a copy with its original. A changed file stays with its earlier
        state, unless the source says where it belongs.
        """
        of_copies: dict[str | int, set[str]] = {}
        for place, item in enumerate(self.items):
            if stored_in := self._copies.get(self._digests[place], set()):
                of_copies[item.group or place] = of_copies.get(item.group or place, stored_in) & stored_in

        def side(item: Item, split: str) -> str:
            allowed = self._groups.get(item.group, is_exact=source_has_splits) if item.group else None
            allowed = allowed or of_copies.get(item.group or self._places[id(item)])
            if not (allowed or source_has_splits):
                allowed = self._paths.get(item.name) or self._unhashed_paths.get(item.name, is_exact=False)
            return split if not allowed or split in allowed else min(allowed)

        return side

    def _pair_by(self, places: list[int], components: slice) -> None:
        """Pairs samples whose digests are equal, and whose paths are equal in those components."""

        def end_of(name: str) -> tuple[str, ...]:
            return tuple(name.split("/")[components])

        by_digest = defaultdict(list)
        for place in places:
            if self._unpaired.get(self._digests[place]):
                by_digest[self._digests[place]].append(place)
        for digest, alike in by_digest.items():
            by_end = defaultdict(list)
            for sample in self._unpaired[digest]:
                by_end[end_of(sample.name)].append(sample)
            for place in alike:
                if samples := by_end.get(end_of(self.items[place].name)):
                    self._found(place, samples.pop())
            self._unpaired[digest] = [sample for samples in by_end.values() for sample in samples]

    def _found(self, place: int, stored: StoredSample) -> None:
        del self.new[place]
        name, label = self.items[place].name, name_of_label(self._hashed[place].label, self._classes)
        if label and class_name(label) != class_name(stored.label):
            self.relabelled.append(name)
        if stored.name.endswith(f"/{name}"):
            self.from_above.append((self.items[place], stored))


def endings(path: str) -> Iterator[str]:
    """Gives the path as each folder above the file would name it."""
    while path:
        yield path
        path = path.partition("/")[2]
