"""The commands as Python functions. Flags are keywords, and `set` is a dict."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from fastload.cluster.launcher import JOIN_TIMEOUT_S, Launch
from fastload.data.mixture import Mixture
from fastload.errors import FastloadError, UsageError, require_choice, require_integer
from fastload.evaluation import protocol
from fastload.evaluation.encoder import Encoder
from fastload.hardware.torch_build import usable_gpus
from fastload.inference import embedding, showing
from fastload.inference import similar as searching
from fastload.jobs import submit
from fastload.jobs.resolve_config import Arguments
from fastload.methods import registry
from fastload.storage.cache import Cache
from fastload.storage.urls import Location, location_of
from fastload.training import method_context
from fastload.training.advanced_method import bind
from fastload.training.config import config_files
from fastload.training.contexts import RunContext
from fastload.training.method import Method
from fastload.weights import checkpoint_format, descriptions, reader
from fastload.weights import export as exporting

AnyPath = str | PathLike[str]


def train(
    data: AnyPath | Sequence[AnyPath] | Mixture | None = None,
    *,
    method: str | Method | None = None,
    config: AnyPath | None = None,
    set: Mapping[str, Any] | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    init: AnyPath | None = None,
    adapt: Literal["full", "lora"] | None = None,
    teacher: AnyPath | None = None,
    student: AnyPath | None = None,
    eval_data: AnyPath | None = None,
    out: AnyPath | None = None,
    stop_after: int | None = None,
    extend: bool = False,
    profile: bool = False,
    nodes: int = 1,
    addr: str | None = None,
    node_rank: int | None = None,
    procs_per_node: int | None = None,
    sharding: Literal["hybrid", "full", "none"] | None = None,
    sync_every: int | None = None,
    join_timeout: float = JOIN_TIMEOUT_S,
    max_restarts: int = 0,
    weights: Sequence[float] | None = None,
    add_new_data: bool = False,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
    mirror: AnyPath | None = None,
    augment: Literal["satellite", "microscopy", "xray", "pathology"] | None = None,
    min_nodes: int | None = None,
    balance: bool | None = None,
    wire: Literal["fp32", "bf16", "int8", "int2"] | None = None,
    sync_overlap: int | None = None,
    sync_warmup: float | None = None,
) -> Path:
    """Trains or resumes as `fastload train` does, and returns the run's folder.

    One rank runs in this process, so it works in a notebook. For more, call it from a script, under
    `if __name__ == "__main__":`. After Ctrl-C it saves, and then raises KeyboardInterrupt. Other signals that
    stop it raise SystemExit, with 128 and their number.

    Args:
        data: A converted folder, a beton, a URL of either, a list of these, or a `Mixture`. The default is the only
            data set in betons/.
        method: "dinov2" (the default), "distill", "module:Class", or an object of your own subclass of `Method`.
        weights: One number for each data set, to mix them in those proportions.
        set: Settings by dotted key, as in {"optim.base_lr": 1e-3}.
    """
    if not isinstance(set, Mapping | None):
        raise UsageError(f'`set` must be a dict, as in set={{"optim.base_lr": 1e-3}}, not {set!r}.')
    if isinstance(data, Mixture) and weights is not None:
        raise UsageError("A Mixture has its own weights. Leave `weights` out.")
    sources, weights = (data.sources, data.weights) if isinstance(data, Mixture) else (_names(data), weights)
    flags = {
        "epochs": epochs,
        "batch_size": batch_size,
        "adapt": adapt,
        "sync_every": sync_every,
        "sync_overlap": sync_overlap,
        "sync_warmup": sync_warmup,
        "compute.wire": wire,
        "compute.balance": balance,
        "data.weights": weights,
        "crops.augment": augment,
    }
    names = {"init": _text(init), "teacher": _text(teacher), "student": _text(student), "compute.sharding": sharding}
    changes = config_files.with_flags(config_files.nested((set or {}).items()), flags | names)
    launch = Launch(
        nodes, addr, node_rank, procs_per_node, max_restarts, join_timeout, may_share_process=True, min_nodes=min_nodes
    )
    folder = submit.train(
        launch,
        Arguments(sources, method, _text(config), changes, _path(out), Cache(cache, cache_gb), _location(mirror)),
        eval_data=_location(eval_data),
        stop_after=None if stop_after is None else require_integer("stop_after", stop_after, 1),
        extend=extend,
        profile=profile,
        add_new_data=add_new_data,
    )
    launch.pass_on_interrupt()
    return folder


def evaluate(
    model: AnyPath,
    data: AnyPath,
    *,
    linear: bool = False,
    linear_steps: int | None = None,
    bank: int | None = None,
    heads: int | None = None,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
    size: int | None = None,
    against: AnyPath | None = None,
) -> dict[str, Any]:
    """Measures a frozen model on labelled images, and returns what `fastload eval --json` prints.

    Args:
        model: A run's folder, a weights file or folder, or a name on Hugging Face or in timm.
        data: A converted folder or its URL. Without a val or test split, a fifth of it is held out.
        against: Another model, to compare with on the same queries.
    """
    for name, value in {"linear_steps": linear_steps, "bank": bank}.items():
        if value is not None:
            require_integer(name, value, 1)
    options = protocol.Options(linear, linear_steps, bank, heads, size, _text(against))
    return protocol.evaluate(_name(model), location_of(data), Cache(cache, cache_gb), options)


def embed(
    model: AnyPath,
    data: AnyPath,
    *,
    out: AnyPath | None = None,
    patches: bool = False,
    size: int | None = None,
    split: str | None = None,
    precision: Literal["fp32", "bf16"] = "fp32",
    heads: int | None = None,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
) -> Any:
    """Computes a vector for each image of a plain folder or a converted data set.

    It returns a dict of the arrays "embeddings", "sources", "labels" and "classes", and "patches" if asked for. With
    `out`, a .npz or .parquet file, it writes them there instead, can resume, and returns that path.
    """
    options = embedding.Options(size, split, patches, precision, heads)
    arrays = embedding.embed(_name(model), location_of(_name(data)), _path(out), Cache(cache, cache_gb), options)
    return _path(out) or arrays


def similar(
    model: AnyPath,
    data: AnyPath,
    *,
    out: AnyPath | None = None,
    to: AnyPath | None = None,
    threshold: float = 0.9,
    size: int | None = None,
    split: str | None = None,
    precision: Literal["fp32", "bf16"] = "fp32",
    heads: int | None = None,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
) -> Any:
    """Finds near-duplicates within `data`, or between it and `to`. The model proposes pairs, and their pixels decide.

    It returns a list of (first, second, similarity), the most similar first. With `out`, a .csv file, it writes them
    there instead, and returns that path.
    """
    options = searching.Options(_location(to), threshold, size, split, precision, heads)
    pairs = searching.similar(_name(model), location_of(_name(data)), _path(out), Cache(cache, cache_gb), options)
    return _path(out) or pairs


def show(
    model: AnyPath,
    data: AnyPath,
    *,
    out: AnyPath,
    count: int = 24,
    sample: int = 1000,
    size: int | None = None,
    split: str | None = None,
    heads: int | None = None,
    cache: AnyPath | None = None,
    cache_gb: float | None = None,
) -> Path:
    """Writes an HTML page of what a model sees in `count` images, with a map of `sample` images. Returns `out`."""
    options = showing.Options(count, sample, size, split, heads)
    showing.show(_name(model), location_of(_name(data)), Path(_name(out)), Cache(cache, cache_gb), options)
    return Path(out)


def export(
    run: AnyPath,
    *,
    format: Literal["huggingface", "dinov2", "timm", "onnx"],
    out: AnyPath,
    student: bool = False,
    size: int | None = None,
    heads: int | None = None,
) -> Path:
    """Writes the backbone of a run, or of any model that `evaluate` reads, for another library. Returns `out`.

    Args:
        run: A run's folder, a weights file or folder, or a model's name.
    """
    require_choice("format", format, exporting.FORMATS)
    exporting.export_run(_name(run), format, Path(out), student, size, heads)
    return Path(out)


def load_model(
    model: AnyPath,
    *,
    device: str | torch.device = "cpu",
    student: bool = False,
    heads: int | None = None,
    method: str | Method | None = None,
) -> nn.Module:
    """A module in eval mode that maps images to one vector each. Its `recipe` is the view that it expects.

    Args:
        model: Anything that `evaluate` reads.
        device: Where the module is put.
        student: Take a run's student, the weights that learn, in place of their moving average.
        heads: The number of attention heads, for a file that does not say.
        method: For a run of your own method: return the whole module that it builds, with the run's weights.
    """
    if torch.device(device).type == "cuda":
        gpus, problem = usable_gpus()
        if not gpus:
            raise FastloadError(*(problem or "torch sees no GPU.").splitlines(), 'To use the CPU, pass device="cpu".')
    if method is not None:
        return _load_whole_module(Path(model), registry.given_method(method), student).to(device)
    return Encoder(reader.read_named(_name(model), student=student, heads=heads), torch.device(device))


def _load_whole_module(run: Path, method: Method, student: bool) -> nn.Module:
    checkpoint = reader.find_checkpoint(run)
    settings = method.Settings(**checkpoint.metadata["settings"])
    classes, pixels = checkpoint.metadata.get("classes", ()), descriptions.pixels_in(checkpoint.metadata, run)
    with method_context.keeping_random_state():
        module = method_context.build_model(bind(method, RunContext(settings, checkpoint.step, classes, pixels)))
    checkpoint_format.load_into(module, checkpoint, "teacher" if method.keeps_average and not student else "student")
    return module.eval()


def _path(name: AnyPath | None) -> Path | None:
    if not isinstance(name, str | PathLike | None):
        raise UsageError(
            f"Expected a path, not a {type(name).__name__}. A data set of your own goes in Method.dataset."
        )
    return None if name is None else Path(name)


def _location(name: AnyPath | None) -> Location | None:
    return None if _path(name) is None else location_of(name or "")


def _names(data: Any) -> list[AnyPath]:
    names = [] if data is None else data if isinstance(data, list | tuple) else [data]
    if isinstance(data, list | tuple) and not data:
        raise UsageError("The list of data sets is empty. Name a beton, a converted folder or a URL.")
    for name in names:
        _path(name)
    return list(names)


def _text(name: AnyPath | None) -> str | None:
    return None if name is None else _name(name)


def _name(name: AnyPath) -> str:
    if not isinstance(name, str | PathLike):
        raise UsageError(f"Expected one name or path, and got an object of the type {type(name).__name__}.")
    return str(name)
