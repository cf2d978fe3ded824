"""`fastload doctor`: launch as training would, measure, and conclude."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastload.beton.reader import Beton
from fastload.cluster.hangs import HangWatch
from fastload.cluster.launcher import Launch
from fastload.converters.conversion import convert
from fastload.converters.patterns import stand_in_images
from fastload.doctor import measurements
from fastload.doctor.findings import Finding, findings
from fastload.doctor.machine import Machine, probe
from fastload.doctor.scaling import CHOICES, Prediction, ScalingModel
from fastload.hardware import cgroups
from fastload.loader import throughput
from fastload.runs import data_files
from fastload.terminal import say
from fastload.training import choices, execution
from fastload.training.evaluator import open_images
from fastload.training.resolution import resolve
from fastload.training.settings import DTYPES, PER_NODE, TrainSettings
from fastload.training.start import require_runnable
from fastload.training.topology import Topology

Report = dict[str, Any]


def examine(launch: Launch, data: Path | None, config: str | None, changes: dict[str, Any]) -> Report | None:
    """None in a process that does not speak for its node."""
    machine = probe(launch.ranks_per_node)
    early = findings(machine, launch.nodes)
    if any(finding.kind == "torch-build" for finding in early):  # nothing can be measured
        return {"findings": [{"node": machine.host, **finding._asdict()} for finding in early]}
    _say_findings(launch.say, early)  # first, since they explain a measurement that hangs
    with tempfile.TemporaryDirectory(prefix="fastload-doctor-") as name:
        scratch = Path(name)
        has_data = data is not None or bool(data_files.converted_sets())
        if not has_data:
            launch.say("No data set was named or found, so the loader is measured on drawn images.")
        file = (
            data_files.find_train_file(data)
            if has_data
            else convert(stand_in_images(), out=scratch, quiet=True)["train"]
        )
        settings, _ = resolve(config, changes, Beton(file), scratch, launch, launch.say)
        if has_data:
            require_runnable(settings, file, launch)
        if launch.use_gpus:
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(scratch / "nccl-%p.log"))
        facts = {key: value for key, value in settings.flat().items() if key not in PER_NODE}
        launch.say("Measuring links, storage, the loader and the step.")
        launch.run(
            _measure,
            (settings, file, machine, launch.nodes, scratch),
            facts | {"data fingerprint": has_data and Beton(file).fingerprint},
        )
        return json.loads((scratch / "report.json").read_text()) if launch.speaks else None


def _say_findings(say: Callable[[str], None], found: list[Finding]) -> None:
    for finding in found:
        say(f"Found: {finding.problem} {finding.fix}")


def _measure(settings: TrainSettings, file: Path, machine: Machine, nodes: int, scratch: Path) -> None:
    # Only a rank knows the interface that leads to the other nodes.
    routed = replace(machine, interface=os.environ.get("GLOO_SOCKET_IFNAME", ""))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        _say_findings(say, [finding for finding in findings(routed, nodes) if finding not in findings(machine, nodes)])
    with closing(HangWatch()) as watch:
        _measure_and_report(settings, file, routed, Topology.join("hybrid", watch), watch, scratch)


def _measure_and_report(
    settings: TrainSettings, file: Path, machine: Machine, topology: Topology, watch: HangWatch, scratch: Path
) -> None:
    images = open_images(file, settings)
    per_node, device = topology.ranks_per_node, topology.device
    inside = measurements.measure_link(topology, topology.shard_group, 1, watch) if per_node > 1 else None
    across = (
        measurements.measure_link(topology, topology.replica_group, per_node, watch) if topology.nodes > 1 else None
    )
    storage = measurements.measure_storage(images) if topology.leads_node else None
    topology.gather(None)
    dtype = DTYPES[execution.agree_on_precision(settings, topology)]
    loader = throughput.measure(images, settings.crops, 1.0, device=device, dtype=dtype, decoder=settings.data.decoder)
    settings, _ = choices.with_order(settings, images, topology)
    measured = settings.model_copy(
        update={"sync_every": 1, "batch_size": max(settings.batch_size, topology.world_size)}
    )
    step = measurements.measure_step(measured, images, topology)

    log = "\n".join(cgroups.read_text(path) for path in scratch.glob("nccl-*.log"))
    machine = replace(machine, nccl_log=log)
    own = [
        {"node": f"{topology.node} ({machine.host})", **finding._asdict()}
        for finding in findings(machine, topology.nodes)
    ]
    loaders, storages, found, links = zip(
        *topology.gather((loader, storage, own * topology.leads_node, (inside, across))), strict=True
    )
    inside, across = links[0]
    model = ScalingModel(settings, per_node, device.type == "cuda", step, across)
    counts = [
        n
        for n in sorted({1, 2, 4, 8, topology.nodes, 2 * topology.nodes})
        if n == 1 or n * per_node <= settings.batch_size
    ]
    predictions = [
        model.predict(n, choice) for n in counts for choice in (CHOICES if across and n > 1 else CHOICES[:1])
    ]
    report: Report = {
        "nodes": topology.nodes,
        "ranks_per_node": per_node,
        "device": device.type,
        "global_batch": settings.batch_size,
        "parameters": step.parameters,
        "links": {
            name: link and {"latency_ms": 1000 * link.latency_s, "gbit_per_s": 8 * link.bytes_per_s / 1e9}
            for name, link in (("inside", inside), ("across", across))
        },
        "storage": min(filter(None, storages), key=lambda rates: rates["random_images_per_s"]),
        "loader": min(loaders, key=lambda rates: rates["images_per_s"]),
        "step": {"fixed_ms": 1000 * step.fixed_s, "ms_per_image": 1000 * step.per_image_s},
        "predictions": [prediction._asdict() for prediction in predictions],
        "findings": [finding for node in found for finding in node],
    }
    paged_images_per_s = report["storage"]["sequential_mb_per_s"] * 1e6 / (images.stored_bytes / len(images))
    report |= conclude(
        model,
        topology.nodes,
        min(rates["images_per_s"] for rates in loaders),
        paged_images_per_s if settings.data.order == "paged" else None,
    )
    if topology.leads_node:
        (scratch / "report.json").write_text(json.dumps(report))


def conclude(model: ScalingModel, nodes: int, loader_per_rank: float, storage_per_node: float | None) -> dict[str, str]:
    """Rates are in images per second; the storage's is None where the data stays in memory."""
    settings = model.settings
    choice = "sync-every 8" if settings.sync_every > 1 else settings.sharding
    now = model.predict(nodes, choice)

    def gain(other: Prediction) -> str:
        return f"{other.images_per_s / now.images_per_s:.2f}×"

    if storage_per_node and storage_per_node * nodes < 1.1 * now.images_per_s:
        kind, advice = (
            "storage",
            "Reading the file limits the run. Move it to a local SSD, or convert with --max-side 512.",
        )
    elif loader_per_rank * nodes * model.ranks_per_node < 1.2 * now.images_per_s:
        kind, advice = (
            "loader",
            "The loader limits the run. Convert with --max-side 512, install the dali extra on GPUs, or give each "
            "rank more cores.",
        )
    elif now.link_share > 0.15:
        options = {
            "hybrid": "--sharding hybrid gives {}",
            "sync-every 8": "--sync-every 8 gives {}, but changes the mathematics",
        }
        better = [
            text.format(gain(other))
            for name, text in options.items()
            if (other := model.predict(nodes, name)).images_per_s > 1.03 * now.images_per_s
        ]
        kind = "link"
        advice = f"Waiting for the link takes {now.link_share:.0%} of each step. " + "; ".join(
            [
                *better,
                f"a link without limit would give {gain(replace(model, link=None).predict(nodes, choice))}",
                "a larger --batch-size sends less per image.",
            ]
        )
    elif now.fixed_share > 0.4:
        kind, advice = (
            "small batch",
            f"{now.fixed_share:.0%} of a step does not shrink with a rank's part of the batch, so more ranks add "
            "little. Raise --batch-size.",
        )
    else:
        caveat = "" if model.link else ", at best: run doctor on two nodes to measure their link"
        kind, advice = (
            "compute",
            "The model's arithmetic limits the run, as it should. Twice the nodes give "
            f"{gain(model.predict(2 * nodes, choice))}{caveat}.",
        )
    return {"bottleneck": kind, "advice": advice}
