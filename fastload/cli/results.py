"""How the commands that have a result print it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from typer import Exit

from fastload.cli.evaluation_lines import evaluation_lines
from fastload.errors import FastloadError
from fastload.wording import counted, format_bytes, option, option_list

Result = dict[str, Any]
Given = Mapping[str, Any]  # These are the command's arguments.

_MOST_PARTS = 10


class Printer(NamedTuple):
    lines: Callable[[Result, Given], Iterable[str]]
    check: Callable[[Result], None] = lambda result: None  # It raises if the printed result means a failure.


def _inspect_lines(summary: Result, given: Given) -> list[str]:
    from fastload.beton.mask_format import describe_shares
    from fastload.beton.pixels import PixelFormat
    from fastload.beton.provenance import as_given

    def span(values: dict[str, int]) -> str:
        return f"{values['min']:,} to {values['max']:,}, median {values['median']:,}"

    classes = summary["classes"]
    lines = [
        f"{summary['file']}: {counted(summary['samples'], 'sample')}, {format_bytes(summary['bytes'])}, written by "
        f"{summary['written_by']}",
        f"fingerprint  {summary['fingerprint']}",
        "fields       " + ", ".join(f"{name} ({kind})" for name, kind in summary["fields"].items()),
        f"classes      {len(classes):,}"
        + (f": {', '.join(classes[:6])}{', …' if len(classes) > 6 else ''}" if classes else " named")
        + ("; an image may have several" if summary["multi_label"] else ""),
    ]
    if base := summary.get("base"):
        lines.insert(1, f"selection    of the {counted(base['samples'], 'sample')} in {base['file']}")
    lines += PixelFormat.of(**summary["pixels"]).table()
    if masks := summary.get("masks"):
        shares = describe_shares(masks["classes"], [*masks["pixels"], masks["ignored_pixels"]], most=40)
        lines.append(f"masks        {counted(len(masks['classes']), 'class')}: {shares}")
    if (made := summary.get("made_with")) and any(made.values()):
        excluded = [f"{option('exclude')} of {counted(made['excluded'], 'image')}"] if made["excluded"] else []
        lines.append("made with    " + " ".join(filter(None, [as_given(made["options"]), *excluded])))
    if parts := summary.get("parts"):
        lines.append(f"parts        {len(parts):,}; inspect one for its labels and sizes")
        lines += [f"  {part['file']}: {counted(part['samples'], 'sample')}" for part in parts[:_MOST_PARTS]]
        lines += [f"  and {len(parts) - _MOST_PARTS:,} more"] if len(parts) > _MOST_PARTS else []
    for name, labels in summary["labels"].items():
        per_class = f"; images per class {span(labels['per_class'])}" if labels["distinct"] else ""
        lines.append(f"{name:12} {labels['distinct']:,} distinct, {labels['unlabelled']:,} unlabelled{per_class}")
        if "per_image" in labels:
            lines.append(" " * 13 + f"labels per image {span(labels['per_image'])}; {labels['unknown']:,} unknown")
    for name, images in summary["images"].items():
        stored = f"{images['jpeg']:,} JPEG, {images['raw']:,} raw"
        lines.append(f"{name:12} " + (f"{images['packed']:,} without loss" if "packed" in images else stored))
        lines += [f"  {key:10} {span(images[key])}" for key in ("width", "height", "bytes")]
    if summary.get("problems") == []:
        files = summary["verified"]
        names = ", ".join(files) if len(files) <= _MOST_PARTS else f"its {counted(len(files), 'file')}"
        lines.append(
            f"Every byte of {names} is intact."
            if summary["written_by"] == "fastload"
            else "Every sample decodes. FFCV stores no checksums."
        )
    return lines


def _require_intact(summary: Result) -> None:
    if summary.get("problems"):
        raise FastloadError(*summary["problems"])


def _bench_lines(result: Result, given: Given) -> Iterator[str]:
    yield f"{result['file']}: {result['recipe']} on {result['device']}"
    yield (
        f"{result['images_per_s']:,.0f} images/s with the {result['decoder']} decoder and the {result['renderer']} "
        "renderer"
    )
    yield "ms per image: " + ", ".join(f"{stage} {ms:.2f}" for stage, ms in result["ms_per_image"].items())
    if "network_wait" in result:
        yield f"waiting for the network: {result['network_wait']:.0%} of the time"
    workers, batches = counted(result["num_workers"], "worker"), counted(result["prefetch"], "batch")
    yield f"{workers}, {batches} ahead: {result['reason']}"
    if result["sweep"]:
        yield from ("", "workers  images/s")
        yield from (f"{row['num_workers']:7}  {row['images_per_s']:8,.0f}" for row in result["sweep"])


def _doctor_lines(report: Result, given: Given) -> list[str]:
    from fastload.training.parallel.topology import describe_nodes
    from fastload.training.planning.scaling import THINNEST_OPTIONS

    texts = [f"- Node {finding['node']}: {finding['problem']} {finding['fix']}" for finding in report["findings"]]
    found = [line for text in texts for line in text.splitlines()]
    if "predictions" not in report:
        return [*found, "Nothing was measured. Mend that, and run doctor again."]
    lines = [
        f"{describe_nodes(report['node_sizes'])} on {report['device']}, global batch "
        f"{report['global_batch']:,}, {report['parameters'] / 1e6:,.1f} M parameters"
    ]
    for name, link in report["links"].items():
        if link:
            lines.append(
                f"{name + ' nodes':13} {link['gbit_per_s']:.3g} Gbit/s, {link['latency_ms']:.2f} ms; sums verified"
            )
    storage, loader, step, noun = report["storage"], report["loader"], report["step"], report["samples_are"]
    if storage and "network_latency_ms" in storage:
        lines.append(
            f"network       {storage['sequential_mb_per_s']:,.1f} MB/s a node, {storage['network_latency_ms']:,.0f} ms "
            "a request"
        )
    elif storage:
        lines.append(
            f"storage       {storage['sequential_mb_per_s']:,.0f} MB/s in sequence, "
            f"{storage['random_images_per_s']:,.0f} images/s at random"
        )
    decoder = f", {loader['decoder']} decoder" if "decoder" in loader else ""
    lines += [
        f"loader        {loader['images_per_s']:,.0f} {noun}/s a rank{decoder}",
        f"step          {step['fixed_ms']:.0f} ms + {step['ms_per_image']:.2f} ms for each of its {noun}",
        "",
        f"Predicted {noun}/s" + ("" if report["links"]["across"] else ", if the link between nodes cost nothing"),
    ]
    table: dict[int, dict[str, float]] = {}
    for row in report["predictions"]:
        table.setdefault(row["nodes"], {})[row["choice"]] = row["images_per_s"]
    columns = {choice: max(len(choice) + 2, 10) for choice in table[max(table)]}
    lines.append("nodes" + "".join(f"{choice:>{width}}" for choice, width in columns.items()))
    for nodes, rates in table.items():  # One node uses no link, so its one rate holds for every choice.
        cells = (f"{rates.get(choice, rates['hybrid']):{width},.1f}" for choice, width in columns.items())
        lines.append(f"{nodes:5}{''.join(cells)}")
    if len(set(report["node_sizes"])) > 1:
        lines.append("One node is the largest of these, and more are this mix over again.")
    return [
        *lines,
        *([f'"thinnest" is {option_list(THINNEST_OPTIONS)}.'] if "thinnest" in columns else []),
        report["outlook"],
        "",
        f"Bottleneck: {report['bottleneck']}. {report['advice']}",
        *(found or ["No other problem was found."]),
    ]


def _require_measurements(report: Result) -> None:
    if "predictions" not in report:  # The GPUs cannot be used.
        raise Exit(1)


def _comparison_lines(summary: Result, given: Given) -> Iterator[str]:
    from fastload.runs.comparing.table import terminal_lines

    yield from terminal_lines(summary)
    yield from ["", f"The page is {given['out']}."] if given["out"] else []


PRINTERS = {
    "inspect": Printer(_inspect_lines, _require_intact),
    "bench": Printer(_bench_lines),
    "doctor": Printer(_doctor_lines, _require_measurements),
    "eval": Printer(evaluation_lines),
    "compare": Printer(_comparison_lines),
}
