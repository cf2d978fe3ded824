"""`fastload doctor`: launch as training would, measure, and conclude."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastload.cluster.launcher import Launch
from fastload.cluster.supervision.hangs import HangWatch
from fastload.cluster.variables import with_variables
from fastload.data.finding import converted_sets
from fastload.diagnosis import measurements, storage
from fastload.diagnosis.conclusion import conclude, node_counts, where_adding_stops_paying
from fastload.diagnosis.findings import Finding, findings, has_unusable_gpus
from fastload.diagnosis.machine import Machine, probe
from fastload.hardware import cgroups
from fastload.jobs.resolve_config import Arguments, resolve
from fastload.jobs.submit import require_runnable
from fastload.methods.registry import given_method
from fastload.storage.cache import Cache
from fastload.terminal import say
from fastload.training.advanced_method import AdvancedMethod, RunContext, bind, rebind
from fastload.training.config.settings import DTYPES
from fastload.training.data.opening import DataHandle
from fastload.training.data.training_data import TrainingData
from fastload.training.method import Method
from fastload.training.method_calls import keeping_random_state
from fastload.training.parallel import link_timing
from fastload.training.parallel.topology import Topology
from fastload.training.planning import execution
from fastload.training.planning.scaling import AS_GIVEN, CHOICES, ScalingModel

Report = dict[str, Any]


@keeping_random_state()
def examine(launch: Launch, arguments: Arguments, convert_stand_in: Callable[[Path], Path]) -> Report | None:
    """Measures, and returns the findings. It returns None in a process that does not print for its node.

    Without data, `convert_stand_in` writes a beton into the folder that it is given.
    """
    return launch.with_agreed_world_size(lambda: _examine(launch, arguments, convert_stand_in))


def _examine(launch: Launch, arguments: Arguments, convert_stand_in: Callable[[Path], Path]) -> Report | None:
    machine = probe(launch.ranks_per_node)
    early = findings(machine, launch.nodes)
    # Nothing can be measured with a torch that cannot use the GPUs.
    if has_unusable_gpus(machine):
        found = [{"node": machine.host, **finding._asdict()} for finding in early]
        return {"findings": found} if launch.speaks else None
    _say_findings(launch.say, early)  # These come first, since they may explain a measurement that hangs.
    with tempfile.TemporaryDirectory(prefix="fastload-doctor-") as name:
        scratch = Path(name)
        has_data = _has_data(arguments)
        if not has_data:
            launch.require_key()  # Anyone can draw the same images.
            launch.say("No data set was named or found, so the loader is measured on drawn images.")
            arguments = replace(arguments, data=[convert_stand_in(scratch)])
        # Without a cache, the loader is measured as in a first epoch.
        method, settings, data, _ = resolve(replace(arguments, out=scratch, cache=Cache(limit_gb=0)), launch)
        if has_data:
            require_runnable(settings, data, launch)
            launch.use_data_as_key(data.job_key)
        facts = settings.alike_on_all_nodes() | {"data fingerprint": has_data and data.fingerprint}
        launch.say("Measuring links, storage, the loader and the step.")
        run = RunContext(
            settings, settings.total_steps(len(data)), data.classes, data.pixels, label_counts=data.label_counts
        )
        with _logging_nccl(scratch) if launch.use_gpus else nullcontext():
            handle = DataHandle(arguments.data, data)
            launch.run(_measure, (method, run, handle, has_data, machine, launch.nodes, scratch), facts)
        return json.loads((scratch / "report.json").read_text()) if launch.speaks else None


def _logging_nccl(folder: Path) -> AbstractContextManager[None]:
    return with_variables({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(folder / "nccl-%p.log")})


def _has_data(arguments: Arguments) -> bool:
    if arguments.data or converted_sets():
        return True
    return arguments.method is not None and given_method(arguments.method).dataset(None) is not None


def _say_findings(say: Callable[..., None], found: list[Finding]) -> None:
    for finding in found:
        say(*f"Found: {finding.problem} {finding.fix}".splitlines())


def _measure(
    method: Method, run: RunContext, handle: DataHandle, has_data: bool, machine: Machine, nodes: int, scratch: Path
) -> None:
    # Only a rank knows the interface that leads to the other nodes.
    routed = replace(machine, interface=os.environ.get("GLOO_SOCKET_IFNAME", ""))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        _say_findings(say, [finding for finding in findings(routed, nodes) if finding not in findings(machine, nodes)])
    with closing(HangWatch()) as watch:
        data = handle.open(method)[0].with_settings(run.settings)
        topology = Topology.join("hybrid", watch)
        if has_data:
            execution.require_a_sample_each(run.settings, topology)
        _measure_and_report(bind(method, run), data, routed, topology, watch, scratch)


def _measure_and_report(
    method: AdvancedMethod, data: TrainingData, machine: Machine, topology: Topology, watch: HangWatch, scratch: Path
) -> None:
    settings, _ = data.resolve_order(method.settings, topology)
    images = data.images
    sizes, device = topology.node_sizes, topology.device
    inside = link_timing.inside_nodes(topology, watch) if max(sizes) > 1 else None
    across = link_timing.between_nodes(topology, watch) if len(sizes) > 1 else None
    reading = storage.measure(images) if images and topology.leads_node else None
    topology.barrier()
    loader = data.measure_loader(method, device, DTYPES[execution.agree_on_precision(settings, topology)])
    measured = settings.changed(
        {"sync_every": 1, "sync_overlap": 0, "batch_size": max(settings.batch_size, topology.world_size)}
    )
    step = measurements.measure_step(rebind(method, measured), data, topology, watch)

    log = "\n".join(cgroups.read_text(path) for path in scratch.glob("nccl-*.log"))
    machine = replace(machine, nccl_log=log)
    own = [
        {"node": f"{topology.node} ({machine.host})", **finding._asdict()}
        for finding in findings(machine, topology.nodes)
    ]
    loaders, storages, found = zip(*topology.gather((loader, reading, own if topology.leads_node else [])), strict=True)
    model = ScalingModel(settings, sizes, device.type == "cuda", step, across)
    choices = [AS_GIVEN, *CHOICES] if across else ["hybrid"]
    counts = node_counts(model, topology.nodes, 2 * topology.nodes)
    predictions = [model.predict(count, name) for count in counts for name in (choices if count > 1 else ["hybrid"])]
    report: Report = {
        "nodes": topology.nodes,
        "ranks_per_node": max(sizes),
        "node_sizes": sizes,
        "device": device.type,
        "samples_are": data.noun,
        "global_batch": settings.batch_size,
        "parameters": step.parameters,
        "links": {
            name: link and {"latency_ms": 1000 * link.latency_s, "gbit_per_s": 8 * link.bytes_per_s / 1e9}
            for name, link in (("inside", inside), ("across", across))
        },
        "storage": min(filter(None, storages), key=lambda rates: rates["random_images_per_s"], default=None),
        "loader": min(loaders, key=lambda rates: rates["images_per_s"]),
        "step": {"fixed_ms": 1000 * step.fixed_s, "ms_per_image": 1000 * step.per_image_s},
        "node_speeds": step.node_speeds,
        **where_adding_stops_paying(model),
        "predictions": [prediction._asdict() for prediction in predictions],
        "findings": [finding for node in found for finding in node],
    }
    from_storage = None
    if images and settings.data.order == "paged":
        from_storage = report["storage"]["sequential_mb_per_s"] * 1e6 / (images.stored_bytes / len(images))
    elif data.is_remote:
        from_storage = report["storage"]["random_images_per_s"]
    waits_for_network = report["loader"].get("network_wait", 0) > 0.5
    rates = report["loader"]["images_per_s"], from_storage
    report |= conclude(model, topology.nodes, *rates, images is not None, data.is_remote, waits_for_network)
    if topology.leads_node:
        (scratch / "report.json").write_text(json.dumps(report))
