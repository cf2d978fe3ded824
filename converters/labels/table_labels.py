"""Choosing between the labels of folders and of tables, and making one list of classes from them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fastload.converters.labels import columns, label_sets
from fastload.converters.labels.annotation_files import is_named_for_labels
from fastload.converters.labels.annotations import Annotation, Priority, blaming
from fastload.converters.labels.classes import Renaming, by_number, name_classes
from fastload.converters.labels.label_sets import Written
from fastload.converters.labels.listing import Arrangement
from fastload.converters.labels.matching import split_of_table
from fastload.converters.labels.names import UnclearLayoutError, ignoring, splits_mentioned, without_split
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.source import SPLITS, Item
from fastload.data.classes import name_of_label, names_in, names_said_by
from fastload.errors import FastloadError
from fastload.wording import examples, option

_CAPTION_HEADINGS = ("text", "caption", "captions", "prompt", "description", "comment")
_MOST_UNIQUE_LABELS = 10  # If more images than this all have different labels, those are rather serial numbers.

Given = dict[int, tuple[Written, Annotation]]  # By an image's place, this has its label and the table that gave it.


class Labelling(NamedTuple):
    label_of: list[Written | None]  # There is one for each image.
    classes: list[str]
    origins: dict[str, str]  # These say where each split's labels came from.
    uses: dict[Annotation, str]  # These say what became of each table's labels.
    notes: list[str]


class Labeller:
    """An image's own label is the one from its folder, or from the format of its shard."""

    def __init__(
        self, items: Sequence[Item], split_of: Sequence[str], arrangement: Arrangement, options: LayoutOptions
    ) -> None:
        self._options = options
        self._items, self._split_of, self._arrangement = items, split_of, arrangement
        self._own = [str(item.label) if isinstance(item.label, int) else item.label for item in items]
        self._sizes = Counter(split_of)
        self._splits = sorted(self._sizes, key=SPLITS.index)
        self._own_classes = {split: set[str]() for split in self._splits}
        for split, label in set(zip(split_of, self._own, strict=True)):
            self._own_classes[split] |= {*names_said_by(label)}

    def settle(self, tables: Sequence[Annotation]) -> Labelling:
        """The tables that are used replace the images' own labels in every split that they label."""
        tables = _that_may_label(tables)
        uses, given = dict[Annotation, str](), Given()
        notes, translation = list[str](), Renaming()
        for table in tables:
            if self._replaces_own_labels(table):
                labels, warnings = table.checked_labels(self._options.multi_label)
                self._add(given, labels, table)
                uses[table], notes = "the labels", notes + warnings
            elif agreed := self._agreement(table):
                uses[table], translation = f"the same classes as {self._arrangement.label_origin}", translation | agreed
            elif (
                table.labels
                and table.labels.is_declared
                and self._has_own_classes(table)
                and not _has_attributes(table)
            ):
                raise UnclearLayoutError(
                    f"{table.table} and {self._arrangement.label_origin} give different labels. For the table's, pass "
                    f"{option('labels', table.table.name)}. For the others, pass {ignoring(table.table.name)}."
                )
        for table in tables:
            if table not in uses and not self._has_own_classes(table) and given.keys().isdisjoint(table.matched.places):
                _ask_about_unused_labels(table)
        labelling = self._join(given, translation)
        return labelling._replace(uses=uses, notes=notes + labelling.notes)

    def _touched(self, table: Annotation) -> Counter[str]:
        return Counter(self._split_of[place] for place in set(table.matched.places))

    def _has_own_classes(self, table: Annotation) -> bool:
        doubts = self._arrangement.doubts
        return any(len(self._own_classes[split]) > 1 and split not in doubts for split in self._touched(table))

    def _replaces_own_labels(self, table: Annotation) -> bool:
        if table.labels is None or table.priority is Priority.NAMED or table.labels.is_chosen:
            return table.labels is not None
        covers_most = all(2 * count >= self._sizes[split] for split, count in self._touched(table).items())
        if self._has_own_classes(table):
            return table.priority is Priority.STANDARD and table.labels.is_declared and covers_most
        if table.priority is Priority.STANDARD and table.labels.is_declared:
            return True
        is_named, labels = is_named_for_labels(table.table.file_name), _all_names(table)
        # A list such as val.txt has no heading that could declare its labels.
        is_of_split = bool(splits_mentioned(table.table.file_name) or split_of_table(table.table))
        is_list = is_of_split and not table.matched.sheet.heading
        is_likely = is_named or is_of_split or table.priority is Priority.STANDARD
        if not table.labels.is_declared and (_has_captions(table) or not is_likely):
            return False
        if columns.are_categories(labels) or _has_attributes(table):
            return True
        # Labels that seldom recur may be ids, or a list of the classes whose numbers happen to name 0.jpg and 1.jpg.
        are_ids = len(set(labels)) == len(labels) > _MOST_UNIQUE_LABELS
        return covers_most and (is_named or ((table.labels.is_declared or is_list) and not are_ids))

    def _agreement(self, table: Annotation) -> Renaming:
        """If the table divides its images just as their own labels do, this maps its labels to those."""
        if table.labels is None or table.labels.has_sets or not self._has_own_classes(table):
            return {}
        rows = zip(table.labels.labels, table.matched.places, strict=True)
        pairs = {(str(label), name_of_label(self._own[place], ()) or None) for label, place in rows if label}
        return dict(pairs) if len(pairs) == len(dict(pairs)) == len({own for _, own in pairs if own}) else {}

    def _add(self, given: Given, labels: dict[int, Written], table: Annotation) -> None:
        for place, label in labels.items():
            if label and (earlier := given.setdefault(place, (label, table)))[0] != label:
                raise UnclearLayoutError(
                    f"{self._items[place].name} is {str(earlier[0])!r} in {earlier[1].table}, and {str(label)!r} in "
                    f"{table.table}. Choose one table with {option('labels')}, or leave the others out with "
                    f"{option('ignore')}."
                )

    def _join(self, given: Given, translation: Renaming) -> Labelling:
        written, tables = defaultdict[str, set[str]](set), defaultdict[str, dict[Annotation, None]](dict)
        for place, (label, table) in given.items():
            written[self._split_of[place]].update(names_said_by(label))
            tables[self._split_of[place]][table] = None
        used = [table for own in tables.values() for table in own]
        known, renaming = self._training_classes(dict(written), used, translation)
        kept = [split for split in self._splits if split not in written and self._keeps_own_labels(split, known)]
        label_of = [own if split in kept else None for own, split in zip(self._own, self._split_of, strict=True)]
        for place, (label, _) in given.items():
            label_of[place] = label_sets.renamed(label, renaming)
        strangers = sorted({name for label in set(label_of) for name in names_said_by(label)}.difference(known))
        if strangers and (named := [table.table for table in used if table.priority is Priority.NAMED]):
            raise FastloadError(
                f"With {named[0]}, the labels {examples(strangers)} are not among the training classes "
                f"({examples(known)}). Use the same names in every split, or class numbers from 0."
            )
        origins = dict.fromkeys(self._splits, self._arrangement.label_origin)
        origins |= {split: examples(table.table for table in own) for split, own in tables.items()}
        return Labelling(label_of, known + strangers, origins, {}, self._on_classes_that_train_lacks(label_of))

    def _training_classes(
        self, written: dict[str, set[str]], used: Sequence[Annotation], translation: Renaming
    ) -> tuple[list[str], Renaming]:
        """`written` has the tables' labels by split. The first split's labels decide, wherever they come from."""
        arrangement, first = self._arrangement, self._splits[0]
        all_written = set[str]().union(*written.values())
        listed = [name for table in used if table.labels for name in table.labels.classes]
        if first not in written and (self._own_classes[first] or not written):
            if doubts := [doubt for split, doubt in arrangement.doubts.items() if split not in written]:
                raise UnclearLayoutError(doubts[0])
            if all_written <= translation.keys():
                return arrangement.classes, translation
            return arrangement.classes, {} if listed else by_number(all_written, arrangement.classes)
        if listed:
            return list(dict.fromkeys([*listed, *sorted(written.get(first, ()))])), {}
        return name_classes(written.get(first, all_written), all_written, self._options.known_classes)

    def _on_classes_that_train_lacks(self, label_of: list[Written | None]) -> list[str]:
        present = {
            (name, split)
            for label, split in set(zip(label_of, self._split_of, strict=True))
            for name in names_in(label)
        }
        trained = {name for name, split in present if split == "train"}
        lacking = sorted({name for name, _ in present} - trained)
        return [f"Classes that train lacks: {examples(lacking)}."] if trained and lacking else []

    def _keeps_own_labels(self, split: str, known: Collection[str]) -> bool:
        """A lone folder with an unknown name, such as test/unknown/, is no class."""
        own = self._own_classes[split]
        if len(own) > 1 and own.isdisjoint(known):
            raise UnclearLayoutError(
                f"The labels of {split} from {self._arrangement.label_origin} ({examples(sorted(own))}) match none of "
                f"the training classes ({examples(known)}). Use the same names in every split, or label {split} in a "
                "table too."
            )
        return not own.isdisjoint(known)


