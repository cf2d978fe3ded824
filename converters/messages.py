"""What a conversion says before and after its work. Counts come from the final samples, so none is out of date."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from fastload.beton.mask_format import describe_shares
from fastload.beton.pixels import RGB, PixelFormat, Range
from fastload.converters.encode.rasters import slides
from fastload.converters.file_types import is_video_name
from fastload.converters.samples import Samples
from fastload.converters.write.split_writer import SplitWriter
from fastload.data.classes import Label, LabelSet, names_in
from fastload.storage.urls import Location
from fastload.wording import counted, examples, format_bytes, option

_MOST_MEANINGS = 16
_BAND_IN_NAME = re.compile(r"(?:^|[/_-])(B\d\d?A?|ch\d\d?|w\d)(?!\d)[^/]*$")


def describe(samples: Samples, name: object, wants_labels: bool, is_only_some: bool = False) -> list[str]:
    """With `is_only_some`, the splits hold just the images that this conversion takes of the source."""
    plan, splits = samples.plan, "; ".join(_describe_split(samples, split) for split in samples.splits)
    lines = [f"Read {name} as {plan.layout}. {'To convert here: ' if is_only_some else ''}{splits}."]
    lines += [f"  {meaning}" for meaning in plan.meanings[:_MOST_MEANINGS]]
    if len(plan.meanings) > _MOST_MEANINGS:
        lines.append(f"  And {len(plan.meanings) - _MOST_MEANINGS:,} more tables and lists.")
    if plan.unused:
        lines.append(f"Left unused: {examples(plan.unused, 8)}.")
    return lines + (_on_labels(samples, is_only_some) if wants_labels else [])


def _describe_split(samples: Samples, split: str) -> str:
    items, origins = samples.splits[split], samples.plan.label_origins
    if split not in origins or not items:
        return f"{split}: {counted(len(items), 'image')}"
    is_labelled = any(item.label is not None for item in items)
    return f"{split}: {counted(len(items), 'image')}, {f'labels from {origins[split]}' if is_labelled else 'no labels'}"


def _on_labels(samples: Samples, is_only_some: bool) -> list[str]:
    items = [item for split in samples.plan.label_origins for item in samples.splits.get(split, ())]
    labels = Counter(item.label for item in items)
    lines = _on_several_labels(labels, samples.classes, is_only_some) if samples.multi_label and items else []
    if samples.classes and None in labels:
        unlabelled = [item.name for item in items if item.label is None]
        lines.append(
            f"{counted(len(unlabelled), 'image has no class, and gets', 'images have no class, and get')} the label "
            f"-1: {examples(unlabelled)}."
        )
        if samples.multi_label:
            lines[-1] += f" If an empty cell means that no class is present, pass {option('blank_means', 'absent')}."
    present = {name for label in labels for name in names_in(label)}
    if items and not is_only_some and (empty := [name for name in samples.classes if name not in present]):
        lines.append(f"Classes without an image, which keep their numbers: {examples(empty)}.")
    return lines


def _on_several_labels(labels: Counter[Label], classes: Sequence[str], is_only_some: bool) -> list[str]:
    sizes = {len(names_in(label)) for label in labels if label is not None} or {0}
    span = str(max(sizes)) if len(sizes) == 1 else f"{min(sizes)} to {max(sizes)}"
    lines = [f"Several labels an image: each has {span} of {counted(len(classes), 'class')} ({examples(classes)})."]
    absences = [label.absent if isinstance(label, LabelSet) else None for label in labels if label is not None]
    if None not in absences and not is_only_some:
        absent = {name for names in absences for name in names or ()}
        if always := [name for name in classes if name not in absent]:
            lines.append(
                f"Warning: no image is known to lack {examples(always)}, so no model can learn that. If an empty cell "
                f"means absent, pass {option('blank_means', 'absent')}."
            )
    return lines


def describe_pixels(pixels: PixelFormat, given_range: Range | None) -> list[str]:
    if pixels.is_native:
        unclipped = (
            f"{option('range')} only sets their black and white; to clip to it, pass {option('pixels', 'rgb8')}."
        )
        for_rgb = f"To evaluate a model of photographs on them, pass {option('pixels', 'rgb8')}."
        advice = f" {unclipped}" if given_range else f" {for_rgb}" if RGB.adapts_to(pixels) else ""
        return [f"Storing {pixels} without loss.{advice}", *pixels.table()[1:]]
    ranges = (f"{kind} images from {low:g}:{high:g}" for kind, (low, high) in pixels.scaled.items())
    advice = f"{option('range')} chooses another range, and {option('pixels', 'native')} keeps their values."
    return [f"Scaling to 8-bit RGB: {', '.join(ranges)}. {advice}"] if pixels.scaled else []


def forgotten_options(samples: Samples, pixels: PixelFormat) -> Iterator[str]:
    """Hints at --tile or --bands where the files' names suggest that the user has forgotten them."""
    items = list(samples.items())
    if whole := [item.name for item in items if item.name.lower().endswith(slides.SUFFIXES) and item.size]:
        yield (
            f"{counted(len(whole), 'slide')}, such as {whole[0]}, would be stored whole. {option('tile', 256)} cuts "
            "slides up."
        )
    if len(pixels.bands) == 1 or pixels.scaled:
        bands = {found and found[1] for found in (_BAND_IN_NAME.search(item.name) for item in items[:1000])}
        if None not in bands and len(bands) > 1:
            yield (
                f"Each file becomes a sample. If {examples(sorted(map(str, bands)))} are bands, {option('bands')} "
                "joins them."
            )


