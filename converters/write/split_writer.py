"""Converting one split into an unpublished beton, resuming where an earlier run stopped."""

import hashlib
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from fastload import __version__
from fastload.beton.provenance import Provenance
from fastload.beton.writer import BetonWriter, Origin
from fastload.converters.encode.images import Encoding, Prepared
from fastload.converters.encode.parallel import prepare_all
from fastload.converters.errors import UNREADABLE
from fastload.converters.samples import Samples
from fastload.converters.source import Item
from fastload.converters.write.journal import Journal
from fastload.data.classes import LabelSet, vector_of
from fastload.errors import FastloadError
from fastload.terminal import progress
from fastload.wording import format_duration, option

# A conversion gives up if nine in ten of this many items were skipped. They come shuffled, so the rest are alike.
_HOPELESS_AFTER = 500


@dataclass
class SplitWriter:
    path: Path
    items: list[Item]
    samples: Samples
    encoding: Encoding
    provenance: Provenance
    drops_labels: bool = False
    on_error: str = "skip"
    # A part that is appended stores the whole data set's classes, and for each of the source's, its number among them.
    classes: Sequence[str] = ()
    class_numbers: tuple[int, ...] | None = None
    may_give_up: bool = True
    # These are the results for the first items, if they have been prepared already.
    prepared: list[Prepared | str] = field(default_factory=list)
    kept: int = 0
    copied: int = 0
    resumed: int = 0
    skipped: list[tuple[str, str]] = field(default_factory=list)  # Each pair is a name and a reason.
    remarks: dict[str, tuple[int, str]] = field(default_factory=dict)  # Each has its count and its first image.
    mask_pixels: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.classes = self.classes or self.samples.classes
        identity = hashlib.sha256(repr((__version__, self.samples.stamp, self.classes, self.encoding)).encode())
        identity.update(repr(self.provenance.options).encode())
        for item in self.items:
            identity.update(repr(item[:3]).encode())
        self.journal = Journal(self.path.with_name(f"{self.path.name}.journal"), identity.hexdigest())
        self.partial_path = BetonWriter.partial_path_of(self.path)
        self._numbers = {name: number for number, name in enumerate(self.samples.classes)}

    def write(self, workers: int, visible: bool) -> None:
        fields = self.samples.fields, self.samples.masks, self.encoding.pixels
        with BetonWriter(
            self.path,
            len(self.items),
            self.classes,
            *fields,
            provenance=self.provenance,
            multi_label=self.samples.multi_label,
            mask_format=self.samples.mask_format,
        ) as writer:
            # The journal has no values of fields, so a source with fields starts again.
            outcomes = () if self.samples.fields else self.journal.replay()
            # An item that the earlier run skipped is tried again if this run may not skip it.
            for item, outcome in zip(self.items, outcomes, strict=False):
                if isinstance(outcome, str):
                    stands = self._may_skip(outcome)
                else:
                    origin = Origin(outcome.digest, item.group)
                    stands = writer.adopt(outcome.info, self._label(item, outcome), item.name, origin)
                if not stands:
                    break
                self._count(item, outcome)
                self.resumed += 1
            self.journal.start_appending(self.resumed)
            try:
                with progress(len(self.items), visible=visible) as update:
                    self._write_rest(writer, workers, update)
            finally:
                self.journal.flush()
            writer.finish()
            self.mask_pixels = writer.mask_pixels.tolist()

    def prepare(self, items: Iterable[Item], workers: int) -> Generator[Prepared | str, None, None]:
        return prepare_all(self.samples, items, self.encoding, workers, self.on_error == "skip-unreadable")

    @property
    def split(self) -> str:
        return self.path.stem.partition("-")[0]

    def discard(self) -> None:
        self.partial_path.unlink(missing_ok=True)
        self.journal.path.unlink(missing_ok=True)

    def _write_rest(self, writer: BetonWriter, workers: int, update: Callable[[int, str], None]) -> None:
        started = shown = time.monotonic()
        total = len(self.items)
        rest = islice(self.items, max(self.resumed, len(self.prepared)), None)
        with closing(self.prepare(rest, workers)) as results:
            for done, result in enumerate(chain(self.prepared[self.resumed :], results), self.resumed + 1):
                item = self.items[done - 1]
                if not isinstance(result, str):
                    label, origin = self._label(item, result), Origin(result.digest, item.group)
                    writer.add(result.stored, result.info, label, item.name, result.fields, origin)
                elif self.on_error == "fail":
                    raise FastloadError(
                        f"{item.name}: {result}. Mend or remove it, or pass {option('on_error', 'skip')}."
                    )
                self.journal.append(result)
                self._count(item, result)
                if self.may_give_up and done >= _HOPELESS_AFTER and self.kept < 0.1 * done:
                    return
                if (now := time.monotonic()) - shown > 0.1 or done == total:
                    shown, rate = now, (done - self.resumed) / (now - started)
                    left = format_duration((total - done) / rate)
                    update(done, f"{self.split}: {done:,}/{total:,} images, {rate:,.0f}/s, {left} left")

    def _may_skip(self, reason: str) -> bool:
        return self.on_error == "skip-unreadable" or (self.on_error == "skip" and not reason.startswith(UNREADABLE))

    def _label(self, item: Item, result: Prepared) -> int | bytes:
        label = item.label if result.label is None or self.drops_labels else result.label
        if not (self.samples.multi_label or isinstance(label, LabelSet)):
            return self._number_of(label)
        return vector_of(label, self.samples.classes, len(self.classes), self._number_of).tobytes()

    def _number_of(self, label: str | int | None) -> int:
        own = -1 if label is None else label if isinstance(label, int) else self._numbers[label]
        return self.class_numbers[own] if self.class_numbers and 0 <= own < len(self.class_numbers) else own

    def _count(self, item: Item, outcome: Prepared | str) -> None:
        if isinstance(outcome, str):
            self.skipped.append((item.name, outcome))
        else:
            self.kept += 1
            self.copied += outcome.copied
            for remark in outcome.remarks:
                count, example = self.remarks.get(remark, (0, item.name))
                self.remarks[remark] = count + 1, example
