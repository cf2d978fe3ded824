"""What was released keeps working: the public interface, and what users have stored."""

import gzip
import inspect
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import typer.main

import fastload
from fastload import Beton, CenterCrop, Loader, Mixture, MultiCrop, cli
from fastload.beton.inspection import find_damage
from fastload.loader.augment.custom_operations import Random
from fastload.methods.classify.settings import ClassifySettings
from fastload.methods.contrastive.settings import ContrastiveSettings
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.methods.distill.settings import DistillSettings
from fastload.methods.segment.settings import SegmentSettings
from fastload.settings import Settings
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.config import config_files
from fastload.weights.reader import read_weights
from tests import commands
from tests.conftest import DATA, require

STORED = DATA / "stored"
RECIPE = MultiCrop(global_size=8, local_size=4, local_crops=1)


def public_interface():
    """One line for each thing that a user's program may rely on."""
    for name in fastload.__all__:
        member = getattr(fastload, name)
        yield name
        if inspect.isclass(member) and issubclass(member, Settings):
            yield from (f"{name}({key}={field.default!r})" for key, field in member.model_fields.items())
        elif member is not fastload.FastloadError and member is not fastload.ops:
            for place, parameter in enumerate(inspect.signature(member).parameters.values()):
                position = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
                yield f"{name}({position}{parameter.replace(annotation=parameter.empty)})"
    for name in fastload.ops.__all__:
        yield f"ops.{name}"
        yield from (
            f"ops.{name}({key}={field.default!r})" for key, field in getattr(fastload.ops, name).model_fields.items()
        )
    yield from (f"random.{name}" for name in ("rand", "randint", "randn") if hasattr(Random, name))
    methods = {
        "Beton": "classes pixels source",
        "Loader": "close load_state_dict sampler set_epoch state_dict stats",
        "Recipe": "views",
        "RankAwareSampler": "padding set_epoch",
    }
    yield from (
        f"{owner}.{name}"
        for owner, names in methods.items()
        for name in names.split()
        if hasattr(getattr(fastload, owner), name)
    )
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"fastload {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"setting {key} = {value}" for key, value in Dinov2Settings().flat().items())
    yield from (f"distill setting {key} = {value}" for key, value in DistillSettings().flat().items())
    yield from (f"contrastive setting {key} = {value}" for key, value in ContrastiveSettings().flat().items())
    yield from (f"classify setting {key} = {value}" for key, value in ClassifySettings().flat().items())
    yield from (f"segment setting {key} = {value}" for key, value in SegmentSettings().flat().items())
    yield from (f"own method's setting {key} = {value}" for key, value in fastload.Method.Settings().flat().items())
    for name, member in inspect.getmembers(AdvancedMethod, inspect.isfunction):  # A Method may override them all.
        if name not in ("join_run", "join_rank", "is_implied_by", "calibrate", "frozen_width"):
            yield f"Method.{name}({', '.join(inspect.signature(member).parameters)})"
    yield from (f"preset {name}" for name in config_files.preset_names())


def test_the_public_interface_is_the_pinned_one():
    """Lines may be added to the file, but never removed, nor changed except for a default that changes only speed."""
    assert sorted(public_interface()) == (DATA / "public_interface.txt").read_text().splitlines()


@pytest.fixture
def beton(tmp_path):
    (tmp_path / "train.beton").write_bytes(gzip.decompress((STORED / "catalog-1.beton.gz").read_bytes()))
    return tmp_path / "train.beton"


def test_catalog_version_1(beton):
    opened = Beton(beton)
    assert (len(opened), opened.classes, list(find_damage(opened, int))) == (12, ["cat", "猫"], [])
    assert all(opened.source(index).startswith(opened.classes[opened[index]["label"]]) for index in range(12))


def test_catalog_version_2(tmp_path):
    (tmp_path / "a.beton").write_bytes(gzip.decompress((STORED / "catalog-2.beton.gz").read_bytes()))
    opened = Beton(tmp_path / "a.beton")
    assert (len(opened), list(find_damage(opened, int))) == (4, [])
    names = ["segmentation_mask", "target", "weight", "tags", "text"]
    batch = next(iter(Loader(opened, recipe=CenterCrop(size=8, resize=8), dtype=torch.uint8, fields=names)))
    for row, n in enumerate(batch.labels.tolist()):
        mask, target, *values = (batch.fields[name][row] for name in names)
        assert mask.flatten().tolist() == list(range(300 * n, 300 * n + 64))
        assert (target.shape, target.unique().tolist()) == ((3, 16, 16), [n + 10])
        assert (values[0], values[1].tolist(), values[2]) == (n / 4, [n, 1], "猫" * n)


