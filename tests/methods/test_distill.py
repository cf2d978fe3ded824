import shutil
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import fastload
from fastload import FastloadError
from fastload.beton.pixels import RGB
from fastload.methods.distill import losses
from fastload.methods.distill.settings import DistillSettings
from fastload.methods.distill.teacher import Teacher
from fastload.weights.export import export
from tests import commands
from tests.commands import final_state, metric_lines
from tests.conftest import require
from tests.runs.backbones import random_weights

SHORT = {"steps": 4, "batch_size": 12, "crops.size": 32, "log_every": 1}
IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def saved_by_timm(name, folder, **view):
    torch.manual_seed(1)
    model = require("timm").create_model(name, num_classes=5, pretrained_cfg_overlay=view).eval()
    require("timm.models._hub").save_for_hf(model, folder, safe_serialization=True)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("student", ["test_resnet", "test_convnext", "test_vit", "tiny"])
def test_a_student_learns_and_its_export_computes_the_same_in_timm(labelled, vit, tmp_path, student):
    longer = SHORT | {"steps": 25, "optim.peak_lr": 5e-3, "loss.queue": 24}
    run = fastload.train(labelled, method="distill", teacher=vit, student=student, set=longer, out=tmp_path / "run")
    first, *steps = metric_lines(run)
    assert steps[-1]["loss"] < 0.8 * max(line["loss"] for line in steps)
    assert steps[-1]["knn_top1_teacher"] == first["knn_top1_teacher"]
    assert first["knn_top1_teacher"] > 0
    assert "teacher_size: 28" in (run / "config.yaml").read_text()  # The preset has 84, but this teacher knows only 28.
    assert "knn_top1_teacher" in (run / "report.html").read_text()
    assert fastload.evaluate(run, labelled, linear_steps=2)["knn_top1"] == pytest.approx(steps[-1]["knn_top1"])

    folder = fastload.export(run, format="timm", out=tmp_path / "exported")
    theirs = require("timm").create_model(f"local-dir:{folder}", pretrained=True).eval()
    for path in (run, folder, fastload.export(run, format="timm", out=tmp_path / "a.safetensors")):
        torch.testing.assert_close(fastload.load_model(path)(IMAGES), theirs(IMAGES), rtol=1e-4, atol=1e-4)
    assert require("timm").create_model(f"local-dir:{folder}", pretrained=True, num_classes=3)(IMAGES).shape == (3, 3)


@pytest.mark.parametrize(("batch", "cuts"), [(6, [0, 6]), (6, [0, 1, 4, 6]), (25, [0, 7, 8, 20, 25])])
def test_the_queue_and_its_loss_do_not_depend_on_the_split(batch, cuts):
    queue, teachers = losses.Queue(10, 5, batch, torch.device("cpu")), F.normalize(torch.randn(batch, 5))
    queue.take(sum(queue.offer(teachers[a:b], range(a, b)) for a, b in pairwise(cuts)), step=0)
    queued = teachers[:: 1 if batch <= 10 else 3]
    assert torch.equal(queue.vectors, F.pad(queued, (0, 0, 0, 10 - len(queued))))

    student, teacher = F.normalize(torch.randn(2, 5)).split(1)
    candidates = torch.cat([teacher, queued]).T / 0.2
    expected = F.kl_div((student @ candidates).log_softmax(1), (teacher @ candidates).softmax(1), reduction="sum")
    torch.testing.assert_close(losses.between_images(student, teacher, queue.vectors / 2, 0.2), expected)


