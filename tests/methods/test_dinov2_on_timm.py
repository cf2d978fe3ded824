"""DINOv2's method on timm's models, against our own ViT and the method written out on timm's forward pass."""

import copy
import gzip
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fastload
from fastload.errors import FastloadError
from fastload.loader.augment.views import sides_of
from fastload.training.config.settings import Execution
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.method import MicroStep
from tests import commands
from tests.commands import final_state, metric_lines, settings
from tests.conftest import DATA, require
from tests.methods.test_distill import saved_by_timm
from tests.rasters import scene
from tests.training.learners import EAGER, dinov2, from_set, started_learner

timm = require("timm")

STORED = DATA / "stored"
IMAGES = 3
SMALL = ["batch_size=3", "loss.centering=centering", "crops.local_crops=2", "head.hidden=16", "head.prototypes=24"]
SMALL_VIT = ["timm.depth=2", "timm.embed_dim=16", "timm.num_heads=2", "timm.patch_size=8"]
SHORT = {"steps": 4, "batch_size": 8, "optim.name": "adamw", "eval.every": 4, "data.num_workers": 1}


def learner(*assignments, execution=EAGER, shaken=True):
    """Its student and teacher differ, and no weight is zero, so that every branch counts."""
    train_step = started_learner(from_set(*SMALL, *assignments), execution)
    generator = torch.Generator().manual_seed(0)
    for side in (train_step.trained, train_step.averaged) if shaken else ():
        side.moving.master.add_(0.05 * torch.randn(side.moving.master.shape, generator=generator))
        side.moving.refresh()
    return train_step


def batch_for(train_step, longest=IMAGES):
    generator, place = torch.Generator().manual_seed(1), MicroStep(0, range(IMAGES), longest, 1.0)
    groups, dtype = train_step.method.recipe().view_groups(), train_step.execution.dtype
    images = [torch.randn(count, IMAGES, 3, *sides_of(size), generator=generator).to(dtype) for count, size in groups]
    return MicroBatch(train_step.method.prepare(SimpleNamespace(images=images), place), place)


def loss_and_gradients(train_step, batch):
    sums = train_step.accumulate_gradients(iter([batch]), 1)
    return sums.statistics[:4], train_step.trained.moving.layout.views(sums.gradient)


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    scale = max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 2e-3 * gradient.norm() + 1e-6 * scale, name


class Literal(torch.nn.Module):
    """A copy of a network, around a backbone that timm has built and runs."""

    def __init__(self, network, architecture, **arguments):
        super().__init__()
        self.backbone = timm.create_model(architecture.name, **architecture.arguments | arguments)
        self.backbone.load_state_dict(network.backbone.state_dict())
        self.dino_head, self.mask_token = copy.deepcopy((network.dino_head, network.mask_token))

    def forward(self, images, masks=None):
        """The vectors, and a ViT's patches."""
        model, hook = self.backbone, None
        if masks is not None:

            def mask(_, __, grid):
                return torch.where(masks.view(*grid.shape[:3], 1), self.mask_token, grid)

            hook = model.patch_embed.register_forward_hook(mask)
        features = model.forward_features(images)
        hook and hook.remove()
        patches = None if self.mask_token is None else model.fc_norm(features[:, model.num_prefix_tokens :])
        return model.forward_head(features), patches

    def logits(self, x):
        last = self.dino_head.last_layer
        return F.normalize(self.dino_head.mlp(x), dim=-1) @ (last.weight_g * F.normalize(last.weight_v)).T


def literal_terms(student, teacher, crops):
    """DINO on global and on local crops, iBOT and KoLeo, at the first step, where the centres are zero."""

    def cross_entropy(of_teacher, of_student):
        targets = F.softmax(teacher.logits(of_teacher).detach() / 0.04, -1)
        return -(targets * F.log_softmax(student.logits(of_student) / 0.1, -1)).sum(-1)

    masks = None if student.mask_token is None else crops.masks.cells
    with torch.no_grad():
        targets, target_patches = teacher(crops.global_crops.flatten(0, 1))
    vectors, patches = student(crops.global_crops.flatten(0, 1), masks)
    local_vectors, _ = student(crops.local_crops.flatten(0, 1))
    (first, second), views = targets.split(IMAGES), vectors.split(IMAGES)
    of_global = [cross_entropy(first, views[1]).mean(), cross_entropy(second, views[0]).mean()]
    of_local = [cross_entropy(each, view).mean() for each in (first, second) for view in local_vectors.split(IMAGES)]
    pairs, ibot = len(of_global + of_local), torch.zeros(())
    if masks is not None:
        ibot = ((cross_entropy(target_patches, patches) * masks).sum(1) / masks.sum(1).clamp(min=1)).mean()
    distances = [torch.cdist(F.normalize(view), F.normalize(view)) + 9 * torch.eye(IMAGES) for view in views]
    koleo = sum(-each.min(1).values.log().mean() for each in distances)
    return torch.stack([sum(of_global) / pairs, sum(of_local) / pairs, ibot, 0.1 * koleo])


