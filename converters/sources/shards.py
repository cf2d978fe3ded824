"""Checking that a set of Parquet files or tars is one whole data set."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from fastload.converters.labels import names
from fastload.converters.labels.names import SPLIT_WORDS, UnclearLayoutError
from fastload.errors import FastloadError
from fastload.wording import counted, examples, option

_ONE_OF = re.compile(
    r"(?P<start>.*?)(?P<number>\d+)(?P<of>[-_]of[-_])(?P<total>\d{1,6})(?!\d)(?P<hash>-[0-9a-f]{8,})?(?P<end>[^/]*)"
)
_NUMBERED = re.compile(r"(?P<start>.*?)(?P<number>(?<!\d)0\d{2,5})(?P<end>\.[^/\d]*)")


def check_none_is_missing(paths: Sequence[str], may_be_missing: bool) -> list[str]:
    """A name such as train-00001-of-00003 says what else there must be. Gaps in other numbers are only noted."""
    sets = defaultdict[tuple[str, int], list[re.Match[str]]](list)
    for path in paths:
        if found := _ONE_OF.fullmatch(path) or _NUMBERED.fullmatch(path):
            sets[found["start"], int(found.groupdict().get("total", 0))].append(found)
    missing, gaps = [], []
    for (start, total), members in sets.items():
        numbers, like = {int(member["number"]) for member in members}, members[0]
        first = int(total in numbers and 0 not in numbers)  # Some count from 1.
        expected = range(first, total + first) if total else range(min(numbers), max(numbers))
        end = f"{like['of']}{like['total']}{like['end']}" if total else like["end"]
        absent = [f"{start}{number:0{len(like['number'])}}{end}" for number in expected if number not in numbers]
        if total:
            missing += absent
        elif len(absent) < len(numbers):  # With more gaps than files, the numbers are rather ids.
            gaps += absent
    if missing and not may_be_missing:
        raise FastloadError(
            f"{counted(len(missing), 'shard is', 'shards are')} missing: {examples(missing)}. Finish the download. To "
            f"go on without them, pass {option('on_error', 'skip-unreadable')}."
        )
    return [f"Warning: these shards are not there: {examples(missing + gaps)}."] if missing or gaps else []


def require_one_configuration(paths: Sequence[str]) -> None:
    """A data set on the Hub may come in several configurations, such as 160px and 320px, with the same samples."""
    by_split = defaultdict[str | None, dict[str, str]](dict)
    for path in paths:
        by_split[names.split_in(path)].setdefault(_configuration(path), path)
    for found in by_split.values():
        if len(found) > 1:
            raise UnclearLayoutError(
                f"{examples(found.values())} belong to different sets of shards, such as a data set's configurations, "
                "which would repeat its samples. Name the folder of one as the source, or leave the others out with "
                f"{option('ignore')}. To join them all, pass {option('folders', 'any')}."
            )


def _configuration(path: str) -> str:
    """What a shard's path says apart from its split and its number."""
    folder, name = posixpath.split(path)
    kept = [part for part in folder.split("/") if not names.split_named(part) and not _is_piece(part)]
    if found := _ONE_OF.fullmatch(name):
        kept += [*(word for word in names.words(found["start"]) if word not in SPLIT_WORDS), found["total"]]
    return "/".join(filter(None, kept))


def _is_piece(folder: str) -> bool:
    """Whether a folder is numbered like part-3, or is a partition such as label=cat."""
    own = [word for word in names.words(folder) if word not in SPLIT_WORDS]
    is_numbered = any(map(str.isdecimal, own)) and all(word.isdecimal() or word in names.PIECE_WORDS for word in own)
    # A bare number without leading zeros may be the images' size.
    return "=" in folder or (is_numbered and not re.fullmatch(r"[1-9]\d{1,3}", folder))
