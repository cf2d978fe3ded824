from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastload.cli import options


def train(
    data: Annotated[
        Path | None, Argument(help="A converted folder or a beton. Default: the only one in betons/.")
    ] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    epochs: Annotated[float | None, Option(metavar="E", help="Passes over the data.")] = None,
    batch_size: options.BatchSize = None,
    init: Annotated[
        str | None, Option(metavar="WEIGHTS", help="A Hugging Face name or folder, a .pth, or a run.")
    ] = None,
    eval_data: Annotated[
        Path | None, Option(metavar="DATA", help="Labelled data for k-NN. Default: the val split.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "--output-dir", metavar="DIR", help="Default: runs/<data name>.")
    ] = None,
    stop_after: Annotated[int | None, Option(metavar="STEP", min=1, help="Save and exit at this step.")] = None,
    profile: Annotated[bool, Option("--profile", help="Write a torch profiler trace of three steps.")] = False,
    nodes: options.Nodes = 1,
    addr: options.Addr = None,
    node_rank: options.NodeRank = None,
    procs_per_node: options.ProcsPerNode = None,
    sharding: options.Sharding = None,
    sync_every: Annotated[
        int | None, Option(metavar="STEPS", help="Local steps between merges, for slow links.")
    ] = None,
    join_timeout: options.JoinTimeout = 900,
    max_restarts: Annotated[int, Option(metavar="N", help="Meet again and resume after a fault.")] = 0,
) -> None:
    """Train DINOv2. The same command again resumes."""
    from fastload.cluster.launcher import Launch
    from fastload.training import start

    flags = {
        "epochs": epochs,
        "batch_size": batch_size,
        "init": init,
        "compute.sharding": sharding,
        "sync_every": sync_every,
    }
    launch = Launch(nodes, addr, node_rank, procs_per_node, max_restarts, join_timeout)
    changes = options.changes(assignments, flags)
    start.train(
        launch,
        data,
        config=config,
        changes=changes,
        eval_data=eval_data,
        out=out,
        stop_after=stop_after,
        profile=profile,
    )
