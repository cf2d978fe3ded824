"""The options that `train` and `doctor` share."""

from typing import Annotated, Any

from typer import Option

Config = Annotated[
    str | None, Option("--config", "--config-file", metavar="PRESET|FILE", help="Default: a preset for this hardware.")
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
BatchSize = Annotated[int | None, Option(metavar="GLOBAL", help="Images per step, over all ranks.")]
Nodes = Annotated[int, Option(metavar="N", help="How many machines run this command.")]
Addr = Annotated[str | None, Option(metavar="HOST[:PORT]", help="One of the nodes; the same on all.")]
NodeRank = Annotated[int | None, Option(metavar="R", help="Default: assigned when the nodes meet.")]
ProcsPerNode = Annotated[int | None, Option(metavar="N", help="Default: one per GPU, or 1.")]
Sharding = Annotated[str | None, Option(metavar="hybrid|full|none", help="Default: hybrid, inside each node.")]
JoinTimeout = Annotated[float, Option(metavar="SECONDS", min=1, help="How long to wait for the other nodes.")]


def changes(assignments: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Flags, by their settings' dotted keys, win over --set."""
    from fastload.training import config_files

    given = config_files.nested((key, value) for key, value in flags.items() if value is not None)
    values = config_files.merged(config_files.parse_assignments(assignments or ()), given)
    return {"steps": None} | values if "epochs" in values else values  # a file's length in steps would silently win
