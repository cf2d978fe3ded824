"""`convert`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from fastload.api.declaration import Option, command
from fastload.arguments import AnyPath
from fastload.wording import option


@command
def convert(
    source: Annotated[
        AnyPath | Any,
        Option(
            "A folder, a video, a tar or zip archive, or WebDataset, Parquet, NumPy or IDX files.",
            python_help="The path of a folder, archive or shards, or an indexed data set of images, tuples or dicts.",
        ),
    ],
    *,
    out: Annotated[AnyPath | None, Option("Where to write. Default: betons/<source name>.", "DIR|URL")] = None,
    append: Annotated[bool, Option("Add the images that are not there yet, as new parts.")] = False,
    part: Annotated[
        str | tuple[int, int] | None, Option("Convert one share of the source: 3/16 is the third of sixteen.", "K/N")
    ] = None,
    labels: Annotated[
        AnyPath | None, Option("A table of paths and labels, or none to ignore folders.", "FILE|none")
    ] = None,
    labels_encoding: Annotated[
        str | None, Option("The encoding of a table that is not Unicode, such as cp1252.", "NAME")
    ] = None,
    label_columns: Annotated[
        str | Sequence[str | int] | None, Option("The table's column of labels, or its columns of 1 and 0.", "A,B")
    ] = None,
    multi_label: Annotated[
        bool, Option("An image may have several labels: from several rows, or from all of COCO's objects.")
    ] = False,
    label_separator: Annotated[
        str | None, Option("What parts the labels in one cell. With none, a cell is one name.", "TEXT|space|comma|none")
    ] = None,
    minus_one_means: Annotated[
        Literal["absent", "present", "unknown"] | None, Option("What -1 says in a class's column.")
    ] = None,
    blank_means: Annotated[Literal["absent", "unknown"] | None, Option("What an empty cell of labels says.")] = None,
    group: Annotated[
        str | None,
        Option(
            "Images that stay in one split: those that share a column's value, or {group} in '{group}_*.png'.",
            "COLUMN|PATTERN",
        ),
    ] = None,
    split_column: Annotated[str | None, Option("The table's column that says train, val or test.", "NAME|none")] = None,
    folders: Annotated[str | None, Option("What each level of folders is, as in split/any/class.", "ROLES")] = None,
    masks: Annotated[
        AnyPath | None,
        Option(
            "The images' masks: a folder, or COCO's JSON. With none, files that look like masks are samples.",
            "DIR|FILE.json|none",
        ),
    ] = None,
    mask_classes: Annotated[
        AnyPath | Sequence[str] | Mapping[int | str, str] | None,
        Option("Name the masks' values or colours: a table, or a list as in sky,road or 0=sky,255=road.", "FILE|A,B"),
    ] = None,
    mask_ignored: Annotated[
        str | int | Sequence[str | int] | None,
        Option("The masks' values, colours or classes that do not count.", "A,B|none"),
    ] = None,
    mask_threshold: Annotated[
        int | None, Option("In blurred masks of two classes, the least grey of the object.", "N")
    ] = None,
    mask_orientation: Annotated[
        Literal["upright", "stored"] | None, Option("How masks lie on images that have an EXIF orientation.")
    ] = None,
    ignore: Annotated[
        str | Sequence[AnyPath] | None,
        Option("Files or folders to leave unread. Several may be given.", "PATTERN", repeats=True),
    ] = None,
    zip_encoding: Annotated[str | None, Option("The encoding of a zip's names, if it is not Unicode.", "NAME")] = None,
    exclude: Annotated[
        AnyPath | None, Option("A table from `similar`, or a file of paths, to leave out.", "FILE")
    ] = None,
    val_fraction: Annotated[
        float | None, Option("Hold out about this share, by the files' names, as val.beton.", "F")
    ] = None,
    max_side: Annotated[int | None, Option("Shrink larger images to this longest side.", "N")] = None,
    quality: Annotated[int | None, Option("Re-encode every image at this JPEG quality.", "Q")] = None,
    format: Annotated[
        Literal["jpeg", "raw"] | None, Option("Default: JPEG, but raw for images of up to 64 px a side that are not.")
    ] = None,
    pixels: Annotated[
        Literal["auto", "rgb8", "native"], Option("With native, every band and bit is kept. auto chooses.")
    ] = "auto",
    range: Annotated[
        str | Sequence[float] | None,
        Option("The values for black and white in deep images. Default: measured.", "LOW:HIGH"),
    ] = None,
    bands: Annotated[str | None, Option("Join one file for each band, as in '*_{band}.tif'.", "PATTERN")] = None,
    band_names: Annotated[
        str | Sequence[str | int] | None,
        Option(f"Name native bands. With {option('bands')}, choose and order them.", "A,B,C"),
    ] = None,
    tile: Annotated[int | None, Option("Cut slides and large scenes into tiles.", "PX")] = None,
    mpp: Annotated[float | None, Option("Microns per pixel of a slide's tiles.", "M")] = None,
    downsample: Annotated[float | None, Option("Make tiles this many times coarser.", "F")] = None,
    min_foreground: Annotated[
        float | None, Option("The least share of a tile that is not background. Default: 0.25.", "F")
    ] = None,
    every: Annotated[float | None, Option("Take a frame from each video this often.", "SECONDS")] = None,
    min_change: Annotated[
        float | None,
        Option("Leave out frames that differ from the last by fewer levels. 0 keeps all. Default: 10.", "LEVELS"),
    ] = None,
    slices: Annotated[
        int | str | None,
        Option("Take this many evenly spaced slices of each DICOM series, NIfTI volume or TIFF stack.", "N|all"),
    ] = None,
    workers: Annotated[int | None, Option("Threads. Default: all usable cores.", "N")] = None,
    on_error: Annotated[Literal["skip", "fail", "skip-unreadable"], Option("What an unusable image does.")] = "skip",
    overwrite: Annotated[bool, Option("Replace an earlier output, once the new one is whole.")] = False,
    cache: Annotated[
        AnyPath | None, Option("Where files wait for their upload. Default: ~/.cache/fastload.", "DIR")
    ] = None,
    quiet: Annotated[bool, Option("Hide notes and progress.", is_python_only=True)] = False,
    fields: Annotated[
        Sequence[str | int] | Mapping[str, str] | None,
        Option(
            "A sample's other keys are stored as further fields. This lists the keys to keep, or maps some of them to "
            '"image", "picture", "mask", "array" or "skip".',
            is_python_only=True,
        ),
    ] = None,
) -> dict[str, Any]:
    """Write a data set as beton files, one per split.

    It returns their paths by split, such as `out/train.beton`. After an interruption, the same call on a path resumes.
    With `append` or `part`, the paths are only of the files that this call has added. If `out` is a URL, they are URLs
    as strings.
    """
    keywords = dict(locals())
    from fastload.converters.convert import convert

    return convert(keywords)
