"""Which files of a library's folder are the model. Whatever else lies there, such as averaged weights, is not."""

import json
from pathlib import Path
from typing import Any

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors
from fastload.weights import files, state_dicts
from fastload.weights.configs import Config

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_INDEX = ".index.json"
# Each library takes the first of its names that exists. An index lists the shards of a large model.
_NAMES_IN_TRANSFORMERS = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)
_NAMES_IN_TIMM = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")


def is_for_timm(config: Config) -> bool:
    return "architecture" in config


def is_for_a_library(config: Config) -> bool:
    return "model_type" in config or is_for_timm(config)


def names_of_weights(config: Config) -> tuple[str, ...]:
    """The names that the model's file or index may have, the preferred one first."""
    if is_for_timm(config):
        return _NAMES_IN_TIMM
    own = config.take("transformers_weights", str)
    return (_plain_name(own, config),) if own else _NAMES_IN_TRANSFORMERS


def shards_in(path: Path) -> dict[str, list[str]]:
    """If `path` is an index, gives the names of the tensors in each of its shards."""
    if not _is_index(path):
        return {}
    index, shards = Config.read(path), dict[str, list[str]]()
    for tensor, shard in index.take("weight_map", dict[str, str], {}).items():
        shards.setdefault(_plain_name(shard, index), []).append(tensor)
    return shards


def find_weights(folder: Path, config: Config) -> Path:
    """Gives the model's file, or the index of its shards."""
    if (folder / ADAPTER_CONFIG).exists():
        raise FastloadError(f"{folder} has an adapter, such as LoRA's. Merge it into its model, and save that.")
    names = names_of_weights(config)
    if found := next((folder / name for name in names if (folder / name).exists()), None):
        return found
    others = sorted(path for path in folder.iterdir() if path.name.endswith((*files.SUFFIXES, ".pth.tar")))
    if len(others) == 1 and is_for_timm(config):  # timm takes a file of any name.
        return others[0]
    advice = f"Name one of its files, such as {others[0]}, or download it again." if others else "Download it again."
    raise FastloadError(f"{folder} has a {CONFIG}, but no {' or '.join(names)}. {advice}")


def whole_of(file: Path) -> Path:
    """A shard stands for its whole model, so this gives its index. Any other file stands for itself."""
    indices = (path for path in sorted(file.parent.iterdir()) if _is_index(path))
    if index := next((path for path in indices if file.name in shards_in(path)), None):
        return index
    if "-of-" in file.name:
        raise FastloadError(f"{file} is a shard that no *{_INDEX} beside it lists. Download the whole model again.")
    return file


def read_tensors(path: Path) -> Tensors:
    """`path` is a model's file, or the index of its shards."""
    if not _is_index(path):
        return state_dicts.model_in(files.read(path).state)
    tensors: Tensors = {}
    for shard, names in shards_in(path).items():
        if not (file := path.with_name(shard)).exists():
            raise FastloadError(f"{path} lists {shard}, which is missing. Download the model again.")
        found = state_dicts.model_in(files.read(file).state)
        if lacking := [name for name in names if name not in found]:
            raise FastloadError(f"{file} lacks {lacking[0]}, which {path.name} puts there. Download the model again.")
        tensors |= {name: found[name] for name in names}
    return tensors


def write(folder: Path, tensors: Tensors, json_files: dict[str, dict[str, Any]]) -> None:
    folder.mkdir()
    files.write(tensors, folder / "model.safetensors")
    for name, content in json_files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _is_index(path: Path) -> bool:
    return path.match("*.index*.json")


def _plain_name(name: str, config: Config) -> str:
    if Path(name).name != name or name in ("", ".."):
        raise FastloadError(f"{config.origin} names {name!r}, which is not a file beside it. Correct that name.")
    return name