@pytest.mark.parametrize("order", ["random", "paged"])
def test_loader_state_version_1_continues_with_the_same_batches(beton, order):
    saved = json.loads((STORED / "loader-state-1.json").read_text())[order]
    loader = Loader(beton, recipe=RECIPE, batch_size=4, order=order, dtype=torch.uint8)
    loader.load_state_dict(saved["state"])
    batch = next(iter(loader))
    assert batch.indices.tolist() == saved["next_indices"]
    assert batch.images[0].float().mean((2, 3, 4)).flatten().tolist() == pytest.approx(saved["next_means"], abs=1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_loader_state_version_1_loads_through_a_checkpointer_that_fills_it_in_place(beton, tmp_path):
    saved = json.loads((STORED / "loader-state-1.json").read_text())["random"]
    dcp.save({"loader": saved["state"]}, checkpoint_id=tmp_path)
    loader = Loader(beton, recipe=RECIPE, batch_size=4)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert next(iter(loader)).indices.tolist() == saved["next_indices"]


def test_checkpoint_and_config_version_1_resume(beton, tmp_path):
    run = shutil.copytree(STORED / "run-1", tmp_path / "run")
    assert read_weights(run).architecture.width == 8
    commands.fastload("train", beton, "--out", run)
    assert commands.metric_lines(run)[-1]["loss"] == pytest.approx(
        json.loads((STORED / "run-1.json").read_text())["last_loss"], rel=1e-3
    )


def test_checkpoint_version_2_resumes(beton, tmp_path, monkeypatch):
    """It is of distillation. Its folder also holds an exported file, which is its teacher and its student's start."""
    monkeypatch.chdir(run := shutil.copytree(STORED / "run-2", tmp_path / "run"))
    assert fastload.load_model(run)(torch.zeros(1, 3, 8, 8)).shape == (1, 8)
    fastload.train(beton, out=run)
    page = (run / "report.html").read_text()  # The stored run has no report.json.
    assert all(text in page for text in ("resuming after step 2", "Loss", "Images and their crops"))
    expected = json.loads((STORED / "run-2.json").read_text())["last_loss"]
    assert commands.metric_lines(run)[-1]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("version", [2, 3])
def test_an_extended_run_resumes_and_its_config_starts_a_plain_one(beton, tmp_path, monkeypatch, version):
    """It began from the run "start", ended at step 2, and is at step 3 of 10. Version 2 has that among its settings."""
    with tarfile.open(STORED / f"extended-{version}.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, run = json.loads((STORED / f"extended-{version}.json").read_text()), f"extended-{version}"
    new = fastload.train(beton, config=f"{run}/config.yaml", set={"steps": 2}, out="new")
    assert [line["lr"] for line in commands.metric_lines(new) if line["step"]] == [0, pytest.approx(0.00025)]
    with pytest.raises(fastload.FastloadError, match="began with"):
        fastload.train(beton, init=new, out=run)
    lines = [line for line in commands.metric_lines(fastload.train(beton, init="start", out=run)) if line["step"] > 3]
    assert [line["lr"] for line in lines] == pytest.approx(expected["rates"])
    assert lines[-1]["loss"] == pytest.approx(expected["last_loss"], rel=1e-3)


@pytest.fixture
def with_parts(tmp_path, monkeypatch):
    """It has two data sets: "grown" was converted in parts and appended to, and "shares" has only its parts' own lists.

    "mirror" is that of a run on their mixture, which took in the appended images at its second step.
    """
    with tarfile.open(STORED / "parts-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((STORED / "parts-1.json").read_text())


def test_lists_of_parts_version_1(with_parts):
    loader = Loader(["grown", "shares"], recipe=CenterCrop(size=8))
    assert loader.classes == ["cat", "dog", "ant", "eel"]
    labels = torch.cat([batch.labels for batch in loader]).tolist()
    assert [loader.classes[label] for label in labels] == [loader.beton.source(index)[:3] for index in range(22)]


@pytest.mark.parametrize("order", ["random", "paged"])
def test_loader_state_version_2_continues_with_the_same_batches(with_parts, order):
    loader = Loader(Mixture({"grown": 2, "shares": 1}), recipe=RECIPE, batch_size=4, order=order)
    loader.load_state_dict(with_parts[order]["state"])
    assert [batch.indices.tolist() for batch in loader] == with_parts[order]["next_indices"]


def test_mirror_version_1_resumes_with_its_history_of_data(with_parts):
    run = fastload.train(["grown", "shares"], out="run", mirror="mirror", procs_per_node=1)
    assert commands.metric_lines(run)[-1]["loss"] == pytest.approx(with_parts["last_loss"], rel=1e-3)


def test_a_selection_and_a_run_that_changed_to_it(tmp_path, monkeypatch):
    """The selection "some" has two classes of "base", which has grown since. "run" changed its data at step 1."""
    with tarfile.open(STORED / "selection-4.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = json.loads((STORED / "selection-4.json").read_text())
    for split in ("train", "val"):
        [batch] = loader = Loader("some", recipe=CenterCrop(size=8), split=split)
        held = {loader.beton.source(index): loader.classes[label] for index, label in enumerate(batch.labels.tolist())}
        assert held == expected[split]
    run = fastload.train(["some", "base"], out="run", procs_per_node=1)
    assert commands.metric_lines(run)[-1]["loss"] == pytest.approx(expected["last_loss"], rel=1e-3)


def test_catalog_version_3_and_a_run_on_its_bands(tmp_path, monkeypatch):
    """The data set "native" has compressed and plain samples of five bands, and "scaled" was brought to 8 bits."""
    with tarfile.open(STORED / "bands-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, opened = json.loads((STORED / "bands-1.json").read_text()), Beton("native/train.beton")
    assert (opened.pixels.bands, list(find_damage(opened, int))) == (("blue", "green", "red", "nir", "猫"), [])
    assert [int(opened[index]["image"].sum()) for index in range(len(opened))] == expected["sums"]
    assert Beton("scaled/train.beton").pixels.scaled == {"all deep": (0, 4000)}
    assert fastload.load_model("exported").recipe.mean == opened.pixels.mean
    run = fastload.train("native", out="run", procs_per_node=1)
    assert commands.metric_lines(run)[-1]["loss"] == pytest.approx(expected["last_loss"], rel=1e-3)


@pytest.mark.parametrize(("name", "new_tiles"), [("plain", 2), ("grown", 0)])
def test_catalog_version_4_and_lists_of_parts_version_2(tmp_path, monkeypatch, name, new_tiles):
    """Both are tiles of "scenes", with one excluded. Only "grown", which has a list of parts, has the last scene."""
    with tarfile.open(STORED / "catalog-4.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    opened = Beton(f"{name}/train.beton")
    assert list(find_damage(opened, int)) == []
    assert opened.structure.catalog.groups == [source.partition("#")[0] for source in opened.sources()]
    added = fastload.convert("scenes", out=name, append=True)
    assert [source[:10] for file in added.values() for source in Beton(file).sources()] == ["a/8.png#x="] * new_tiles


@pytest.mark.slow
def test_a_run_with_each_nodes_own_state_resumes(beton, tmp_path):
    """Two nodes shared its folder, with --balance and two-bit merges that are sent early. It has step 0's answers."""
    with tarfile.open(STORED / "nodes-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    # The recorded shares are equal. On other hardware, --balance would measure them again.
    commands.on_nodes(["train", beton, "--eval-data", beton, "--no-balance"], [tmp_path / "run"] * 2)
    expected, state = json.loads((STORED / "nodes-1.json").read_text()), commands.final_state(tmp_path / "run")
    assert state[expected["tensor"]].flatten().tolist() == pytest.approx(expected["values"], abs=1e-4)
    assert "at the start" in commands.metric_lines(tmp_path / "run")[-1]["verdict"]


def test_embeddings_keep_their_arrays_and_columns(beton, tmp_path):
    """Other programs read these files, so what the first version had stays as it was."""
    parquet = require("pyarrow.parquet")
    for name in ("embeddings-1.npz", "embeddings-1.parquet"):
        fastload.embed(STORED / "run-2/vit.safetensors", beton, out=tmp_path / name, patches=True)
    written = np.load(tmp_path / "embeddings-1.npz")
    for name, stored in np.load(STORED / "embeddings-1.npz").items():
        assert (written[name].dtype, written[name].shape) == (stored.dtype, stored.shape)
        assert written[name] == pytest.approx(stored, abs=0.02)
    written, stored = (parquet.read_schema(folder / "embeddings-1.parquet") for folder in (tmp_path, STORED))
    assert list(written)[: len(stored)] == list(stored)
    assert written.metadata[b"classes"] == stored.metadata[b"classes"]


@pytest.mark.parametrize("name", ["embeddings-2.npz", "embeddings-2.parquet"])
def test_stored_embeddings_still_know_their_model_and_their_images(beton, tmp_path, capfd, name):
    require("pyarrow")
    out = shutil.copy(STORED / name, tmp_path)
    fastload.embed(STORED / "run-2/vit.safetensors", beton, out=out, append=True)
    assert "already has all" in capfd.readouterr().err


@pytest.mark.slow
def test_an_onnx_export_keeps_its_names_and_its_description(tmp_path):
    onnx = require("onnx")
    written = onnx.load(fastload.export(STORED / "run-2", format="onnx", normalised=True, out=tmp_path / "model.onnx"))
    stored = onnx.load(STORED / "export-1.onnx")
    for part in ("input", "output"):
        assert [(each.name, each.type) for each in getattr(written.graph, part)] == [
            (each.name, each.type) for each in getattr(stored.graph, part)
        ]
    assert list(written.metadata_props) == list(stored.metadata_props)
