import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastload.errors import FastloadError
from fastload.terminal import format_bytes, printable, progress

_MOST_PROBLEMS = 100


def inspect(
    file: Annotated[Path, Argument(help="A beton, or a converted folder.")],
    verify: Annotated[bool, Option("--verify", help="Check every byte, and name damaged samples.")] = False,
    preview: Annotated[Path | None, Option(metavar="OUT.png", help="Draw images beside their augmented crops.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a beton, check it, or show its augmented crops."""
    from fastload.beton import inspection
    from fastload.beton.reader import Beton
    from fastload.runs.data_files import find_train_file

    beton = Beton(find_train_file(file))
    summary = inspection.describe(beton)
    if verify:
        betons = [Beton(path) for path in sorted(file.glob("*.beton"))] or [beton]
        problems = (problem for each in betons for problem in _damage_in(each))
        summary |= {"verified": [str(each.path) for each in betons], "problems": list(islice(problems, _MOST_PROBLEMS))}
    print(json.dumps(summary) if as_json else "\n".join(map(printable, _lines(summary))))
    if summary.get("problems"):
        raise FastloadError(*summary["problems"])
    if preview:
        from fastload.loader.image_set import ImageSet
        from fastload.loader.recipes import MultiCrop
        from fastload.runs.preview import contact_sheet

        first_field = next(iter(summary["images"]), None)
        contact_sheet(ImageSet(beton, first_field, next(iter(summary["labels"]), None)), MultiCrop()).save(
            preview, "PNG"
        )


def _damage_in(beton: Any) -> Iterator[str]:
    from fastload.beton.inspection import find_damage

    with progress(len(beton)) as update:

        def on_progress(done: int) -> None:
            if done % 256 == 0 or done == len(beton):
                update(done, f"{beton.path.name}: checked {done:,}/{len(beton):,} samples")

        yield from find_damage(beton, on_progress)


def _lines(summary: dict[str, Any]) -> list[str]:
    def span(values: dict[str, int]) -> str:
        return f"{values['min']:,} to {values['max']:,}, median {values['median']:,}"

    classes = summary["classes"]
    lines = [
        f"{summary['file']}: {summary['samples']:,} samples, {format_bytes(summary['bytes'])}, written by "
        f"{summary['written_by']}",
        f"fingerprint  {summary['fingerprint']}",
        "fields       " + ", ".join(f"{name} ({kind})" for name, kind in summary["fields"].items()),
        f"classes      {len(classes):,}"
        + (f": {', '.join(classes[:6])}{', …' if len(classes) > 6 else ''}" if classes else " named"),
    ]
    for name, labels in summary["labels"].items():
        per_class = f"; images per class {span(labels['per_class'])}" if labels["distinct"] else ""
        lines.append(f"{name:12} {labels['distinct']:,} distinct, {labels['unlabelled']:,} unlabelled{per_class}")
    for name, images in summary["images"].items():
        lines.append(f"{name:12} {images['jpeg']:,} JPEG, {images['raw']:,} raw")
        lines += [f"  {key:10} {span(images[key])}" for key in ("width", "height", "bytes")]
    if summary.get("problems") == []:
        lines.append(
            f"Every byte of {', '.join(summary['verified'])} is intact."
            if summary["written_by"] == "fastload"
            else "Every sample decodes. FFCV stores no checksums."
        )
    return lines
