from pathlib import Path
from typing import Annotated

from typer import Option

from fastload.cli import options


def train(
    data: options.Data = None,
    weights: options.Weights = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    epochs: Annotated[float | None, Option(metavar="E", help="Passes over the data.")] = None,
    batch_size: options.BatchSize = None,
    augment: options.Augment = None,
    method: options.MethodName = None,
    init: options.Init = None,
    adapt: options.Adapt = None,
    teacher: options.Teacher = None,
    student: options.Student = None,
    eval_data: Annotated[
        str | None, Option(metavar="DATA", help="Labelled data for k-NN. Default: the val split.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "--output-dir", metavar="DIR", help="The run's folder. Default: runs/<data name>.")
    ] = None,
    stop_after: Annotated[
        int | None, Option(metavar="STEP", min=1, help="Save and exit at this step, or at the next merge.")
    ] = None,
    extend: Annotated[bool, Option("--extend", help="Let a finished run go on, to more --epochs.")] = False,
    add_new_data: Annotated[
        bool, Option("--add-new-data", help="On resuming, take in what was appended to the data.")
    ] = False,
    cache: options.CacheDir = None,
    cache_gb: options.CacheGb = None,
    mirror: Annotated[str | None, Option(metavar="URL", help="Copy checkpoints there, and resume from there.")] = None,
    profile: Annotated[bool, Option("--profile", help="Write a torch profiler trace of three steps.")] = False,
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
    max_restarts: Annotated[int, Option(metavar="N", help="Meet again and resume after a fault.")] = 0,
    min_nodes: Annotated[int | None, Option(metavar="M", help="Go on while at least M nodes are there.")] = None,
) -> None:
    """Train DINOv2, distil a model, or run your own method. The same command again resumes."""
    from fastload.cluster.launcher import Launch
    from fastload.jobs import submit
    from fastload.jobs.resolve_config import Arguments
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    flags = {"epochs": epochs, "batch_size": batch_size, "compute.sharding": sharding, "compute.balance": balance}
    link = {"sync_every": sync_every, "sync_overlap": sync_overlap, "sync_warmup": sync_warmup, "compute.wire": wire}
    models = {"init": init, "adapt": adapt, "teacher": teacher, "student": student}
    of_data = {"data.weights": options.weights(weights), "crops.augment": augment}
    changes = options.changes(assignments, flags | link | models | of_data)
    places = Cache(cache, cache_gb), location_of(mirror) if mirror else None
    submit.train(
        Launch(nodes, addr, node_rank, procs_per_node, max_restarts, join_timeout, min_nodes=min_nodes),
        Arguments(data or (), method, config, changes, out, *places),
        eval_data=location_of(eval_data) if eval_data else None,
        stop_after=stop_after,
        extend=extend,
        profile=profile,
        add_new_data=add_new_data,
    )
