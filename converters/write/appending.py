"""The output of `convert --append`: new parts, and then the list that makes them count.

That list is replaced in one step, so a kill at any point leaves the data set as it was.
"""

from typing import Any

from fastload.beton.file import open_file
from fastload.beton.pixels import PixelFormat
from fastload.beton.reader import Beton
from fastload.beton.writer import all_fields
from fastload.converters.encode.rasters.eight_bits import ALL_KINDS
from fastload.converters.source import SPLITS, Source, examples
from fastload.converters.write import identity
from fastload.converters.write.destination import Destination, facts_of_written
from fastload.converters.write.output import Options, Output
from fastload.converters.write.split_writer import SplitWriter
from fastload.data import manifest
from fastload.data.classes import join_classes, numbered
from fastload.data.facts import listing_of
from fastload.data.finding import listed_source, read_manifest
from fastload.data.manifest import FieldType, Manifest
from fastload.errors import FastloadError, UsageError
from fastload.storage import folders
from fastload.storage.cache import Cache
from fastload.storage.urls import Location


class AppendedOutput(Output):
    name_suffix, is_only_some = "-new", True

    def __init__(self, destination: Destination, options: Options, held: Manifest) -> None:
        super().__init__(destination, options)
        self._held = self._result = held

    def check_before_listing(self) -> None:
        pass

    def _choose_pixels(self, source: Source, visible: bool) -> PixelFormat:
        """The data set keeps its format. Only one without a range may be given one."""
        held, wishes = self._held.pixels, self.options.pixel_wishes
        if wishes.range and not (held.is_native or held.scaled):
            held = PixelFormat(scaled={ALL_KINDS: wishes.range})
        differences = {
            "--pixels": wishes.pixels not in ("auto", "native" if held.is_native else "rgb8"),
            "--range": wishes.range and {wishes.range} != {*held.ranges, *held.scaled.values()},
            "--band-names": held.is_native and wishes.band_names not in ((), held.bands),
        }
        if flag := next((flag for flag, differs in differences.items() if differs), None):
            raise UsageError(
                f"{self.destination.place} holds {held}, and appending keeps its format and its range. {flag} asks for "
                "another. Leave it out, or convert to another --out."
            )
        return held

    def narrow(self, source: Source) -> None:
        self._require_same_fields(source)
        place, cache = self.destination.place, Cache(limit_gb=0)
        parts = [part for split in self._held.splits for part in listed_source(place, self._held, split, cache).parts]
        held, namesakes = identity.keep_only_new(source, parts, self.options)
        if held:
            source.notes.append(f"{held:,} of the source's images are already in {place}.")
        if namesakes:
            source.notes.append(f"{namesakes:,} have the path of an image there but another picture, and are added.")

    def writers(self, source: Source, **further: Any) -> list[SplitWriter]:
        highest = max((part.fields["label"].highest for part in self._held.parts if part.samples), default=-1)
        known = self._held.classes or (numbered(highest) if source.classes else [])
        self._classes, numbers = join_classes(known, source.classes)
        if new := self._classes[len(known) :]:
            source.notes.append(f"New classes, numbered after the {len(known):,} that are there: {examples(new)}.")
        if known and not source.classes and all(item.label is None for s in source.splits.values() for item in s):
            source.notes.append("The data set has classes, and these images have none. They get the label -1.")
        # The files that were skipped before are all tried again, so most of what is tried may be unusable.
        return super().writers(source, classes=self._classes, class_numbers=numbers, may_give_up=False)

    def check_before_writing(self, writers: list[SplitWriter]) -> None:
        if held_in(self.destination.place) != self._held:
            raise FastloadError(f"{self.destination.place} has changed during this conversion. Run it again.")

    def publish(self, writers: list[SplitWriter]) -> dict[str, Location]:
        destination, splits, files = self.destination, dict(self._held.splits), {}
        destination.list_skipped(writers, self.skipped_name)
        for writer in (writer for writer in writers if writer.kept):
            earlier, facts = splits.get(writer.split, ()), facts_of_written(writer, "unnamed")
            # With the fingerprint in its name, no part can ever take the place of another.
            name = f"{writer.split}-{len(earlier):05}-{facts.fingerprint[:8]}.beton"
            splits[writer.split] = (*earlier, facts.model_copy(update={"file": name}))
            files[writer.split] = destination.publish(writer, name)
        if files:
            self.check_before_writing(writers)  # Object storage has no lock that keeps another conversion out.
            self._result = self._held.model_copy(
                update={"classes": tuple(self._classes), "splits": splits, "pixels": self.options.encoding.pixels}
            )
            folders.store(self._result.encode(), destination.place / manifest.FILE_NAME)
        return files

    def last_words(self) -> list[str]:
        sizes = (f"{split} {sum(part.samples for part in parts):,}" for split, parts in self._result.splits.items())
        state = "Nothing was added. {} has" if self._result is self._held else "{} now has"
        return [f"{state.format(self.destination.place)} these images: {', '.join(sizes)}."]

    def _require_same_fields(self, source: Source) -> None:
        facts = next((part.fields for part in self._held.parts if part.samples), {})
        masks = {name: each.mask for name, each in facts.items() if each.mask}
        theirs, ours = (
            [(field, own[field.name][:2] if field.name in own else None) for field in fields]
            for fields, own in (
                (all_fields(source.further, self._held.pixels), source.masks),
                ([f.field for f in self._held.fields], masks),
            )
        )
        if theirs != ours:
            differing = dict.fromkeys(field.name for field, _ in set(theirs) ^ set(ours)) or ["their order"]
            raise FastloadError(
                f"The new samples and those of {self.destination.place} differ in their fields: {examples(differing)}. "
                "Give them the same keys, types and shapes, or convert them to another --out and train on both."
            )


def held_in(place: Location) -> Manifest | None:
    """A folder of plain betons is listed as if each were its split's first part. None if there is no data."""
    if listed := read_manifest(place):
        return listed
    files = {split: file for split in SPLITS if (file := place / f"{split}.beton").exists()}
    betons = {split: Beton.over(open_file(file, Cache(limit_gb=0))) for split, file in files.items()}
    if not betons:
        return None
    first = next(iter(betons.values()))
    for beton in betons.values():
        if beton.structure.catalog is None:
            raise FastloadError(
                f"{beton.path} was written by FFCV, which stores no paths, so nothing shows which images it holds. "
                "Convert the new ones to another --out, and train on both."
            )
        if (beton.classes, beton.structure.fields) != (first.classes, first.structure.fields):
            raise FastloadError(
                f"{first.path} and {beton.path} differ in their classes or fields. Move one to another folder."
            )
    return Manifest(
        classes=tuple(first.classes),
        pixels=first.pixels,
        fields=tuple(map(FieldType.of, first.structure.fields.values())),
        splits={split: (listing_of(beton, beton.path.name),) for split, beton in betons.items()},
    )