def test_a_timm_teacher_sees_images_in_its_own_normalisation(tmp_path):
    theirs = saved_by_timm("test_resnet", tmp_path, mean=(0.1, 0.5, 0.7), std=(0.5, 0.3, 0.9))
    settings, pixels = DistillSettings(teacher=str(tmp_path), crops={"size": 32}), IMAGES.sigmoid()

    def normalised(mean, std):
        return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    vectors, features = Teacher(settings, RGB).eval()(normalised(settings.crops.mean, settings.crops.std))
    expected = theirs.forward_features(normalised((0.1, 0.5, 0.7), (0.5, 0.3, 0.9)))
    torch.testing.assert_close(features.permute(0, 3, 1, 2), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(vectors, expected.mean((2, 3)), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_muon_takes_a_students_inner_layers_but_no_depthwise_kernel_and_no_head(photos, vit, tmp_path, capfd):
    run = fastload.train(
        photos, teacher=vit, student="test_convnext", optimizer="muon", lr=0.01, set=SHORT, out=tmp_path
    )
    # Only AdamW keeps a mean square.
    squares = {name: each for name, each in final_state(run).items() if name.startswith("adam_square.")}
    taken = {name for name, square in squares.items() if not square.any()}
    assert taken == {name for name in squares if name.endswith(("fc1.weight", "fc2.weight", "downsample.1.weight"))}
    assert f"Muon for {len(taken)} of the matrices" in capfd.readouterr().err


def test_a_pretrained_student_keeps_its_size_or_the_user_is_told(photos, vit, tmp_path, capfd):
    theirs, changes = fastload.load_model(vit).recipe, {"steps": 1, "batch_size": 4, "eval.queries": 4}
    for out, size in (("own", {}), ("other", {"crops.size": 2 * theirs.size})):
        run = fastload.train(photos, teacher=vit, student=vit, set=changes | size, out=tmp_path / out)
        assert fastload.load_model(run).recipe.size == size.get("crops.size", theirs.size)
        assert (f"trained at {theirs.size} px" in capfd.readouterr().err) == bool(size)


def test_a_run_resumes_without_the_weights_that_its_student_began_from(photos, vit, tmp_path):
    student = shutil.copytree(vit, tmp_path / "student")
    fastload.train(
        photos, teacher=vit, student=student, set=SHORT | {"crops.size": 28}, stop_after=1, out=tmp_path / "run"
    )
    shutil.rmtree(student)
    assert metric_lines(fastload.train(photos, stop_after=2, out=tmp_path / "run"))[-1]["step"] == 2


def test_a_pretrained_student_starts_from_its_weights(photos, tmp_path):
    theirs = saved_by_timm("test_convnext", tmp_path / "student", mean=(0.1, 0.5, 0.7))
    saved_by_timm("test_vit", tmp_path / "teacher")
    still = SHORT | {"steps": 1, "optim.peak_lr": 0, "optim.final_lr": 0, "teacher_size": 48}
    run = fastload.train(
        photos, teacher=tmp_path / "teacher", student=tmp_path / "student", set=still, out=tmp_path / "r"
    )
    ours = fastload.load_model(run)
    assert ours.recipe.mean == (0.1, 0.5, 0.7)
    torch.testing.assert_close(ours(IMAGES), theirs.forward_head(theirs.forward_features(IMAGES), pre_logits=True))


@pytest.mark.slow
def test_batch_norm_is_sharded_saved_and_resumed_exactly(photos, vit, tmp_path):
    command = ["train", photos, "--method", "distill", "--teacher", vit, "--student", "test_resnet"]
    command += [*commands.settings(**SHORT, compute__micro_batch=3, compute__precision="bf16"), "--procs-per-node", 2]
    commands.fastload(*command, "--out", tmp_path / "unbroken", *commands.settings(checkpoint_every=2))
    for name in ("resumed", "alone"):
        shutil.copytree(tmp_path / "unbroken", tmp_path / name)
        (tmp_path / name / "checkpoints/step-00000004.safetensors").unlink()
    commands.fastload("train", photos, "--procs-per-node", 2, "--out", tmp_path / "resumed")
    fastload.train(photos, out=tmp_path / "alone")  # It takes the same four micro-batches, one after another.

    expected = final_state(tmp_path / "unbroken")
    torch.testing.assert_close(final_state(tmp_path / "resumed"), expected, rtol=0, atol=0)
    assert expected["student.backbone.bn1.running_mean"].abs().min() > 0
    counter = expected["student.backbone.bn1.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, 8)
    losses = [metric_lines(tmp_path / name)[-1]["loss"] for name in ("alone", "unbroken")]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.slow
def test_resuming_with_another_teacher_is_refused_but_a_moved_one_is_not(photos, vit, tmp_path):
    options = {"student": "tiny", "set": SHORT, "out": tmp_path / "run"}
    fastload.train(photos, teacher=vit, stop_after=2, **options)
    other = random_weights(position_offset=0.0)
    other.tensors["norm.bias"] += 0.01
    export(other, "huggingface", tmp_path / "other")
    with pytest.raises(FastloadError, match="teacher's, are not those"):
        fastload.train(photos, teacher=tmp_path / "other", **options)
    fastload.train(photos, teacher=shutil.copytree(vit, tmp_path / "moved"), **options)
    assert metric_lines(tmp_path / "run")[-1]["step"] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"student": "resnet188"}, "Did you mean 'resnet18'"),
        ({"student": "resnet18.nobody"}, "timm has no weights for resnet18.nobody"),
        ({"student": "vits14"}, "patches of 14 px.*nearest is size=28"),
        ({"student": "inception_v3"}, "cannot take crops of 32 px"),
        ({"student": "vit_tiny_patch16_224", "set": {"size_schedule": [[0.5, 64]]}}, "fixed size cannot follow"),
        ({"teacher": "runs/missing"}, "does not exist"),
        ({"set": {"teacher_size": 30}}, "multiple of the teacher's patch size"),
        ({"init": "x"}, "name its weights as `student`"),
        ({"config": "tiny"}, "tiny is for the method dinov2"),
    ],
)
def test_what_cannot_be_used_is_refused_before_training(photos, vit, tmp_path, options, message):
    options = {"teacher": vit, "student": "tiny"} | options | {"set": SHORT | options.get("set", {})}
    with pytest.raises(FastloadError, match=message):
        fastload.train(photos, method="distill", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_convolutional_model_has_no_export_for_transformers(tmp_path):
    saved_by_timm("test_resnet", tmp_path / "resnet")
    with pytest.raises(FastloadError, match='Pass format="timm"'):
        fastload.export(tmp_path / "resnet", format="huggingface", out=tmp_path / "out")
