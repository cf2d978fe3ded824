"""The output of `convert --part K/N`: its betons, and then a list of them that marks the partition as finished."""

import hashlib
from dataclasses import replace
from pathlib import PurePosixPath

from fastload.beton.file import is_unfinished
from fastload.beton.pixels import PixelFormat
from fastload.beton.writer import all_fields
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.options import Options, Task
from fastload.converters.samples import Samples
from fastload.converters.source import SPLITS
from fastload.converters.write.destination import Destination, facts_of_written
from fastload.converters.write.output import Output
from fastload.converters.write.shared_folders import LabelledFile, with_label_names
from fastload.converters.write.split_writer import SplitWriter
from fastload.data import manifest
from fastload.data.manifest import FieldType, Manifest
from fastload.errors import FastloadError, UsageError
from fastload.files import exclusive_use, make_output_folder, publish
from fastload.storage import folders
from fastload.storage.urls import Location, Url
from fastload.terminal import warn
from fastload.wording import counted, examples, option

_HARMLESS_SKIPS = 10  # A small partition may by chance hold more bad files than good ones.


class PartitionOutput(Output):
    is_only_some = True

    def __init__(self, task: Task, destination: Destination, options: Options) -> None:
        super().__init__(task, destination, options)
        assert task.partition is not None
        self._partition, self._name = task.partition, manifest.partition_name(*task.partition)
        self.name_suffix = f"-{self._name}"
        self.lock_name, self.skipped_name = f".lock-{self._name}", f"skipped-{self._name}.txt"
        self._was_joined = False  # If true, the joined list must stay, since it may have been appended to.

    def begin(self) -> bool:
        """A run that was killed after it had stored its list has only its last steps left."""
        destination, total = self.destination, self._partition.total
        own = None if self.task.overwrite else manifest.read(destination.place / f"{self._name}.json")
        if own and own.provenance == self._provenance:
            is_last = len(manifest.partitions_in(destination.place)[total]) == total
            is_joined = manifest.FILE_NAME in destination.names()
            if destination.working_files(self._name) or (is_last and not is_joined):
                self._was_joined = is_joined
                make_output_folder(destination.folder)
                with exclusive_use(destination.folder, "conversion", self.lock_name):
                    destination.clean_up(self._name)
                return False
        return super().begin()

    def own_files(self, samples: Samples) -> Samples:
        self._samples, self._seen = samples, 0
        if samples.source.details.all_shards:
            return samples
        self._seen = samples.source.details.overlooked + sum(map(len, samples.splits.values()))
        takes = self._partition.takes
        own = {split: [item for item in items if takes(item.name)] for split, items in samples.splits.items()}
        return replace(samples, splits=own)

    def _require_clear_groups(self, files: set[LabelledFile]) -> None:
        """A folder's files go to several partitions, so each looks at all files of the kinds that it cuts."""
        kinds = {PurePosixPath(file).suffix.lower() for file, _ in files}
        listed = self._samples.splits.get("train", ()) if kinds else ()
        alike = {(item.name, item.label) for item in listed if PurePosixPath(item.name).suffix.lower() in kinds}
        super()._require_clear_groups(with_label_names(alike, self._samples.classes))

    def _holds_out(self, samples: Samples) -> bool:
        """A partition of whole shards may have none of the train split."""
        return "train" in samples.splits or not samples.source.details.all_shards

    def _choose_pixels(self, samples: Samples, pixel_options: PixelOptions) -> PixelFormat:
        pixels = super()._choose_pixels(samples, pixel_options)
        if pixels.scaled and not pixel_options.range:
            low, high = next(iter(pixels.scaled.values()))
            raise UsageError(
                "These images are deeper than 8 bits, and each part would measure another range for them. Give all "
                f"parts one, such as this part's {option('range', f'{low:g}:{high:g}')}, or pass "
                f"{option('pixels', 'native')}."
            )
        return pixels

    def check_place(self) -> None:
        place, (number, total) = self.destination.place, self._partition
        partitions, names = manifest.partitions_in(place), set(self.destination.names())
        listed = manifest.read(place / manifest.FILE_NAME)
        has_other_parts = listed and not all(f"-of-{total:05}." in part.file for part in listed.parts)
        has_whole_splits = is_unfinished(names) or names & {f"{split}.beton" for split in SPLITS}
        if has_other_parts or has_whole_splits or partitions.keys() - {total}:
            raise FastloadError(
                f"{place} holds other data than that of a conversion into {counted(total, 'part')}. Empty it, or name "
                f"another {option('out')}."
            )
        if number in partitions.get(total, ()) and not self.task.overwrite:
            raise FastloadError(
                f"Part {number} of {total} is already in {place}. Pass {option('overwrite', True)} to convert it again."
            )

    def publish(self, writers: list[SplitWriter], pixels: PixelFormat) -> dict[str, Location]:
        destination, own_list = self.destination, f"{self._name}.json"
        self._require_mostly_usable(writers, _HARMLESS_SKIPS)
        filled = [writer for writer in writers if writer.kept]
        written = writers[0].samples if writers else self._samples
        own = Manifest(
            classes=tuple(self._samples.classes if self.options.keeps_labels else ()),
            fields=tuple(map(FieldType.of, all_fields(written.fields, pixels))),
            pixels=pixels,
            splits={writer.split: (facts_of_written(writer, writer.path.name),) for writer in filled},
            conversion=self._digest(),
            seen=self._seen,
            mask_format=written.mask_format,
            provenance=self._provenance,
        )
        # While it is overwritten, a partition counts as missing. So the lists go first, the joined one foremost.
        earlier = [name for name in destination.data_files() if self._name in name]
        kept = set() if own_list in earlier else destination.keep_uploaded({w.path.name: w for w in filled})
        if earlier and destination.permissions.may_delete:
            destination.remove([manifest.FILE_NAME, own_list, *(name for name in earlier if name not in kept)])
        destination.list_skipped(writers, self.skipped_name)
        files = {writer.split: destination.publish(writer, writer.path.name) for writer in filled}
        folders.store(own.encode(), destination.place / own_list)
        destination.clean_up(self._name)
        return files

    def conclude(self) -> list[str]:
        """The partition that finishes last joins the lists, which saves every later reader from fetching them all."""
        place, total = self.destination.place, self._partition.total
        if missing := manifest.missing_partitions(manifest.partitions_in(place).get(total, set()), total):
            return [f"Part {self._partition.number} of {total} is done. Still missing: {examples(missing, 10)}."]
        partitions = manifest.read_partitions(place)
        joined = manifest.join(partitions, place)
        if (fraction := self.options.val_fraction) and not {"train", "val"} <= joined.splits.keys():
            raise UsageError(
                f"{option('val_fraction', fraction)} leaves a split of {place} empty. Convert all parts again with "
                f"{option('overwrite', True)} and another share."
            )
        if not self._was_joined:
            self._store_joined(joined)
        if len(counts := {partition.seen for partition in partitions}) > 1:
            warn(
                f"the parts saw between {min(counts):,} and {max(counts):,} images in the source. If it has grown, or "
                f"was incomplete on some machine, `fastload convert` with {option('append', True)} adds what is "
                "missing."
            )
        return [
            f"{'The only part is' if total == 1 else 'All ' + counted(total, 'part') + ' are'} there: {place} has "
            f"{counted(sum(part.samples for part in joined.parts), 'image')}."
        ]

    def _purpose_of_deleting(self) -> str | None:
        return "Replacing a part" if f"{self._name}.json" in self.destination.names() else None

    def _store_joined(self, joined: Manifest) -> None:
        file = self.destination.place / manifest.FILE_NAME
        if isinstance(file, Url):
            folders.store(joined.encode(), file)
            return
        # Two partitions may join at once. The name tells each which leftover of a kill is its own to clean up.
        partial = file.with_name(f".{self._name}.json.joined.partial")
        partial.write_bytes(joined.encode())
        publish(partial, file)

    def _digest(self) -> str:
        all_shards = list(self._samples.source.details.all_shards)
        alike = self.options.to_remember, self.options.pixel_options.range, all_shards
        return hashlib.sha256(repr(alike).encode()).hexdigest()[:16]
