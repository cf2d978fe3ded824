"""The measures against scikit-learn, and their credits against leaving each query out in turn."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as oracle

from fastload import FastloadError
from fastload.evaluation import measures, segmenters
from fastload.evaluation.queries import match_classes
from fastload.runs import verdict
from fastload.runs.answers import Answers, measure_in
from tests.conftest import DATA


def left_out(measure, *columns):
    """What leaving out each row adds to the measure."""
    rows = range(len(columns[0]))
    return np.array([measure(*(np.delete(each, row, 0) for each in columns)) for row in rows]) - measure(*columns)


@pytest.mark.parametrize("levels", [1, 4, 10_000])
def test_average_precision_with_ties_and_unknown_labels(levels):
    random = np.random.default_rng(levels)
    labels = random.integers(-1, 2, 30)
    scores = (levels * (random.random(30) + 0.3 * (labels > 0)) / 1.3).astype(int)

    def expected(labels, scores):
        return oracle.average_precision_score(labels[labels >= 0], scores[labels >= 0])

    figure, changes = measures.average_precision(scores, labels, np.arange(30))
    assert (figure.value, figure.images) == (pytest.approx(expected(labels, scores)), (labels > 0).sum())
    assert changes == pytest.approx(left_out(expected, labels, scores), abs=1e-12)


def test_a_perfect_class_is_only_as_sure_as_its_positives_are_many():
    figure, _ = measures.average_precision(np.arange(1000), (np.arange(1000) >= 997).astype(int), np.arange(1000))
    assert figure.interval == pytest.approx(tuple(stats.binomtest(3, 3).proportion_ci(method="wilson")))


def test_balanced_accuracy_and_recalls():
    truths, given = np.random.default_rng(0).choice([0, 2, 5], (2, 30), p=[0.6, 0.2, 0.2])
    changes = left_out(oracle.balanced_accuracy_score, truths, given)
    expected = oracle.balanced_accuracy_score(truths, given) - 29 * (changes - changes.mean())
    assert measures.balanced_credits(truths == given, truths) == pytest.approx(expected)
    recalls = {number: figure.value for number, figure in measures.recalls(truths == given, truths, truths).items()}
    assert recalls == pytest.approx(dict(zip((0, 2, 5), oracle.recall_score(truths, given, average=None), strict=True)))


def test_mean_iou_sums_all_pixels_and_leaves_out_whole_groups(monkeypatch):
    """Class 1 is in no mask and no prediction, and class 3 only in predictions. A group has two images."""
    monkeypatch.setattr(segmenters, "_PIXELS_AT_ONCE", 7)
    random = np.random.default_rng(0)
    truths, given = random.choice([-1, 0, 2, 4], (6, 2, 5, 6)), random.choice([0, 2, 3, 4], (6, 2, 5, 6))

    def expected(truths, given):
        return oracle.jaccard_score(truths[truths >= 0], given[truths >= 0], average="macro")

    pairs = zip(truths.reshape(12, 5, 6), given.reshape(12, 5, 6), strict=True)
    confusions = (segmenters._as_confusion(segmenters._as_rows(segmenters._cells_of(*pair, 5)), 5) for pair in pairs)
    overlaps = measures.Overlaps(*np.vstack([segmenters._overlaps_of(*each) for each in enumerate(confusions)]).T)
    answers, figures = measures.mean_iou(overlaps, np.arange(12) // 2, "")
    changes = left_out(expected, truths, given)
    assert answers.credits / 2 == pytest.approx(expected(truths, given) - 5 * (changes - changes.mean()))
    assert {number: figure.images for number, figure in figures.items()} == {0: 12, 2: 12, 3: 0, 4: 12}


def test_copies_within_a_group_add_no_certainty():
    first, second = np.random.default_rng(0).random((2, 400)) < [[0.8], [0.75]]
    alone = [Answers.of(each) for each in (first, second)]
    tiled = [Answers.of(each.repeat(50), np.arange(400).repeat(50)) for each in (first, second)]
    assert tiled[0].interval() == pytest.approx(alone[0].interval(), abs=1e-3)
    assert verdict.compare(*tiled) == pytest.approx(verdict.compare(*alone))
    assert Answers.of(first, np.zeros(400, int)).interval() == (0, 1)


def test_few_groups_get_students_interval():
    credits = 0.5 + 0.01 * np.random.default_rng(0).standard_normal(5)
    expected = stats.ttest_1samp(credits, 0).confidence_interval()
    assert Answers.of(credits).interval() == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize("groups", [9, 300])
def test_the_paired_test_is_scipys_permutation_test(groups):
    leads = np.random.default_rng(1).standard_normal(groups) + 1.5 / groups**0.5
    expected = stats.permutation_test([leads], np.mean, permutation_type="samples", n_resamples=2000, random_state=0)
    assert verdict.compare(Answers.of(leads), Answers.of(0 * leads)).p_value == pytest.approx(expected.pvalue, abs=0.02)


def test_answers_version_1():
    line = json.loads((DATA / "stored/answers-1.json").read_text())
    answers = Answers.in_line(line)
    assert (measure_in(line), answers.credits.tolist(), answers.sizes.tolist()) == ("top1", [2, 0, 1], [2, 1, 3])
    assert answers.value == line["top1"]
    with pytest.raises(FastloadError, match="Upgrade"):
        Answers.in_line({"answers": line["answers"] | {"version": 2}})


def test_a_methods_own_top1_judges_nothing():
    assert measure_in({"top1": 1}) is None
    assert measure_in({"top1": 1, "knn_top1": 0, "effective_rank": 2, "measured_on": ""}) == "knn_top1"


def test_classes_are_matched_by_name_or_else_by_number():
    matched = match_classes(["crane", "ant", "crane"], ["bee", "crane", "crane"], "data", "model")
    assert (matched.names, matched.model_numbers.tolist()) == (["crane", "ant", "crane (2)", "bee"], [1, -1, 2, 0])
    matched = match_classes(["0", "1", "2"], ["ant", "bee"], "data", "model")
    assert (matched.names, matched.of_model.tolist(), matched.is_by_number) == (["ant", "bee", "2"], [0, 1], True)
    with pytest.raises(FastloadError, match="no class in common"):
        match_classes(["ant"], ["bee"], "data", "model")
