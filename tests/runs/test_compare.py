"""`compare`, on run folders that are written here, on real runs, and on those of earlier releases."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from rich.cells import cell_len
from scipy.stats import binom, binomtest

import fastload
from fastload.errors import FastloadError, UsageError
from fastload.runs import checkpoints, metrics
from fastload.runs.answers import Answers
from fastload.runs.comparing import pairing, table
from tests.pictures import write_tree

STORED = Path(__file__).parents[1] / "data/stored"


def first(count, of=200):
    """A model that gets the first `count` queries right."""
    return np.arange(of) < count


def write_run(folder, right_by_step, *, queries="val", key="knn_top1", settings=None, kept=None, **metadata):
    """Each step takes 8 images at 16 a second. A step whose answers are None was not evaluated."""
    folder.mkdir(parents=True)
    settings = {"method": "dinov2", "seed": 0, "optim": {"peak_lr": 0.1}} | (settings or {})
    for step, right in right_by_step.items():
        line = {"step": step, "loss": 1 / (step + 1), "images_per_s": 16.0, "global_batch": 8, "world_size": 2}
        if right is not None:
            answers = Answers.of(right, queries=queries)
            line |= {key: answers.value, "answers": answers.stored(), "measured_on": queries}
            line |= {"effective_rank": 3.0} if key == "knn_top1" else {}
        metrics.append(folder, line)
    metadata = {"settings": settings, "data": "f" * 32, "total_steps": max(right_by_step)} | metadata
    for step in [max(right_by_step)] if kept is None else kept:
        checkpoints.save(folder, step, {"weight": torch.zeros(1)}, metadata)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(summary):
    return {row["name"]: row for row in summary["runs"]}


def text_of(summary):
    return "\n".join(table.terminal_lines(summary))


def test_each_run_is_tested_against_the_best():
    write_run(Path("close"), {10: first(146)}, settings={"seed": 1})
    write_run(Path("best"), {10: first(150)})
    write_run(Path("poor"), {10: first(135)}, settings={"optim": {"peak_lr": 0.2}}, data="e" * 32)
    summary = fastload.compare(["close", "best", "poor"])
    best, close, poor = summary["runs"]
    assert (best["name"], best["value"], best["against"]) == ("best", 0.75, None)
    assert best["interval"] == pytest.approx(binomtest(150, 200).proportion_ci(method="wilson"))
    assert (best["training_seconds"], best["world_sizes"]) == (5, [2])
    assert summary["differing"] == ["seed", "optim.peak_lr"] and poor["settings"] == {"seed": 0, "optim.peak_lr": 0.2}
    for row, losses in ((close, 4), (poor, 15)):
        assert row["against"]["difference"] == pytest.approx(-losses / 200)
        assert row["against"]["p_value"] == pytest.approx(3 * binomtest(0, losses).pvalue)
    assert close["against"]["queries_to_settle"] > 200 and poor["against"]["queries_to_settle"] is None
    text = text_of(summary)
    assert "It ties with close within the noise, and beats the rest." in text and "Seeds add their own" in text
    assert "eeeeeeee" in text.splitlines()[3] and "All have the method dinov2, world size 2." in text


@pytest.mark.parametrize(
    ("wins", "losses", "count", "level"),
    [(12, 8, 200, 0.05), (3, 0, 100, 0.05), (60, 50, 1000, 0.05), (30, 15, 500, 0.05 / 45)],
)
def test_the_number_of_queries_settles_a_tie_four_times_in_five(wins, losses, count, level):
    """Simulated queries are won and lost at the measured rates, and judged by McNemar's exact test."""
    best, other = first(wins, count), np.roll(first(losses, count), wins)
    needed = pairing.queries_to_settle(Answers.of(other), Answers.of(best), level)
    rates = np.array([wins, losses, count - wins - losses]) / count
    won, lost, _ = np.random.default_rng(0).multinomial(needed, rates, 4000).T
    assert 0.78 < np.mean(2 * binom.cdf(lost, won + lost, 0.5) < level) < (0.85 if losses else 0.95)


