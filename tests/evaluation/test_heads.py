"""Runs and `eval` of models with a head, against scikit-learn on the same model's outputs."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as oracle

import fastload
from fastload import FastloadError
from fastload.cli.evaluation_lines import evaluation_lines
from fastload.evaluation import classifiers, findings, protocol
from fastload.evaluation.judgement import Confusion, Judgement
from fastload.evaluation.queries import match_classes
from fastload.evaluation.segmenters import shown_ranks
from fastload.evaluation.whole_images import WholeImage
from fastload.evaluation.windows import mask_of
from fastload.models import outputs
from fastload.runs import checkpoints, metrics
from fastload.runs.answers import Answers
from fastload.weights import reader
from tests import commands
from tests.conftest import DATA
from tests.pictures import write_beton

BACKBONE = DATA / "stored/run-2/vit.safetensors"
HEAD = {"init": BACKBONE, "adapt": "head", "lr": 0.05, "batch_size": 7}
NARROW = {"convnet.widths": [8, 8], "convnet.outputs": 8, "crops.size": 16, "steps": 2}
CLASSES = ["<b>a&", *"bcdefg"]
COLOURS = np.array([[r, g, b] for r in (40, 200) for g in (40, 200) for b in (40, 200)])


def coloured(number):
    """Its class is its number modulo 7."""
    noise = np.random.default_rng(number).integers(-40, 40, (20, 20, 3))
    return Image.fromarray((noise + COLOURS[number % 7]).astype(np.uint8))


def logits_of(run, beton):
    model = fastload.load_model(run)
    [batch] = fastload.Loader(beton, recipe=model.recipe, batch_size=64, order="sequential", drop_last=False)
    return model(batch.images).detach().numpy(), batch.labels.numpy()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The first query has a wrong label, and the second has none."""
    folder = tmp_path_factory.mktemp("colours")
    write_beton(folder / "train.beton", list(map(coloured, range(28))), classes=CLASSES)
    write_beton(folder / "val.beton", list(map(coloured, range(28, 45))), [1, -1, *np.arange(2, 17) % 7], CLASSES)
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return fastload.train(data, set={"steps": 30}, out=tmp_path_factory.mktemp("run"), **HEAD)


def test_a_classifier_is_judged_alike_by_its_run_by_eval_and_by_scikit_learn(run, data, monkeypatch):
    monkeypatch.setattr(classifiers, "_LOGITS_AT_ONCE", 20)
    logits, labels = logits_of(run, data / "val.beton")
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    expected = {
        "top1": oracle.accuracy_score(labels, logits.argmax(1)),
        "top5": oracle.top_k_accuracy_score(labels, logits, k=5),
        "balanced_top1": oracle.balanced_accuracy_score(labels, logits.argmax(1)),
    }
    results, line = fastload.evaluate(run, data), metrics.evaluations(run)[-1]
    for each in (results, line):
        assert {key: each[key] for key in expected} == pytest.approx(expected) and "knn_top1" not in each
        recalls = oracle.recall_score(labels, logits.argmax(1), average=None)
        assert each["per_class"] == pytest.approx(dict(zip(CLASSES, recalls, strict=True)))
    assert Answers.in_line(line).credits.tolist() == (logits.argmax(1) == labels).tolist()
    printed = "\n".join(evaluation_lines(json.loads(json.dumps(results)), {"model": run, "against": None}))
    assert "chosen as the run's best" in printed and "<b>a&" in printed
    assert fastload.evaluate(f"{run}@last", data)["notes"] == []
    page = (run / "report.html").read_text()
    assert "<b>folder/0.jpg</b><br>labelled b, taken for &lt;b&gt;a&amp;" in page and "<b>a&" not in page
    assert "Confusion matrix" in page and "balanced_top1" in page and "k-NN" not in page


