"""Working out what every folder level, column and list beside the images means.

Masks are set aside first. The folders, or the format itself, then arrange the images, and tables and lists may move and
relabel them. Each step adds its lines to the plan that is printed. Where something that looks like a split, a label or
a mask would go unused, a step raises UnclearLayoutError with the flag that settles it.
"""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastload.converters.file_types import is_video_name
from fastload.converters.labels import annotation_files, folder_levels, groups, imagenet, masks
from fastload.converters.labels.annotations import Annotation, Priority, read_annotation
from fastload.converters.labels.classes import arrange_stored_labels
from fastload.converters.labels.label_sets import Written, kind_of, on_unused_cell_options
from fastload.converters.labels.listing import Arrangement, Listing, summary_of_files
from fastload.converters.labels.matching import Matcher
from fastload.converters.labels.names import (
    SPLIT_WORDS,
    UnclearLayoutError,
    ignoring,
    original_of,
    splits_mentioned,
    stem_of,
    words,
)
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.table_labels import Labeller, Labelling
from fastload.converters.labels.table_splits import settle_splits
from fastload.converters.labels.tables import Table
from fastload.converters.samples import Plan, Samples
from fastload.converters.source import SPLITS, Item
from fastload.errors import UsageError
from fastload.wording import counted, examples, option


class GivenTables(NamedTuple):
    """The tables that do not come from a search of the source."""

    named: Table | None = None  # This is the table of --labels.
    beside_named: Sequence[Table] = ()  # These lie outside the source, and are named alike for other splits.
    imagenets_lists: Sequence[Table] = ()


def needs_all_names(listing: Listing, options: LayoutOptions, lists_above: Sequence[Table]) -> bool:
    """Among only one partition's images, a row might be matched to the wrong one, and a mask might lack its image."""
    has_tables = (
        lists_above or imagenet.lists_in(listing) or annotation_files.find_tables(listing, options.labels_encoding)
    )
    is_named = not isinstance(options.labels, bool)
    has_splits_in_names = bool(listing.tree) and all(splits_mentioned(stem_of(item.name)) for item in listing.tree)
    return bool(
        is_named
        or options.group
        or has_tables
        or has_splits_in_names
        or (not options.masks_are_samples and masks.may_have_masks(listing.tree))
    )


def make_samples(listing: Listing, options: LayoutOptions, given: GivenTables) -> Samples:
    listing = replace(listing, others=[]) if options.ignores_tables else listing
    listing = listing if options.masks_are_samples else _without_masks(listing)
    arrangement, left_out = _arranged(listing, options)
    images = Matcher(arrangement.splits, names_folders=options.has_volumes)
    tables = _read_tables(listing, images, options, given)
    _require_decoded_names(listing, options, arrangement, tables)
    splitting = settle_splits(images, tables)
    _ask_about_other_lists(listing, images, tables, splitting.split_of, options)
    if listing.tree and not (arrangement.names_splits or splitting.used or options.split_column == "none"):
        _ask_about_unused_splits(listing, tables)
    if options.labels is False or not images.items:
        labelling = Labelling([None] * len(images.items), [], {}, {}, [])
    else:
        labelling = Labeller(images.items, splitting.split_of, arrangement, options).settle(tables)

    items, on_groups = images.items, ""
    if options.group and items:
        has_column = "group" in listing.details.used_options and any(item.group for item in items)
        items, on_groups = groups.with_groups(items, options.group, tables, has_column)

    splits = _samples(items, splitting.split_of, labelling.label_of)
    groups.check_groups(splits, options.group)
    read_names = {table.table.path for table in tables}
    unread = replace(listing, others=[item for item in listing.others if item.name not in read_names])
    if options.labels is True and listing.tree and len(labelling.classes) < 2 and not labelling.uses:
        _ask_about_unread_labels(unread)

    uses_own_labels = arrangement.label_origin in labelling.origins.values()
    meanings = [
        *(arrangement.meanings if uses_own_labels else arrangement.meanings_without_labels),
        *(table.meaning(labelling.uses.get(table), table in splitting.used) for table in tables),
        *([on_groups] if on_groups else _on_copies(splits)),
    ]
    unused = [
        f"the field {name!r} of {counted(count, 'sample')}"
        for name, count in sorted(listing.details.unused_fields.items())
    ]
    notes = [
        *listing.details.notes,
        *([f"Left out, as they are in no split's folder: {examples(i.name for i in left_out)}."] if left_out else []),
        *(note for table in tables for note in table.matched.notes()),
        *splitting.notes,
        *labelling.notes,
        *_on_unused_options(options, listing.details.used_options, tables),
        *on_unused_cell_options(options, meanings),
        *imagenet.notes_on(splits, bool(options.labels)),
    ]
    plan = Plan(listing.layout, meanings, labelling.origins, [*unused, *summary_of_files(unread.others)])
    return Samples(
        listing.source,
        listing.source.stamp(),
        splits,
        listing.source.read,
        labelling.classes,
        plan,
        notes,
        kind_of(labelling.label_of, options) if labelling.classes else None,
    )


