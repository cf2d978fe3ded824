"""What the words in the name of a file, a folder or a column say about it.

`--val-fraction` builds its keys with SPLIT_WORDS, IMAGE_WORDS and `words`. Changing those moves users' images between
train and val.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection

from fastload.converters.file_types import is_nifti_name
from fastload.errors import FastloadError
from fastload.wording import as_utf8, option

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# As a whole folder's name, these may be a class. Beside another split, or in a table's name, they are splits.
_RARER_SPLIT_WORDS = {"trainval": "train", "dev": "val", "eval": "val", "evaluation": "val", "holdout": "test"}
# These stand for splits only beside a name that differs in nothing else, as imagesTr does from imagesTs.
SHORT_SPLIT_WORDS = {"tr": "train", "va": "val", "te": "test", "ts": "test"}
_RUN_TOGETHER = re.compile(r"(?:mini)?(.+?)(?:list|set|data|images|ids|files)?")
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "photos", "pictures", "frames", "rgb", "sat", "jpg", "jpeg"})
# A numbered folder with one of these words may be a piece of a download.
PIECE_WORDS = frozenset({"part", "batch", "chunk", "shard", "archive", "download", "volume", "vol", "data", "subset"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,15}([.,]0{1,2}|\.0{4,})?|[0-9]([.,][0-9]+)?[eE]\+0?[0-5]|0[eE]-0?[0-5]")


class UnclearLayoutError(FastloadError):
    """The images can be read, but the user must say what a folder, a column or a list beside them means."""


def words(name: str) -> list[str]:
    """Splits a name such as trainLabels_v2 into train, labels, v and 2."""
    return [word.lower() for word in _WORD.findall(name)]


def split_named(name: str) -> str | None:
    """Gives the split that a whole name stands for. It may end with a year, as COCO's train2017 does."""
    return SPLIT_WORDS.get(re.sub(r"[-_]?(19|20)\d\d$", "", name.lower()))


def _split_of_word(word: str) -> str | None:
    """Another word may be run together with it, as in testlist and minival."""
    core = found[1] if (found := _RUN_TOGETHER.fullmatch(word)) else word
    return SPLIT_WORDS.get(core) or _RARER_SPLIT_WORDS.get(core)


def _splits_in_order(name: str) -> list[str]:
    """A usual word outranks a rarer one, as in test-dev. CelebA's eval_partition is no split either."""
    own = words(name)
    if not SPLIT_WORDS.keys().isdisjoint(own) or "partition" in own:
        own = [word for word in own if word not in _RARER_SPLIT_WORDS]
    return list(filter(None, map(_split_of_word, own)))


def splits_mentioned(name: str) -> set[str]:
    return set(_splits_in_order(name))


def declared_split(name: str) -> str | None:
    """Gives the split for a name that is known to stand for one."""
    mentioned = splits_mentioned(name)
    return mentioned.pop() if len(mentioned) == 1 else None


def split_in(path: str) -> str | None:
    """The split that a file's path mentions last, as in "imagenet-train-0001.tar"."""
    return next(reversed(_splits_in_order(path)), None)


def without_split(name: str) -> tuple[str, ...]:
    """What names such as seg_train and seg_test have in common."""
    return tuple(word for word in words(name) if not (_split_of_word(word) or word in SHORT_SPLIT_WORDS))


def splits_of_alike_names(all_names: Collection[str]) -> dict[str, str]:
    """Finds the first family of names that differ only in their split."""
    families = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for name in sorted(all_names):
        short = [SHORT_SPLIT_WORDS[word] for word in words(name) if word in SHORT_SPLIT_WORDS]
        if split := declared_split(name) or (short[0] if short and without_split(name) else None):
            families[without_split(name)][name] = split
    return next((family for family in families.values() if len(set(family.values())) > 1), {})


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
    return posixpath.splitext(posixpath.basename(path.removesuffix(".gz") if is_nifti_name(path) else path))[0]


def class_name(text: str) -> str:
    """Gives one form to a name that Unicode can spell in several ways. Different symbols, such as ² and 2, stay."""
    return unicodedata.normalize("NFC", as_utf8(text))


def whole_number(label: str) -> int | None:
    """Also as spreadsheets write it: 3.0 or 3E+00. Not 1.000, which may be a thousand."""
    text = label.replace("−", "-")
    number = float(text.replace(",", ".")) if _WHOLE_NUMBER.fullmatch(text) else 0.5
    return int(number) if number.is_integer() else None


def original_of(path: str) -> str | None:
    """Names the photograph of which a file is one of Roboflow's augmented copies, NAME_jpg.rf.HASH.jpg."""
    return path.partition(".rf.")[0] if ".rf." in path else None


def ignoring(*patterns: str) -> str:
    """Names the option that leaves these files unread."""
    return option("ignore", patterns)
