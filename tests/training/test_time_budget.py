"""--minutes, on a clock that the tests move."""

import gzip
import itertools
import math
import tarfile

import pytest
import torch

import fastload
from fastload import FastloadError, cli
from fastload.api import declaration
from fastload.cluster.launcher import Launch
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.runs import checkpoints
from fastload.training.budget import time_budget, timer
from fastload.training.checkpoint.checkpointer import save_snapshot
from fastload.training.checkpoint.snapshot import Snapshot
from fastload.training.config import config_files
from fastload.training.trainer import Trainer
from tests.commands import final_state, metric_lines, on_nodes
from tests.conftest import DATA
from tests.training import clocked
from tests.training.clocked import Clock, Clocked, read_clock
from tests.training.learners import dinov2

START_S = 8.0


@pytest.fixture
def train(photos, tmp_path, monkeypatch):
    """Runs a command on the tests' clock, and returns the seconds that it took."""
    check = declaration.check_arguments

    def slow_start(*arguments):
        """This is the first thing that a command does, and it imports torch."""
        Clock.now += START_S
        check(*arguments)

    monkeypatch.setattr(declaration, "check_arguments", slow_start)
    for module in (declaration, timer, time_budget):
        monkeypatch.setattr(module, "monotonic", read_clock)

    def run(members=(), data=photos, **options):
        began, method = Clock.now, type("Clocked", (Clocked,), dict(members))()
        fastload.train(data, method=method, out=tmp_path, **options)
        return Clock.now - began

    return run


def steps_of(run):
    return [line for line in metric_lines(run) if "loss" in line]


def require_whole_smooth_schedule(lines, most_rise):
    shares, rates = [line["share"] for line in lines], [line["lr"] for line in lines]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(-1e-6 < later - earlier < most_rise for earlier, later in itertools.pairwise([*shares, 1]))
    assert shares[0] == rates[0] == 0
    assert rates[-1] < 0.03 * max(rates)


@pytest.mark.parametrize(
    "step_s",
    [
        lambda step: (1 + 0.4 * math.sin(step / 10)) * (1 if step < 60 else 2),
        lambda step: 20 if step == 40 else 1,
    ],
    ids=["drifting and halving", "stalling"],
)
def test_a_run_ends_in_time_and_cooled_down(train, tmp_path, step_s):
    assert train({"step_s": lambda _, step, size: step_s(step)}, minutes=2) == pytest.approx(120, rel=0.05)
    lines = steps_of(tmp_path)
    require_whole_smooth_schedule(lines, most_rise=0.06)
    assert "effective_rank" in lines[-1]
    assert f"Step {len(lines)} of {len(lines)}<" in (tmp_path / "report.html").read_text()


def test_sizes_get_their_shares_of_the_time(train, tmp_path):
    sizes = {"size_schedule": [[0, 4], [0.5, 8], [0.8, 12]]}
    took_s = train({"step_s": lambda _, step, size: size / 4}, minutes=3, set=sizes)
    assert took_s == pytest.approx(180, rel=0.03)
    lines = steps_of(tmp_path)
    seconds = [sum(line["size"] == size for line in lines) * size / 4 for size in (4, 8, 12)]
    assert [each / sum(seconds) for each in seconds] == pytest.approx([0.5, 0.3, 0.2], abs=0.06)
    require_whole_smooth_schedule(lines, most_rise=0.08)


@pytest.mark.parametrize("changes", [{}, {"eval.every": 5}])
def test_long_evaluations_fit_in_even_where_they_slow_down(train, tmp_path, monkeypatch, changes):
    """An evaluation takes an eighth of the budget, and twice that from the middle of the run on."""
    began, evaluate = Clock.now, Trainer.evaluate

    def slowness(*_):
        return 1 if Clock.now - began < 200 else 2

    def long_evaluation(*arguments):
        Clock.now += 50 * slowness()
        return evaluate(*arguments)

    monkeypatch.setattr(Trainer, "evaluate", long_evaluation)
    assert train({"step_s": lambda *_: 3 * slowness()}, minutes=7, set=changes) == pytest.approx(420, rel=0.05)
    assert steps_of(tmp_path)[-1]["share"] > 0.8


@pytest.mark.slow
def test_a_run_goes_on_with_the_time_that_was_left_and_is_extended_on_request(train, tmp_path, capfd):
    took_s = train(minutes=1, stop_after=15)
    Clock.now += 1000
    with pytest.raises(FastloadError, match="let it reach its end first"):
        train(minutes=2, extend=True)
    assert took_s + train(minutes=1) == pytest.approx(60, rel=0.05)
    said = capfd.readouterr().err
    assert "Stopped at step 15 with 0m 3" in said
    assert "1 minute, with 0m 2" in said
    require_whole_smooth_schedule(first := steps_of(tmp_path), most_rise=0.06)
    train(minutes=1)
    assert "Nothing to do" in capfd.readouterr().err
    with pytest.raises(FastloadError, match="To make the run longer, pass extend=True"):
        train(minutes=2)
    with pytest.raises(FastloadError, match=r"minutes=1\.1 leaves no time to train: starting took 0m 1"):
        train(minutes=1.1, extend=True)
    assert train(minutes=2, extend=True) == pytest.approx(60, rel=0.05)
    rates = [line["lr"] for line in steps_of(tmp_path)[len(first) :]]
    assert rates[0] == 0 < 50 * rates[-1] < max(rates)


