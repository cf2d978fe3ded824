"""What a conversion says of its work at the end."""

from collections import Counter
from collections.abc import Iterator

from fastload.converters.samples import Samples
from fastload.converters.write.split_writer import SplitWriter
from fastload.storage.urls import Location
from fastload.terminal import counted, format_bytes


def of_split(writer: SplitWriter, file: Location | None, size: int, listing: Location) -> str:
    skipped = f"; {len(writer.skipped):,} skipped, see {listing}" if writer.skipped else ""
    if file is None:
        return f"{writer.split}: no usable image{skipped}"
    classes = counted(len(writer.classes), "class") if writer.classes else "no class names"
    resumed = f"; resumed after {writer.resumed:,}" if writer.resumed else ""
    return (
        f"{file}: {counted(writer.kept, 'image')} ({writer.copied:,} copied, {writer.kept - writer.copied:,} "
        f"transcoded), {classes}, {format_bytes(size)}{resumed}{skipped}"
    )


def warnings(samples: Samples, writers: list[SplitWriter]) -> Iterator[str]:
    """Even a quiet conversion shows these."""
    yield from (f"the key {key!r} {warning}" for key, warning in samples.source.details.field_warnings.items())
    for remark in dict.fromkeys(remark for writer in writers for remark in writer.remarks):
        counts, names = zip(*(writer.remarks[remark] for writer in writers if remark in writer.remarks), strict=True)
        yield f"images such as {names[0]} ({sum(counts):,} in all) {remark}"
    reasons = Counter(reason for writer in writers for _, reason in writer.skipped if "pip install" in reason)
    yield from (f"{counted(count, 'file was', 'files were')} skipped. {reason}" for reason, count in reasons.items())