def _samples(items: list[Item], split_of: list[str], label_of: list[Written | None]) -> dict[str, list[Item]]:
    splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for item, split, label in zip(items, split_of, label_of, strict=True):
        group = item.group or original_of(item.name)
        # Copying millions of items that are already right would cost time and memory.
        is_right = label == item.label and group == item.group
        splits[split].append(item if is_right else Item(item.name, label, item.size, item.key, group))
    return {split: samples for split, samples in splits.items() if samples}


def _without_masks(listing: Listing) -> Listing:
    found = masks.find_masks([item for item in listing.tree if not is_video_name(item.name)])
    if not found.files:
        return listing
    names = {item.name for item in found.files}
    tree = [item for item in listing.tree if item.name not in names]
    note = (
        f"{counted(len(names), 'image is taken for a mask', 'images are taken for masks')} and left out, such as "
        f"{found.files[0].name}. If they are samples, convert with {option('masks', 'none')}."
    )
    return replace(listing, items=tree, folders=sorted(set(listing.folders) - set(found.folders))).noting(note)


def _arranged(listing: Listing, options: LayoutOptions) -> tuple[Arrangement, list[Item]]:
    if listing.is_tree:
        arrangement, left_out = folder_levels.arrange(listing, options.folders, labelled=bool(options.labels))
        return arrangement if arrangement.names_splits or options.folders else _by_file_names(arrangement), left_out
    if set(options.folders) - {"any"}:
        raise UsageError(f"{listing.layout} take no splits or classes from folders. Leave out {option('folders')}.")
    return arrange_stored_labels(listing, options), []


def _by_file_names(arrangement: Arrangement) -> Arrangement:
    """Where every file is named as train_17.png or test_4.png are, those names give the splits."""
    splits = dict[str, list[Item]]()
    for item in arrangement.splits["train"]:
        if (split := SPLIT_WORDS.get("".join(words(stem_of(item.name))[:1]))) is None:
            return arrangement
        splits.setdefault(split, []).append(item)
    if len(splits) == 1:
        return arrangement
    meaning = f"The first word of each file's name: the split. With {option('folders')}, it is not read."
    return replace(
        arrangement,
        splits={split: splits[split] for split in SPLITS if split in splits},
        meanings=[*arrangement.meanings, meaning],
        meanings_without_labels=[*arrangement.meanings_without_labels, meaning],
        names_splits=True,
    )


def _read_tables(listing: Listing, images: Matcher, options: LayoutOptions, given: GivenTables) -> list[Annotation]:
    candidates = [(given.named, Priority.NAMED)] if given.named else []
    candidates += [(table, Priority.FOUND) for table in given.beside_named]
    for table, is_standard in annotation_files.find_tables(listing, options.labels_encoding):
        if not given.named or table.path != given.named.path:
            candidates.append((table, Priority.STANDARD if is_standard else Priority.FOUND))
    found = [read_annotation(table, priority, images, options) for table, priority in candidates]
    tables = list(filter(None, found))
    validation = {place for place, split in enumerate(images.split_of) if split == "val"}
    has_labels = any(images.items[place].label is not None for place in validation) or any(
        table.priority is Priority.NAMED and not validation.isdisjoint(table.matched.places) for table in tables
    )
    if (
        options.labels
        and validation
        and not has_labels
        and (lists := [*imagenet.lists_in(listing), *given.imagenets_lists])
    ):
        best = min(lists, key=lambda table: imagenet.LABEL_FILES.index(table.file_name))
        tables += filter(None, [read_annotation(best, Priority.NAMED, images, LayoutOptions())])
    return tables


