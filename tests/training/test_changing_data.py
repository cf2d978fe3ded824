"""Runs and loaders that go on with other weights or other sources, and runs on selections."""

import shutil

import numpy as np
import pytest
import torch

import fastload
from fastload import FastloadError, Loader, Mixture, Supervised, convert
from fastload.runs.checkpoints import Checkpoint
from tests import commands
from tests.commands import SMALL, final_state, settings
from tests.loader.test_selections import KEPT, beton_of, select
from tests.methods.test_classify import NARROW
from tests.methods.test_segment import NARROW as NARROW_SEGMENTER
from tests.methods.test_segment import converted
from tests.pictures import picture, write_beton, write_tree
from tests.training.test_several_sources import epochs_of, steps_of

CLASSIFY = {"method": "classify", "set": NARROW | {"steps": 4, "batch_size": 4}}


@pytest.fixture
def base(tmp_path):
    beton_of(tmp_path / "base", range(50, 60), "val")
    return beton_of(tmp_path / "base", range(48))


@pytest.fixture
def some(base, tmp_path):
    return select(base, range(0, 48, 2), tmp_path / "some")


def test_a_run_changes_its_weights_and_its_sources_on_request(base, some, tmp_path):
    other, run = beton_of(tmp_path / "other", range(48, 60)), tmp_path / "run"
    first, second, third = Mixture({base: 3, other: 1}), Mixture({base: 1, other: 1}), Mixture({some: 1, other: 1})
    with pytest.raises(FastloadError, match="holds no run whose data could change"):
        steps_of(first, run, change_data=True)
    assert steps_of(first, run, stop_after=3) == epochs_of(first, [0])[:3]
    for refused in (second, third):
        with pytest.raises(FastloadError, match="change_data=True"):
            steps_of(refused, run, add_new_data=True)
    # The change is saved before any step, and the command that made it also resumes.
    assert steps_of(second, run, stop_after=3, change_data=True) == []
    taken = steps_of([base, other], run, stop_after=5) + steps_of(second, run, stop_after=7, change_data=True)
    assert taken == epochs_of(second, [1])[:4]
    assert steps_of([some, other], run, stop_after=14, change_data=True) == epochs_of(third, [2, 3])[:7]
    assert steps_of(some, run, change_data=True) == epochs_of(some, [4])[:2]
    metadata = Checkpoint(max(run.glob("checkpoints/*.safetensors"))).metadata
    history = [(period["step"], period["samples"]) for period in metadata["data_history"]]
    assert history == [(0, 60), (3, 60), (7, 36), (14, 24)]
    assert metadata["data_weights"] == [[3, 1], [1, 1], [1, 1], []]
    with pytest.raises(FastloadError, match="has ended"):
        steps_of(base, run, change_data=True)


@pytest.mark.parametrize("config", [None, "tiny"])
def test_the_weights_stay_until_others_are_given(base, some, tmp_path, config):
    other, options = beton_of(tmp_path / "other", range(48, 60)), {"out": tmp_path / "run", "stop_after": 1}
    options |= {"batch_size": 4, "set": {"steps": 4}}
    fastload.train([base, other], weights=[9, 1], config="tiny", **options)
    options |= {"config": config, "change_data": True}
    with pytest.raises(FastloadError, match="has the weights 9, 1, which do not fit 3 data sets"):
        fastload.train([base, other, beton_of(tmp_path / "third", range(4))], **options)
    run = fastload.train([some, other], **options)
    assert Checkpoint(max(run.glob("checkpoints/*.safetensors"))).metadata["data_weights"] == [[9, 1], [9, 1]]


def test_other_pixels_are_refused(base, tmp_path):
    def bands(seed):
        arrays = np.random.default_rng(seed).integers(0, 4000, (8, 8, 8, 3), np.uint16)
        convert(list(arrays), out=tmp_path / str(seed), pixels="native", band_names="a,b,c", quiet=True)
        return tmp_path / str(seed)

    first, second, run = bands(0), bands(1), tmp_path / "run"
    steps_of(first, run, stop_after=1)
    for data, complaint in [(base, "8-bit RGB"), ([second, first], "band statistics")]:
        with pytest.raises(FastloadError, match=complaint):
            steps_of(data, run, change_data=True)
    assert len(steps_of([select(first, range(6), tmp_path / "some"), second], run, stop_after=2, change_data=True)) == 1


@pytest.mark.slow
def test_a_classifier_learns_a_selection_as_it_does_just_those_images(base, tmp_path):
    kept = [number for number in KEPT if number < 48]
    oracle = beton_of(tmp_path / "oracle", [number for number in kept if number % 3], classes=["bee", "cat"])
    beton_of(oracle, [number for number in range(50, 60) if number % 3], "val", ["bee", "cat"])
    some = select(base, kept, tmp_path / "some", classes=["bee", "cat"])
    ours, theirs = (fastload.train(data, out=tmp_path / f"{data.name}-run", **CLASSIFY) for data in (some, oracle))
    torch.testing.assert_close(final_state(ours), final_state(theirs), atol=0, rtol=0)
    assert fastload.evaluate(ours, some)["top1"] == fastload.evaluate(theirs, oracle)["top1"]
    (base / "val.beton").unlink()
    with pytest.raises(FastloadError, match="has learnt the labels"):
        fastload.evaluate(ours, base)


