"""The output of `convert --part K/N`: its betons, and then a list of them that marks the share as finished."""

import hashlib

from fastload.beton.pixels import PixelFormat
from fastload.beton.writer import all_fields
from fastload.converters.share import Share
from fastload.converters.source import SPLITS, Source
from fastload.converters.write.destination import Destination, facts_of_written
from fastload.converters.write.output import Options, Output
from fastload.converters.write.split_writer import SplitWriter
from fastload.data import manifest
from fastload.data.manifest import FieldType, Manifest
from fastload.errors import FastloadError, UsageError
from fastload.storage import folders
from fastload.storage.urls import Location
from fastload.terminal import warn

_HARMLESS_SKIPS = 10  # A small share may by chance hold more bad files than good ones.


class ShareOutput(Output):
    is_only_some = True

    def __init__(self, destination: Destination, options: Options, share: Share) -> None:
        super().__init__(destination, options)
        self._share, self._name = share, manifest.share_name(*share)
        self.name_suffix = f"-{self._name}"
        self.lock_name, self.skipped_name = f".lock-{self._name}", f"skipped-{self._name}.txt"
        self._outcome = ""

    def check_before_listing(self) -> None:
        self.check_before_writing([])

    def take_files(self, source: Source) -> None:
        self._source, self._seen = source, 0
        if not source.all_shards:
            self._seen = source.overlooked + sum(map(len, source.splits.values()))
            source.splits = {
                split: [item for item in items if self._share.takes(item.name)]
                for split, items in source.splits.items()
            }

    def _choose_pixels(self, source: Source, visible: bool) -> PixelFormat:
        pixels = super()._choose_pixels(source, visible)
        if pixels.scaled and not self.options.pixel_wishes.range:
            low, high = next(iter(pixels.scaled.values()))
            raise UsageError(
                "These images are deeper than 8 bits, and each part would measure another range for them. Give all "
                f"parts one, such as this part's --range {low:g}:{high:g}, or pass --pixels native."
            )
        return pixels

    def check_before_writing(self, writers: list[SplitWriter]) -> None:
        place, (number, total) = self.destination.place, self._share
        shares, names = manifest.shares_in(place), set(self.destination.names())
        listed = manifest.read(place / manifest.FILE_NAME)
        has_other_parts = listed and not all(f"-of-{total:05}." in part.file for part in listed.parts)
        if has_other_parts or shares.keys() - {total} or names & {f"{split}.beton" for split in SPLITS}:
            raise FastloadError(
                f"{place} holds other data than that of a conversion into {total:,} parts. Empty it, or name another "
                "--out."
            )
        if number in shares.get(total, ()) and not self.options.overwrite:
            raise FastloadError(
                f"Part {number} of {total} is already in {place}. Pass --overwrite to convert it again."
            )

    def publish(self, writers: list[SplitWriter]) -> dict[str, Location]:
        destination, place = self.destination, self.destination.place
        self.require_mostly_usable(writers, destination.list_skipped(writers, self.skipped_name), _HARMLESS_SKIPS)
        writers, pixels = [writer for writer in writers if writer.kept], self.options.encoding.pixels
        own = Manifest(
            classes=tuple(self._source.classes),
            fields=tuple(map(FieldType.of, all_fields(self._source.further, pixels))),
            pixels=pixels,
            splits={writer.split: (facts_of_written(writer, writer.path.name),) for writer in writers},
            conversion=self._digest(),
            seen=self._seen,
        )
        if (place / f"{self._name}.json").exists():  # While it is being overwritten, this share counts as missing.
            for name in (f"{self._name}.json", manifest.FILE_NAME, *(f"{s}{self.name_suffix}.beton" for s in SPLITS)):
                (place / name).unlink(missing_ok=True)
        files = {writer.split: destination.publish(writer, writer.path.name) for writer in writers}
        folders.store(own.encode(), place / f"{self._name}.json")
        (destination.folder / self.lock_name).unlink()
        return files

    def last_words(self) -> list[str]:
        """The share that finishes last joins the lists, which saves every later reader from fetching them all."""
        place, total = self.destination.place, self._share.total
        if missing := manifest.missing_shares(manifest.shares_in(place).get(total, set()), total):
            return [f"Part {self._share.number} of {total} is done. Still missing: {missing}."]
        shares = manifest.read_shares(place)
        joined = manifest.join(shares, place)
        folders.store(joined.encode(), place / manifest.FILE_NAME)
        if len(counts := {share.seen for share in shares}) > 1:
            warn(
                f"the parts saw between {min(counts):,} and {max(counts):,} images in the source. If it has grown, or "
                "was incomplete on some machine, `fastload convert` with --append adds what is missing."
            )
        return [f"All {total:,} parts are there: {place} has {sum(part.samples for part in joined.parts):,} images."]

    def _digest(self) -> str:
        options, source = self.options, self._source
        alike = options.encoding.max_side, options.encoding.quality, options.encoding.format, options.val_fraction
        samples = options.pixel_wishes, options.shaping
        return hashlib.sha256(repr((*alike, options.keeps_labels, source.all_shards, *samples)).encode()).hexdigest()[
            :16
        ]
