from types import SimpleNamespace

import pytest

from fastload import FastloadError
from fastload.jobs.resolve_config import Arguments, resolve
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.training.config import config_files
from tests.conftest import DATA

LONG_RECIPE = """
dino: {head_n_prototypes: 131072, head_bottleneck_dim: 384}
ibot: {separate_head: true, head_n_prototypes: 131072}
train: {batch_size_per_gpu: 32, dataset_path: ImageNet22k, centering: sinkhorn_knopp}
student: {arch: vit_large, patch_size: 14, drop_path_rate: 0.4, ffn_layer: swiglufused, block_chunks: 4}
teacher: {momentum_teacher: 0.994}
optim: {epochs: 500, weight_decay_end: 0.2, base_lr: 2e-4, warmup_epochs: 80, layerwise_decay: 1.0}
crops: {local_crops_size: 98}
"""


def resolved(tmp_path, photos, text, gpus=96, **changes):
    config, notes = tmp_path / "official.yaml", []
    config.write_bytes((text or "").replace("\n", "\r\n").encode("utf-8-sig"))
    launch = SimpleNamespace(gpu_problem=None, world_size=gpus, use_gpus=True, say=lambda *lines: notes.extend(lines))
    return resolve(Arguments([photos], None, text and str(config), changes, tmp_path), launch).settings, "\n".join(
        notes
    )


def test_the_long_recipe_translates_to_our_preset(tmp_path, photos):
    settings, notes = resolved(tmp_path, photos, LONG_RECIPE)
    preset = Dinov2Settings(**config_files.read_config("vitl14"))
    for section in ("model", "head", "ibot_head", "separate_ibot_head", "loss", "masks", "batch_size"):
        assert getattr(settings, section) == getattr(preset, section)
    optim, teacher = settings.optim, settings.teacher
    assert (settings.steps, optim.warmup_steps, optim.freeze_last_layer_steps, teacher.temperature_warmup_steps) == (
        625_000,
        100_000,
        1250,
        37_500,
    )
    assert (optim.base_lr, optim.weight_decay, teacher.momentum) == (2e-4, (0.04, 0.2), (0.994, 1))
    assert settings.crops == preset.crops.model_copy(update={"blur_probabilities": (0, 0.9, 0.5)})
    assert "Not used: train.dataset_path" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("student: {qkv_bias: false}", "student.qkv_bias = False cannot be honoured"),
        ("student: {pach_size: 14}", "Did you mean 'student.patch_size'"),
        ("preset: tiny\noptim: {lr: 0.001}", "'optim.lr': there is no such setting"),
        ("student: {arch: vit_huge}", "student.arch cannot be"),
        ("optim: {epochs: many}", "optim.epochs must be a number"),
    ],
)
def test_keys_that_cannot_be_honoured_are_named(tmp_path, photos, text, message):
    with pytest.raises(FastloadError, match=message):
        resolved(tmp_path, photos, text)


def test_warm_ups_follow_a_changed_length(tmp_path, photos):
    optim = resolved(tmp_path, photos, LONG_RECIPE, epochs=10, steps=None)[0].optim
    assert (optim.warmup, optim.warmup_steps, optim.freeze_last_layer) == (0.16, None, 0.002)


def test_without_a_config_gpus_get_a_preset_whose_batch_fits_the_data(tmp_path, photos):
    settings, notes = resolved(tmp_path, photos, None, gpus=2)
    assert (settings.model.width, settings.batch_size, "preset vits16" in notes) == (384, 8, True)


@pytest.mark.parametrize(
    ("changes", "momentum"),
    [
        ({"steps": 20}, 0.9),
        ({"steps": 500}, 0.98),
        ({"steps": 10**5}, 0.994),
        ({"teacher": {"momentum": [0.5, 1]}}, 0.5),
    ],
)
def test_a_teacher_from_weights_can_follow_within_the_run(tmp_path, photos, changes, momentum):
    settings, _ = resolved(tmp_path, photos, None, gpus=1, init=str(DATA / "stored/run-1"), **changes)
    assert settings.teacher.momentum == pytest.approx((momentum, 1))
    assert settings.model.drop_path == 0