def assert_literal(train_step, **arguments):
    """Returns the literal student and teacher, after their forward passes."""
    method, batch = train_step.method, batch_for(train_step)
    architecture = method.settings.encoder.architecture
    student, teacher = (Literal(side, architecture, **arguments) for side in (method.model, method.averaged))
    expected = literal_terms(student, teacher, batch.batch)
    expected.sum().backward()
    terms, gradients = loss_and_gradients(train_step, batch)
    torch.testing.assert_close(terms, expected.detach(), rtol=1e-3, atol=1e-5)
    assert_same_gradients(gradients, {name: parameter.grad for name, parameter in student.named_parameters()})
    return student, teacher


@pytest.mark.parametrize(
    "options",
    [
        "",
        "timm.class_token=false timm.global_pool=avg",
        "timm.class_token=false timm.global_pool=map timm.act_layer=gelu_tanh crops.global_size=[32,24]",
        "timm.pre_norm=true timm.act_layer=quick_gelu timm.qkv_bias=false",
        "timm.no_embed_class=true timm.reg_tokens=2 timm.init_values=0.5 timm.fc_norm=true",
        "timm.reg_tokens=1 timm.global_pool=avg timm.fc_norm=false timm.qk_norm=true timm.norm_layer=rmsnorm",
        "timm.pos_embed=none timm.scale_attn_norm=true compute.activation_checkpointing=true",
    ],
)
def test_a_vit_has_the_losses_and_gradients_of_timms_own_forward_pass(options):
    assert_literal(learner("model=vit_tiny_patch16_224", *SMALL_VIT, *options.split()), dynamic_img_size=True)


# The activation is smooth, since a rounding error that flips one ReLU would move all gradients below it.
CONVNET = ["timm.act_layer=silu", "crops.global_size=64", "crops.local_size=48"]


@pytest.mark.parametrize("model", ["test_resnet", "test_convnext2"])
def test_a_convnet_has_the_losses_and_gradients_of_plain_dino(model):
    train_step = learner(f"model={model}", *CONVNET, "compute.activation_checkpointing=true")
    assert_literal(train_step)
    assert all(getattr(layer, "track_running_stats", True) for layer in train_step.method.model.modules())


def test_student_and_teacher_each_gather_their_own_statistics_from_the_global_crops():
    student, teacher = assert_literal(train_step := learner("model=test_resnet", *CONVNET))
    # The literal teacher has seen only global crops. The literal student has then also seen local ones.
    train_step.update(*train_step.accumulate_gradients(iter([batch := batch_for(train_step)]), 1), 0)
    student.backbone.bn1.reset_running_stats()
    teacher(images := batch.batch.global_crops.flatten(0, 1))
    student(images), student(images)
    ours, theirs = train_step.method.averaged.backbone.state_dict(), teacher.backbone.state_dict()
    for name in (name for name in ours if "running" in name):
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(train_step.method.model.backbone.bn1.running_var, student.backbone.bn1.running_var)