def test_that_number_holds_for_groups_that_succeed_together():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(40), 5)
    leads = random.normal(size=40)
    leads += 0.15 - leads.mean()
    needed = pairing.queries_to_settle(Answers.of(np.zeros(200), groups), Answers.of(leads[groups], groups), 0.05)
    drawn = random.choice(leads, (4000, needed // 5))
    assert 0.78 < np.mean(drawn.sum(axis=1) / np.linalg.norm(drawn, axis=1) > 1.96) < 0.87


def test_equally_good_runs_seldom_seem_to_differ():
    random, alarms = np.random.default_rng(0), 0
    for _ in range(60):
        worst, *_, best = sorted(random.random((50, 400)) < 0.7, key=np.sum)
        alarms += pairing.against_best(Answers.of(worst), Answers.of(best), 50).beyond_noise
    assert alarms <= 4


def test_a_clear_lead_shows_among_many_runs_though_the_test_permutes_at_random():
    credits = np.random.default_rng(0).uniform(0.5, 1, 60)
    assert pairing.against_best(Answers.of(credits / 2), Answers.of(credits), 50).beyond_noise


def test_only_the_same_queries_and_measure_are_paired():
    write_run(Path("runs/knn"), {10: first(100)})
    write_run(Path("runs/head"), {10: first(150)}, key="top1")
    write_run(Path("runs/elsewhere"), {10: first(190)}, queries="test")
    write_run(Path("runs/pixels"), {10: first(199)}, key="miou")
    write_run(Path("runs/relabelled"), {10: first(195)}, settings={"data": {"label_field": "colour"}})
    old = write_run(Path("runs/old"), {10: first(180)})
    metrics.replace(old, [{key: value for key, value in metrics.read(old)[0].items() if key != "answers"}])
    summary = fastload.compare("runs", out="page.html")
    rows, text = rows_of(summary), text_of(summary)
    assert {name: row["against"]["name"] for name, row in rows.items() if row["against"]} == {"runs/knn": "runs/head"}
    assert (rows["runs/old"]["value"], rows["runs/old"]["interval"]) == (0.9, None)
    page = Path("page.html").read_text()
    assert page.count(", by step</h2>") == 5 and page.partition("</svg>")[0].count('fill="none"') == 2
    assert "4 sets of queries" in text and "--against OTHER" in text and "runs/old: An earlier release" in text


def test_a_name_means_the_step_that_it_means_elsewhere():
    steps = {0: first(120), 10: first(150), 20: first(140), 30: first(100)}
    write_run(Path("new"), steps, kept=[10, 30])
    write_run(Path("adapted"), steps, kept=[10, 30], origins={"init": "a hash"})
    write_run(Path("deleted"), steps, kept=[])
    wanted = {
        "new": 30,
        "new@best": 10,
        "new@20": 20,
        "new@0": 0,
        "adapted": 10,
        "adapted@last": 30,
        "deleted@best": 10,
    }
    assert {name: row["step"] for name, row in rows_of(fastload.compare(list(wanted))).items()} == wanted
    for name in ("new@15", "deleted@first"):
        with pytest.raises(UsageError, match="has no step"):
            fastload.compare([name])


def test_runs_are_shown_for_what_they_are():
    write_run(Path("stopped"), {10: first(100), 14: None}, total_steps=40)
    write_run(Path("timed"), {10: first(100)}, settings={"minutes": 5}, total_steps=None)
    write_run(Path("longer"), {20: first(100)}, earlier_lengths=[10])
    summary = fastload.compare(["stopped", "timed", "longer", STORED / "run-1", STORED / "run-2"], out="page.html")
    text = text_of(summary)
    for words in ("14 of 40, unfinished", "10, unfinished, timed", "20, extended", "2 of 4, unfinished", "add @10"):
        assert words in text
    assert Path("page.html").read_text().partition("</svg>")[0].count('fill="none"') == 3
    assert [row["method"] for row in summary["runs"][-2:]] == ["dinov2", "distill"]
    assert [row["value"] for row in summary["runs"]] == [0.5, 0.5, None, None, None]
    assert summary["runs"][1]["against"] == {
        "name": "timed",
        "difference": 0,
        "p_value": 1,
        "beyond_noise": False,
        "queries_to_settle": None,
    }


def test_what_is_not_compared_is_named():
    write_run(Path("a"), {10: first(100)})
    Path("link").symlink_to("a")
    Path("empty").mkdir()
    summary = fastload.compare(["a", "link@10", "empty"])
    assert list(rows_of(summary)) == ["a"]
    for words in ("only one run", "link@10 is a again", "holding no run: empty"):
        assert words in text_of(summary)
    for names, message in ([], "no run in an empty list"), (["empty"], "no run in empty"), (["a", "b"], "b does not"):
        with pytest.raises(UsageError, match=message):
            fastload.compare(names)


def test_only_an_earlier_comparison_is_replaced():
    write_run(Path("a"), {10: first(100)})
    for _ in range(2):
        fastload.compare(["a"], out="pages/all.html")
    Path("mine.html").write_text("mine")
    for out, message in (("mine.html", "is no comparison"), ("table.csv", r"must name a \.html")):
        with pytest.raises(FastloadError, match=message):
            fastload.compare(["a"], out=out)
    assert Path("mine.html").read_text() == "mine"


def test_names_stay_text_and_columns_stay_straight():
    names = ["<b>&\x1b[31m", "猫@best", "plain"]
    for number, name in enumerate(names):
        write_run(Path(name), {10: first(100 - number)}, settings={"init": name, "method": f"<u>{number}"})
    lines = list(table.terminal_lines(fastload.compare(names, out="page.html")))
    page = Path("page.html").read_text()
    assert not any(word in page for word in ("<b>", "<u>", "\x1b"))
    assert r"&lt;b&gt;&amp;\x1b[31m" in page and "\x1b" not in lines[1]
    assert len({cell_len(line.partition("%")[0]) for line in lines[1:4]}) == 1


def test_fifty_runs_with_many_settings():
    for number in range(50):
        settings = {f"a_long_setting_{each}": number % each for each in range(2, 9)} | {"tenth": number // 10}
        write_run(Path(f"runs/{number:02}"), {10: first(150 - number)}, settings=settings, kept=[])
    text = text_of(fastload.compare("runs", out="page.html"))
    assert "a_long_setting_8  0 in 1, 9, 17, 25, 33, 41, 49; 1 in 2," in text
    assert "tenth             0 in 1-10; 1 in 11-20;" in text
    assert "runs/00, runs/01, runs/02 and 47 more: There is no checkpoint" in text
    assert Path("page.html").read_text().partition("</svg>")[0].count('fill="none"') == 50


@pytest.mark.slow
def test_a_real_classifier_is_paired_with_a_real_backbone(tmp_path):
    names = [f"{split}/{kind}/{number}.jpg" for split in ("train", "val") for kind in "ab" for number in range(6)]
    write_tree(tmp_path / "photos", names)
    fastload.convert("photos", out="betons", quiet=True)
    small = {"steps": 2, "batch_size": 4, "convnet.widths": [8, 16], "convnet.outputs": 8}
    for method in ("classify", "contrastive"):
        fastload.train("betons", method=method, model="convnet", size=16, set=small, out=method)
    rows = rows_of(summary := fastload.compare(["classify@last", "contrastive"]))
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary["runs"][1]["against"]["name"] == summary["runs"][0]["name"]
    for name, key in (("classify@last", "top1"), ("contrastive", "knn_top1")):
        row, line = rows[name], metrics.read(Path(name.removesuffix("@last")))[-1]
        assert (row["measure"], row["value"], row["interval"]) == (key, line[key], line[f"{key}_interval"])
        assert row["finished"] and row["data"].startswith("betons") and row["training_seconds"] > 0


def test_it_does_not_import_torch():
    write_run(Path("a"), {10: first(100)})
    code = "import sys, fastload; fastload.compare('a', out='a.html'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_run_keeps_the_name_of_its_data_and_long_fractions_are_rounded():
    write_run(Path("a"), {10: first(150)}, settings={"mean": [0.123456789], "rate": 0.100001})
    write_run(Path("b"), {10: first(140)}, settings={"mean": [0.5], "rate": 0.100002})
    summary = fastload.compare(["a", "b"])
    for row, name in zip(summary["runs"], ("grey", "colour"), strict=True):
        row["data"] = name
    columns, _, _ = table.tables(summary)
    assert columns["data"] == ["grey (ffffffff)", "colour (ffffffff)"]
    assert (columns["mean "], columns["rate "]) == (["[0.1235]", "[0.5]"], ["0.100001", "0.100002"])


def test_a_run_beyond_the_colours_is_named_in_a_chart_of_its_own():
    for number in range(9):
        write_run(Path(f"runs/{number}"), {10: first(150 - number)}, queries="other" if number == 8 else "val", kept=[])
    fastload.compare("runs", out="page.html")
    assert "runs/8 71%</small>" in Path("page.html").read_text()
