"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastload.errors import UsageError

Config = Annotated[
    str | None,
    Option(
        "--config", "--config-file", metavar="PRESET|FILE", help="The settings. Default: a preset for this hardware."
    ),
]
Data = Annotated[
    list[str] | None, Argument(help="Converted folders or betons, local or at URLs. Default: the only one in betons/.")
]
Weights = Annotated[str | None, Option(metavar="7,3", help="Mix the data sets in these proportions.")]
CacheDir = Annotated[
    Path | None, Option("--cache", metavar="DIR", help="Where data from URLs is kept. Default: ~/.cache/fastload.")
]
CacheGb = Annotated[float | None, Option(metavar="N", help="The cache's limit. Default: half of the free space.")]
Model = Annotated[str, Argument(help="A run, RUN@best, a weights file or folder, or a model's name.")]
Images = Annotated[str, Argument(help="A folder of images, or a converted folder or beton, local or at a URL.")]
Size = Annotated[int | None, Option(metavar="PX", help="The model's input size. Default: its own.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Which split. Default: train, or all of a plain folder.")]
Heads = Annotated[int | None, Option(metavar="N", min=1, help="Attention heads, if the file does not say.")]
MethodName = Annotated[str | None, Option("--method", metavar="dinov2|distill|module:Class", help="Default: dinov2.")]
Init = Annotated[str | None, Option(metavar="WEIGHTS", help="Weights to start from: a model's name, a file or a run.")]
Adapt = Annotated[str | None, Option(metavar="full|lora", help="What --init trains. Default: full.")]
Teacher = Annotated[str | None, Option(metavar="MODEL", help="To distil from: as for --init, or a timm model.")]
Student = Annotated[str | None, Option(metavar="NAME", help="To distil into: a ViT preset, a timm model, or weights.")]
Augment = Annotated[
    str | None, Option(metavar="satellite|microscopy|xray|pathology", help="Use that field's usual augmentation.")
]
SyncEvery = Annotated[int | None, Option(metavar="STEPS", help="Local steps between merges, for slow links.")]
SyncOverlap = Annotated[int | None, Option(metavar="STEPS", help="Go on for this many steps while a merge is sent.")]
SyncWarmup = Annotated[float | None, Option(metavar="SHARE", help="Merge more often in this first share of the run.")]
Wire = Annotated[str | None, Option(metavar="fp32|bf16|int8|int2", help="The precision between nodes. Default: bf16.")]
Balance = Annotated[bool | None, Option("--balance/--no-balance", help="Give faster ranks more of each batch.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
BatchSize = Annotated[int | None, Option(metavar="GLOBAL", help="Samples per step, over all ranks.")]
Nodes = Annotated[int, Option(metavar="N", help="How many machines run this command.")]
Addr = Annotated[str | None, Option(metavar="HOST[:PORT]", help="One node's address, given alike on all.")]
NodeRank = Annotated[int | None, Option(metavar="R", help="This node's number. Default: given when they meet.")]
ProcsPerNode = Annotated[int | None, Option(metavar="N", help="Ranks on this node. Default: one per GPU, or 1.")]
Sharding = Annotated[
    str | None, Option(metavar="hybrid|full|none", help="How weights are split. Default: hybrid, inside each node.")
]
JoinTimeout = Annotated[float, Option(metavar="SECONDS", min=1, help="How long to wait for the other nodes.")]


def weights(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(weight) for weight in text.split(",")]
    except ValueError:
        raise UsageError(f"--weights takes a number for each data set, as in 7,3 or 0.7,0.3, not {text!r}.") from None


def changes(assignments: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Flags, by their settings' dotted keys, win over --set."""
    from fastload.training.config import config_files

    return config_files.with_flags(config_files.parse_assignments(assignments or ()), flags)
