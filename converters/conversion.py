"""`convert`: from a source to one beton per split."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastload.beton.layout import MAX_SIDE
from fastload.converters import archives, forecast, splits
from fastload.converters.description import describe
from fastload.converters.further import OutgrownError, Schema, Wanted
from fastload.converters.images import Encoding, pillow_settings
from fastload.converters.indexed import open_dataset
from fastload.converters.recognition import Reading, open_source
from fastload.converters.retrying import UnreadableError
from fastload.converters.source import SPLITS, Source, examples
from fastload.converters.split_writer import SplitWriter
from fastload.errors import FastloadError, UsageError, require_choice, require_integer
from fastload.files import exclusive_use, make_output_folder, publish, write_atomically
from fastload.hardware.budget import usable_cores
from fastload.terminal import format_bytes, printable, say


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
) -> dict[str, Path]:
    """Writes `out/train.beton` and one file per other split, and returns their paths by split.

    `source` is a path, or an indexed data set of images, tuples or dicts. The options are those of `fastload convert`;
    `quiet` hides notes and progress. After an interruption, the same call on a path resumes.

    A sample's other keys are stored as further fields. `fields` lists the keys to keep, or maps some to "image",
    "picture", "mask", "array" or "skip".
    """
    if val_fraction is not None and not (isinstance(val_fraction, float) and 0 < val_fraction < 1):
        raise UsageError(f"--val-fraction must lie between 0 and 1, as in 0.1, not {val_fraction!r}.")
    if format is not None:
        require_choice("format", format, ("jpeg", "raw"))
    require_choice("on_error", on_error, ("skip", "fail", "skip-unreadable"))
    try:
        b"a".decode(labels_encoding or "utf-8", "ignore")
    except LookupError:
        raise UsageError(
            f"There is no text encoding {labels_encoding!r}. Name one such as cp1251, gbk or utf-16."
        ) from None
    encoding = Encoding(
        None if max_side is None else require_integer("max_side", max_side, 1, MAX_SIDE),
        None if quality is None else require_integer("quality", quality, 1, 100),
        format,
    )
    workers = max(round(usable_cores()), 1) if workers is None else require_integer("workers", workers, 1, 1024)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    name = archives.stem(path.resolve().name).removesuffix(".parquet") if path else type(source).__name__
    folder = Path("betons", name) if out is None else Path(out)
    table = labels is None if labels is None or str(labels).lower() == "none" else Path(labels)
    tell: Callable[[str], None] = (lambda _: None) if quiet else say
    if path is None and isinstance(table, Path):
        raise UsageError("A labels file goes with a path. A data set gives its own labels.")
    if path and fields is not None:
        raise UsageError("fields goes with a Python data set, whose samples have keys. A path gives images and labels.")
    wanted = Wanted.of(fields)
    # This is checked before the source is listed, because listing can take minutes.
    if not overwrite and not any(folder.glob("*.beton.journal")):
        _refuse_to_replace(folder, [])

    reading = Reading(table, labels_encoding, folder, on_error == "skip-unreadable", quiet)
    with ExitStack() as cleanup:

        def write(schema: Schema) -> list[SplitWriter]:
            found = open_source(path, reading, cleanup) if path else open_dataset(source, wanted, bool(table), schema)
            description = describe(found, path or "the source", bool(table))
            writers = _writers(found, folder, encoding, val_fraction, bool(table), on_error)
            for note in [*description, *found.notes]:
                tell(note)
            make_output_folder(folder)
            with exclusive_use(folder, "conversion"):
                if not overwrite:
                    _refuse_to_replace(folder, writers)
                forecast.check_space(folder, writers, workers, tell)
                for writer in writers:
                    writer.write(workers, not quiet)
                _publish(folder, writers)
            return writers

        try:
            cleanup.enter_context(pillow_settings())
            writers = _until_all_samples_fit(write, tell)
        except UnreadableError as error:
            raise FastloadError(
                f"Cannot read {error.filename}: {error.strerror}. Once it can be read, the same command resumes. "
                "To go on without what cannot be read, pass --on-error skip-unreadable."
            ) from None
        except OSError as error:
            fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
            raise FastloadError(
                f"{error.filename or folder}: {error.strerror}. {fix}; the same command resumes."
            ) from None
    for writer in writers:
        tell(_summary(writer))
    for key, warning in writers[0].source.key_warnings.items():
        say(f"Warning: the key {key!r} {warning}.")
    return {writer.path.stem: writer.path for writer in writers}


def _until_all_samples_fit(
    write: Callable[[Schema], list[SplitWriter]], tell: Callable[[str], None]
) -> list[SplitWriter]:
    """Each new attempt stores some key in a wider form, or gives it up, so there are few."""
    schema = Schema()
    while True:
        try:
            return write(schema)
        except OutgrownError as error:
            tell(str(error))
            schema = error.schema


def _writers(
    source: Source, folder: Path, encoding: Encoding, val_fraction: float | None, keeps_labels: bool, on_error: str
) -> list[SplitWriter]:
    if not any(source.splits.values()):
        raise FastloadError("Found no image: the source is empty.")
    source.splits = {name: splits.shuffled(items) for name, items in source.splits.items()}
    source.classes = source.classes if keeps_labels else []
    if val_fraction:
        splits.hold_out(source.splits, val_fraction)
    return [
        SplitWriter(folder / f"{name}.beton", items, source, encoding, not keeps_labels, on_error)
        for name, items in source.splits.items()
    ]


def _refuse_to_replace(folder: Path, writers: list[SplitWriter]) -> None:
    # A split that has its journal but no partial file was published by a run that died just before its end.
    ours = {w.path for w in writers if w.journal.is_resumable() and not w.partial_path.exists()}
    existing = [path for name in SPLITS if (path := folder / f"{name}.beton").exists() and path not in ours]
    if existing:
        raise FastloadError(f"{existing[0]} already exists. Pass --overwrite to replace it, or name another --out.")


def _publish(folder: Path, writers: list[SplitWriter]) -> None:
    """No split gets its name until all are whole."""
    skipped = [entry for writer in writers for entry in writer.skipped]
    listing = folder / "skipped.txt"
    if skipped:
        lines = (printable(f"{name}: {reason}") + "\n" for name, reason in sorted(skipped))
        write_atomically(listing, "".join(lines))
    else:
        listing.unlink(missing_ok=True)
    if losing := [writer for writer in writers if len(writer.skipped) > writer.kept]:
        kept, skipped = losing[0].kept, losing[0].skipped
        for writer in losing:
            writer.discard()
        reasons = (f"{reason} ({count:,})" for reason, count in Counter(r for _, r in skipped).most_common())
        raise FastloadError(
            f"Only {kept:,} of {kept + len(skipped):,} files tried for {losing[0].path.stem} are usable images, so "
            f"nothing was written. Found: {examples(reasons)}. {listing} lists the files; mend them or move them away."
        )
    written = {writer.path: writer for writer in writers}
    for path in (folder / f"{name}.beton" for name in SPLITS):
        if path in written:
            publish(written[path].partial_path, path)
        else:  # A file of this name is left from the conversion that is being overwritten.
            path.unlink(missing_ok=True)
    for writer in writers:
        writer.discard()


def _summary(writer: SplitWriter) -> str:
    listing = writer.path.with_name("skipped.txt")
    skipped = f"; {len(writer.skipped):,} skipped, see {listing}" if writer.skipped else ""
    classes = f"{len(writer.source.classes):,} classes" if writer.source.classes else "no class names"
    resumed = f"; resumed after {writer.resumed:,}" if writer.resumed else ""
    return (
        f"{writer.path}: {writer.kept:,} images ({writer.copied:,} copied, {writer.kept - writer.copied:,} "
        f"transcoded), {classes}, {format_bytes(writer.path.stat().st_size)}{resumed}{skipped}"
    )
