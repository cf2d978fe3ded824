"""Crop sizes that change during a run, and runs that are made longer."""

import math

import pytest
import torch

import fastload
from fastload import FastloadError
from fastload.methods.dinov2.method import Dinov2
from tests.commands import final_state, metric_lines
from tests.methods.own import Own

SHORT = {"batch_size": 12, "model.width": 32, "log_every": 1, "steps": 8}


def train(photos, out, changes=(), **options):
    return fastload.train(photos, config="tiny", set=SHORT | dict(changes), out=out, **options)


@pytest.mark.slow
def test_sizes_change_at_their_steps_and_resuming_across_a_change_is_exact(photos, tmp_path, monkeypatch):
    sizes, prepare = {}, Dinov2.prepare

    def noting(method, batch, micro_step):
        sizes[micro_step.step] = [views.shape[-1] for views in batch.images]
        return prepare(method, batch, micro_step)

    monkeypatch.setattr(Dinov2, "prepare", noting)
    schedule = {"size_schedule": [[0, 16], [0.25, 32], [0.75, 64]]}
    train(photos, tmp_path / "unbroken", schedule)
    assert list(sizes.values()) == 2 * [[16, 8]] + 4 * [[32, 16]] + 2 * [[64, 32]]
    for stop in (1, 3, 6, None):
        train(photos, tmp_path / "resumed", schedule, stop_after=stop)
    torch.testing.assert_close(final_state(tmp_path / "resumed"), final_state(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_finished_run_is_extended_only_on_request_and_warms_up_again(photos, tmp_path):
    longer = {"steps": 48}
    train(photos, tmp_path / "a", stop_after=4)
    with pytest.raises(FastloadError, match="let it reach step 8 first"):
        train(photos, tmp_path / "a", longer, extend=True)
    train(photos, tmp_path / "a")
    with pytest.raises(FastloadError, match="To make the run longer, pass extend=True"):
        train(photos, tmp_path / "a", longer)
    with pytest.raises(FastloadError, match="has 8 steps, and extend=True needs more"):
        train(photos, tmp_path / "a", extend=True)
    with pytest.raises(FastloadError, match="holds no run to extend"):
        train(photos, tmp_path / "b", longer, extend=True)
    with pytest.raises(FastloadError, match="seed: was 0"):
        train(photos, tmp_path / "a", longer | {"seed": 1}, extend=True)
    before = metric_lines(tmp_path / "a")
    train(photos, tmp_path / "a", longer, extend=True)
    lines = metric_lines(tmp_path / "a")
    assert (lines[: len(before)], lines[-1]["step"]) == (before, 48)
    rates = [line["lr"] for line in lines[len(before) :]]
    assert rates[0] == 0 < rates[1] < rates[3] == max(rates) > 100 * rates[-1]

    train(photos, tmp_path / "b")
    fastload.train(photos, epochs=12, extend=True, stop_after=10, out=tmp_path / "b")
    fastload.train(photos, out=tmp_path / "b")
    torch.testing.assert_close(final_state(tmp_path / "b"), final_state(tmp_path / "a"), rtol=0, atol=0)

    fastload.train(photos, config=tmp_path / "a/config.yaml", set={"steps": 6}, out=tmp_path / "shorter")
    train(photos, tmp_path / "plain", {"steps": 6})
    torch.testing.assert_close(final_state(tmp_path / "shorter"), final_state(tmp_path / "plain"), rtol=0, atol=0)
    assert "Learning rate" in (tmp_path / "shorter/report.html").read_text()


@pytest.mark.slow
def test_an_extension_that_fails_before_its_first_step_is_still_an_extension(tmp_path):
    fastload.train(method=Own(), out=tmp_path)
    (tmp_path / "report.html").unlink()  # It is written anew after the start-up checks.
    failing = type("Own", (Own,), {"after_step": lambda *_: (tmp_path / "report.html").exists() and 1 / 0})
    with pytest.raises(ZeroDivisionError):
        fastload.train(method=failing(), set={"steps": 9}, extend=True, out=tmp_path)
    assert metric_lines(fastload.train(method=Own(), out=tmp_path))[-1]["step"] == 9


@pytest.mark.parametrize(
    ("values_at", "message"),
    [
        (lambda step: {"lr": 0.1 - step / 50}, "'lr' is -0.0.* at step 7"),
        (lambda step: {"weight_decay": math.nan if step == 5 else 0}, "'weight_decay' is nan at step 6"),
        (lambda step: {"momentum": 0.5 + step / 4}, "'momentum' is 1.25 at step 4.* from 0 to 1"),
        (lambda step: {"lr": None if step else 0.1}, "'lr' is None at step 2"),
    ],
)
def test_a_schedule_that_leaves_its_range_is_refused_before_the_first_step(tmp_path, values_at, message):
    method = type("Own", (Own,), {"schedule": lambda _, step: values_at(step)})
    with pytest.raises(FastloadError, match=message):
        fastload.train(method=method(), out=tmp_path)
    assert not metric_lines(tmp_path)


def test_a_stage_that_outlasts_the_run_is_named(tmp_path, capfd):
    fastload.train(method=Own(), set={"optim.warmup_steps": 100}, stop_after=1, out=tmp_path)
    assert "optim.warmup_steps is 100, so this run of 7 steps ends within that stage" in capfd.readouterr().err
