"""A key that fastload does not honour, and does not know to be harmless, is refused by name."""

import dataclasses
import json

import pytest
import torch

import fastload
from fastload import FastloadError
from tests.conftest import require
from tests.weights.saving import IMAGES, SMALL_VIT, edit, saved_by_timm, transformers_model


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "hidden_act", "relu"),
        ("config.json", "layer_norm_eps", 1e-5),
        ("config.json", "num_hidden_layers", 1),
        ("config.json", "image_size", [14, 56]),
        ("config.json", "num_attention_heads", "three"),
        ("config.json", "pruned_heads", {"0": [1]}),
        ("config.json", "auto_map", {"AutoModel": "own.Model"}),
        ("config.json", "quantization_config", {"load_in_8bit": True}),
        ("config.json", "num_windows", 4),
        ("preprocessor_config.json", "do_flip_channel_order", True),
        ("preprocessor_config.json", "image_processor_type", "EfficientNetImageProcessor"),
        ("preprocessor_config.json", "do_rescale", "no"),
        ("preprocessor_config.json", "image_std", [0.2, 0, 0.2]),
        ("preprocessor_config.json", "image_mean", [0.5, 0.5]),
    ],
)
def test_a_key_of_transformers_is_refused(exported, file, key, value):
    edit(exported / file, {key: value})
    with pytest.raises(FastloadError, match=f"{file} has {key} = "):
        fastload.load_model(exported)


def test_a_relative_of_dinov2_is_not_taken_for_it(exported):
    edit(exported / "config.json", {"model_type": "rf_detr_dinov2"})
    with pytest.raises(FastloadError, match="of the type 'rf_detr_dinov2'"):
        fastload.load_model(exported)


def test_every_key_that_transformers_writes_is_known(tmp_path):
    transformers, model = require("transformers"), transformers_model(0)
    model.save_pretrained(tmp_path)
    model.config.to_json_file(tmp_path / "config.json", use_diff=False)
    for kind in ("Bit", "CLIP", "ViT", "DeiT", "DINOv3ViT", "DPT"):
        (theirs := getattr(transformers, f"{kind}ImageProcessor")()).save_pretrained(tmp_path)
        recipe = fastload.load_model(tmp_path).recipe
        assert (recipe.mean, recipe.std) == (pytest.approx(theirs.image_mean), pytest.approx(theirs.image_std))
        # The class alone must stand for the same defaults.
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": type(theirs).__name__}))
        assert fastload.load_model(tmp_path).recipe == recipe


def test_the_backbone_of_a_depth_model_without_qkv_biases(tmp_path):
    transformers, backbone = require("transformers"), transformers_model(0, qkv_bias=False)
    config = transformers.DepthAnythingConfig(backbone_config=backbone.config, reassemble_hidden_size=48)
    model = transformers.DepthAnythingForDepthEstimation(config)
    model.backbone.load_state_dict(backbone.state_dict())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(fastload.load_model(tmp_path)(IMAGES), backbone(IMAGES).pooler_output, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (None, "architecture", "local-dir:elsewhere"),
        (None, "pooling", "gem"),
        ("model_args", "checkpoint_path", "other.pth"),
        ("model_args", "depth", 3),
        ("pretrained_cfg", "channel_order", "bgr"),
        ("pretrained_cfg", "crop_mode", "border"),
        ("pretrained_cfg", "crop_pct", 1.15),
        ("pretrained_cfg", "interpolation", "lanczos"),
    ],
)
def test_a_key_of_timm_is_refused(tmp_path, section, key, value):
    saved_by_timm(tmp_path, "vit_small_patch14_dinov2", **SMALL_VIT)
    edit(tmp_path / "config.json", {key: value}, section)
    with pytest.raises(FastloadError, match=f"config.json has {key} = "):
        _ = fastload.load_model(tmp_path).recipe


def test_every_key_of_timm_is_known_also_in_its_old_flat_file(tmp_path):
    model = saved_by_timm(tmp_path, "test_resnet")
    view = dataclasses.asdict(require("timm").get_pretrained_cfg("test_resnet")) | {"num_classes": 0, "crop_pct": 0.5}
    every = {key: "something" if value is None else value for key, value in view.items()}
    (tmp_path / "config.json").write_text(
        json.dumps(every | {"architecture": "test_resnet", "state_dict": None, "hf_hub_filename": None})
    )
    ours = fastload.load_model(tmp_path)
    assert ours.recipe.short_side == 2 * view["input_size"][1]
    torch.testing.assert_close(ours(IMAGES), model(IMAGES))