def test_timms_dinov2_learns_exactly_as_our_vit_does():
    common = ["optim.layerwise_decay=0.7", "optim.patch_embed_lr_multiplier=0.3", "optim.warmup=0"]
    shape = ["model.width=16", "model.drop_path=0.3", "model.position_offset=0", "model.position_antialias=true"]
    ours = learner(*common, *shape)
    theirs = learner(*common, "model=vit_small_patch14_dinov2", *SMALL_VIT, "timm.drop_path_rate=0.3", shaken=False)

    def in_timm(tensors):
        return {name.replace("backbone.mask_token", "mask_token"): tensor for name, tensor in tensors.items()}

    for source, target in ((ours.method.model, theirs.method.model), (ours.method.averaged, theirs.method.averaged)):
        target.load_state_dict(in_timm(source.state_dict()))
    (expected_terms, expected), (terms, found) = (loss_and_gradients(each, batch_for(each)) for each in (ours, theirs))
    torch.testing.assert_close(terms, expected_terms)
    assert_same_gradients(found, in_timm(expected))
    groups = {name: ours.method.group(name, tensor.shape) for name, tensor in expected.items()}
    assert {name: theirs.method.group(name, tensor.shape) for name, tensor in found.items()} == in_timm(groups)
    costs = [each.method.cost(each.method.recipe(), Execution("bf16", compiled=True)) for each in (ours, theirs)]
    assert costs[0] == costs[1]


def test_a_convnets_rates_fall_block_by_block():
    method = dinov2(
        from_set("model=test_convnext2", *CONVNET, "optim.layerwise_decay=0.5", "optim.patch_embed_lr_multiplier=0.1")
    )
    names = ("stem.0.weight", "stem.1.weight", "stages.0.blocks.0.gamma", "stages.3.downsample.1.weight")
    names += ("stages.3.blocks.0.conv_dw.weight", "head.norm.weight")
    rates = [method.group(f"backbone.{name}", (1,)).lr_multiplier for name in names]
    assert rates == pytest.approx([0.1 / 256, 1 / 256, 1 / 128, 1 / 4, 1 / 2, 1])


def test_batch_norm_sees_no_padding_and_keeps_its_statistics_in_fp32():
    train_step = learner("model=test_resnet", "timm.channels=[8,8,8,8]", execution=Execution("bf16"))
    train_step.method.execution = Execution("bf16", compiled=True)
    batch = batch_for(train_step, longest=IMAGES + 1)
    assert batch.batch.global_crops.shape[1] == IMAGES
    assert loss_and_gradients(train_step, batch)[0].isfinite().all()
    mean = train_step.method.averaged.backbone.bn1.running_mean
    assert mean.dtype == torch.float32 and mean.any()


def test_a_convnets_arithmetic_is_what_torch_counts():
    with FlopCounterMode(display=False) as counter:
        timm.create_model("test_convnext2", num_classes=0)(torch.zeros(1, 3, 64, 32))
    encoder = from_set("model=test_convnext2", *CONVNET).encoder
    assert encoder.flops((64, 32), is_student=True) == counter.get_total_flops()


@pytest.mark.slow
def test_a_resnet_goes_on_from_its_weights_resumes_exactly_and_is_exported(labelled, tmp_path, capfd):
    start = saved_by_timm("test_resnet", init := tmp_path / "resnet", mean=(0.1, 0.2, 0.3), input_size=(3, 32, 32))
    changes = SHORT | {"head.prototypes": 16, "head.hidden": 16, "crops.local_crops": 2, "compute.micro_batch": 3}
    whole = fastload.train(labelled, init=init, set=changes, out=tmp_path / "whole")
    assert "no patch loss" in capfd.readouterr().err
    lines = metric_lines(whole)
    assert "ibot" not in lines[-1] and "knn_top1" in lines[-1]

    run = fastload.train(labelled, config=str(whole / "config.yaml"), stop_after=2, out=tmp_path / "run")
    init.rename(tmp_path / "moved")
    fastload.train(labelled, out=run)
    torch.testing.assert_close(final_state(run), final_state(whole), rtol=0, atol=0)
    torch.testing.assert_close(
        final_state(run)["teacher.backbone.conv1.0.weight"], start.conv1[0].weight, atol=1e-3, rtol=0
    )

    fastload.export(f"{run}@last", format="timm", out=tmp_path / "exported")
    exported = timm.create_model(f"local-dir:{tmp_path / 'exported'}", pretrained=True)
    assert exported.pretrained_cfg["mean"] == [0.1, 0.2, 0.3]
    assert torch.equal(exported.bn1.running_var, final_state(run)["teacher.backbone.bn1.running_var"])


