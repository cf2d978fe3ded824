from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    data: Annotated[
        Path | None, Argument(help="A converted folder or a beton. Default: the only one in betons/.")
    ] = None,
    config: Annotated[
        str | None,
        Option("--config", "--config-file", metavar="PRESET|FILE", help="Default: a preset for this hardware."),
    ] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")] = None,
    epochs: Annotated[float | None, Option(metavar="E", help="Passes over the data.")] = None,
    batch_size: Annotated[int | None, Option(metavar="GLOBAL", help="Images per step, over all ranks.")] = None,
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
    nodes: Annotated[int, Option(metavar="N", help="How many machines run this command.")] = 1,
    addr: Annotated[str | None, Option(metavar="HOST[:PORT]", help="One of the nodes; the same on all.")] = None,
    node_rank: Annotated[int | None, Option(metavar="R", help="Default: assigned when the nodes meet.")] = None,
    procs_per_node: Annotated[int | None, Option(metavar="N", help="Default: one per GPU, or 1.")] = None,
    sharding: Annotated[
        str | None, Option(metavar="hybrid|full|none", help="Default: hybrid, inside each node.")
    ] = None,
    sync_every: Annotated[
        int | None, Option(metavar="STEPS", help="Local steps between merges, for slow links.")
    ] = None,
    join_timeout: Annotated[
        float, Option(metavar="SECONDS", min=1, help="How long to wait for the other nodes.")
    ] = 900,
    max_restarts: Annotated[int, Option(metavar="N", help="Meet again and resume after a fault.")] = 0,
) -> None:
    """Train DINOv2. The same command again resumes."""
    from fastload.cluster.launcher import Launch
    from fastload.training import config_files, start

    flags = {
        "epochs": epochs,
        "batch_size": batch_size,
        "init": init,
        "compute.sharding": sharding,
        "sync_every": sync_every,
    }
    changes = config_files.merged(
        config_files.parse_assignments(assignments or ()),
        config_files.nested((key, value) for key, value in flags.items() if value is not None),
    )
    if "epochs" in changes:  # a length in steps from the file would silently win
        changes.setdefault("steps", None)
    launch = Launch(nodes, addr, node_rank, procs_per_node, max_restarts, join_timeout)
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
