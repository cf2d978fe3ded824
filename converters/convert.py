"""`convert`: from a source to one beton per split."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fastload.beton.layout import MAX_SIDE
from fastload.converters.description import describe
from fastload.converters.encode.attempts import Attempt, until_all_samples_fit
from fastload.converters.encode.description import describe_pixels, forgotten_options
from fastload.converters.encode.fields import Wanted
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.pictures import library_settings
from fastload.converters.encode.rasters.band_files import parse_pattern
from fastload.converters.encode.rasters.samples import make_samples
from fastload.converters.encode.rasters.survey import PixelWishes
from fastload.converters.encode.rasters.tiling import Tiling
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.retrying import UnreadableError
from fastload.converters.share import Share
from fastload.converters.source import Source
from fastload.converters.sources import archives
from fastload.converters.sources.indexed import open_dataset
from fastload.converters.sources.registry import Reading, open_source
from fastload.converters.write import forecast
from fastload.converters.write.appending import AppendedOutput, held_in
from fastload.converters.write.destination import Destination
from fastload.converters.write.excluding import Exclusion
from fastload.converters.write.output import Options, Output
from fastload.converters.write.share_output import ShareOutput
from fastload.converters.write.split_writer import SplitWriter
from fastload.errors import FastloadError, UsageError, require_choice, require_integer
from fastload.files import exclusive_use, make_output_folder
from fastload.hardware.budget import usable_cores
from fastload.storage.urls import Location, Url, location_of
from fastload.terminal import counted, format_bytes, say


def convert(
    source: str | os.PathLike[str] | Any,
    *,
    out: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | None = None,
    val_fraction: float | None = None,
    max_side: int | None = None,
    quality: int | None = None,
    format: str | None = None,
    workers: int | None = None,
    on_error: str = "skip",
    overwrite: bool = False,
    quiet: bool = False,
    labels_encoding: str | None = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    append: bool = False,
    part: str | tuple[int, int] | None = None,
    cache: str | os.PathLike[str] | None = None,
    pixels: str = "auto",
    range: str | tuple[float, float] | None = None,
    bands: str | None = None,
    band_names: str | Sequence[str] | None = None,
    tile: int | None = None,
    mpp: float | None = None,
    downsample: float | None = None,
    min_foreground: float | None = None,
    exclude: str | os.PathLike[str] | None = None,
    folders: str | None = None,
    label_columns: str | Sequence[str] | None = None,
    split_column: str | None = None,
    ignore: str | Sequence[str] | None = None,
    zip_encoding: str | None = None,
) -> dict[str, Any]:
    """Writes `out/train.beton` and one file per other split, and returns their paths by split.

    After an interruption, the same call on a path resumes. With `append` or `part`, the paths are only of the files
    that this call has added. If `out` is a URL, they are URLs as strings.

    Args:
        source: The path of a folder, an archive or shards, or an indexed data set of images, tuples or dicts.
        quiet: Hide notes and progress.
        fields: A sample's other keys are stored as further fields. This lists the keys to keep, or maps some of them
            to "image", "picture", "mask", "array" or "skip".
        part: Convert one share of the source, such as "3/16" for the third of sixteen.
    """
    if val_fraction is not None and not (isinstance(val_fraction, float) and 0 < val_fraction < 1):
        raise UsageError(f"--val-fraction must lie between 0 and 1, as in 0.1, not {val_fraction!r}.")
    if format is not None:
        require_choice("format", format, ("jpeg", "raw"))
    require_choice("on_error", on_error, ("skip", "fail", "skip-unreadable"))
    layout = LayoutOptions.of(labels, labels_encoding, label_columns, split_column, folders, ignore, zip_encoding)
    encoding = Encoding(
        None if max_side is None else require_integer("max_side", max_side, 1, MAX_SIDE),
        None if quality is None else require_integer("quality", quality, 1, 100),
        format,
        renames_bands=bool(band_names) and bands is None,
    )
    wishes = PixelWishes.of(pixels, range, band_names)
    pattern, tiling = None if bands is None else parse_pattern(bands), Tiling.of(tile, mpp, downsample, min_foreground)
    band_order = wishes.band_names
    if pattern:  # There the names choose among the files.
        wishes = PixelWishes("native" if pixels == "auto" else pixels, wishes.range)
    elif band_names and pixels == "rgb8":
        raise UsageError("--band-names names bands that are kept, and --pixels rgb8 keeps none. Leave one out.")
    elif band_names and not append:
        wishes = PixelWishes("native", wishes.range, wishes.band_names)
    workers = max(round(usable_cores()), 1) if workers is None else require_integer("workers", workers, 1, 1024)
    path = location_of(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(path, Url):
        raise UsageError(f"The source must be on this machine. Download or mount {path} first.")
    name = archives.stem(path.resolve().name).removesuffix(".parquet") if path else type(source).__name__
    share = None if part is None else Share.of(part)
    if append and (share or overwrite):
        raise UsageError(f"--append does not go with {'--part' if share else '--overwrite'}. Leave one out.")
    destination = Destination(Path("betons", name) if out is None else location_of(out), cache, str(share))
    tell: Callable[[str], None] = (lambda _: None) if quiet else say
    if path and fields is not None:
        raise UsageError("fields goes with a Python data set, whose samples have keys. A path gives images and labels.")
    if path is None and (pattern or tiling):
        raise UsageError("bands and tile go with a path. A data set joins or cuts its own images.")
    if not isinstance(exclude, str | os.PathLike | None):
        raise UsageError("--exclude takes the path of a file. Write the names into one, with a line for each.")
    exclusion = None if exclude is None else Exclusion(Path(exclude))
    if exclusion and share:
        raise UsageError("--exclude needs the whole source in view, so it does not go with --part. Leave one out.")
    wanted, shaping = Wanted.of(fields), repr((bands, band_order, tiling))
    options = Options(encoding, val_fraction, bool(layout.labels), on_error, overwrite, workers, tell, wishes, shaping)
    output = _output(destination, options, append, share)
    output.check_before_listing()
    reading = Reading(layout, destination.folder, on_error == "skip-unreadable", quiet, share)
    reading = reading._replace(band_pattern=pattern, band_names=band_order, cuts_tiles=tiling is not None)
    with ExitStack() as cleanup, _explaining_failures(destination):

        def write(attempt: Attempt) -> dict[str, Location]:
            if path:
                opened = open_source(path, reading, cleanup)
            else:
                opened = open_dataset(source, wanted, layout, attempt.schema, share)
            if not (any(opened.splits.values()) or opened.overlooked or opened.all_shards):
                raise FastloadError("Found no image: the source is empty.")
            output.take_files(opened)
            opened = make_samples(opened, reading, tiling, workers, cleanup)
            if exclusion:
                exclusion.apply(opened, path, name)
            return _write(opened, path or "the source", output, attempt.pixel_wishes, quiet)

        cleanup.enter_context(library_settings())
        files = until_all_samples_fit(write, wishes, tell)
    destination.clean_up()
    for line in output.last_words():
        tell(line)
    return {split: file if isinstance(file, Path) else str(file) for split, file in files.items()}


def _output(destination: Destination, options: Options, append: bool, share: Share | None) -> Output:
    if share:
        return ShareOutput(destination, options, share)
    if append and (held := held_in(destination.place)):
        return AppendedOutput(destination, options, held)
    if append:
        options.tell(f"{destination.place} holds no data set yet, so this starts one.")
    return Output(destination, options)


def _write(source: Source, name: object, output: Output, wishes: PixelWishes, quiet: bool) -> dict[str, Location]:
    output.settle_pixels(source, wishes, not quiet)
    options, folder = output.options, output.destination.folder
    output.narrow(source)
    description = describe(source, name, options.keeps_labels, output.is_only_some)
    source.classes = source.classes if options.keeps_labels else []
    writers = output.writers(source)
    for note in [*description, *source.notes, *describe_pixels(options.encoding.pixels, options.pixel_wishes.range)]:
        options.tell(note)
    for warning in forgotten_options(source, options.encoding.pixels):
        say(f"Warning: {warning}")
    make_output_folder(folder)
    with exclusive_use(folder, "conversion", output.lock_name):
        output.check_before_writing(writers)
        if writers:
            forecast.check_space(folder, writers, options.workers, options.tell)
        for writer in writers:
            writer.write(options.workers, not quiet)
        sizes = [writer.partial_path.stat().st_size for writer in writers]
        files = output.publish(writers)
        for writer in writers:
            writer.discard()
    for writer, size in zip(writers, sizes, strict=True):
        options.tell(_summary(writer, files.get(writer.split), size, output.destination.place / output.skipped_name))
    for warning in _warnings(source, writers):
        say(f"Warning: {warning}.")
    return files


def _warnings(source: Source, writers: list[SplitWriter]) -> Iterator[str]:
    """Even a quiet conversion shows these."""
    yield from (f"the key {key!r} {warning}" for key, warning in source.key_warnings.items())
    for remark in dict.fromkeys(remark for writer in writers for remark in writer.remarks):
        counts, names = zip(*(writer.remarks[remark] for writer in writers if remark in writer.remarks), strict=True)
        yield f"{sum(counts):,} image(s), such as {names[0]}, {remark}"
    reasons = Counter(reason for writer in writers for _, reason in writer.skipped if "pip install" in reason)
    yield from (f"{count:,} file(s) were skipped. {reason}" for reason, count in reasons.items())


@contextmanager
def _explaining_failures(destination: Destination) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise FastloadError(
            f"Cannot read {error.filename}: {error.strerror}. Once it can be read, the same command resumes. "
            "To go on without what cannot be read, pass --on-error skip-unreadable."
        ) from None
    except OSError as error:
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        raise FastloadError(
            f"{error.filename or destination.folder}: {error.strerror}. {fix}; the same command resumes."
        ) from None
    except FastloadError as error:
        if destination.is_remote and str(destination.folder) in str(error):  # The local folder is then the cache's.
            error.args = tuple(line.replace("with --out", "with --cache") for line in error.lines)
        raise


def _summary(writer: SplitWriter, file: Location | None, size: int, listing: Location) -> str:
    skipped = f"; {len(writer.skipped):,} skipped, see {listing}" if writer.skipped else ""
    if file is None:
        return f"{writer.split}: no usable image{skipped}"
    classes = counted(len(writer.classes), "class") if writer.classes else "no class names"
    resumed = f"; resumed after {writer.resumed:,}" if writer.resumed else ""
    return (
        f"{file}: {counted(writer.kept, 'image')} ({writer.copied:,} copied, {writer.kept - writer.copied:,} "
        f"transcoded), {classes}, {format_bytes(size)}{resumed}{skipped}"
    )
