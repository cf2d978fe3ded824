"""Crop sizes that change during a run, and runs that are made longer."""

import pytest
import torch

import fastload
from fastload import FastloadError
from fastload.methods.dinov2.method import Dinov2
from tests.commands import final_state, metric_lines

SHORT = {"batch_size": 12, "model.width": 32, "log_every": 1, "steps": 8}


def train(photos, out, changes=(), **options):
    return fastload.train(photos, config="tiny", set=SHORT | dict(changes), out=out, **options)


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


def test_a_finished_run_is_extended_only_on_request_and_warms_up_again(photos, tmp_path):
    longer = {"steps": 48}
    train(photos, tmp_path / "a", stop_after=4)
    with pytest.raises(FastloadError, match="let it reach step 8 first"):
        train(photos, tmp_path / "a", longer, extend=True)
    train(photos, tmp_path / "a")
    with pytest.raises(FastloadError, match="To make the run longer, pass `extend`"):
        train(photos, tmp_path / "a", longer)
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