def _that_may_label(tables: Sequence[Annotation]) -> list[Annotation]:
    """Beside a table that the user has named, others may label only other images. Those named like it come first."""
    named = [table for table in tables if table.priority is Priority.NAMED]
    labelled = {place for table in named for place in table.matched.places}
    others = [table for table in tables if table not in named and labelled.isdisjoint(table.matched.places)]
    families = {without_split(table.table.file_name) for table in named}
    return named + ([table for table in others if without_split(table.table.file_name) in families] or others)


def _all_names(table: Annotation) -> list[str]:
    return [name for label in (table.labels.labels if table.labels else ()) for name in names_in(label) or [""]]


def _has_attributes(table: Annotation) -> bool:
    """Such a table has a column for each class, and may describe images whose folders are their classes."""
    return bool(table.labels and len(table.labels.columns) > 1 and table.labels.has_sets)


def _has_captions(table: Annotation) -> bool:
    assert table.labels
    return columns.plain_heading(table.matched.sheet.title(table.labels.columns[0])) in _CAPTION_HEADINGS


def _ask_about_unused_labels(table: Annotation) -> None:
    """The table's images have no labels, so anything in it that looks like some stops the conversion."""
    with blaming(table.table, table.priority):
        if table.question and table.question.has_categories:
            raise table.question
        if table.labels and columns.are_categories(_all_names(table)) and not _has_captions(table):
            title = table.matched.sheet.title(table.labels.columns[0])
            raise ValueError(
                f"its column {title!r} may hold labels. If it does, pass {option('label_columns', title)}."
            )