def test_a_run_stands_for_its_best_step_and_computes_frozen_vectors_once(data, tmp_path, monkeypatch, capfd):
    seen, vectors = [], outputs.vectors
    monkeypatch.setattr(outputs, "vectors", lambda model, images: seen.append(images) or vectors(model, images))
    options = {"set": {"steps": 5, "eval.every": 1}, "out": tmp_path, **HEAD}
    fastload.train(data, stop_after=2, **options)
    assert sum(len(images) for images in seen if images.any() and len(images) in (28, 16)) == 28 + 16
    metrics.replace(tmp_path, [line | {"top1": 1.0} if line["step"] == 1 else line for line in metrics.read(tmp_path)])
    fastload.train(data, **options)
    assert checkpoints.saved_steps(tmp_path) == [5, 4, 1]
    assert "at step 1, on 16 images. Step 5 has" in capfd.readouterr().err
    assert [reader.read_named(f"{tmp_path}{which}").step for which in ("", "@last")] == [1, 5]
    said = capfd.readouterr().err
    assert "stands for its best step, 1," in said and "Warning" not in said


def test_a_head_that_was_taken_over_has_to_beat_its_start(run, data, tmp_path):
    later = fastload.train(data, set={"steps": 1}, out=tmp_path, **HEAD | {"init": run, "lr": 0})
    assert reader.read_named(str(later)).step == 0 and "at the start" in metrics.read(later)[-1]["verdict"]


def test_classes_are_matched_by_name(run, tmp_path):
    images, names = [coloured(number) for number in (2, 1, 7)], ["c", "b", "new"]
    results = fastload.evaluate(run, write_beton(tmp_path / "train.beton", images, classes=names))
    assert results["per_class"] == {"c": 1, "b": 1, "new": 0}
    assert (results["unknown_classes"], results["classes_left_out"]) == (["new"], ["<b>a&", *"defg"])
    assert "of a train split" in results["notes"][0]


def test_images_whose_labels_were_learnt_never_judge(run, data, tmp_path, capfd):
    (alone := tmp_path / "alone").mkdir()
    shutil.copy(data / "train.beton", alone)
    for options in ({}, {"against": BACKBONE}):
        with pytest.raises(FastloadError, match=r"has learnt the labels.*val_fraction"):
            fastload.evaluate(run, alone, **options)
    options = {"set": {"steps": 1}, "out": tmp_path / "run", **HEAD}
    with pytest.raises(FastloadError, match="whose labels this run learns"):
        fastload.train(alone, eval_data=alone, **options)
    assert metrics.evaluations(fastload.train(alone, **options)) == []
    assert capfd.readouterr().err.count("nothing judges this run") == 1


def test_a_file_of_ffcvs_can_judge_a_run(ffcv_files, data, tmp_path, capfd):
    """FFCV wrote this one with the extremes of 64 bits among its labels."""
    file, options = ffcv_files / "jpg_label.beton", {"set": {"steps": 1}, "out": tmp_path / "run", **HEAD}
    with pytest.raises(FastloadError, match="too high to be a class's number"):
        fastload.train(data, eval_data=file, **options)
    rows = fastload.Beton(file).structure.rows
    (relabelled := rows.copy())["label"] = np.arange(12) % 7
    (queries := tmp_path / "a.beton").write_bytes(file.read_bytes().replace(rows.tobytes(), relabelled.tobytes()))
    line = metrics.read(fastload.train(data, eval_data=queries, **options))[-1]
    assert "matched by number" in capfd.readouterr().err
    assert (list(line["per_class"]), Answers.in_line(line).count) == (CLASSES, 12)


def test_a_head_meets_both_ways_in_which_a_bare_backbone_answers(run, data):
    results = fastload.evaluate(run, data, against=BACKBONE, linear_steps=1)
    against = results["against"]
    assert "knn_top1" not in results and "by k-NN" in results["verdict"] and "by the linear probe" in results["verdict"]
    assert against["difference"] == pytest.approx(results["top1"] - against["knn_top1"])
    assert against["linear_difference"] == pytest.approx(results["top1"] - against["linear_top1"])


def test_a_matrix_of_many_classes_shows_the_most_confused():
    names, every = [f"n{number}" for number in range(1000)], np.arange(1000)
    cells = np.array([*zip(every, every, [50] * 1000, strict=True), (700, 3, 9), *((n, n + 1, 1) for n in range(999))])
    judgement = Judgement("top1", Answers.of(np.ones(1)), match_classes(names, names, "", ""), {}, 0, [])
    _, *rows = findings._matrix(Confusion(*cells.T), judgement).split("<tr>")[1:]
    assert len(rows) == 20 and rows[0].startswith("<th>n700") and rows[1].startswith("<th>n3<")
    assert [cell.partition(">")[2] for cell in rows[0].split("<td")[1:]] == ["50", "9", *[""] * 18, "1"]


