"""From a MODEL's name to its weights: a run or one of its steps, a file, a library's folder, or a model of the hub."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

from fastload.errors import FastloadError, UsageError, require_integer
from fastload.loader.augment.views import Shape
from fastload.runs import checkpoints
from fastload.runs.fallback import fallback_of
from fastload.storage.huggingface import Repository
from fastload.storage.urls import Url, location_of
from fastload.terminal import say, warn
from fastload.weights import (
    checkpoint_format,
    files,
    folders,
    hub,
    single_files,
    sizes,
    timm_format,
    transformers_format,
)
from fastload.weights.configs import Config
from fastload.weights.sizes import GivenSize
from fastload.weights.weights import Weights
from fastload.wording import option

# Only files of these names are taken for the model that a config.json beside them describes.
_NAMES_IN_FOLDERS = ("model*.safetensors", "pytorch_model*.bin", "model.pth", "pytorch_model.pth")


@dataclass
class _Memory:
    """The tables are by a MODEL's name. Only the models of Hugging Face have a commit."""

    weights: dict[str, Weights] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)
    stand_ins: dict[str, Callable[[], Weights]] = field(default_factory=dict)
    is_in_a_rank: bool = False


_remembered: ContextVar[_Memory | None] = ContextVar("remembered weights", default=None)


def read_named(
    name: str, *, student: bool = False, heads: int | None = None, size: GivenSize | None = None, whole: bool = False
) -> Weights:
    """`name` is what a command takes as MODEL. With `size`, the weights are made ready for images of that size.

    With `whole`, their view crops nothing.
    """
    return read_all([name], student=student, heads=heads, size=size, whole=whole)[0]


def read_all(
    names: Sequence[str],
    *,
    student: bool = False,
    heads: int | None = None,
    size: GivenSize | None = None,
    whole: bool = False,
) -> list[Weights]:
    """`heads` is for those of the models that do not record theirs, so it must hold for at least one."""
    shape = None if size is None else sizes.parsed(size)
    heads = None if heads is None else require_integer(option("heads"), heads, 1)
    found = [read_weights(locate(name), student=student, heads=heads) for name in names]
    if heads and not any(getattr(each.architecture, "heads", None) == heads for each in found):
        raise UsageError(
            f"{names[0]} records its own architecture, which {option('heads', heads)} does not fit. Leave it out."
        )
    found = found if shape is None else [_at_size(each, shape, whole) for each in found]
    return [each.seeing_whole_images() for each in found] if whole else found


def read_once(name: str, heads: int | None = None) -> Weights:
    """For a method, whose modules are built several times as a run starts. It must not change the tensors.

    Inside `remembering`, a name gives what it gave first.
    """
    memory = _remembered.get() or _Memory()
    if name not in memory.weights:
        other = memory.stand_ins.get(name)
        memory.weights[name] = other() if other else read_weights(locate(name, memory.commits), heads=heads)
    return memory.weights[name]


def stand_in(name: str, read: Callable[[], Weights]) -> None:
    """Inside `remembering`, has `read_once` call `read` for that name, which then need not exist."""
    (_remembered.get() or _Memory()).stand_ins[name] = read


def hub_commits() -> dict[str, str]:
    """Inside `remembering`, gives the commit at which each model of Hugging Face is read."""
    return dict((_remembered.get() or _Memory()).commits)


def use_hub_commits(commits: Mapping[str, str]) -> None:
    """Inside `remembering`, has those models read at those commits, wherever their branches have moved since."""
    memory = _remembered.get() or _Memory()
    for name, commit in commits.items():
        if memory.commits.get(name) != commit:
            memory.weights.pop(name, None)
            memory.commits[name] = commit


@contextmanager
def remembering(in_a_rank: bool = False) -> Iterator[None]:
    """Keeps what `read_once` reads until `forget`, or until the first of any nested blocks ends.

    A rank does not say which step a run stands for, since its launcher has read the same names.
    """
    _remembered.set(_remembered.get() or _Memory(is_in_a_rank=in_a_rank))
    try:
        yield
    finally:
        forget()


def forget() -> None:
    _remembered.set(None)


def _at_size(weights: Weights, size: Shape, is_whole: bool) -> Weights:
    if weights.unmatched_view and not is_whole:
        warn(f"{weights.unmatched_view}. With {option('size')}, the model sees the centre of each image instead.")
    return replace(weights, unmatched_view=None).at_size(size)


