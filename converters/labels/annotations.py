"""What each table or list says about the images: their splits, their labels, or nothing."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fastload.converters.labels import columns, label_sets
from fastload.converters.labels.annotation_files import is_named_for_splits
from fastload.converters.labels.classes import check_labels
from fastload.converters.labels.columns import LabelColumns, WhichColumnError
from fastload.converters.labels.label_sets import Written
from fastload.converters.labels.matching import Matched, Matcher, split_of_table
from fastload.converters.labels.names import UnclearLayoutError, ignoring
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.tables import AmbiguousTableError, Table
from fastload.errors import FastloadError
from fastload.files import NotUnicodeError
from fastload.wording import counted, examples, option


class Priority(enum.Enum):
    NAMED = "The user named the table, or it is the list that ImageNet's validation images cannot do without."
    STANDARD = "The table's format defines it as the labels, so it outranks the folders."
    FOUND = "The table merely lies beside the images."


@dataclass(frozen=True, eq=False)
class Annotation:
    matched: Matched
    priority: Priority
    split_column: int | None
    splits: Sequence[str | None]  # There is one for each row, or none at all.
    group_column: int | None
    labels: LabelColumns | None
    question: WhichColumnError | None = None  # This says why there are no labels, if they were wanted.

    @property
    def table(self) -> Table:
        return self.matched.table

    def checked_labels(self, joins_rows: bool) -> tuple[dict[int, Written], list[str]]:
        """Gives the label of each image by its place, and warnings."""
        assert self.labels
        sheet, by_place = self.matched.sheet, dict[int, Written]()
        with blaming(self.table, self.priority):
            for row, place, label in zip(sheet.rows, self.matched.places, self.labels.labels, strict=True):
                if (earlier := by_place.setdefault(place, label)) != label:
                    if not joins_rows:
                        raise ValueError(
                            f"line {row.line}: {row.cell(sheet.path_column)} is labelled both {str(earlier)!r} and "
                            f"{str(label)!r}. Keep one, or pass {option('multi_label', True)} if it has both."
                        )
                    by_place[place] = label_sets.joined(earlier, label)
            lines = zip((f"line {row.line}" for row in sheet.rows), self.labels.labels, strict=True)
            are_tags = columns.plain_heading(sheet.title(self.labels.columns[0])) == "tags"
            warnings = [] if self.labels.classes else check_labels(lines, self.labels.are_names_whole, are_tags)
        return by_place, [f"Warning: in {self.table}, {warning}" for warning in warnings]

    def meaning(self, use_of_labels: str | None, gives_splits: bool) -> str:
        """This is the table's line in the plan."""
        sheet, parts = self.matched.sheet, []
        label_columns = self.labels.columns if self.labels and use_of_labels else []
        if label_columns:
            kind = "the columns" if len(label_columns) > 1 else "the column"
            parts.append(f"{kind} {examples(repr(sheet.title(column)) for column in label_columns)}: {use_of_labels}")
            parts += self.labels.remarks if self.labels else ()
        if self.group_column is not None:
            parts.append(f"the column {sheet.title(self.group_column)!r}: the group")
        if gives_splits:
            where = "its name" if self.split_column is None else f"the column {sheet.title(self.split_column)!r}"
            parts.append(f"{where}: the split")
        if unused := columns.unused_columns(sheet, [self.split_column, self.group_column, *label_columns]):
            parts.append(f"unused: {examples(map(repr, unused), 8)}")
        return (
            f"{self.table} names "
            f"{counted(len(set(self.matched.places)), 'image')}{''.join(f'; {part}' for part in parts)}."
        )


@contextmanager
def blaming(table: Table, priority: Priority) -> Iterator[None]:
    """Turns a ValueError about the table's content into the message for the user."""
    try:
        yield
    except ValueError as error:
        if priority is Priority.NAMED:
            raise FastloadError(f"Cannot use the labels in {table}: {error}") from None
        raise UnclearLayoutError(
            f"Cannot use {table}: {error} To convert without this file, pass {ignoring(table.name)}."
        ) from None


def read_annotation(table: Table, priority: Priority, matcher: Matcher, options: LayoutOptions) -> Annotation | None:
    """Gives None if the table is not about these images."""
    with blaming(table, priority):
        matched = _match(table, priority, matcher)
        if matched is None:
            return None
        # Every table has a second column, so a column's number applies only to a file that is named for splits.
        is_by_number = (options.split_column or "").partition(":")[0].isdecimal()
        applies = not is_by_number or priority is Priority.NAMED or is_named_for_splits(table.file_name)
        split_column = columns.find_split_column(matched.sheet, options.split_column if applies else None)
        column = split_column and split_column.column
        by_name = split_of_table(table)
        splits = split_column.splits if split_column else [by_name] * len(matched.places) if by_name else []
        may_be_column = options.group and "{group}" not in options.group
        group = columns.column_called(matched.sheet, str(options.group)) if may_be_column else None
        if options.multi_label and matched.sheet.lists:
            matched = matched._replace(sheet=matched.sheet._replace(notes=()))
        unlabelled = Annotation(matched, priority, column, splits, group, None)
        if options.labels is False:
            return unlabelled
        try:
            return replace(unlabelled, labels=columns.find_label_columns(matched.sheet, options, [column, group]))
        except WhichColumnError as question:
            has_only_groups = group is not None and not columns.unused_columns(matched.sheet, [column, group])
            if priority is Priority.NAMED and (options.label_columns or not has_only_groups):
                raise
            return replace(unlabelled, question=question)
        except ValueError as error:
            is_standard = priority is Priority.STANDARD and options.labels is True
            if priority is Priority.NAMED or is_standard or options.label_columns:
                raise
            # This matters only if nothing else gives the images their labels.
            return replace(unlabelled, question=WhichColumnError(str(error), True))


def _match(table: Table, priority: Priority, matcher: Matcher) -> Matched | None:
    if priority is not Priority.FOUND:
        # COCO's download has the annotations of all splits, whichever images came with it.
        return matcher.match(table, is_expected=priority is Priority.NAMED or not table.name.endswith(".json"))
    try:
        matched = matcher.match(table, is_expected=False)
    except NotUnicodeError:
        # Any encoding shows whether it is worth asking for the right one.
        if _match(table._replace(encoding="latin-1"), priority, matcher) is None:
            return None
        raise
    except AmbiguousTableError as error:
        if error.is_about_the_images:
            raise
        return None
    except ValueError:
        if matcher.is_mentioned_in(table):
            raise
        return None
    # The lines of a list of bare labels may name 0.jpg and 1.jpg again and again.
    is_list = matched and all(len(row.cells) == 1 for row in matched.sheet.rows)
    return None if matched and is_list and 2 * len(set(matched.places)) <= len(matched.places) else matched
