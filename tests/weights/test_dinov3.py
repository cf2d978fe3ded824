"""DINOv3's layouts in and out, against transformers and timm with random weights."""

import numpy as np
import pytest
import torch
from PIL import Image

import fastload
from fastload import FastloadError
from fastload.weights.export import export
from fastload.weights.reader import read_weights
from tests.conftest import DATA, require
from tests.runs.backbones import random_weights, tokens
from tests.weights.saving import dinov3_of_transformers, edit, randomised, saved_by_timm

CPU = torch.device("cpu")
GATED = {"use_gated_mlp": True, "hidden_act": "silu"}
IN_TIMM = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 7, "img_size": 28}


def images(*sides):
    return torch.randn(2, 3, *sides, generator=torch.Generator().manual_seed(0))


def assert_same_tokens(weights, theirs):
    for sides in [(28, 28), (21, 49)]:
        torch.testing.assert_close(tokens(weights, images(*sides)), theirs(images(*sides)), atol=1e-4, rtol=0)


def rotary_weights(**shape):
    return random_weights(positions="rotary", position_grid=None, **shape)


@pytest.mark.parametrize(
    ("options", "bias"),
    [
        ({}, "qv"),
        (GATED | {"intermediate_size": 100}, "qv"),
        (GATED | {"query_bias": False, "value_bias": False}, "none"),
        ({"key_bias": True, "num_register_tokens": 0, "rope_theta": 7.0, "layer_norm_eps": 1e-2}, "qkv"),
        ({"query_bias": False, "proj_bias": False, "mlp_bias": False}, "qv"),
    ],
)
def test_reading_transformers(tmp_path, options, bias):
    model = dinov3_of_transformers(tmp_path, **options)
    weights = read_weights(tmp_path)
    assert (weights.architecture.qkv_bias, weights.size) == (bias, 28)
    assert_same_tokens(weights, lambda batch: model(batch).last_hidden_state)


def test_masks_and_each_blocks_scales_are_as_in_transformers(tmp_path):
    theirs = dinov3_of_transformers(tmp_path)
    ours, crops = read_weights(tmp_path).build(CPU), [images(28, 21), images(14, 14)]
    masks, scales = torch.arange(24).view(2, 12) % 5 == 0, torch.tensor([[0.6, 1.7], [1.2, 0.8]])
    frequencies, expected = theirs.rotary_emb.inv_freq, []
    for batch, masked, of_blocks in zip(crops, (masks, None), scales, strict=True):
        x = theirs.embeddings(batch, masked)
        for layer, scale in zip(theirs.model.layer, of_blocks, strict=True):
            theirs.rotary_emb.inv_freq = frequencies * scale
            x = layer(x, position_embeddings=theirs.rotary_emb(batch))
        expected.append(theirs.norm(x)[:, 0])
    torch.testing.assert_close(ours(crops, masks=masks, position_scales=scales), torch.cat(expected), atol=1e-4, rtol=0)


def test_the_attention_that_show_draws_is_transformers(tmp_path):
    theirs = dinov3_of_transformers(tmp_path, attn_implementation="eager")
    weights, batch = read_weights(tmp_path), images(21, 35)
    expected = theirs(batch, output_attentions=True).attentions[-1][:, :, 0, 5:].mean(1)
    torch.testing.assert_close(weights.architecture.attention(weights.build(CPU), batch), expected)