def locate(name: str, commits: dict[str, str] | None = None) -> Path:
    """A local path. RUN@STEP gives that checkpoint's file, and a model of Hugging Face is downloaded first.

    Such a model is taken at the commit that `commits` has for its name. If it has none, the commit is noted there.
    """
    path = Path(name)
    if path.suffix == ".onnx":
        raise FastloadError(
            f"{name} is for ONNX runtimes, and fastload does not read it. Name the run that it is from."
        )
    if path.exists():
        return path
    if checkpoint := _kept_step(name):
        return checkpoint.path
    repository, commits = _repository_of(name), {} if commits is None else commits
    if name in commits:
        repository = Repository("model", repository.name, commits[name])
    try:
        folder = hub.download(repository)
    except FastloadError as error:
        raise FastloadError(f"{location_of(name)} is not a path here.", *error.lines) from None
    commits[name] = folder.name
    return folder


def _repository_of(name: str) -> Repository:
    if isinstance(url := location_of(name), Url):
        if url.repository and url.repository.kind == "model" and not url.path_in_repository:
            return url.repository
        raise UsageError(f"{url} is not the page of a model on Hugging Face. Download it, and name its file or folder.")
    model, at, revision = name.partition("@")
    is_meant_as_path = "/" in model and (Path(model).parent.exists() or model.startswith("runs/"))
    if is_meant_as_path or (at and not revision) or not (repository := hub.repository_for(model)):
        raise UsageError(
            f"{name} does not exist. Name a run's folder, a weights file or folder, or a model of Hugging Face or timm."
        )
    return Repository("model", repository, revision or "main")


def _kept_step(name: str) -> checkpoints.Checkpoint | None:
    """Takes RUN@best, RUN@last or RUN@1200. A path that exists is never taken apart."""
    run, _, which = name.rpartition("@")
    return checkpoints.kept(Path(run), which) if run and Path(run).exists() and not Path(name).exists() else None


def find_checkpoint(path: Path) -> checkpoints.Checkpoint:
    """`path` is a run's folder, with or without a step after an @, or one of its checkpoints."""
    if checkpoint := _kept_step(str(path)):
        return checkpoint
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a run's folder, or one of its checkpoints.")
    if not path.is_dir():
        return checkpoints.Checkpoint(path).verify()
    if newest := checkpoints.newest_intact(path):
        if fallback := fallback_of(path, newest.metadata):
            if not (_remembered.get() or _Memory()).is_in_a_rank:
                (warn if fallback.is_setback else say)(fallback.reason)
            return checkpoints.kept(path, str(fallback.step))
        return newest
    raise FastloadError(
        f"{path} holds neither an intact checkpoint nor the config.json of a transformers or timm model. "
        "Name a run's folder, or a weights file."
    )


def read_weights(path: Path, *, student: bool = False, heads: int | None = None) -> Weights:
    """`heads` is for files that do not record it."""
    weights = _read_file(path, student, heads) if path.is_file() else _read_folder(path, student)
    if student and weights.role != "student":
        raise UsageError(f"{path} holds one model, and no student beside it. Leave {option('student')} out.")
    if weights.note and not (_remembered.get() or _Memory()).is_in_a_rank:
        say(weights.note)
    return weights


def _read_folder(folder: Path, student: bool) -> Weights:
    config = Config.read(folder / folders.CONFIG)
    if folders.is_for_a_library(config):
        return _read_as_configured(folders.find_weights(folder, config), config)
    return checkpoint_format.read(find_checkpoint(folder), student)


def _read_file(path: Path, student: bool, heads: int | None) -> Weights:
    if any(map(path.match, _NAMES_IN_FOLDERS)):
        config = Config.read(path.with_name(folders.CONFIG))
        if folders.is_for_a_library(config):
            return _read_as_configured(folders.whole_of(path), config)
    content = files.read(path)
    if content.is_checkpoint:
        return checkpoint_format.read(find_checkpoint(path), student)
    return single_files.read(content, path, student, heads)


def _read_as_configured(path: Path, config: Config) -> Weights:
    return timm_format.read(path, config) if folders.is_for_timm(config) else transformers_format.read(path, config)
