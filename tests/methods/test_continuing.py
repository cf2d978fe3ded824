import shutil

import pytest
import torch

from fastload import FastloadError
from fastload.beton.pixels import RGB
from fastload.cluster.launcher import Launch
from fastload.jobs.resolve_config import Arguments, resolve
from fastload.methods.dinov2.continuing import initial_tensors
from fastload.methods.dinov2.method import Dinov2
from fastload.methods.distill.method import Distill
from fastload.training.config import config_files
from fastload.weights.export import export
from fastload.weights.reader import read_weights
from tests.commands import final_state
from tests.conftest import DATA
from tests.runs.backbones import random_weights
from tests.training.learners import dinov2


@pytest.fixture
def resolved(photos, tmp_path):
    def run(*assignments, config=None):
        changes = config_files.parse_assignments(assignments)
        return resolve(Arguments([photos], None, config, changes, tmp_path / "new"), Launch(use_gpus=False)).settings

    return run


def given_tensors(settings):
    return initial_tensors(settings, dinov2(settings).build(), RGB)


def test_derived_sizes_follow_the_global_crop(resolved, tmp_path):
    export(random_weights(), "huggingface", tmp_path / "hf")  # 28 px, cut from a short side of 32
    settings = resolved(f"init={tmp_path / 'hf'}", "crops.global_size=112")
    assert (settings.eval.resize, settings.crops.local_size) == (None, 49)
    assert resolved("crops.global_size=56", config="small-vit").eval.resize == 56
    assert resolved("crops.global_size=56", "eval.resize=60", config="small-vit").eval.resize == 60


def test_other_heads_than_the_weights_have_are_refused(resolved, tmp_path):
    export(random_weights(), "huggingface", tmp_path / "hf")
    with pytest.raises(FastloadError, match="has 3 heads"):
        resolved(f"init={tmp_path / 'hf'}", "model.heads=4")


def test_starting_from_a_run_keeps_its_heads_and_crops(resolved, tmp_path):
    run = shutil.copytree(DATA / "stored/run-1", tmp_path / "run")
    settings, before, state = resolved(f"init={run}"), read_weights(run).run_settings, final_state(run)
    # The stored run predates some settings of the crops.
    assert all(settings.model_dump(mode="json")[key].items() >= before[key].items() for key in ("head", "crops"))
    tensors = given_tensors(settings)
    assert {f"teacher.{name}" for name in tensors} == {name for name in state if name.startswith("teacher.")}
    assert all(torch.equal(tensor, state[f"teacher.{name}"]) for name, tensor in tensors.items())
    assert all(name.startswith("backbone.") for name in given_tensors(resolved(f"init={run}", "head.prototypes=5")))


@pytest.mark.parametrize("role", ["init", "student"])
def test_given_weights_keep_adamw_unless_the_user_asks_for_muon(photos, vit, role):
    method, roles = (
        (Dinov2(), {"init": str(vit)}) if role == "init" else (Distill(), dict.fromkeys(("teacher", role), str(vit)))
    )
    preset = {"optim": {"name": "muon"}} | ({} if role == "init" else {"crops": {"size": 28}})

    def chosen(**optim):
        said = []
        changes = roles | {"optim": optim}
        options = config_files.ConfigOptions("a-preset", preset, {}, changes, None, 100, None, 1, False, said.append)
        return method.choose_settings(options).optim.name, [True for line in said if "tends to do worse" in line]

    assert chosen() == ("adamw", [])
    assert chosen(name="muon") == ("muon", [True])