def test_the_released_processor_is_followed(tmp_path, noise):
    transformers, folder = require("transformers"), noise[0]
    model = dinov3_of_transformers(tmp_path / "model")
    satellite = {"image_mean": [0.43, 0.411, 0.296], "image_std": [0.213, 0.156, 0.143]}
    processor = transformers.DINOv3ViTImageProcessor(size={"height": 28, "width": 28}, **satellite)
    processor.save_pretrained(tmp_path / "model")
    pictures = [Image.open(path) for path in sorted(folder.iterdir())]
    expected = model(**processor(pictures, return_tensors="pt")).pooler_output.detach().numpy()
    found = np.load(fastload.embed(tmp_path / "model", folder, out=tmp_path / "vectors.npz"))["embeddings"]
    np.testing.assert_allclose(found, expected, atol=0.04)  # Our resized pixels are whole levels, and theirs are not.


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"hidden_act": None}, "hidden_act = null"),
        ({"key_bias": True}, "key_bias = true. The weights beside it have false"),
        ({"num_register_tokens": 0}, "num_register_tokens = 0. The weights beside it have 4"),
        ({"rope_theta": 0}, "rope_theta = 0"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling = .* does not know that key"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_is_refused(tmp_path, changes, problem):
    dinov3_of_transformers(tmp_path, **GATED)
    edit(tmp_path / "config.json", changes)
    with pytest.raises(FastloadError, match=problem):
        read_weights(tmp_path)


def test_bare_tensors_do_not_say_enough(tmp_path):
    torch.save(dinov3_of_transformers(tmp_path / "folder").state_dict(), tmp_path / "a.pth")
    with pytest.raises(FastloadError, match=r"rotary positions.* a folder with its config\.json"):
        read_weights(tmp_path / "a.pth", heads=3)


@pytest.mark.parametrize(
    "name", ["vit_small_patch16_dinov3", "vit_huge_plus_patch16_dinov3_qkvb", "vit_7b_patch16_dinov3.sat493m"]
)
def test_reading_timm(tmp_path, name, capsys):
    model = saved_by_timm(tmp_path, name, **IN_TIMM)
    weights = read_weights(tmp_path)
    assert_same_tokens(weights, model.forward_features)
    assert (weights.mean, weights.size, weights.short_side) == (model.pretrained_cfg["mean"], 256, 256)
    assert "not timm's mean of the patches" in capsys.readouterr().err


def test_each_name_of_timm_has_its_heads(tmp_path):
    timm = require("timm")
    for name in timm.list_models("vit_*dinov3*"):
        with torch.device("meta"):
            heads = timm.create_model(name, depth=1).blocks[0].attn.num_heads
        model = saved_by_timm(tmp_path / name, name, depth=1, embed_dim=4 * heads, patch_size=7, img_size=28)
        assert_same_tokens(read_weights(tmp_path / name), model.forward_features)


@pytest.mark.parametrize("how", ["under a classifier", "in a run"])
def test_a_model_of_timm_that_relies_on_the_mean_patch_keeps_it(tmp_path, how):
    model = saved_by_timm(tmp_path, "vit_small_patch16_dinov3", **IN_TIMM, num_classes=3 * (how != "in a run"))
    if how == "in a run":
        edit(tmp_path / "config.json", {"training": {"step": 2, "total_steps": 2}})
    weights, batch = read_weights(tmp_path), images(28, 28)
    found = weights.architecture.vectors(weights.build(CPU), batch)
    torch.testing.assert_close(found, model.forward_features(batch)[:, 5:].mean(1))


@pytest.mark.parametrize(
    "shape",
    [
        {"registers": 4, "mlp_ratio": 2.3},
        {"registers": 4, "ffn": "swiglu", "rotary_qkv_bias": "none"},
        {"ffn": "swiglu", "mlp_ratio": 2.3, "rotary_qkv_bias": "qkv", "rotary_base": 7},
    ],
)
def test_exports_give_our_tokens_in_both_libraries_and_are_read_back(tmp_path, shape):
    transformers, timm, weights = require("transformers"), require("timm"), rotary_weights(**shape)
    weights = weights if "registers" in shape else weights.at_size((14, 28))
    export(weights, "huggingface", tmp_path / "hf")
    theirs, loading = transformers.AutoModel.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(loading.values())
    assert_same_tokens(weights, lambda batch: theirs(batch).last_hidden_state)
    for path in (tmp_path / "timm", tmp_path / "timm.pth"):
        model = eval(export(weights, "timm", path)[0].removeprefix("Load it with ")[:-1], {"timm": timm}).eval()
        assert_same_tokens(weights, model.forward_features)
        torch.testing.assert_close(model(images(28, 28)), tokens(weights, images(28, 28))[:, 0], atol=1e-4, rtol=0)
    for path in tmp_path.iterdir():
        read = read_weights(path)
        assert_same_tokens(read, lambda batch: tokens(weights, batch))
        assert (read.size, read.architecture.qkv_bias) == (weights.size, weights.architecture.qkv_bias)


def test_a_stored_file_of_version_4_gives_what_timm_computed_from_it():
    found = fastload.load_model(DATA / "stored/export-4.safetensors")(torch.linspace(-1, 1, 96).view(1, 3, 4, 8))
    expected = [[-0.0956, 0.1377, 0.0424, -0.0103, -0.6214, 0.2304, 0.2349, 0.3665]]
    np.testing.assert_allclose(found.detach(), expected, atol=1e-3)


def test_formats_that_cannot_hold_the_model_are_refused(tmp_path):
    with pytest.raises(FastloadError, match=r"rotary ViT.* no names in dinov2"):
        export(rotary_weights(), "dinov2", tmp_path / "a.pth")
    with pytest.raises(FastloadError, match="LayerNorm epsilon of 1e-05, and this model's is 1e-06"):
        export(rotary_weights(rotary_norm_eps=1e-6), "timm", tmp_path / "timm")
    assert not any(tmp_path.iterdir())


def released_state(weights):
    """A gated ViT's tensors as Meta saves them. The keys have a bias there, which a mask removes."""
    state = {"rope_embed.periods": (100 ** (torch.arange(4) / 4)).bfloat16(), "local_cls_norm.weight": torch.ones(48)}
    for name, tensor in weights.tensors.items():
        if ".w12." in name:
            state[name.replace("w12", "w1")], state[name.replace("w12", "w2")] = tensor.chunk(2)
        elif name.endswith("qkv.bias"):
            state[name] = torch.cat([tensor[:48], torch.ones(48), tensor[48:]])
            state[f"{name}_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(48)
        else:
            state[name.replace("register_tokens", "storage_tokens")] = tensor
    return state


def test_metas_files_are_read_as_timm_reads_them_but_only_under_their_own_names(tmp_path):
    timm, state = require("timm"), released_state(rotary_weights(registers=4, ffn="swiglu", mlp_ratio=6))
    torch.save(state, path := tmp_path / "dinov3_vits16plus_pretrain_sat493m-0123abcd.pth")
    theirs = timm.create_model(
        "vit_small_plus_patch16_dinov3_qkvb", pretrained=True, pretrained_cfg_overlay={"file": str(path)}, **IN_TIMM
    )
    weights, satellite = read_weights(path), timm.get_pretrained_cfg("vit_large_patch16_dinov3.sat493m")
    assert_same_tokens(weights, theirs.eval().forward_features)
    assert (weights.mean, weights.std, weights.architecture.qkv_bias) == (satellite.mean, satellite.std, "qv")
    with pytest.raises(FastloadError, match="its name is not a released one"):
        read_weights(path.rename(tmp_path / "mine.pth"))
    torch.save(state | {"rope_embed.periods": 50 ** (torch.arange(4) / 4)}, path)
    with pytest.raises(FastloadError, match="periods are not the released ones"):
        read_weights(path)


def test_a_convnext_of_transformers_becomes_timms(tmp_path):
    transformers, timm, batch = require("transformers"), require("timm"), images(64, 96)
    config = transformers.DINOv3ConvNextConfig(hidden_sizes=[8, 16, 24, 32], depths=[1, 2, 1, 1], layer_norm_eps=1e-2)
    model = randomised(transformers.DINOv3ConvNextModel(config))
    model.save_pretrained(tmp_path / "model")
    weights, expected = read_weights(tmp_path / "model"), model(batch, output_hidden_states=True)
    vectors, grid = weights.architecture.features(weights.build(CPU), batch)
    torch.testing.assert_close(vectors, expected.pooler_output, atol=1e-4, rtol=0)
    torch.testing.assert_close(grid, expected.hidden_states[-1].permute(0, 2, 3, 1), atol=1e-4, rtol=0)
    export(weights, "timm", tmp_path / "timm")
    exported = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    torch.testing.assert_close(exported(batch), expected.pooler_output, atol=1e-4, rtol=0)
    edit(tmp_path / "model/config.json", {"depths": [1, 1, 1, 1]})
    with pytest.raises(FastloadError, match="does not match the model in 9 tensors"):
        read_weights(tmp_path / "model")
