"""A whole conversion's output: one beton for each split. Appending and `--part` each change some of its steps."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fastload.beton.pixels import PixelFormat
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.rasters import survey
from fastload.converters.encode.rasters.survey import PixelWishes
from fastload.converters.source import SPLITS, Source, examples
from fastload.converters.write import splits
from fastload.converters.write.destination import Destination
from fastload.converters.write.split_writer import SplitWriter
from fastload.errors import FastloadError, UsageError
from fastload.storage.urls import Location
from fastload.terminal import counted


@dataclass(frozen=True)
class Options:
    encoding: Encoding
    val_fraction: float | None
    keeps_labels: bool
    on_error: str
    overwrite: bool
    workers: int
    tell: Callable[[str], None]
    pixel_wishes: PixelWishes
    shaping: str  # This says how files are joined or cut into samples, for comparing two conversions.


class Output:
    lock_name, skipped_name = ".lock", "skipped.txt"
    name_suffix = ""  # This follows the split in the names of the files.
    is_only_some = False  # If true, the images are only some of the data set's, so a split may get none of them.

    def __init__(self, destination: Destination, options: Options) -> None:
        self.destination, self.options = destination, options

    def check_before_listing(self) -> None:
        """Refuses at once what it can, because listing the source can take minutes."""
        if not any(self.destination.folder.glob("*.beton.journal")):
            self.check_before_writing([])

    def take_files(self, source: Source) -> None:
        """Leaves the source only the files that are to be read."""

    def settle_pixels(self, source: Source, wishes: PixelWishes, visible: bool) -> None:
        self.options = replace(self.options, pixel_wishes=wishes)
        pixels, encoding = self._choose_pixels(source, visible), self.options.encoding
        if pixels.is_native and (encoding.quality or encoding.format == "jpeg"):
            raise UsageError(
                "Native images are stored without loss, so --quality and --format jpeg do not apply. Leave them out, "
                "or pass --pixels rgb8."
            )
        self.options = replace(self.options, encoding=replace(encoding, pixels=pixels))

    def _choose_pixels(self, source: Source, visible: bool) -> PixelFormat:
        return survey.choose(source, self.options.pixel_wishes, self.options.workers, visible)

    def narrow(self, source: Source) -> None:
        """Leaves the source only the samples that are to be written."""

    def writers(self, source: Source, **further: Any) -> list[SplitWriter]:
        options = self.options
        source.splits = {name: splits.shuffled(items) for name, items in source.splits.items()}
        if options.val_fraction and not (self.is_only_some and "train" not in source.splits and source.all_shards):
            if groups := {item.name: item.group or item.name for item in source.items() if item.group}:
                splits.hold_out_groups(source.splits, options.val_fraction, self.is_only_some, groups.__getitem__)
            else:
                splits.hold_out(source.splits, options.val_fraction, self.is_only_some)
        settings = source, options.encoding, not options.keeps_labels, options.on_error
        return [
            SplitWriter(self.destination.folder / f"{name}{self.name_suffix}.beton", items, *settings, **further)
            for name, items in source.splits.items()
            if items
        ]

    def check_before_writing(self, writers: list[SplitWriter]) -> None:
        if self.options.overwrite:
            return
        # A split that has its journal but no partial file was published by a run that died just before its end. A file
        # that was uploaded keeps its partial file.
        resumable = (writer for writer in writers if writer.journal.is_resumable())
        ours = {w.path.name for w in resumable if self.destination.is_remote or not w.partial_path.exists()}
        names = self.destination.names()
        existing = [name for split in SPLITS if (name := f"{split}.beton") in names and name not in ours]
        if existing := existing or self.destination.names_of_parts():
            raise FastloadError(
                f"{self.destination.place / existing[0]} already exists. Pass --overwrite to replace it or --append to "
                "add to it, or name another --out."
            )

    def require_mostly_usable(self, writers: list[SplitWriter], listing: Location, allowed: int = 0) -> None:
        if losing := [writer for writer in writers if len(writer.skipped) > max(writer.kept, allowed)]:
            kept, skipped = losing[0].kept, losing[0].skipped
            for writer in losing:
                writer.discard()
            reasons = (
                f"{reason} ({counted(count, 'file')})" for reason, count in Counter(r for _, r in skipped).most_common()
            )
            raise FastloadError(
                f"Only {kept:,} of {kept + len(skipped):,} files tried for {losing[0].split} are usable images, so "
                f"nothing was written. Found: {examples(reasons)}. {listing} lists the files; mend them, move them "
                "away, or change the option that is named."
            )

    def publish(self, writers: list[SplitWriter]) -> dict[str, Location]:
        """No split gets its name until all are whole. Returns the files by split."""
        destination = self.destination
        self.require_mostly_usable(writers, destination.list_skipped(writers, self.skipped_name))
        # Readers look for the train split first, so it comes last.
        files = {writer.split: destination.publish(writer, writer.path.name) for writer in reversed(writers)}
        # These are left from the conversion that is being overwritten.
        outdated = [f"{split}.beton" for split in SPLITS if split not in files]
        for name in outdated:
            if (destination.place / name).exists():
                self.options.tell(f"Removed the earlier {name}, since this conversion has no such split.")
        for name in [*outdated, *destination.names_of_parts()]:
            (destination.place / name).unlink(missing_ok=True)
        return dict(reversed(files.items()))

    def last_words(self) -> list[str]:
        return []