def test_a_stored_run_resumes(train, tmp_path):
    """It has spent 17.5 of its 60 seconds."""
    (beton := tmp_path / "train.beton").write_bytes(gzip.decompress((DATA / "stored/catalog-1.beton.gz").read_bytes()))
    with tarfile.open(DATA / "stored/timed-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    assert train(data=beton) == pytest.approx(42.5, abs=3)
    require_whole_smooth_schedule(steps_of(tmp_path), most_rise=0.06)


def test_reading_the_command_line_counts(train, photos, tmp_path, monkeypatch):
    """Reading --set imports torch."""
    began, parse = Clock.now, config_files.parse_assignments

    def slow_parsing(assignments):
        Clock.now += 20
        return parse(assignments)

    monkeypatch.setattr(config_files, "parse_assignments", slow_parsing)
    monkeypatch.setattr(Launch, "run", lambda _, function, arguments, *rest, **options: requests.extend(arguments))
    requests = []
    words = ["train", photos, "--method", f"{clocked.__file__}:Clocked", "--set", "minutes=1", "--out", tmp_path]
    cli.app(list(map(str, words)), standalone_mode=False)
    assert (requests[0].started_at, Clock.now) == (began, began + 20 + START_S)


def test_a_run_whose_time_is_gone_still_cools_down_and_says_so(train, tmp_path, capfd):
    train({"step_s": lambda _, step, size: 100 if step == 10 else 0.1}, minutes=1)
    require_whole_smooth_schedule(steps_of(tmp_path), most_rise=0.2)
    assert "Warning: The run took 1m 5" in capfd.readouterr().err


def test_a_budget_that_the_start_uses_up_is_refused_and_leaves_no_run(train, tmp_path):
    """It is the first evaluation that uses up the rest."""
    with pytest.raises(FastloadError, match=r"leaves no time to train.*Pass at least minutes=1"):
        train(minutes=0.2)
    assert not checkpoints.saved_steps(tmp_path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"setup": lambda self: self.total_steps}, "reads self.total_steps in `build` or `setup`"),
        ({"recipes": lambda self: {0: self.recipe(), 50: self.recipe()}}, "names step 50 whatever the run's length"),
    ],
)
def test_a_method_that_fixes_its_length_is_refused(train, members, message):
    with pytest.raises(FastloadError, match=message):
        train(members, minutes=1)


@pytest.mark.slow
def test_the_clock_runs_on_while_a_launcher_starts_its_ranks_anew_from_a_snapshot(train, tmp_path, monkeypatch):
    """The same launcher, started at the same time, runs the ranks twice, as it does when a node is lost."""

    def failing(_, step, size):
        if step == 20:
            raise ConnectionError("a node is lost")
        return 1

    with Snapshot.held(1) as snapshot:
        began, start = Clock.now, Trainer.__init__

        def in_one_command(trainer, request, *rest):
            vars(request).update(snapshot=snapshot, launcher="the same", started_at=began)
            start(trainer, request, *rest)

        monkeypatch.setattr(Trainer, "__init__", in_one_command)
        with pytest.raises(FastloadError, match="a node is lost"):
            train({"step_s": failing}, minutes=1.5)
        for path in tmp_path.glob("checkpoints/*.safetensors"):
            path.unlink()
        assert save_snapshot(tmp_path, snapshot, others_go_on=True) == 20
        Clock.now += 15
        train(minutes=1.5)
    assert Clock.now - began == pytest.approx(90, rel=0.03)
    require_whole_smooth_schedule(steps_of(tmp_path), most_rise=0.06)


@pytest.mark.slow
def test_nodes_that_seldom_merge_agree_and_go_by_the_slower(photos, tmp_path):
    """The budget would be over long before the first usual merge."""
    folders, method = [tmp_path / "a", tmp_path / "b"], f"{clocked.__file__}:OnNodes"
    arguments = ["--minutes", 200, "--sync-every", 500, "--sync-overlap", 4, "--wire", "fp32"]
    on_nodes(["train", photos, "--method", method, *arguments], folders)
    lines = steps_of(folders[0])
    assert 25 * 100 + (len(lines) - 25) * 200 == pytest.approx(200 * 60, rel=0.04)
    require_whole_smooth_schedule(lines, most_rise=0.1)
    first, second = ({k: v for k, v in final_state(folder).items() if "student" in k} for folder in folders)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len({str(checkpoints.kept(folder, "last").metadata["time_budget"]) for folder in folders}) == 1


def test_the_last_length_that_is_given_counts():
    def length(*parts):
        settings = config_files.settings_from(Dinov2Settings, *parts)
        return settings.minutes or settings.total_steps(2048)

    assert length({"epochs": 3, "steps": 4}, {"minutes": 5}) == 5
    assert length({"minutes": 5}, {"epochs": 3}) == 3
    assert length({"minutes": 5}, {"steps": 4}) == 4
    for other in ({"epochs": 3}, {"set": {"steps": 4}}):
        with pytest.raises(FastloadError, match="each give the run's length"):
            fastload.train("absent", minutes=1, **other)


@pytest.mark.parametrize(("length", "momentum"), [(50, 0.9), (500, 0.98), (50_000, 0.994)])
def test_an_automatic_momentum_follows_the_length(length, momentum):
    method = dinov2(Dinov2Settings(teacher={"momentum": ["auto", 1]}), length)
    assert method.schedule(0)["momentum"] == pytest.approx(momentum)