@pytest.mark.slow
def test_sharded_ranks_learn_what_replicas_do(photos, tmp_path):
    changes = settings(steps=2, compute__micro_batch=2, compute__wire="fp32", timm__act_layer="silu")
    train = ["train", photos, "--config", "tiny", "--model", "test_resnet", "--size", 64, "--batch-size", 8, *changes]
    for run in (runs := [tmp_path / "hybrid", tmp_path / "none"]):
        commands.fastload(*train, "--optimizer", "sgd", "--procs-per-node", 2, "--sharding", run.name, "--out", run)
    torch.testing.assert_close(*map(final_state, runs), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_vit_on_native_bands_keeps_its_mask_token_out_of_the_export_and_for_the_next_run(tmp_path):
    data = fastload.convert([scene(seed, bands=5) for seed in range(16)], out=tmp_path / "data", quiet=True)["train"]
    shape = {"timm": {"depth": 2, "embed_dim": 18, "patch_size": 7, "global_pool": "avg"}}
    run = fastload.train(data, model="vit_tiny_patch16_224", config="tiny", set=SHORT | shape, out=tmp_path / "run")
    token = final_state(run)["teacher.mask_token"]
    assert token.any() and metric_lines(run)[-1]["ibot"] > 0
    fastload.export(run, format="timm", out=tmp_path / "exported")
    exported = timm.create_model(f"local-dir:{tmp_path / 'exported'}", pretrained=True).eval()
    images = torch.randn(2, 5, 35, 35)  # The preset's 32 px went to the nearest patch.
    torch.testing.assert_close(exported(images), fastload.load_model(run)(images))

    frozen = SHORT | {"steps": 1, "optim.backbone_lr_multiplier": 0}
    assert torch.equal(
        final_state(fastload.train(data, init=run, set=frozen, out=tmp_path / "next"))["student.mask_token"], token
    )
    with pytest.raises(FastloadError, match=r"timm\.qk_norm: was unset, is now True"):
        fastload.train(data, set={"timm.qk_norm": True}, out=run)


def test_a_stored_run_computes_the_same_and_resumes(tmp_path):
    (beton := tmp_path / "train.beton").write_bytes(gzip.decompress((STORED / "catalog-1.beton.gz").read_bytes()))
    shutil.unpack_archive(STORED / "timm-vit-1.tar.xz", tmp_path)
    stored = {name: torch.from_numpy(values) for name, values in np.load(tmp_path / "vectors.npz").items()}
    vectors = fastload.load_model(tmp_path / "run")(stored["images"])
    torch.testing.assert_close(vectors, stored["vectors"], rtol=1e-4, atol=1e-5)
    assert metric_lines(fastload.train(beton, out=tmp_path / "run"))[-1]["step"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "test_efficientnet"}, "of the class EfficientNet.*contrastive"),
        ({"model": "deit_tiny_distilled_patch16_224", "set": {"timm.depth": 1}}, "VisionTransformerDistilled"),
        ({"model": "vit_base_patch16_rpn_224", "set": {"timm.depth": 1}}, "has a ResPostBlock"),
        ({"model": "vit_small_patch16_dinov3", "set": {"timm.depth": 1}}, "vits16-rotary"),
        ({"model": "test_convnext"}, "at least 32 px, and the smallest would have 16"),
        ({"model": "test_convnext", "size": 64, "set": {"size_schedule": [[0, 48], [0.5, 64]]}}, "would have 24"),
        ({"model": "resnet81"}, "timm has no model resnet81. Did you mean"),
        ({"model": "resnet18.a1_in1k"}, "names weights"),
        ({"model": "vits16"}, 'Pass config="vits16"'),
        ({"model": "test_vit", "size": 40}, "patches of 16 px"),
        (
            {"model": "test_resnet", "set": {"loss.ibot_weight": 1}},
            "patch loss. Leave out loss.ibot_weight",
        ),
        ({"model": "test_resnet", "set": {"masks.ratio": [0.2, 0.3], "ibot_head.hidden": 8}}, "ratio and ibot_head"),
        ({"model": "test_resnet", "set": {"timm.checkpoint_path": "x"}}, "timm.checkpoint_path"),
        ({"model": "test_resnet", "set": {"timm.drop_rate": 0.1}}, "no dropout"),
        ({"model": "test_resnet", "set": {"timm.widht": 3}}, "widht"),
        ({"model": "test_resnet", "adapt": "lora"}, "is for DINOv2's own ViT"),
        ({"set": {"timm.depth": 1}}, "need a model of timm"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(photos, tmp_path, options, message):
    with pytest.raises(FastloadError, match=message):
        fastload.train(photos, config="tiny", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