@pytest.mark.slow
def test_a_head_goes_on_with_fewer_classes_but_no_others(base, tmp_path):
    run, options = tmp_path / "run", CLASSIFY | {"out": tmp_path / "run"}
    fastload.train(base, stop_after=1, **options)
    strange = write_beton(tmp_path / "strange.beton", [picture(0)] * 4, [0, 1] * 2, ["ant", "dog"])
    (table := tmp_path / "table.csv").write_text("path,ant,bee\n0.jpg,1,1\n1.jpg,0,1\n2.jpg,1,0\n3.jpg,1,1\n")
    photos = write_tree(tmp_path / "photos", [f"{number}.jpg" for number in range(4)])
    convert(photos, out=tmp_path / "several", labels=table, label_columns="ant,bee", quiet=True)
    for data, complaint in [(strange, "does not have: dog"), (tmp_path / "several", "several classes an image")]:
        with pytest.raises(FastloadError, match=complaint):
            fastload.train(data, change_data=True, **options)
    fewer = select(base, range(48), tmp_path / "fewer", classes=["bee", "cat"])
    fastload.train(fewer, stop_after=2, change_data=True, **options)
    assert "for want of a training image: ant" in (run / "report.html").read_text()
    assert fastload.load_model(fastload.train(fewer, **options)).classes == ["ant", "bee", "cat"]


@pytest.mark.slow
def test_a_segmenter_goes_on_with_a_selection_but_no_other_classes(tmp_path):
    data, run = converted(tmp_path / "first", [(24, 24)] * 6), tmp_path / "run"
    fastload.train(data, method="segment", set=NARROW_SEGMENTER | {"steps": 2, "batch_size": 2}, stop_after=1, out=run)
    renamed = converted(tmp_path / "second", [(24, 24)] * 4, mask_classes="sky,sea,sand")
    with pytest.raises(FastloadError, match=r"sky.*the run's head has"):
        fastload.train(renamed, change_data=True, out=run)
    fastload.train(select(data, [0, 3, 4], tmp_path / "some"), change_data=True, out=run)
    assert commands.metric_lines(run)[-1]["step"] == 2


@pytest.mark.slow
def test_two_nodes_change_to_a_selection_together(base, some, tmp_path):
    exact = [*SMALL, *settings(steps=4, loss__koleo_weight=0, model__drop_path=0, loss__centering="centering")]
    whole, folders = tmp_path / "whole", [tmp_path / "node0", tmp_path / "node1"]
    commands.fastload("train", base, *exact, "--procs-per-node", 1, "--stop-after", 2, "--out", whole)
    shutil.copytree(whole, folders[0])
    commands.on_nodes(["train", some, *exact, "--procs-per-node", 1, "--change-data"], folders)
    fastload.train(some, procs_per_node=1, change_data=True, out=whole)
    torch.testing.assert_close(final_state(folders[1]), final_state(whole), atol=1e-3, rtol=1e-3)


def test_a_loader_goes_on_with_other_data_and_keeps_its_classes(base, tmp_path):
    def loader_of(data, state=None, **options):
        loader = Loader(data, recipe=Supervised(size=4), batch_size=6)
        return loader.load_state_dict(state, **options) or loader if state else loader

    def indices_of(loader):
        return [batch.indices.tolist() for batch in loader]

    next(iter(earlier := loader_of(base)))
    state, cats = earlier.state_dict(), select(base, range(48), tmp_path / "cats", classes=["cat"])
    assert indices_of(loader_of(base, state, change_data=True)) == epochs_of(base, [0])[1:]
    for data in (cats, Mixture({cats: 1, base: 2})):
        with pytest.raises(FastloadError, match="change_data=True"):
            loader_of(data, state)
        changed = loader_of(data, state, change_data=True)
        first = next(iter(changed))
        resumed = loader_of(data, changed.state_dict())
        assert [first.indices.tolist(), *indices_of(resumed)] == epochs_of(data, [1])
        assert resumed.classes == ["ant", "bee", "cat"] and set(first.labels[first.indices < 16].tolist()) == {2}
    other = beton_of(tmp_path / "other", range(48, 60), classes=["cat", "bee", "ant"])
    with pytest.raises(FastloadError, match="names no classes"):
        loader_of(other, state, change_data=True)
    assert loader_of(other, state | {"classes": earlier.classes}, change_data=True).classes == earlier.classes
