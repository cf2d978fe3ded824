"""A DINOv2 backbone gives its own library's features in whatever wrapping it was saved."""

import argparse

import pytest
import torch

from fastload import FastloadError
from fastload.weights.reader import read_weights
from tests.conftest import require
from tests.runs.backbones import random_weights, tokens

IMAGES = torch.randn(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model.eval()


def assert_features(path, expected, heads=None):
    torch.testing.assert_close(tokens(read_weights(path, heads=heads), IMAGES), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"use_mask_token": False}, {"use_swiglu_ffn": True}])
def test_a_classifier_of_transformers(tmp_path, options):
    transformers = require("transformers")
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 7, "image_size": 28}
    model = randomised(transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**shape, **options)))
    expected = model.dinov2(IMAGES).last_hidden_state
    model.save_pretrained(tmp_path / "folder")
    torch.save(model.state_dict(), tmp_path / "state.pth")
    assert_features(tmp_path / "folder", expected)
    assert_features(tmp_path / "folder/model.safetensors", expected)
    assert_features(tmp_path / "state.pth", expected, heads=3)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_giant_patch14_reg4_dinov2"])
def test_a_classifier_of_timm(tmp_path, name):
    timm, hub = require("timm"), require("timm.models._hub")
    shape = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 7, "img_size": 28}
    model = randomised(timm.create_model(name, num_classes=5, **shape))
    hub.save_for_hf(model, tmp_path / "folder", model_args=shape, safe_serialization=True)
    torch.save({"state_dict": model.state_dict(), "args": argparse.Namespace(lr=1)}, tmp_path / "last.pth.tar")
    assert_features(tmp_path / "folder", model.forward_features(IMAGES))
    assert_features(tmp_path / "last.pth.tar", model.forward_features(IMAGES), heads=3)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "net.encoder.", "teacher.backbone."])
def test_a_prefix_and_a_student_beside_the_teacher(tmp_path, prefix):
    weights = random_weights()
    state = {prefix + name: tensor for name, tensor in weights.tensors.items()}
    if "teacher" in prefix:
        state = {f"student.backbone.{name}": tensor + 1 for name, tensor in weights.tensors.items()} | state
    torch.save({"model": state, "iteration": 9}, tmp_path / "a.pth")
    assert_features(tmp_path / "a.pth", tokens(weights, IMAGES), heads=3)


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("resnet10t", "convolutional"),
        ("test_vit", "without DINOv2's layer scales"),
        ("vit_small_patch16_dinov3", "DINOv3"),
    ],
)
def test_other_models_are_named(tmp_path, name, what):
    options = {"depth": 1} if "vit" in name else {}
    model = require("timm").create_model(name, **options | ({"init_values": None} if name == "test_vit" else {}))
    torch.save(model.state_dict(), tmp_path / "a.pth")
    with pytest.raises(FastloadError, match=f"{what}.*fastload reads DINOv2"):
        read_weights(tmp_path / "a.pth")


def test_two_backbones_of_equal_standing_are_not_guessed_between(tmp_path):
    torch.save({"left": random_weights().tensors, "right": random_weights().tensors}, tmp_path / "a.pth")
    with pytest.raises(FastloadError, match=r"several backbones, under 'left\.', 'right\.'"):
        read_weights(tmp_path / "a.pth")
