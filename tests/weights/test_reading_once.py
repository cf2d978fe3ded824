"""A run builds its modules several times as it starts. Their weights are read once, and are not kept."""

import weakref
from collections import Counter

import pytest

import fastload
from fastload.cluster.launcher import Launch
from fastload.cluster.supervision.supervisor import Supervisor
from fastload.training.train_step import TrainStep
from fastload.weights import files
from fastload.weights.export import export
from tests.runs.backbones import random_weights

SHORT = {"steps": 1, "batch_size": 8}
STARTS = {
    "distilling": {"teacher": "a.pth", "student": "b.pth", "set": SHORT | {"crops.size": 28}},
    "continuing": {"init": "a.pth", "set": SHORT | {"head.prototypes": 16, "head.hidden": 16}},
}


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Lists the name of each file that is read, with a weak reference to the weights that come of it."""
    monkeypatch.chdir(tmp_path)
    for name in ("a.pth", "b.pth"):
        export(random_weights(), "dinov2", tmp_path / name)
    found, read = [], files.read

    def noting(path):
        content = read(path)
        found.append((path.name, weakref.ref(content.state["norm.weight"].untyped_storage())))
        return content

    monkeypatch.setattr(files, "read", noting)
    return found


def still_held(reads):
    return {name for name, storage in reads if storage() is not None}


@pytest.mark.slow
@pytest.mark.parametrize(("start", "names", "in_use"), [("distilling", "ab", {"a.pth"}), ("continuing", "a", set())])
def test_one_process_reads_once_and_keeps_only_a_teacher(photos, reads, monkeypatch, start, names, in_use):
    held, update = [], TrainStep.update

    def noting(*arguments):
        held.append(still_held(reads))
        return update(*arguments)

    monkeypatch.setattr(TrainStep, "update", noting)
    fastload.train(photos, out="run", **STARTS[start])
    assert Counter(name for name, _ in reads) == {f"{name}.pth": 1 for name in names}
    assert held == [in_use]


@pytest.mark.parametrize("start", STARTS)
def test_a_process_that_only_starts_the_ranks_keeps_nothing(photos, reads, monkeypatch, start):
    held = []
    monkeypatch.setattr(Supervisor, "run", lambda _: held.append(still_held(reads)))
    fastload.train(photos, out="run", procs_per_node=2, **STARTS[start])
    assert set(Counter(name for name, _ in reads).values()) == {1}
    assert held == [set()]


@pytest.mark.slow
def test_a_rank_that_inherits_nothing_reads_once_more(photos, reads, monkeypatch):
    monkeypatch.setattr(Launch, "is_a_rank", False)
    fastload.train(photos, out="run", **STARTS["distilling"])
    assert Counter(name for name, _ in reads) == {"a.pth": 2, "b.pth": 2}