def on_two_ranks(data, out, method, changes):
    arguments = ["--method", method, "--batch-size", 4, "--procs-per-node", 2, *commands.settings(**changes)]
    commands.fastload("train", data, *arguments, "--out", out)
    return metrics.evaluations(out)[-1]


@pytest.mark.slow
def test_several_labels_on_two_ranks(tmp_path):
    """An image has a label for each bright channel. No image has the last class."""
    rows = ["path,red,green,blue,none"]
    for number in range(19):
        (path := tmp_path / "images" / ("train" if number < 8 else "val") / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        coloured(number).save(path)
        red, green, blue = (COLOURS[number % 7] > 100).astype(int)
        rows.append(f"{path.parent.name}/{path.name},{red},{'' if number % 4 == 0 else green},{blue},0")
    (table := tmp_path / "labels.csv").write_text("\n".join(rows))
    data, run = tmp_path / "data", tmp_path / "run"
    fastload.convert(tmp_path / "images", labels=table, label_columns=rows[0].split(",")[1:], out=data, quiet=True)
    line, results = on_two_ranks(data, run, "classify", NARROW), fastload.evaluate(run, data)
    logits, labels = logits_of(run, data / "val.beton")
    expected = {
        name: oracle.average_precision_score(own[own >= 0], scores[own >= 0])
        for name, own, scores in zip(fastload.Beton(data / "val.beton").classes, labels.T, logits.T, strict=True)
        if name != "none"
    }
    for each in (line, results):
        assert each["per_class"] == pytest.approx(expected)
        assert each["map"] == pytest.approx(np.mean(list(expected.values())))
    assert (results["map_interval"], results["classes_left_out"]) == (pytest.approx(line["map_interval"]), ["none"])
    with pytest.raises(FastloadError, match="first train a head"):
        fastload.evaluate(run, data, against=BACKBONE)


@pytest.mark.parametrize(
    ("queries", "ranks"), [(0, []), (3, [0, 1, 2]), (21, [0, 1, 2, 5, 10, 20]), (1001, [0, 10, 50, 250, 500, 1000])]
)
def test_the_report_shows_six_different_masks_from_the_worst_to_the_best(queries, ranks):
    assert shown_ranks(queries) == ranks


@pytest.mark.slow
def test_masks_on_two_ranks(tmp_path, monkeypatch):
    for number in range(7):
        mask = np.random.default_rng(number).integers(3, size=(4 + number, 6), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
        image, mask[0] = COLOURS[mask].astype(np.uint8), 255
        for kind, values in (("images", image), ("masks", mask)):
            (folder := tmp_path / kind / ("train" if number < 4 else "val")).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / f"{number}.png")
    data, run = tmp_path / "data", tmp_path / "run"
    fastload.convert(tmp_path / "images", masks=tmp_path / "masks", out=data, quiet=True)
    line = on_two_ranks(data, run, "segment", NARROW | {"decoder.widths": [8, 8], "steps": 12, "optim.peak_lr": 0.05})
    weights, beton = reader.read_named(str(run)), fastload.Beton(data / "val.beton")
    predictor = weights.build_predictor(torch.device("cpu"))
    given = [mask_of(predictor, WholeImage(each["image"], beton.pixels, weights.view())).ravel() for each in beton]
    truths, given = np.concatenate([each["mask"].ravel() for each in beton]), np.concatenate(given)
    expected = oracle.jaccard_score(truths[truths < 255], given[truths < 255], average="macro")
    assert len(np.unique(given)) > 1
    monkeypatch.setattr(protocol, "inference_devices", lambda: [torch.device("cpu")] * 2)
    results = fastload.evaluate(run, data, against=run)
    assert [line["miou"], results["miou"]] == pytest.approx([expected] * 2, abs=1e-3)
    assert results["verdict"].startswith("mIoU is") and "the difference is zero" in results["verdict"]
    assert "mean IoU of its classes" in (run / "report.html").read_text()
    with pytest.raises(FastloadError, match="through windows"):
        fastload.evaluate(run, data, size=32)
