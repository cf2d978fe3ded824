"""The options of `convert --append`: those that the data set was made with, and those that are given now."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fastload.beton.provenance import Provenance, as_given
from fastload.converters.labels.options import CELL_OPTIONS
from fastload.converters.masks.options import FILE_KEYWORDS, MASK_KEYWORDS, paths_again
from fastload.converters.options import CUTTING_KEYWORDS, LAYOUT_KEYWORDS, TILING_KEYWORDS, Options, Task
from fastload.converters.write.shared_folders import EACH_FILE
from fastload.data.manifest import Manifest
from fastload.errors import FastloadError, UsageError
from fastload.storage.urls import Location
from fastload.terminal import warn
from fastload.wording import option

# All of a data set's images share these. The other options say how a source is laid out, so they may change.
_FIXED = ("max_side", "quality", "format", "tile", "mpp", "downsample", *CUTTING_KEYWORDS, "val_fraction")
_MAY_BE_ADDED = ("val_fraction", "every", "min_change")
_ONLY_FOR_PATHS = {*LAYOUT_KEYWORDS, *TILING_KEYWORDS, *CUTTING_KEYWORDS, *FILE_KEYWORDS, "bands"} - {
    "labels",
    "multi_label",
    "minus_one_means",
    "group",
}
_ABOUT_A_TABLE = {"labels_encoding", "label_columns", *CELL_OPTIONS}


def options_for(existing: Manifest, keywords: Mapping[str, Any], task: Task, place: Location) -> Options:
    """A keyword that is given as an empty string is not reused in this call."""
    earlier = existing.provenance or Provenance(is_complete=False)
    given = {name for name, value in keywords.items() if value is not None and value is not False and name != "source"}
    given -= {"pixels"} if keywords["pixels"] == "auto" else set()
    emptied = {
        name
        for name in given & {*LAYOUT_KEYWORDS, *MASK_KEYWORDS, "bands", "band_names"}
        if keywords[name] in ("", [""])
    }
    _refuse_conflicts(earlier, {name: keywords[name] for name in _FIXED if name in given}, place)
    # That each file stands alone can be said at any time, since it asks nothing of the stored images.
    if keywords["group"] and keywords["group"] != EACH_FILE and "group" not in earlier.options:
        raise UsageError(
            f"{place} was made without {option('group')}, so nothing shows the groups of the images that it holds. "
            f"Convert all images again, with {option('overwrite', True)} in place of {option('append', True)}."
        )
    unfit = set() if task.path else _ONLY_FOR_PATHS
    if "labels" in emptied or str(keywords["labels"]).lower() == "none":
        unfit = unfit | _ABOUT_A_TABLE
    reused: dict[str, Any] = {name: value for name, value in earlier.options.items() if name not in given | unfit}
    if (table := reused.get("labels", "none")) != "none":
        reused["labels"] = _table_again(table, task, place)
    reused = {name: value for name, value in reused.items() if value is not None} | paths_again(
        reused, task.path, place
    )
    options = Options.of({**keywords, **dict.fromkeys(emptied), **reused}, task, has_pixel_format=True)
    if reused:
        task.tell(f"Reusing what {place} was made with: {as_given(reused)}.")
    if existing.provenance is None:
        warn(
            f"an earlier release began {place}, and did not store its options. Repeat any that it was made with, such "
            f"as {option('max_side')}, {option('val_fraction')} and {option('exclude')}. Those that you give are "
            "remembered."
        )
    remembered = earlier.options | options.to_remember
    # One batch of images without labels must not cost all later ones theirs.
    has_labels = existing.classes or any(part.fields["label"].highest >= 0 for part in existing.parts if part.samples)
    if has_labels and not options.keeps_labels:
        del remembered["labels"]
        remembered |= {name: value for name, value in earlier.options.items() if name == "labels"}
    return replace(options, to_remember=dict(sorted(remembered.items())), reused=frozenset(reused))


@contextmanager
def explaining_folders(options: Options) -> Iterator[None]:
    """An error about --folders or --group would puzzle a user who has not given it."""
    try:
        yield
    except FastloadError as error:
        for name in {"folders", "group"} & options.reused & set(error.options):
            advice = f"To read this source without it, pass {option(name, '')}."
            if name == "group":
                advice = (
                    "If this source is one group's own folder, append the folder above it. Only if its images belong "
                    f"to no stored group, pass {option(name, '')}, since they may then go to any split."
                )
            raise type(error)(*error.lines, f"The data set remembers {option(name)}. {advice}") from None
        raise


def _refuse_conflicts(earlier: Provenance, given: Mapping[str, Any], place: Location) -> None:
    for name, value in given.items():
        if name in earlier.options:
            if value in (earlier.options[name], str(earlier.options[name])):  # A flag may give a number as text.
                continue
            how = f"with {as_given({name: earlier.options[name]})}"
        # A data set may begin to hold out images or to take videos at any time, and `--downsample 1` changes nothing.
        elif name in _MAY_BE_ADDED or (name, value) == ("downsample", 1) or not earlier.is_complete:
            continue
        else:
            how = f"without {option(name)}"
        raise UsageError(
            f"{place} was made {how}, and appending makes its images alike. Leave out {as_given({name: value})}, or "
            f"convert to another {option('out')} and train on both."
        )


def _table_again(table: str, task: Task, place: Location) -> str | None:
    """Without the table, the folders would silently become the labels. A Python data set has labels of its own."""
    if task.path is None:
        return None
    if table.startswith("./") and (task.path / table).is_file():
        return str(task.path / table)
    raise UsageError(
        f"The labels of {place} came from the table {table.rpartition('/')[2]}. Name the new images' table with "
        f"{option('labels', 'FILE')}, or pass {option('labels', '')} for their own folders or metadata, or "
        f"{option('labels', 'none')}."
    )
