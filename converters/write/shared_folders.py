"""Videos, volumes and slides that share a folder may be of one patient. Only the user knows, so a hold-out asks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import median

from fastload.converters.labels.names import class_name
from fastload.converters.source import Item
from fastload.data.classes import Label, name_of_label
from fastload.wording import counted, examples, option

EACH_FILE = "(.+)"  # As a pattern for `--group`, this says that each file stands alone.

LabelledFile = tuple[str, Label]
_Folder = tuple[str, ...]


def is_grouped_by_file(name: str, group: str | None) -> bool:
    """Whether a sample was cut from a video, a volume or a slide, and that file is all of its group."""
    return group is not None and name.startswith(f"{group}#")


def files_cut_into(items: Iterable[Item], classes: Sequence[str]) -> set[LabelledFile]:
    """Gives the files that are groups of their own."""
    return with_label_names({(i.group or "", i.label) for i in items if is_grouped_by_file(i.name, i.group)}, classes)


def with_label_names(files: Iterable[LabelledFile], classes: Sequence[str]) -> set[LabelledFile]:
    """Labels are compared by name, since a source and a data set may number their classes differently."""
    return {(file, class_name(name_of_label(label, classes))) for file, label in files}


def in_shared_folders(files: Collection[LabelledFile]) -> dict[str, str]:
    """Gives each file that may have a fellow of the same patient, with the folder that they share.

    The folder that holds all files of a label says nothing. One that lies just inside it is in doubt if it has several
    files, however deep they lie in it, as with a folder for each session.
    """
    if _may_be_patients(Counter(label for _, label in files)):
        files = [(file, None) for file, _ in files]
    folders = {file: tuple(file.split("/")[:-1]) for file, _ in files}
    files_under = Counter(folder[:depth] for folder in folders.values() for depth in range(len(folder) + 1))
    of_label = defaultdict[Label, set[_Folder]](set)
    for file, label in files:
        of_label[label].add(folders[file])
    common_depth = {label: _common_depth(own) for label, own in of_label.items() if len(own) > 1}
    inner = {file: folders[file][: common_depth[label] + 1] for file, label in files if label in common_depth}
    return {file: "/".join(folder) for file, folder in inner.items() if files_under[folder] > 1}


def _may_be_patients(files_of_label: Counter[Label]) -> bool:
    """Top folders are read as classes. Many with a few files each may be patients, so their labels settle nothing."""
    return len(files_of_label) > median(files_of_label.values() or [0])


def _common_depth(folders: Iterable[_Folder]) -> int:
    levels = list(zip(*folders, strict=False))
    return next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), len(levels))


def describe(shared: dict[str, str]) -> str:
    folders = [folder or "the top folder" for folder in sorted(set(shared.values()))]
    return f"{counted(len(folders), 'folder')} with several videos, volumes or slides: {examples(folders)}"


def group_for(shared: dict[str, str]) -> str:
    """Gives the option that keeps these folders whole."""
    inside = {file: folder for file, folder in shared.items() if folder}
    depths = {file.count("/") - folder.count("/") for file, folder in inside.items()}
    if len(depths) > 1:  # The folders can then be found only from the start of the paths.
        return option("group", "/" + "*/" * min(inside.values()).count("/") + "{group}/**")
    return option("group", "{group}" + "/*" * max(depths, default=1))


def question(shared: dict[str, str], how: str = "pass") -> str:
    """`how` begins the sentence that gives either answer."""
    return (
        f"could divide {describe(shared)}. If a folder is one patient or one scene, {how} {group_for(shared)}. If "
        f"each file stands alone, {how} {option('group', EACH_FILE)}."
    )
