"""The output of `convert --append`: new parts, and then the list that makes them count.

That list is replaced in one step, so a kill at any point leaves the data set as it was.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from fastload.beton.file import open_file, require_finished
from fastload.beton.pixels import PixelFormat, Rgb8
from fastload.beton.provenance import Provenance, as_given
from fastload.beton.reader import Beton
from fastload.beton.writer import all_fields
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.rasters.eight_bits import ALL_KINDS
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.labels.exclusions import EarlierExclusions, LeftOut
from fastload.converters.labels.names import IMAGE_WORDS, class_name, declared_split, original_of, split_named
from fastload.converters.options import Task
from fastload.converters.samples import Samples
from fastload.converters.source import SPLITS, Item
from fastload.converters.write import saved_options, shared_folders, splits
from fastload.converters.write.deduplication import Deduplicator
from fastload.converters.write.destination import Destination, facts_of_written
from fastload.converters.write.legacy_parts import compare_as_stored
from fastload.converters.write.output import Output
from fastload.converters.write.shared_folders import LabelledFile
from fastload.converters.write.source_root import SourceRoot, find_source_root
from fastload.converters.write.split_writer import SplitWriter
from fastload.converters.write.stored_samples import stored_samples
from fastload.data import manifest
from fastload.data.classes import join_classes, name_of_label, names_in, numbered
from fastload.data.facts import listing_of
from fastload.data.finding import listed_source, read_manifest
from fastload.data.groups import file_of
from fastload.data.manifest import FieldType, Manifest
from fastload.errors import FastloadError, UsageError
from fastload.storage import folders
from fastload.storage.cache import Cache
from fastload.storage.urls import Location
from fastload.terminal import printable, warn
from fastload.wording import counted, examples, option


class AppendedOutput(Output):
    name_suffix, is_only_some = "-new", True
    is_appending = True

    def __init__(self, task: Task, destination: Destination, keywords: Mapping[str, Any], existing: Manifest) -> None:
        place, cache = destination.place, Cache(limit_gb=0)
        self._existing = self._result = existing
        self._earlier = existing.provenance or Provenance(is_complete=False)
        self._parts = {split: listed_source(place, existing, split, cache).parts for split in existing.splits}
        joins_bands = bool(keywords["bands"] or self._earlier.options.get("bands"))
        self._root = task.path and find_source_root(task.path, existing, [*chain(*self._parts.values())], joins_bands)
        self._outer_root = self._root if self._root and self._root.inner else None
        whole = replace(task, path=self._outer_root.folder) if self._outer_root else task
        super().__init__(task, destination, saved_options.options_for(existing, keywords, whole, place))
        self.path, self.mask_format = whole.path, existing.mask_format
        self._is_multi_label = any(part.multi_label for part in existing.parts)
        layout = replace(self.options.layout, known_classes=existing.classes, joins_multi_label=self._is_multi_label)
        self.reading = self.reading._replace(layout=layout)
        self._provenance = self._earlier.model_copy(update={"options": self.options.to_remember})

    def begin(self) -> bool:
        if root := self._outer_root:
            self._refuse_options_from_inside(root)
            self.task.tell(f"{self.task.path} is read as a part of {root.folder}, which earlier images came from.")
        return True

    def own_files(self, samples: Samples) -> Samples:
        return self._outer_root.narrowed(samples, self._existing.classes) if self._outer_root else samples

    def _choose_pixels(self, samples: Samples, pixel_options: PixelOptions) -> PixelFormat:
        """The data set keeps its format. Only one without a range may be given one."""
        pixels = self._existing.pixels
        if pixel_options.range and not (pixels.is_native or pixels.scaled):
            pixels = Rgb8(scaled={ALL_KINDS: pixel_options.range})
        differences = {
            option("pixels"): pixel_options.pixels not in ("auto", "native" if pixels.is_native else "rgb8"),
            option("range"): pixel_options.range and {pixel_options.range} != {*pixels.ranges, *pixels.scaled.values()},
            option("band_names"): pixels.is_native and pixel_options.band_names not in ((), pixels.bands),
        }
        if flag := next((flag for flag, differs in differences.items() if differs), None):
            raise UsageError(
                f"{self.destination.place} holds {pixels}, and appending keeps its format and its range. {flag} asks "
                f"for another. Leave it out, or convert to another {option('out')}."
            )
        return pixels

    def own_samples(self, samples: Samples, left_out: LeftOut, encoding: Encoding) -> Samples:
        samples, place = super().own_samples(samples, left_out, encoding), self.destination.place
        self._require_same_fields(samples)
        samples = samples if self._root else self._placed_by_name(samples)
        items = list(samples.items())
        self._names = {item.name for item in chain(items, left_out.items)} | dict(samples.unpaired).keys()
        self._deduplicator = deduplicator = Deduplicator(items, self._hashed(samples, items, encoding), samples.classes)
        deduplicator.look_through(stored_samples(self._parts), {*self._provenance.excluded} - {*self._earlier.excluded})
        known = len(items) - len(deduplicator.new)
        excluded = deduplicator.leave_out(EarlierExclusions(self._earlier.excluded).cover)
        known += compare_as_stored(deduplicator, samples, encoding, self.task, place)
        namesakes = deduplicator.count_namesakes()
        notes = {
            f"{known:,} of the source's images are already in {place}.": known,
            f"Left out {counted(excluded, 'image')} that an earlier {option('exclude')} named.": excluded,
            f"{namesakes:,} have the path of an image there but other bytes, and are added.": namesakes,
        }
        for names, what in (
            (deduplicator.relabelled if self.options.keeps_labels else [], "with another class"),
            (deduplicator.stored_though_excluded, f"though {option('exclude')} names them"),
        ):
            if names:
                warn(
                    f"{place} holds {counted(len(names), 'image')} {what}: {examples(names)}. Appending changes no "
                    f"image that is there; for that, convert again with {option('overwrite', True)}."
                )
        if deduplicator.new and self.task.path and not self._root:
            self._refuse_unknown_places(samples)
        new = {split: list(filter(deduplicator.is_new, items)) for split, items in samples.splits.items()}
        return replace(samples, splits=new).noting(*filter(notes.get, notes))

    def divided(self, samples: Samples) -> Samples:
        """What the data set already has of an image or of its group decides before the source and the fraction do."""
        has_splits, samples = list(samples.splits) != ["train"], super().divided(samples)
        sides = splits.reassigned(samples.splits, self._deduplicator.sides(has_splits))
        if moved := sum(len({*map(id, items)} - {*map(id, samples.splits.get(s, ()))}) for s, items in sides.items()):
            samples = samples.noting(f"{moved:,} go to the split that already has their group, their path or a copy.")
        samples = self._labelled_alike(replace(samples, splits=sides))
        known = self._existing.classes or (numbered(self._highest_label) if samples.classes else [])
        # An earlier release may have stored a name in another Unicode form.
        joined, self._class_numbers = join_classes(list(map(class_name, known)), list(map(class_name, samples.classes)))
        self._classes = [*known, *joined[len(known) :]]
        if (new := self._classes[len(known) :]) and any(sides.values()):
            samples = samples.noting(f"New classes, numbered after the {len(known):,} that are there: {examples(new)}.")
        return samples

    def writers(self, samples: Samples, encoding: Encoding, **changes: Any) -> list[SplitWriter]:
        # The files that were skipped before are all tried again, so most of what is tried may be unusable.
        changes |= {"classes": self._classes, "class_numbers": self._class_numbers, "may_give_up": False}
        return super().writers(samples, encoding, **changes)

    def check_place(self) -> None:
        if existing_manifest(self.destination.place) != self._existing:
            raise FastloadError(f"{self.destination.place} has changed during this conversion. Run it again.")

    def publish(self, writers: list[SplitWriter], pixels: PixelFormat) -> dict[str, Location]:
        destination, parts, files = self.destination, dict(self._existing.splits), {}
        destination.list_skipped(writers, self.skipped_name, self._skipped_of_other_sources())
        for writer in (writer for writer in writers if writer.kept):
            earlier, facts = parts.get(writer.split, ()), facts_of_written(writer, "unnamed")
            # With the fingerprint in its name, no part can ever take the place of another.
            name = f"{writer.split}-{len(earlier):05}-{facts.fingerprint[:8]}.beton"
            parts[writer.split] = (*earlier, facts.model_copy(update={"file": name}))
            destination.keep_uploaded({name: writer})
            files[writer.split] = destination.publish(writer, name)
        changes = (
            {
                "classes": tuple(self._classes),
                "splits": parts,
                "pixels": pixels,
                "mask_format": writers[0].samples.mask_format,
            }
            if files
            else {}
        )
        if changes or self._provenance != self._earlier:
            self.check_place()  # Object storage has no lock that keeps another conversion out.
            self._result = self._existing.model_copy(update=changes | {"provenance": self._provenance})
            folders.store(self._result.encode(), destination.place / manifest.FILE_NAME)
        destination.clean_up(self.name_suffix, manifest.FILE_NAME, self.skipped_name)
        return files

    def conclude(self) -> list[str]:
        sizes = (f"{split} {sum(part.samples for part in parts):,}" for split, parts in self._result.splits.items())
        state = "Nothing was added. {} has" if self._result.splits == self._existing.splits else "{} now has"
        return [f"{state.format(self.destination.place)} these images: {', '.join(sizes)}."]

    def _purpose_of_deleting(self) -> str | None:
        is_stuck = not self.destination.permissions.may_replace and manifest.FILE_NAME in self.destination.names()
        return f"Replacing {manifest.FILE_NAME}" if is_stuck else None

    def _labelled_alike(self, samples: Samples) -> Samples:
        """Whether an image may have several labels is settled by the first labels that the data set got."""
        if self._is_multi_label:
            return replace(samples, multi_label=samples.multi_label or ("lists" if samples.classes else None))
        if not (samples.multi_label and (self._existing.classes or self._highest_label >= 0)):
            return samples
        if several := [i.name for i in samples.items() if len(names_in(i.label)) > 1]:
            raise UsageError(
                f"{self.destination.place} has one class for each image, and {several[0]} has several labels. Convert "
                f"all images again with {option('overwrite', True)}, or the new ones to another {option('out')}."
            )
        single = {
            split: [item._replace(label=name_of_label(item.label, ()) or None) for item in items]
            for split, items in samples.splits.items()
        }
        return replace(samples, splits=single, multi_label=None)

    @property
    def _highest_label(self) -> int:
        return max((part.fields["label"].highest for part in self._existing.parts if part.samples), default=-1)

    def _placed_by_name(self, samples: Samples) -> Samples:
        """A source from elsewhere may be named for a class or a split, or both, as val/cat is.

        Those folders then begin its paths, so that val/cat/2.jpg is not taken for another state of train/cat/2.jpg.
        """
        items, name = list(samples.items()), self.task.name
        if self.task.path is None or list(samples.splits) != ["train"] or not items:
            return samples
        takes_class = self.options.layout.labels is True and samples.source.details.folder and not samples.classes
        is_class = bool(takes_class) and class_name(name) in map(class_name, self._existing.classes)
        is_inner = is_class or name.lower() in IMAGE_WORDS
        outer = self.task.path.resolve().parent.name if is_inner else name
        has_train_folder = all(split_named(item.name.partition("/")[0]) for item in items)
        split = None if has_train_folder else self._split_of_folder(outer)
        folders = [name] if is_class else []
        if is_class:
            note = f"The folder's name is that of the class {name}, so its images get that class."
            samples = replace(samples, classes=[name]).noting(note)
        if split in ("val", "test"):
            folders = [outer, name] if is_inner else [name]
            samples = samples.noting(f"The source is a folder of the {split} split, so its images go there.")
        if not folders:
            return samples
        start, read = "".join(f"{folder}/" for folder in folders), samples.read

        def group_of(item: Item) -> str | None:
            is_path = item.group and item.group in (file_of(item.name), original_of(item.name))
            return f"{start}{item.group}" if is_path else item.group

        placed = [Item(start + i.name, name if is_class else i.label, i.size, i.key, group_of(i)) for i in items]
        return replace(
            samples,
            splits={split or "train": placed},
            read=lambda item: read(item._replace(name=item.name.removeprefix(start))),
        )

    def _split_of_folder(self, name: str) -> str | None:
        """A name such as seg_test stands for a split only if that split's images came from such a folder."""
        if split_named(name) or (split := declared_split(name)) not in self._parts:
            return split_named(name)
        paths = (part.whole().source(0) or "" for part in self._parts[split] if len(part))
        return split if any(name in path.split("/") for path in paths) else None

    def _refuse_options_from_inside(self, root: SourceRoot) -> None:
        """--folders and a leading slash count from the top, and the user may have meant either folder's."""
        layout, earlier = self.options.layout, self._earlier.options
        has_new_folders = layout.folders and "/".join(layout.folders) != earlier.get("folders")
        anchored = (path.strip("/") for path in layout.ignore if path.startswith("/") and path.strip("/"))
        is_from_inside = "ignore" not in self.options.reused and any(
            any((root.folder / root.inner).glob(path)) and not any(root.folder.glob(path)) for path in anchored
        )
        if has_new_folders or is_from_inside:
            flag = option("folders") if has_new_folders else option("ignore")
            raise UsageError(
                f"{self.task.path} lies in {root.folder}, which earlier images came from, and {flag} counts from the "
                f"top of that. Append {root.folder}, with {flag} as it applies there."
            )

    def _refuse_unknown_places(self, samples: Samples) -> None:
        """Appending never moves or relabels an image, so a guess at its split or its class could not be mended."""
        place, options, deduplicator = self.destination.place, self.options, self._deduplicator
        divided = {"train", "val"} if options.val_fraction else {"train"}
        anchored = "ignore" in options.reused and any(path.startswith("/") for path in options.layout.ignore)
        has_splits = list(samples.splits) != ["train"]
        for item, stored in deduplicator.from_above:
            lacks_split = not has_splits and stored.split not in divided
            lacks_class = stored.label and item.label is None and options.keeps_labels
            if lacks_split or lacks_class or anchored or "folders" in options.reused:
                raise FastloadError(
                    f"{place} holds {item.name} as {stored.name}, so {self.task.path} is only an inner folder, and "
                    "what lay above it decided the splits, the classes or what was ignored. Put it back among those "
                    "files and append it there, or append the folder that held it."
                )
        new = [
            item for split in ("train", "val") for item in samples.splits.get(split, ()) if deduplicator.is_new(item)
        ]
        if (
            new
            and self._existing.classes
            and options.keeps_labels
            and all(item.label is None for item in samples.items())
        ):
            raise UsageError(
                f"{place} has classes, and nothing gives one to {examples(item.name for item in new)}. Append a "
                f"folder that holds the folders of their classes, or name a table with {option('labels')}. To store "
                f"them without a class, pass {option('labels', 'none')}."
            )

    def _require_clear_groups(self, files: set[LabelledFile]) -> None:
        """A new file may share its folder with stored ones, whose groups can no longer be changed."""
        shared = shared_folders.in_shared_folders(files | self._deduplicator.stored_files)
        if of_new := {file: shared[file] for file, _ in files if file in shared}:
            raise UsageError(
                f"{option('val_fraction')} could divide {shared_folders.describe(of_new)}. If each file stands alone, "
                f"pass {option('group', shared_folders.EACH_FILE)}.",
                f"If a folder is one patient or one scene, {self.destination.place} must be made anew. Gather the "
                f"earlier files and the new ones in one source, and convert it to another {option('out')} with "
                f"{as_given(self.options.to_remember)} {shared_folders.group_for(of_new)}.",
            )

    def _holds_out(self, samples: Samples) -> bool:
        """A remembered fraction gives way to a source that has a val split of its own."""
        return "val_fraction" not in self.options.reused or ("train" in samples.splits and "val" not in samples.splits)

    def _skipped_of_other_sources(self) -> list[str]:
        """Picks the earlier lines of skipped.txt whose files have not been tried again."""
        if not (text := folders.read_if_present(self.destination.place / self.skipped_name)):
            return []
        names = {printable(name).partition(": ")[0] for name in self._names}
        return [line for line in text.decode(errors="replace").splitlines() if line.partition(": ")[0] not in names]

    def _require_same_fields(self, samples: Samples) -> None:
        facts = next((part.fields for part in self._existing.parts if part.samples), {})
        masks = {name: each.mask for name, each in facts.items() if each.mask}
        theirs, ours = (
            [(field, own[field.name][:2] if field.name in own else None) for field in fields]
            for fields, own in (
                (all_fields(samples.fields, self._existing.pixels), samples.masks),
                ([f.field for f in self._existing.fields], masks),
            )
        )
        if theirs != ours:
            differing = dict.fromkeys(field.name for field, _ in set(theirs) ^ set(ours)) or ["their order"]
            raise FastloadError(
                f"The new samples and those of {self.destination.place} differ in their fields: "
                f"{examples(differing)}. Give them the same keys, types and shapes, or convert them to another "
                f"{option('out')} and train on both."
            )


def existing_manifest(place: Location) -> Manifest | None:
    """A folder of plain betons is listed as if each were its split's first part. None if there is no data."""
    require_finished(place)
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
                f"Convert the new ones to another {option('out')}, and train on both."
            )
        if (beton.classes, beton.mask_format, beton.structure.fields) != (
            first.classes,
            first.mask_format,
            first.structure.fields,
        ):
            raise FastloadError(
                f"{first.path} and {beton.path} differ in their classes or fields. Move one to another folder."
            )
    catalog = first.intact_catalog()
    fields = [field for field in first.structure.fields.values() if not (first.multi_label and field.name == "label")]
    return Manifest(
        provenance=catalog.provenance() if catalog else None,
        classes=tuple(first.classes),
        pixels=first.pixels,
        mask_format=first.mask_format,
        fields=tuple(map(FieldType.of, all_fields(fields, first.pixels))),
        splits={split: (listing_of(beton, beton.path.name),) for split, beton in betons.items()},
    )
