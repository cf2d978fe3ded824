"""`convert`: from a source to one beton per split."""

import errno
import os
from collections import Counter
from pathlib import Path

from fastload.beton.layout import MAX_SIDE
from fastload.converters import splits
from fastload.converters.images import Encoding, pillow_settings
from fastload.converters.recognition import open_source
from fastload.converters.source import examples
from fastload.converters.split_writer import SplitWriter
from fastload.errors import FastloadError, require_choice, require_integer
from fastload.files import exclusive_use, make_output_folder, publish, write_atomically
from fastload.hardware.budget import usable_cores
from fastload.terminal import format_bytes, printable, say

_SPLITS = ("train", "val", "test")


def convert(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    max_side: int | None = None,
    quality: int | None = None,
    format: str | None = None,
    workers: int | None = None,
    on_error: str = "skip",
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Path]:
    """Writes `out/train.beton` and one file per other split, and returns their paths by split."""
    if format is not None:
        require_choice("format", format, ("jpeg", "raw"))
    require_choice("on_error", on_error, ("skip", "fail"))
    encoding = Encoding(
        None if max_side is None else require_integer("max_side", max_side, 1, MAX_SIDE),
        None if quality is None else require_integer("quality", quality, 1, 100),
        format,
    )
    workers = max(round(usable_cores()), 1) if workers is None else require_integer("workers", workers, 1, 1024)
    folder = Path("betons", Path(source).resolve().name) if out is None else Path(out)
    tell = (lambda _: None) if quiet else say
    found = open_source(Path(source), folder)
    for note in found.notes:
        tell(note)
    found.splits = {name: splits.shuffled(items) for name, items in found.splits.items()}
    classes = splits.class_names(found)
    writers = [SplitWriter(folder / f"{n}.beton", items, found, classes, encoding) for n, items in found.splits.items()]
    make_output_folder(folder)
    with exclusive_use(folder, "conversion"), pillow_settings():
        _refuse_to_replace(folder, writers, overwrite)
        try:
            for writer in writers:
                writer.write(workers, on_error == "fail", not quiet)
            _publish(folder, writers)
        except OSError as error:
            fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
            raise FastloadError(
                f"Cannot write to {folder}: {error.strerror}. {fix}; the same command resumes."
            ) from None
    for writer in writers:
        tell(_summary(writer))
    return {writer.path.stem: writer.path for writer in writers if writer.kept}


def _refuse_to_replace(folder: Path, writers: list[SplitWriter], overwrite: bool) -> None:
    # A split that has its journal but no partial file was published by a run that died just before its end.
    ours = {w.path for w in writers if w.journal.is_resumable() and not w.partial_path.exists()}
    existing = [path for name in _SPLITS if (path := folder / f"{name}.beton").exists() and path not in ours]
    if existing and not overwrite:
        raise FastloadError(f"{existing[0]} already exists. Pass --overwrite to replace it, or name another --out.")


def _publish(folder: Path, writers: list[SplitWriter]) -> None:
    """No split gets its name until all are whole."""
    skipped = [entry for writer in writers for entry in writer.skipped]
    listing = folder / "skipped.txt"
    if skipped:
        lines = (printable(f"{name}: {reason}").replace("\n", "\\n") + "\n" for name, reason in sorted(skipped))
        write_atomically(listing, "".join(lines))
    else:
        listing.unlink(missing_ok=True)
    kept = sum(writer.kept for writer in writers)
    if len(skipped) > kept or len(writers[0].skipped) > writers[0].kept:
        for writer in writers:
            writer.discard()
        reasons = (f"{reason} ({count:,})" for reason, count in Counter(r for _, r in skipped).most_common())
        raise FastloadError(
            f"Only {kept:,} of {kept + len(skipped):,} files tried are usable images, so nothing was written. "
            f"Found: {examples(reasons)}. {listing} lists the files; mend them or move them away."
        )
    written = {writer.path: writer for writer in writers if writer.kept}
    for path in (folder / f"{name}.beton" for name in _SPLITS):
        if path in written:
            publish(written[path].partial_path, path)
        else:  # of the conversion that is being overwritten
            path.unlink(missing_ok=True)
    for writer in writers:
        writer.discard()


def _summary(writer: SplitWriter) -> str:
    skipped = f"; {len(writer.skipped):,} skipped, see {writer.path.with_name('skipped.txt')}" * bool(writer.skipped)
    if not writer.kept:
        return f"{writer.path} was not written{skipped}"
    classes = f"{len(writer.classes):,} classes" if writer.classes else "no class names"
    resumed = f"; resumed after {writer.resumed:,}" * bool(writer.resumed)
    return (
        f"{writer.path}: {writer.kept:,} images ({writer.copied:,} copied, {writer.kept - writer.copied:,} "
        "transcoded), "
        f"{classes}, {format_bytes(writer.path.stat().st_size)}{resumed}{skipped}"
    )
