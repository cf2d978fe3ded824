import json
from typing import Annotated, Any

from typer import Exit, Option

from fastload.cli import options
from fastload.terminal import printable


def doctor(
    data: options.Data = None,
    weights: options.Weights = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    batch_size: options.BatchSize = None,
    augment: options.Augment = None,
    method: options.MethodName = None,
    init: options.Init = None,
    adapt: options.Adapt = None,
    teacher: options.Teacher = None,
    student: options.Student = None,
    nodes: options.Nodes = 1,
    addr: options.Addr = None,
    node_rank: options.NodeRank = None,
    procs_per_node: options.ProcsPerNode = None,
    sharding: options.Sharding = None,
    sync_every: options.SyncEvery = None,
    sync_overlap: options.SyncOverlap = None,
    sync_warmup: options.SyncWarmup = None,
    wire: options.Wire = None,
    balance: options.Balance = None,
    join_timeout: options.JoinTimeout = 900,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say what will limit scaling, and the fix. Run it on every node, as you would train."""
    from fastload.cluster.launcher import Launch
    from fastload.doctor.examination import examine
    from fastload.jobs.resolve_config import Arguments

    flags = {"batch_size": batch_size, "compute.sharding": sharding, "compute.balance": balance}
    link = {"sync_every": sync_every, "sync_overlap": sync_overlap, "sync_warmup": sync_warmup, "compute.wire": wire}
    models = {"init": init, "adapt": adapt, "teacher": teacher, "student": student}
    of_data = {"data.weights": options.weights(weights), "crops.augment": augment}
    changes = options.changes(assignments, flags | link | models | of_data)
    arguments = Arguments(data or (), method, config, changes)
    report = examine(Launch(nodes, addr, node_rank, procs_per_node, 0, join_timeout), arguments)
    # A process that does not print must not fail first, or torchrun would end the one that does.
    if report is None:
        return
    print(json.dumps(report) if as_json else "\n".join(map(printable, _lines(report))))
    if "predictions" not in report:  # Nothing was measured, because the GPUs cannot be used.
        raise Exit(1)


def _lines(report: dict[str, Any]) -> list[str]:
    from fastload.doctor.scaling import THINNEST_OPTIONS
    from fastload.wording import as_flags

    texts = [f"- Node {finding['node']}: {finding['problem']} {finding['fix']}" for finding in report["findings"]]
    found = [line for text in texts for line in text.splitlines()]
    if "predictions" not in report:
        return [*found, "Nothing was measured. Mend that, and run doctor again."]
    lines = [
        f"{report['nodes']} node(s) × {report['ranks_per_node']} on {report['device']}, global batch "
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
    return [
        *lines,
        *([f'"thinnest" is {as_flags(THINNEST_OPTIONS)}.'] if "thinnest" in columns else []),
        report["outlook"],
        "",
        f"Bottleneck: {report['bottleneck']}. {report['advice']}",
        *(found or ["No other problem was found."]),
    ]
