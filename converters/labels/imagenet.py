"""ImageNet as it is distributed: Kaggle's tree, and the validation set's list of bare labels."""

import io
import posixpath
import struct
from pathlib import Path

from fastload.converters.labels.listing import Listing
from fastload.converters.labels.tables import Row, Sheet, Table
from fastload.converters.source import Item
from fastload.errors import FastloadError, missing_extra
from fastload.wording import counted, option

_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
_DEVKIT_LABELS = "ILSVRC2012_validation_ground_truth.txt"
# These are in order of preference.
LABEL_FILES = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt", _DEVKIT_LABELS)


def images_folder(root: Path) -> Path:
    """Kaggle's download also holds half a million annotation files, which need not be listed."""
    inner = (root / _KAGGLE_IMAGES, root / _KAGGLE_IMAGES.partition("/")[2])
    return next((folder for folder in inner if folder.is_dir()), root)


def labels_above(root: Path) -> list[Path]:
    """In Kaggle's download, the validation labels lie three folders above the images."""
    folders = root.resolve().parents[:3] if root.resolve().name in ("CLS-LOC", "Data", "ILSVRC") else ()
    return [folder / name for folder in folders for name in LABEL_FILES if (folder / name).is_file()]


def lists_in(listing: Listing) -> list[Table]:
    return [listing.table(item) for item in listing.others if posixpath.basename(item.name) in LABEL_FILES]


def notes_on(splits: dict[str, list[Item]], wants_labels: bool) -> list[str]:
    lacks_labels = wants_labels and "val" in splits and all(item.label is None for item in splits["val"])
    if lacks_labels and "ILSVRC2012_val_" in splits["val"][0].name:
        return [f"The validation images have no labels. Put the devkit beside them, or pass {option('labels')}."]
    return []


def pair_bare_labels(splits: dict[str, list[Item]], lines: list[Row], file: Table) -> Sheet:
    """Line n labels the n-th image by name, of the one split that has that many and no labels."""
    fitting = [s for s in splits.values() if len(s) == len(lines) and all(item.label is None for item in s)]
    if len(fitting) != 1:
        sizes = ", ".join(f"{name} has {len(items):,}" for name, items in splits.items())
        raise FastloadError(
            f"{file} has {counted(len(lines), 'label')} and no paths, so exactly one unlabelled split must have that "
            f"many images, but {sizes}. Give a path beside each label."
        )
    names = sorted(item.name for item in fitting[0])
    if len({len(name) for name in names}) > 1:
        raise FastloadError(
            f"{file} has no paths, and the images' names have no certain order. Give a path beside each label."
        )
    labels = [line.cells[0] for line in lines]
    if file.file_name == _DEVKIT_LABELS or (
        "ILSVRC2012_val_" in names[0] and all(label.isdecimal() for label in labels)
    ):
        synsets = _devkit_synsets(file)
        labels = [synsets.get(int(label), f"ILSVRC id {label}") for label in labels]
    rows = [Row(row.line, [name, label]) for row, name, label in zip(lines, names, labels, strict=True)]
    return Sheet(["path", "label"], rows, 0)


def _devkit_synsets(labels: Table) -> dict[int, str]:
    """The devkit numbers classes in an order of its own, not that of the sorted folders."""
    problem = f"{labels} numbers the classes in the devkit's own order, which only meta.mat beside it explains"
    try:
        from scipy.io import loadmat

        synsets = loadmat(io.BytesIO(labels.read_beside("meta.mat")), squeeze_me=True)["synsets"]
        return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except ImportError:
        raise missing_extra(f"{problem}. Reading that", "imagenet") from None
    except (OSError, ValueError, KeyError, IndexError, TypeError, struct.error):
        raise FastloadError(f"{problem}. Put that file there, or pass Kaggle's LOC_val_solution.csv.") from None
