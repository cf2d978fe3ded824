"""A whole conversion's output: one beton for each split. Appending and `--part` each change some of its steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastload.beton.mask_format import MaskFormat
from fastload.beton.pixels import PixelFormat
from fastload.beton.provenance import Provenance
from fastload.converters.encode.cutting import Problem
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.parallel import Hashed, hash_all
from fastload.converters.encode.rasters import survey
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.labels.exclusions import LeftOut
from fastload.converters.options import Options, Task
from fastload.converters.samples import Samples
from fastload.converters.source import SPLITS, Item
from fastload.converters.sources.file_source import Reading
from fastload.converters.write import shared_folders, splits
from fastload.converters.write.destination import Destination
from fastload.converters.write.shared_folders import LabelledFile
from fastload.converters.write.split_writer import SplitWriter
from fastload.converters.write.splits import HoldOut, key_of
from fastload.data.classes import names_in
from fastload.errors import FastloadError, UsageError
from fastload.storage.urls import Location
from fastload.terminal import warn
from fastload.wording import counted, examples, option


class Output:
    """Its public methods are the steps of a conversion, in their order."""

    lock_name, skipped_name = ".lock", "skipped.txt"
    name_suffix = ""  # This follows the split in the names of the files.
    is_only_some = False  # If true, the images are only some of the data set's, so a split may get none of them.
    is_appending = False
    mask_format: MaskFormat | None = None  # This is that of the data set which the images join.

    def __init__(self, task: Task, destination: Destination, options: Options) -> None:
        self.task, self.destination, self.options = task, destination, options
        self.path = task.path  # This is what is opened. It is None for a Python data set.
        self.reading = Reading(
            options.layout,
            destination.folder,
            task.skips_unreadable,
            task.quiet,
            task.partition,
            options.band_pattern,
            options.band_names,
            takes_any_file=options.cuts_files,
            takes_videos=options.sampling is not None,
        )
        self._provenance = Provenance(options=options.to_remember)

    def begin(self) -> bool:
        """Returns whether there is anything to convert. It refuses what it can, because listing can take minutes."""
        self.check_place()
        return True

    def require_permissions(self) -> None:
        """A bucket may allow listing and still deny what the last steps need."""
        destination = self.destination
        destination.learn_permissions(self.name_suffix, must_read=self.is_only_some)
        if not destination.permissions.may_delete and (purpose := self._purpose_of_deleting()):
            raise destination.denial_of_deleting(purpose)

    def own_files(self, samples: Samples) -> Samples:
        """Keeps only the files that are to be read."""
        return samples

    def encoding_for(self, samples: Samples, pixel_options: PixelOptions) -> Encoding:
        encoding = self.options.encoding
        pixels = self._choose_pixels(samples, pixel_options)
        if pixels.is_native and (encoding.quality or encoding.format == "jpeg"):
            raise UsageError(
                f"Native images are stored without loss, so {option('quality')} and {option('format', 'jpeg')} do not "
                f"apply. Leave them out, or pass {option('pixels', 'rgb8')}."
            )
        return replace(encoding, pixels=pixels, keeps_all=pixel_options.pixels == "auto")

    def own_samples(self, samples: Samples, left_out: LeftOut, encoding: Encoding) -> Samples:
        """Keeps only the samples that are to be written, and remembers those that `--exclude` has named."""
        items, absent = left_out
        hashed = self._hashed(samples, items, encoding)
        excluded = {(item.name, each.digest.hex()) for item, each in zip(items, hashed, strict=True)}
        excluded |= {*self._provenance.excluded, *((path, "") for path in absent)}
        self._provenance = self._provenance.model_copy(update={"excluded": tuple(sorted(excluded))})
        return samples

    def divided(self, samples: Samples) -> Samples:
        """Gives each sample its split."""
        samples = samples if self.options.keeps_labels else replace(samples, classes=[])
        if not (fraction := self.options.val_fraction) or not self._holds_out(samples):
            return samples
        if "val" in samples.splits or "train" not in samples.splits:
            raise UsageError(
                f"{option('val_fraction')} splits a train split, but this source has: {', '.join(samples.splits)}. "
                "Leave it out."
            )
        if not self.options.layout.group:
            self._require_clear_groups(shared_folders.files_cut_into(samples.splits["train"], samples.classes))
        rule = HoldOut(fraction)
        sides = splits.reassigned(
            {"train": samples.splits["train"]}, lambda item, _: "val" if rule.takes(key_of(item)) else "train"
        )
        if flaw := rule.flaw(*(set(map(key_of, sides.get(split, ()))) for split in ("train", "val"))):
            raise UsageError(
                f"{option('val_fraction')} cannot divide these images. {flaw} Give the files names of their own, or "
                "choose the validation images with a val folder or a table with the columns path and split."
            )
        if not self.is_only_some:
            samples = samples.noting(*_on_hold_out(rule, sides["train"], sides.get("val", []), samples))
        divided = samples.splits | sides
        return replace(samples, splits={split: divided[split] for split in SPLITS if split in divided})

    def writers(self, samples: Samples, encoding: Encoding, **changes: Any) -> list[SplitWriter]:
        folder, drops_labels = self.destination.folder, not self.options.keeps_labels
        settings = samples, encoding, self._provenance, drops_labels, self.task.on_error
        return [
            SplitWriter(folder / f"{split}{self.name_suffix}.beton", splits.shuffled(items), *settings, **changes)
            for split, items in samples.splits.items()
            if items
        ]

    def check_place(self) -> None:
        """What an unfinished conversion has left is no data set, so any conversion may replace it."""
        if self.task.overwrite or self.destination.is_unfinished:
            return
        if existing := self.destination.data_files():
            raise FastloadError(
                f"{self.destination.place / existing[0]} already exists. Pass {option('overwrite', True)} to replace "
                f"it or {option('append', True)} to add to it, or name another {option('out')}."
            )

    def publish(self, writers: list[SplitWriter], pixels: PixelFormat) -> dict[str, Location]:
        """No split gets its name until all are whole. Returns the files by split.

        Several files cannot be replaced in one step. So all old ones go before any new one comes, and the train split,
        which readers start from, is the first to go and the last to come.
        """
        destination, names = self.destination, [writer.path.name for writer in writers]
        self._require_mostly_usable(writers)
        destination.mark_unfinished()
        old = destination.data_files()
        if not (old == names and len(old) == 1 and destination.permissions.may_delete):  # A lone file is just replaced.
            self._make_room(old, dict(zip(names, writers, strict=True)))
        for name in (name for split in SPLITS if (name := f"{split}.beton") in old and name not in names):
            self.task.tell(f"Removed the earlier {name}, since this conversion has no such split.")
        destination.list_skipped(writers, self.skipped_name)
        files = {writer.split: destination.publish(writer, writer.path.name) for writer in reversed(writers)}
        destination.clean_up()
        destination.mark_finished()
        return dict(reversed(files.items()))

    def conclude(self) -> list[str]:
        """Does what remains once the files are there, and returns the last lines for the user."""
        return []

    def _purpose_of_deleting(self) -> str | None:
        """What, if anything, cannot be done without deleting."""
        is_replacing = self.destination.data_files() and not self.destination.is_unfinished
        return "Replacing a data set" if is_replacing else None

    def _make_room(self, old: list[str], writers: dict[str, SplitWriter]) -> None:
        """Removes the `old` files, but for those that an interrupted run of this conversion has uploaded."""
        destination, permissions = self.destination, self.destination.permissions
        if permissions.may_delete:
            is_resumed = not self.task.overwrite and "train.beton" not in old
            kept = destination.keep_uploaded(writers) if is_resumed else set()
            destination.remove(
                [*(name for name in old if name not in kept), *destination.skipped_lists_of_partitions()]
            )
            return
        # Until the train split is there, no reader sees that another one is replaced.
        replaceable = writers if permissions.may_replace and "train.beton" not in old else {}
        if in_the_way := sorted({*old} - {*replaceable} - destination.keep_uploaded(writers)):
            raise destination.denial_of_deleting(f"Removing {in_the_way[0]}, which another conversion has left,")

    def _choose_pixels(self, samples: Samples, pixel_options: PixelOptions) -> PixelFormat:
        wants_pictures = self.options.encoding.asks_for_pictures
        return survey.choose(samples, pixel_options, self.task.workers, not self.task.quiet, wants_pictures)

    def _hashed(self, samples: Samples, items: Sequence[Item], encoding: Encoding) -> list[Hashed]:
        return hash_all(samples, items, encoding, self.task.workers, self.task.skips_unreadable, not self.task.quiet)

    def _require_clear_groups(self, files: set[LabelledFile]) -> None:
        if shared := shared_folders.in_shared_folders(files):
            raise UsageError(f"{option('val_fraction')} {shared_folders.question(shared)}")

    def _holds_out(self, samples: Samples) -> bool:
        return True

    def _require_mostly_usable(self, writers: list[SplitWriter], allowed: int = 0) -> None:
        if not writers and not self.is_only_some:
            raise FastloadError(
                f"{option('exclude')} names every image of the source, so nothing was written. Check the list."
            )
        if losing := [writer for writer in writers if len(writer.skipped) > max(writer.kept, allowed)]:
            kept, skipped = losing[0].kept, losing[0].skipped
            listing = self.destination.list_skipped(writers, self.skipped_name)
            for writer in losing:
                writer.discard()
            reasons = (
                f"{reason} ({counted(count, 'file')})" for reason, count in Counter(r for _, r in skipped).most_common()
            )
            raise FastloadError(
                f"Only {kept:,} of {kept + len(skipped):,} files tried for {losing[0].split} are usable images, so "
                f"nothing was written. Found: {examples(reasons)}. {listing} lists the files; mend them, move them "
                "away, or change any option that is named."
            )


def _on_hold_out(rule: HoldOut, train: list[Item], val: list[Item], samples: Samples) -> list[str]:
    """Refuses an empty side, and otherwise says what was held out."""
    train, val = ([item for item in side if not isinstance(item.key, Problem)] for side in (train, val))
    if not (everything := [*train, *val]):
        return []  # Every file is damaged, and a later step says how.
    keys = set(map(key_of, everything)) if not (train and val) or any(item.group for item in val) else set()
    if not (train and val):
        has_groups = any(item.group for item in everything)
        what, advice = counted(len(keys), "group" if has_groups else "image"), rule.advice(keys)
        if has_groups and len(keys) == 1:
            advice = (
                f"All images are of {min(keys)}, and a video, a volume or a patient is never divided. Add others, or "
                f"leave it out. If anonymising gave several patients one ID, tell them apart with {option('group')}."
            )
        raise UsageError(f"{option('val_fraction', rule.fraction)} of {what} leaves a split empty. {advice}")
    groups = f", in {len(set(map(key_of, val))):,} of {counted(len(keys), 'whole group')}" if keys else ""
    lines = [f"Held out {len(val):,} of {len(everything):,} images as val ({len(val) / len(everything):.1%}){groups}."]
    trained, judged = (
        {name for label in {item.label for item in side} for name in names_in(label, samples.classes)}
        for side in (train, val)
    )
    if unjudged := sorted(trained - judged):
        lines.append(f"{counted(len(unjudged), 'class')} got no val image: {examples(unjudged)}.")
    if untrained := sorted(judged - trained):
        warn(f"all images of {counted(len(untrained), 'class')} are held out: {examples(untrained)}. Add more of them.")
    return lines