def _require_decoded_names(
    listing: Listing, options: LayoutOptions, arrangement: Arrangement, tables: Collection[Annotation]
) -> None:
    """Names that serve only to tell the files apart may keep their bytes."""
    if not listing.details.undecoded:
        return
    # A short name in a code page may happen to be valid UTF-8 too, so no class beyond ASCII is trusted.
    if (
        not "".join(arrangement.classes).isascii()
        or tables
        or annotation_files.find_tables(listing, options.labels_encoding)
    ):
        undecoded = listing.details.undecoded[0].encode(errors="surrogateescape")
        raise UnclearLayoutError(
            f"The zip does not say in which encoding its names are, such as {undecoded!r}. Name it with "
            f"{option('zip_encoding')}: gbk, big5, cp932 (Japanese), cp949 (Korean), cp866 (Russian) or cp850 "
            "(Western), for example."
        )


def _ask_about_unused_splits(listing: Listing, tables: Collection[Annotation]) -> None:
    understood = {table.table.path for table in tables if any(table.splits) or table.priority is not Priority.FOUND}
    for item in annotation_files.about_all_images(listing):
        if item.name not in understood and annotation_files.is_named_for_splits(posixpath.basename(item.name)):
            raise UnclearLayoutError(
                f"{item.name} seems to hold images out, but does not name these images with train, val or test. Name a "
                f"column of numbers as with {option('split_column', '2:train,val,test')}, put a table with the columns "
                f"path and split beside it, or pass {ignoring(item.name)} to do without it."
            )


def _ask_about_other_lists(
    listing: Listing, images: Matcher, tables: Sequence[Annotation], split_of: Sequence[str], options: LayoutOptions
) -> None:
    """Beside train.txt, a list of only other images is a split too, even under a name such as query.txt."""
    training = [table for table in tables if table.split_column is None and "train" in table.splits]
    listed = {place for table in training for place in table.matched.places}
    if not training or all(place in listed for place, split in enumerate(split_of) if split == "train"):
        return
    understood = {table.table.path for table in tables if any(table.splits)}
    for table in annotation_files.lists_beside(listing, [each.table for each in training], options.labels_encoding):
        if table.path in understood or splits_mentioned(table.file_name):
            continue
        found = read_annotation(table, Priority.FOUND, images, replace(options, labels=False))
        if found and all(split_of[place] == "train" and place not in listed for place in found.matched.places):
            raise UnclearLayoutError(
                f"{table} lists images that {training[0].table} does not, so they may be held out. Put train, val or "
                f"test in its name, or pass {ignoring(table.name)} to put them into train."
            )


def _ask_about_unread_labels(unread: Listing) -> None:
    for item in annotation_files.about_all_images(unread):
        if annotation_files.is_named_for_labels(posixpath.basename(item.name)):
            raise UnclearLayoutError(
                f"The images have no labels, and {item.name} may hold them, but is no table of these images' paths and "
                f"labels. Save it as one, in CSV, or pass {option('labels', 'none')}."
            )


def _on_copies(splits: dict[str, list[Item]]) -> list[str]:
    originals = [item.group for items in splits.values() for item in items if item.group and original_of(item.name)]
    if len(set(originals)) == len(originals):
        return []
    return [
        f"{counted(len(originals), 'file is', 'files are')} Roboflow's copies of "
        f"{counted(len(set(originals)), 'photograph')}, which are never parted."
    ]


def _on_unused_options(options: LayoutOptions, used: Sequence[str], tables: Sequence[Annotation]) -> list[str]:
    """A source without any table may be appended to a data set that remembers these options, so that is no error."""
    wants_splits = options.split_column and options.split_column.lower() != "none"
    unused = {
        "label_columns": options.label_columns and not any(table.labels for table in tables),
        "split_column": wants_splits and all(table.split_column is None for table in tables),
    }
    flags = [option(name) for name, is_unused in unused.items() if is_unused and name not in used]
    if flags and tables:
        sheet = tables[0].matched.sheet
        raise UsageError(
            f"No table has what {flags[0]} names. {tables[0].table} has the columns "
            f"{examples((repr(sheet.title(n)) for n in range(len(sheet.rows[0].cells))), 8)}."
        )
    return [f"Warning: {flag} was not used, since no table names these images." for flag in flags]
