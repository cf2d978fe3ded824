import gzip
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import torch
import torch.nn.functional as F

import fastload
from fastload import FastloadError
from fastload.methods.contrastive.loss import info_nce
from fastload.methods.contrastive.settings import ContrastiveSettings
from fastload.models.convnet import ConvNetSettings, CosineStem
from fastload.training.config import config_files
from tests import commands
from tests.commands import final_state, metric_lines
from tests.conftest import require

STORED = Path(__file__).parents[1] / "data/stored"
SHORT = {"steps": 4, "batch_size": 11, "log_every": 1, "eval.every": 4, "convnet.widths": [8, 16], "convnet.outputs": 8}
IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def plain_loss(vectors, temperature):
    """torch's cross-entropy of each crop with each other crop of its image, as a sum over images."""
    images, crops, _ = vectors.shape
    flat, total = F.normalize(vectors.flatten(0, 1)), 0
    for row in range(images * crops):
        others = [column for column in range(images * crops) if column != row]
        logits = flat[others] @ flat[row] / temperature
        for place, column in enumerate(others):
            if column // crops == row // crops:
                total = total + F.cross_entropy(logits, torch.tensor(place))
    return total / (crops * (crops - 1))


@pytest.mark.parametrize(("crops", "temperature"), [(2, 0.12), (4, 0.005)])
@pytest.mark.parametrize("slots", [range(5), range(2, 7)])
def test_the_loss_and_its_gradient_are_those_of_cross_entropy(crops, temperature, slots):
    """The other slots of the batch belong to other micro-batches, and count for nothing."""
    vectors = torch.randn(5, crops, 6, generator=torch.Generator().manual_seed(crops)).requires_grad_()
    ours, theirs = info_nce(vectors, slots, 8, temperature, lambda _: None).loss, plain_loss(vectors, temperature)
    torch.testing.assert_close(ours, theirs)
    [our_gradient], [their_gradient] = (torch.autograd.grad(loss, vectors) for loss in (ours, theirs))
    torch.testing.assert_close(our_gradient, their_gradient, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("bands", [1, 3, 13])
def test_the_stem_has_distinct_cosine_patterns_that_lose_no_band(bands):
    filters, negatives = CosineStem(bands).patterns.weight.chunk(2)
    assert torch.equal(filters, -negatives)
    is_used = np.abs(scipy.fft.dctn(filters.numpy(), axes=(1, 2, 3), norm="ortho")) > 1e-5
    assert (is_used.sum((1, 2, 3)) == 1).all() and is_used.sum(0).max() == 1
    assert is_used.any(0)[0].all() and is_used.any(0)[:, 0, 0].all()


def test_an_images_vector_needs_no_others_and_a_flat_image_has_a_gradient():
    model = ConvNetSettings().build(3)
    torch.testing.assert_close(model(IMAGES[:1]), model(IMAGES)[:1])
    flat = torch.zeros(1, 3, 5, 7, requires_grad=True)
    assert torch.autograd.grad(model(flat).sum(), flat)[0].isfinite().all()


@pytest.mark.slow
def test_it_learns_and_its_export_computes_the_same(labelled, tmp_path):
    changes = {"steps": 30, "batch_size": 16, "log_every": 1, "eval.every": 30, "crops.size": 20}
    changes |= {"crops.jitter_probability": 0, "crops.grey_probability": 0}
    run = fastload.train(labelled, config="small-images", set=changes, out=tmp_path / "run")
    _, first, *_, last = metric_lines(run)
    assert last["loss"] < 0.8 * first["loss"]
    assert fastload.evaluate(run, labelled, linear_steps=2)["knn_top1"] == pytest.approx(last["knn_top1"])

    path = fastload.export(run, format="onnx", normalised=True, out=tmp_path / "model.onnx")
    images = IMAGES[:, :, :20, :20]
    session = require("onnxruntime").InferenceSession(path)
    theirs = session.run(None, {session.get_inputs()[0].name: images.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(theirs), fastload.load_model(run)(images), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_unequal_shards_learn_what_one_rank_does(photos, tmp_path):
    alone = fastload.train(photos, config="small-images", set=SHORT, out=tmp_path / "alone")
    command = ["train", photos, "--config", alone / "config.yaml", "--sharding", "hybrid", "--procs-per-node", 2]
    commands.fastload(*command, "--out", tmp_path / "two")
    for name in ("loss", "matched", "grad_norm_model"):
        one, two = ([line[name] for line in metric_lines(run)[1:]] for run in (alone, tmp_path / "two"))
        assert two == pytest.approx(one, rel=1e-3)
    torch.testing.assert_close(final_state(tmp_path / "two"), final_state(alone), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("model", ["test_resnet", "tiny"])
def test_other_backbones_get_a_head_and_export_to_timm(photos, tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / model).mkdir()  # A folder of that name is not taken for weights.
    changes = {"steps": 1, "batch_size": 4, "head.hidden": 16}
    run = fastload.train(photos, method="contrastive", model=model, set=changes, out=tmp_path / "run")
    assert any(name.startswith("student.head.") for name in final_state(run))
    folder = fastload.export(run, format="timm", out=tmp_path / "exported")
    theirs = require("timm").create_model(f"local-dir:{folder}", pretrained=True).eval()
    torch.testing.assert_close(fastload.load_model(run)(IMAGES), theirs(IMAGES), rtol=1e-4, atol=1e-4)


def test_a_stored_run_computes_the_same_and_resumes(tmp_path):
    (beton := tmp_path / "train.beton").write_bytes(gzip.decompress((STORED / "catalog-1.beton.gz").read_bytes()))
    with tarfile.open(STORED / "contrastive-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    stored = np.load(tmp_path / "vectors.npz")
    vectors = fastload.load_model(tmp_path / "run")(torch.from_numpy(stored["images"]))
    torch.testing.assert_close(vectors, torch.from_numpy(stored["vectors"]), rtol=1e-4, atol=1e-5)
    assert metric_lines(fastload.train(beton, out=tmp_path / "run"))[-1]["step"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init": "facebook/dinov2-small"}, "small-vit"),
        ({"set": {"model.depth": 2}}, "small-vit"),
        ({"model": "timm/resnet18.a1_in1k"}, "names weights"),
        ({"model": "convnett"}, "Did you mean 'convnet'"),
        ({"model": "tiny", "set": {"crops.shrink": 0.6}}, "patches of 8 px"),
        ({"model": "tiny", "set": {"convnet.outputs": 8}}, "do not shape tiny"),
        ({"set": {"crops.mixup": 0.2}}, "must tell apart"),
        ({"set": {"head.outputs": 16}}, "head.layers"),
        ({"config": "tiny", "model": "convnet"}, "method=.contrastive"),
    ],
)
def test_what_cannot_be_used_is_refused(photos, tmp_path, arguments, message):
    with pytest.raises(FastloadError, match=message):
        fastload.train(photos, **{"config": "small-images"} | arguments, out=tmp_path / "run")


def test_few_images_take_more_epochs_unless_those_are_given():
    preset = {"epochs": 10, "min_steps": 300, "batch_size": 100}
    settings = config_files.settings_from(ContrastiveSettings, preset)
    assert [settings.total_steps(images) for images in (500, 500_000)] == [300, 50_000]
    assert config_files.settings_from(ContrastiveSettings, preset, {"epochs": 2}).total_steps(500) == 10
