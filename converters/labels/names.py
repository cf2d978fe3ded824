"""What the words in the name of a file, a folder or a column say about it."""

import posixpath
import re
import shlex
import unicodedata
from collections.abc import Collection

from fastload.errors import FastloadError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# These mean a split only where something else says that splits are named, as a column's heading does.
_RARER_SPLIT_WORDS = {"dev": "val", "eval": "val", "evaluation": "val", "holdout": "test"}
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "photos", "pictures", "frames", "rgb", "sat", "jpg", "jpeg"})
# A numbered folder with one of these words may be a piece of a download.
PIECE_WORDS = frozenset({"part", "batch", "chunk", "shard", "archive", "download", "volume", "vol", "data", "subset"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")


class UnclearLayoutError(FastloadError):
    """The images can be read, but the user must say what a folder, a column or a list beside them means."""


def words(name: str) -> list[str]:
    """Splits a name such as trainLabels_v2 into train, labels, v and 2."""
    return [word.lower() for word in _WORD.findall(name)]


def split_named(name: str) -> str | None:
    """Gives the split that a whole name stands for. It may end with a year, as COCO's train2017 does."""
    return SPLIT_WORDS.get(re.sub(r"[-_]?(19|20)\d\d$", "", name.lower()))


def splits_mentioned(name: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}


def declared_split(name: str) -> str | None:
    """Gives the split for a name that is known to stand for one."""
    mentioned = splits_mentioned(name) or {_RARER_SPLIT_WORDS[w] for w in words(name) if w in _RARER_SPLIT_WORDS}
    return mentioned.pop() if len(mentioned) == 1 else None


def split_in(path: str) -> str | None:
    """The split that a file's path mentions last, as in "imagenet-train-0001.tar"."""
    return next((SPLIT_WORDS[word] for word in reversed(words(path)) if word in SPLIT_WORDS), None)


def split_among(path: str, all_paths: Collection[str], declared: str | None = None) -> str:
    """Gives the split of a shard's sample, which may have `declared` one itself. Either can hold it out.

    A shard without a split's name, beside others that have one, may be held-out data.
    """
    if declared:
        return declared if declared != "train" else split_in(path) or "train"
    if split_in(path) is None and any(map(split_in, all_paths)):
        raise FastloadError(
            f"Other files name their split, but {path} does not. Put train, val or test in its name, or pass "
            f"{ignoring(path)}."
        )
    return split_in(path) or "train"


def are_numbered_alike(names: Collection[str]) -> bool:
    """Whether the names differ only in their numbers, as part1 and part2 do."""
    return len({re.sub(r"[\W\d_]+", "", name.lower()) for name in names}) == 1 and any(
        re.search(r"\d", name) for name in names
    )


def stem_of(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def class_name(text: str) -> str:
    """Gives one form to a name that Unicode can spell in several ways. Different symbols, such as ² and 2, stay."""
    return unicodedata.normalize("NFC", text)


def original_of(path: str) -> str | None:
    """Names the photograph of which a file is one of Roboflow's augmented copies, NAME_jpg.rf.HASH.jpg."""
    return path.partition(".rf.")[0] if ".rf." in path else None


def ignoring(*patterns: str) -> str:
    """The flags that leave these files unread, as they are typed in a shell."""
    return " ".join(f"--ignore {shlex.quote(pattern)}" for pattern in patterns)