def describe_file(writer: SplitWriter, file: Location | None, size: int, listing: Location) -> str:
    skipped = f"; {len(writer.skipped):,} skipped, see {listing}" if writer.skipped else ""
    if file is None:
        return f"{writer.split}: no usable image{skipped}"
    classes = counted(len(writer.classes), "class") if writer.classes else "no class names"
    if (mask_format := writer.samples.mask_format) and not writer.classes:
        classes = counted(len(mask_format.classes), "mask class")
    resumed = f"; resumed after {writer.resumed:,}" if writer.resumed else ""
    return (
        f"{file}: {counted(writer.kept, 'image')} ({writer.copied:,} copied, {writer.kept - writer.copied:,} "
        f"transcoded), {classes}, {format_bytes(size)}{resumed}{skipped}"
    )


def describe_masks(writer: SplitWriter) -> list[str]:
    mask_format = writer.samples.mask_format
    return (
        [f"  Its masks' pixels: {describe_shares(mask_format.classes, writer.mask_pixels)}."]
        if mask_format and writer.kept
        else []
    )


def final_warnings(samples: Samples, writers: list[SplitWriter]) -> Iterator[str]:
    """Even a quiet conversion shows these."""
    yield from (f"the key {key!r} {warning}" for key, warning in samples.source.details.field_warnings.items())
    for remark in dict.fromkeys(remark for writer in writers for remark in writer.remarks):
        counts, names = zip(*(writer.remarks[remark] for writer in writers if remark in writer.remarks), strict=True)
        yield f"images such as {names[0]} ({sum(counts):,} in all) {remark}"
    if unfit := [(name, why) for writer in writers for name, why in writer.skipped if why.startswith("its mask ")]:
        named = examples(f"{name} ({why})" for name, why in sorted(unfit))
        yield f"{counted(len(unfit), 'image was', 'images were')} skipped for a mask's fault: {named}"
    if videos := [(name, why) for writer in writers for name, why in writer.skipped if is_video_name(name)]:
        named = examples(f"{name} ({why})" for name, why in sorted(videos))
        yield f"{counted(len(videos), 'video')} could not be read in full: {named}"
    reasons = Counter(reason for writer in writers for _, reason in writer.skipped if "pip install" in reason)
    yield from (f"{counted(count, 'file was', 'files were')} skipped. {reason}" for reason, count in reasons.items())
