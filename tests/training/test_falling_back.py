"""A run says when it has not beaten its start, and one from given weights then stands for a model that is no worse."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fastload
from fastload.evaluation.knn import KnnAnswers
from fastload.runs import checkpoints
from fastload.training.monitoring import knn_evaluator
from fastload.weights import reader
from tests.commands import metric_lines
from tests.conftest import DATA
from tests.pictures import write_tree

START = DATA / "stored/run-2/vit.safetensors"
SMALL = {"steps": 4, "batch_size": 4, "eval.every": 1, "eval.bank": 10, "eval.queries": 10, "optim.freeze_backbone": 0}
SMALL |= {"crops.local_crops": 0, "head": {"hidden": 8, "bottleneck": 8, "prototypes": 8}}


@pytest.fixture
def train(photos, tmp_path, monkeypatch):
    """Runs with that many right answers out of ten in each evaluation."""

    def run(right_answers, out="run", changes=(), **options):
        answers = (np.arange(10) < count for count in right_answers)
        monkeypatch.setattr(knn_evaluator, "knn_answers", lambda *_: {20: KnnAnswers(*[next(answers)] * 2)})
        options = {"init": START, "eval_data": photos} | options
        return fastload.train(photos, set=SMALL | dict(changes), out=tmp_path / out, **options)

    return run


def first_layer(model):
    return fastload.load_model(model).backbone.patch_embed.proj.weight


@pytest.mark.parametrize(("right_answers", "step"), [([5, 5, 4, 4, 3], 0), ([5, 7, 6, 4, 5], 1), ([5, 9, 4, 4, 6], 4)])
def test_a_run_stands_for_its_last_step_only_if_that_beat_the_start(train, tmp_path, capfd, right_answers, step):
    run = train(right_answers)
    closing = capfd.readouterr().err
    assert ("has not improved the model. Try" in closing) == (f"name {run}@last" in closing) == (step != 4)
    assert ("has not improved" in (run / "report.html").read_text()) == (step != 4)
    assert (0 in checkpoints.saved_steps(run)) == (step == 0)
    saved = load_file(checkpoints.path_of(run, step))["teacher.backbone.patch_embed.proj.weight"]
    assert torch.equal(first_layer(run), saved)
    assert torch.equal(saved, first_layer(START)) == (step == 0)
    assert torch.equal(saved, first_layer(f"{run}@last")) == (step == 4)
    capfd.readouterr()
    fastload.export(run, format="dinov2", out=tmp_path / "exported.safetensors")
    said = capfd.readouterr().err
    assert ("@last" in said, "unfinished" in said) == (step != 4, False)


@pytest.mark.slow
def test_the_start_reaches_a_new_machine_through_the_mirror(train, tmp_path):
    train([5, 4, 4, 4], mirror=tmp_path / "mirror", stop_after=3)
    run = train([3], out="other", mirror=tmp_path / "mirror")
    assert torch.equal(first_layer(run), first_layer(START))


def test_a_verdict_survives_appended_data(tmp_path):
    def convert(count, **options):
        for split in ("train", "val"):
            write_tree(
                tmp_path / "images" / split, [f"{'ab'[number % 2]}/{split}{number}.jpg" for number in range(count)]
            )
        return fastload.convert(tmp_path / "images", out=tmp_path / "data", quiet=True, **options)

    options = {"init": START, "set": SMALL | {"steps": 2}, "out": tmp_path / "run"}
    convert(4)
    fastload.train(tmp_path / "data", stop_after=1, **options)
    assert convert(6, append=True).keys() == {"train", "val"}
    last = metric_lines(fastload.train(tmp_path / "data", add_new_data=True, **options))[-1]
    assert "at the start. On the same 4 images" in last["verdict"]


def test_distilling_says_if_the_student_already_beats_its_teacher(photos, tmp_path, monkeypatch):
    answers = (np.arange(10) < count for count in (3, 9, 9))
    monkeypatch.setattr(knn_evaluator, "knn_answers", lambda *_: {20: KnnAnswers(*[next(answers)] * 2)})
    changes = {"steps": 1, "batch_size": 4, "eval.bank": 10, "eval.queries": 10, "crops.size": 16}
    run = fastload.train(photos, teacher=START, student="tiny", eval_data=photos, set=changes, out=tmp_path)
    [advice] = metric_lines(run)[0]["advice"]
    assert "already beats its teacher" in advice and "60.0 points higher, which is beyond the noise" in advice


def test_only_the_launcher_says_which_step_a_run_stands_for(train, capfd):
    run = str(train([5, 4], changes={"steps": 1}))
    for in_a_rank in (False, True):
        capfd.readouterr()
        with reader.remembering(in_a_rank):
            assert reader.read_once(run).step == 0
        assert ("@last" in capfd.readouterr().err) != in_a_rank


def test_without_labels_a_collapse_is_named(train, monkeypatch):
    ranks = iter([31.0, 3.1])
    monkeypatch.setattr(knn_evaluator, "effective_rank", lambda _: next(ranks))
    run = train([], changes={"steps": 1}, eval_data=None)
    assert "collapsed" in metric_lines(run)[-1]["verdict"]


def test_a_start_alone_binds_no_later_run_and_without_labels_nothing_is_checked(train, capfd):
    run = train([5, 4], changes={"steps": None}, minutes=1000, stop_after=1)
    assert checkpoints.kept(run, "last").metadata["settings"]["teacher"]["momentum"] == ["auto", 1]
    checkpoints.path_of(run, 1).unlink()
    train([], changes={"seed": 1, "steps": 1}, eval_data=None)
    assert checkpoints.saved_steps(run) == [1]
    assert "nothing could check that the model has improved" in metric_lines(run)[-1]["verdict"]
