from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def convert(
    source: Annotated[
        str, Argument(help="A folder, a tar or zip archive, or WebDataset, Parquet, NumPy or IDX files.")
    ],
    out: Annotated[str | None, Option(metavar="DIR|URL", help="Where to write. Default: betons/<source name>.")] = None,
    append: Annotated[bool, Option("--append", help="Add the images that are not there yet, as new parts.")] = False,
    part: Annotated[
        str | None, Option(metavar="K/N", help="Convert one of N shares of the source. K counts from 1.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE|none", help="A table of paths and labels, or none to ignore folders.")
    ] = None,
    labels_encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of a table that is not Unicode, such as cp1252.")
    ] = None,
    label_columns: Annotated[
        str | None, Option(metavar="A,B", help="The table's column of labels, or its one-hot columns.")
    ] = None,
    split_column: Annotated[
        str | None, Option(metavar="NAME|none", help="The table's column that says train, val or test.")
    ] = None,
    folders: Annotated[
        str | None, Option(metavar="ROLES", help="What each level of folders is, as in split/any/class.")
    ] = None,
    masks: Annotated[str | None, Option(metavar="none", help="Take files that look like masks for samples.")] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Files or folders to leave unread. It may be repeated.")
    ] = None,
    zip_encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of a zip's names, if they are not Unicode.")
    ] = None,
    exclude: Annotated[
        Path | None, Option(metavar="FILE", help="A table from `similar`, or a file of paths, to leave out.")
    ] = None,
    val_fraction: Annotated[
        float | None, Option(metavar="F", help="Hold out about this share, by the files' names, as val.beton.")
    ] = None,
    max_side: Annotated[int | None, Option(metavar="N", help="Shrink larger images to this longest side.")] = None,
    quality: Annotated[int | None, Option(metavar="Q", help="Re-encode every image at this JPEG quality.")] = None,
    format: Annotated[
        str | None, Option(metavar="jpeg|raw", help="Default: JPEG, but raw for images of up to 64×64 that are not.")
    ] = None,
    pixels: Annotated[
        str, Option(metavar="auto|rgb8|native", help="With native, every band and bit is kept. auto chooses.")
    ] = "auto",
    value_range: Annotated[
        str | None,
        Option("--range", metavar="LOW:HIGH", help="The values for black and white in deep images. Default: measured."),
    ] = None,
    bands: Annotated[
        str | None, Option(metavar="PATTERN", help="Join one file for each band, as in '*_{band}.tif'.")
    ] = None,
    band_names: Annotated[
        str | None, Option(metavar="A,B,C", help="Name native bands. With --bands, choose and order them.")
    ] = None,
    tile: Annotated[int | None, Option(metavar="PX", help="Cut slides and large scenes into tiles.")] = None,
    mpp: Annotated[float | None, Option(metavar="M", help="Microns per pixel of a slide's tiles.")] = None,
    downsample: Annotated[float | None, Option(metavar="F", help="Make tiles this many times coarser.")] = None,
    min_foreground: Annotated[
        float | None, Option(metavar="F", help="The least share of a tile that is not background. Default: 0.25.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Threads. Default: all usable cores.")] = None,
    on_error: Annotated[str, Option(metavar="skip|fail|skip-unreadable", help="What an unusable image does.")] = "skip",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier output, once the new one is whole.")
    ] = False,
    cache: Annotated[
        Path | None,
        Option("--cache", metavar="DIR", help="Where files wait for their upload. Default: ~/.cache/fastload."),
    ] = None,
) -> None:
    """Write a data set as beton files, one per split."""
    from fastload.converters.convert import convert

    convert(
        source,
        out=out,
        labels=labels,
        labels_encoding=labels_encoding,
        val_fraction=val_fraction,
        max_side=max_side,
        quality=quality,
        format=format,
        workers=workers,
        on_error=on_error,
        overwrite=overwrite,
        append=append,
        part=part,
        cache=cache,
        pixels=pixels,
        range=value_range,
        bands=bands,
        band_names=band_names,
        tile=tile,
        mpp=mpp,
        downsample=downsample,
        min_foreground=min_foreground,
        exclude=exclude,
        folders=folders,
        label_columns=label_columns,
        split_column=split_column,
        masks=masks,
        ignore=ignore,
        zip_encoding=zip_encoding,
    )
