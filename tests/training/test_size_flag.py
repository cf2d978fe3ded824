"""`--size`, with each kind of method."""

import pytest
import yaml
from torch import nn

import fastload
from fastload.cluster.launcher import Launch
from fastload.errors import UsageError
from fastload.jobs import crop_size
from fastload.jobs.resolve_config import Arguments, resolve
from fastload.methods.classify.method import Classify
from fastload.training.config import config_files


class Own(fastload.Method):
    def build(self):
        return nn.Linear(self.settings.crops.size, 1)

    def loss(self, batch):
        return self.model(batch.images).square().mean()


class WithRecipe(Own):
    def recipe(self):
        return fastload.Supervised(size=8)


@pytest.fixture
def resolved(photos, tmp_path):
    def run(size, config=None, method=None, **changes):
        arguments = Arguments([photos], method, config, config_files.nested(changes.items()), tmp_path, size=size)
        return resolve(arguments, Launch(use_gpus=False)).settings

    return run


@pytest.mark.parametrize(
    ("config", "size", "changes", "local_size", "resize"),
    [
        ("small-vit", 56, {}, 28, 56),
        ("vits16", 112, {}, 48, None),
        ("vits16", 98, {"model.patch_size": 14}, 42, None),
        ("tiny", (32, 48), {}, 24, None),
        ("small-vit", 56, {"crops.local_size": 7, "eval.resize": 60}, 7, 60),
    ],
)
def test_local_crops_and_the_evaluation_keep_their_proportion(resolved, config, size, changes, local_size, resize):
    settings = resolved(size, config, **changes)
    assert (settings.crops.global_size, settings.crops.local_size, settings.eval.resize) == (size, local_size, resize)


def test_a_schedule_follows_unless_it_is_set():
    preset = config_files.read_config("resnet50-imagenet")  # It trains at 160 and 192 px, and tests at 256.
    assert [side for _, side in crop_size.with_size({}, 512, Classify(), preset)["size_schedule"]] == [320, 384]
    assert crop_size.with_size({"size_schedule": []}, 512, Classify(), preset)["size_schedule"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "tiny"}, "patches of 8 px, so it cannot take 30 px. The nearest is size=32"),
        ({"config": "tiny", "crops.global_size": 32}, "`size` and the setting `crops.global_size` each give"),
        ({"method": "classify", "model": "tiny"}, "The nearest is size=32"),
        ({"method": "contrastive", "model": "tiny", "crops.shrink": 0.6}, "the nearest is size=40"),
        ({"method": WithRecipe()}, "does not use the `crops` settings, of which `size` is one"),
    ],
)
def test_a_size_that_cannot_count_is_refused(resolved, arguments, message):
    with pytest.raises(UsageError, match=message):
        resolved(30, **arguments)


@pytest.mark.slow
def test_the_same_size_resumes_and_another_is_refused(photos, tmp_path):
    options = {"method": Own(), "out": tmp_path, "set": {"steps": 2, "batch_size": 4}}
    fastload.train(photos, size=12, stop_after=1, **options)
    with pytest.raises(UsageError, match=r"crops\.size: was 12, is now 16"):
        fastload.train(photos, size=16, **options)
    fastload.train(photos, size="12", **options)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["crops"]["size"] == 12
