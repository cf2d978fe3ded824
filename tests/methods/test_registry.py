"""A built-in method is one file and one line in the registry."""

import runpy
from pathlib import Path

import pytest
import yaml

import fastload
from fastload import FastloadError
from fastload.methods import registry
from tests.commands import metric_lines

EXAMPLE = Path(__file__).parents[2] / "docs/examples/rotation.py"


@pytest.mark.slow
def test_a_registered_method_trains_and_resumes_by_its_name(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "rotation", runpy.run_path(str(EXAMPLE))["Rotation"])
    monkeypatch.chdir(tmp_path)
    changes = {"steps": 4, "log_every": 1, "width": 5, "eval.queries": 4}
    run = fastload.train(photos, method="rotation", batch_size=4, set=changes, stop_after=2)
    assert run.name.endswith("-rotation")
    assert yaml.safe_load((run / "config.yaml").read_text())["method"] == "rotation"

    fastload.train(photos, out=run)
    assert [line["step"] for line in metric_lines(run) if "accuracy" in line] == [1, 2, 3, 4]
    assert fastload.load_model(run, method="rotation")[1].in_features == 20
    with pytest.raises(FastloadError, match="Did you mean 'rotation'"):
        fastload.train(photos, method="rotaton")


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"epochs": 1, "teacher": {"momentum": [0.9, 1]}}, None),
        ({"adapt": "lora"}, "dinov2"),
        ({"teacher": "weights.pth"}, "distill"),
        ({"student": "resnet18", "init": "weights.pth"}, "distill"),
    ],
)
def test_flags_imply_their_method(changes, name):
    assert registry.implied_by(changes) == name
