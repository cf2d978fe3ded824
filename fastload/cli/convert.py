from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def convert(
    source: Annotated[str, Argument(help="A folder, a tar or zip archive, or WebDataset, Parquet or IDX files.")],
    out: Annotated[str | None, Option(metavar="DIR|URL", help="Default: betons/<source name>.")] = None,
    append: Annotated[bool, Option("--append", help="Add the images that are not there yet, as new parts.")] = False,
    part: Annotated[
        str | None, Option(metavar="K/N", help="Convert one of N shares of the source. K counts from 1.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE|none", help="A table of paths and labels, or none to ignore folders.")
    ] = None,
    labels_encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of a table that is not Unicode. Default: windows-1252.")
    ] = None,
    val_fraction: Annotated[
        float | None, Option(metavar="F", help="Hold out this share of each class as val.beton.")
    ] = None,
    max_side: Annotated[int | None, Option(metavar="N", help="Shrink larger images to this longest side.")] = None,
    quality: Annotated[int | None, Option(metavar="Q", help="Re-encode every image at this JPEG quality.")] = None,
    format: Annotated[
        str | None, Option(metavar="jpeg|raw", help="Default: JPEG, but raw for images of up to 64×64 that are not.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Default: all usable cores.")] = None,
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
    from fastload.converters import conversion

    conversion.convert(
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
    )
