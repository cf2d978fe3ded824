"""`train`, and `doctor`, which is told of a job in the same words."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import fastload
from fastload.api.converting import convert
from fastload.api.declaration import Option, command, options_of, started_at
from fastload.api.shared_options import Assignments, Augment, CacheDir, CacheGb
from fastload.arguments import AnyPath
from fastload.cluster import JOIN_TIMEOUT_S
from fastload.errors import UsageError
from fastload.wording import caller, option

if TYPE_CHECKING:
    from fastload.cluster.launcher import Launch
    from fastload.jobs.resolve_config import Arguments


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(weight) for weight in text.split(",")]
    except ValueError:
        raise UsageError(
            f"{option('weights')} takes a number for each data set, as in 7,3 or 0.7,0.3, not {text!r}."
        ) from None


Data = Annotated[
    "AnyPath | Sequence[AnyPath] | fastload.Mixture | None",
    Option(
        "Converted folders or betons, local or at URLs. Default: the only one in betons/.",
        python_help="A converted folder, a beton, a URL of either, a list of these, or a `Mixture`. The default is the "
        "only data set in betons/. A data set of your own goes in `Method.dataset`.",
        repeats=True,
    ),
]
Weights = Annotated[
    Sequence[float] | None,
    Option("Mix the data sets in these proportions.", "7,3", setting="data.weights", parse=_parse_weights),
]
Config = Annotated[
    AnyPath | None,
    Option("The settings. Default: a preset for this hardware.", "PRESET|FILE", aliases=("config_file",)),
]
BatchSize = Annotated[int | None, Option("Samples per step, over all ranks.", "GLOBAL", setting="batch_size")]
CropSize = Annotated[
    int | str | tuple[int, int] | None,
    Option("The crops' side, or their height and width as 224x448. Smaller crops keep their proportion.", "PX"),
]
Optimizer = Annotated[
    str | None, Option("adamw, muon or sgd. Default: the preset's, or adamw.", "NAME", setting="optim.name")
]
MethodName = Annotated[
    "str | fastload.Method | type[fastload.Method] | None",
    Option(
        "A built-in method, or your own. Default: dinov2.",
        "NAME|module:Class",
        python_help='A built-in name, "module:Class", or an object of your subclass of `Method`. Default: "dinov2".',
    ),
]
Architecture = Annotated[
    str | None,
    Option("An architecture to train from scratch: convnet, a ViT preset or a timm model.", "NAME", setting="model"),
]
Init = Annotated[
    AnyPath | None, Option("Weights to start from: a model's name, a file or a run.", "WEIGHTS", setting="init")
]
Adapt = Annotated[
    Literal["full", "lora", "head"] | None, Option(f"What {option('init')} trains. Default: full.", setting="adapt")
]
Teacher = Annotated[
    AnyPath | None, Option(f"To distil from: as for {option('init')}, or a timm model.", "MODEL", setting="teacher")
]
Student = Annotated[
    AnyPath | None, Option("To distil into: a ViT preset, a timm model, or weights.", "NAME", setting="student")
]
Nodes = Annotated[int, Option("How many machines run this command, if no launcher says.", "N")]
Addr = Annotated[str | None, Option("One node's address, given alike on all.", "HOST[:PORT]")]
NodeRank = Annotated[int | None, Option("This node's number. Default: given when they meet.", "R")]
ProcsPerNode = Annotated[int | None, Option("Ranks on this node. Default: one per GPU, or 1.", "N")]
Standalone = Annotated[bool, Option("Take no notice of a launcher or scheduler around this.")]
Sharding = Annotated[
    Literal["hybrid", "full", "none"] | None,
    Option("How weights are split. Default: hybrid, inside each node.", setting="compute.sharding"),
]
SyncEvery = Annotated[int | None, Option("Local steps between merges, for slow links.", "STEPS", setting="sync_every")]
SyncOverlap = Annotated[
    int | None, Option("Go on for this many steps while a merge is sent.", "STEPS", setting="sync_overlap")
]
SyncWarmup = Annotated[
    float | None, Option("Merge more often in this first share of the run.", "SHARE", setting="sync_warmup")
]
Wire = Annotated[
    Literal["fp32", "bf16", "int8", "int2"] | None,
    Option("The precision between nodes. Default: bf16.", setting="compute.wire"),
]
Balance = Annotated[bool | None, Option("Give faster ranks more of each batch.", setting="compute.balance")]
JoinTimeout = Annotated[float, Option("How long to wait for the other nodes.", "SECONDS", lowest=1)]


@command
def train(
    data: Data = None,
    *,
    weights: Weights = None,
    config: Config = None,
    set: Assignments = None,
    epochs: Annotated[float | None, Option("Passes over the data.", "E", setting="epochs")] = None,
    minutes: Annotated[
        float | None,
        Option("End after this time, cooled down, in place of a number of epochs.", "N", setting="minutes"),
    ] = None,
    batch_size: BatchSize = None,
    size: CropSize = None,
    optimizer: Optimizer = None,
    lr: Annotated[float | None, Option("The peak learning rate.", "RATE", setting="optim.peak_lr")] = None,
    augment: Augment = None,
    method: MethodName = None,
    model: Architecture = None,
    init: Init = None,
    adapt: Adapt = None,
    teacher: Teacher = None,
    student: Student = None,
    eval_data: Annotated[
        AnyPath | None, Option("Labelled data to evaluate on. Default: the val split.", "DATA")
    ] = None,
    out: Annotated[
        AnyPath | None, Option("The run's folder. Default: runs/<data name>.", "DIR", aliases=("output_dir",))
    ] = None,
    stop_after: Annotated[
        int | None, Option("Save and exit at this step, or at the next merge.", "STEP", lowest=1)
    ] = None,
    extend: Annotated[
        bool, Option(f"Let a finished run go on, to more {option('epochs')} or {option('minutes')}.")
    ] = False,
    add_new_data: Annotated[bool, Option("On resuming, take in what was appended to the data.")] = False,
    change_data: Annotated[
        bool, Option(f"On resuming, go on with these data sets and {option('weights')} in place of the run's.")
    ] = False,
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
    mirror: Annotated[AnyPath | None, Option("Copy checkpoints there, and resume from there.", "URL")] = None,
    profile: Annotated[bool, Option("Write a torch profiler trace of three steps.")] = False,
    nodes: Nodes = 1,
    addr: Addr = None,
    node_rank: NodeRank = None,
    procs_per_node: ProcsPerNode = None,
    standalone: Standalone = False,
    sharding: Sharding = None,
    sync_every: SyncEvery = None,
    sync_overlap: SyncOverlap = None,
    sync_warmup: SyncWarmup = None,
    wire: Wire = None,
    balance: Balance = None,
    join_timeout: JoinTimeout = JOIN_TIMEOUT_S,
    max_restarts: Annotated[int, Option("Meet again and resume after a fault.", "N")] = 0,
    min_nodes: Annotated[int | None, Option("Go on while at least M nodes are there.", "M")] = None,
) -> Path:
    """Train DINOv2 or a classifier, distil a model, or run your own method. The same command again resumes.

    It returns the run's folder. One rank runs in this process, so it works in a notebook. For more, call it from a
    script, under `if __name__ == "__main__":`. After Ctrl-C it saves, and then raises KeyboardInterrupt. Other signals
    that stop it raise SystemExit, with 128 and their number.
    """
    given = dict(locals())
    from fastload.jobs import submit

    arguments, launch = _arguments(given), _launch(given)
    folder = submit.train(launch, arguments)
    if not caller().is_command_line:
        launch.interrupts.pass_on()
    return folder


@command
def doctor(
    data: Data = None,
    *,
    weights: Weights = None,
    config: Config = None,
    set: Assignments = None,
    batch_size: BatchSize = None,
    size: CropSize = None,
    optimizer: Optimizer = None,
    augment: Augment = None,
    method: MethodName = None,
    model: Architecture = None,
    init: Init = None,
    adapt: Adapt = None,
    teacher: Teacher = None,
    student: Student = None,
    nodes: Nodes = 1,
    addr: Addr = None,
    node_rank: NodeRank = None,
    procs_per_node: ProcsPerNode = None,
    standalone: Standalone = False,
    sharding: Sharding = None,
    sync_every: SyncEvery = None,
    sync_overlap: SyncOverlap = None,
    sync_warmup: SyncWarmup = None,
    wire: Wire = None,
    balance: Balance = None,
    join_timeout: JoinTimeout = JOIN_TIMEOUT_S,
) -> dict[str, Any] | None:
    """Say what will limit scaling, and the fix. Run it on every node, as you would train.

    It returns what `fastload doctor --json` prints. If the GPUs cannot be used, that has only "findings". Where another
    launcher starts a process for each rank, only each node's first gets it, and the others get None.
    """
    given = dict(locals())
    from fastload.converters.synthetic import stand_in_images
    from fastload.diagnosis.examination import examine

    arguments = _arguments(given)
    return examine(_launch(given), arguments, lambda out: convert(stand_in_images(), out=out, quiet=True)["train"])


def _launch(given: Mapping[str, Any]) -> "Launch":
    """The command line spawns even a lone rank, so that a launcher watches over it."""
    from fastload.cluster.launcher import Launch

    names = "nodes", "addr", "node_rank", "procs_per_node", "standalone", "max_restarts", "min_nodes"
    return Launch(
        **{name: given[name] for name in names if name in given},
        join_timeout_s=given["join_timeout"],
        may_share_process=not caller().is_command_line,
    )


def _arguments(given: Mapping[str, Any]) -> "Arguments":
    from fastload.jobs.resolve_config import Arguments
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of
    from fastload.training.config import config_files
    from fastload.weights import sizes

    data, config, out, mirror = (given.get(name) for name in ("data", "config", "out", "mirror"))
    eval_data, stop_after = given.get("eval_data"), given.get("stop_after")
    if isinstance(data, fastload.Mixture):
        if given["weights"] is not None:
            raise UsageError(f"A Mixture has its own weights. Leave {option('weights')} out.")
        given, data = {**given, "weights": data.weights}, data.sources
    sources = [] if data is None else [data] if isinstance(data, str | os.PathLike) else list(data)
    if data is not None and not sources:
        raise UsageError("The list of data sets is empty. Name a beton, a converted folder or a URL.")
    flags = {declared.setting: given.get(each.name) for each, declared in options_of(train) if declared.setting}
    flags = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in flags.items()}
    return Arguments(
        data=sources,
        method=given["method"],
        config=None if config is None else os.fspath(config),
        changes=config_files.with_flags(config_files.nested((given["set"] or {}).items()), flags),
        size=None if given["size"] is None else sizes.parsed(given["size"]),
        out=None if out is None else Path(out),
        cache=Cache(given.get("cache"), given.get("cache_gb")),
        mirror=location_of(mirror) if mirror else None,
        eval_data=location_of(eval_data) if eval_data else None,
        stop_after=stop_after and int(stop_after),
        started_at=started_at.get(),
        **{name: bool(given.get(name)) for name in ("extend", "profile", "add_new_data", "change_data")},
    )
