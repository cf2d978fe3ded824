"""Runs on data that grows, and on mixtures. The method records which samples each step was given."""

import re

import pytest
import torch

import fastload
from fastload import FastloadError, Loader, Mixture, Supervised, convert
from tests import commands
from tests.commands import SMALL, final_state, metric_lines, settings
from tests.pictures import picture


class Recording(fastload.Method):
    def __init__(self):
        super().__init__()
        self.batches = []

    def recipe(self):
        return Supervised(size=4)

    def build(self):
        return torch.nn.Linear(48, 1)

    def loss(self, batch):
        self.batches.append(batch.indices.tolist())
        return self.model(batch.images.flatten(1)).square().mean()


def steps_of(data, out, **options):
    method = Recording()
    fastload.train(data, method=method, out=out, batch_size=6, procs_per_node=1, set={"steps": 16}, **options)
    # The two trial batches at the start are smaller, and belong to no step.
    return [batch for batch in method.batches if len(batch) == 6]


def images(first, stop):
    return [(picture(seed, 32, 32), seed % 3) for seed in range(first, stop)]


def epochs_of(data, epochs):
    loader = Loader(data, recipe=Supervised(size=4), batch_size=6)
    return [batch.indices.tolist() for epoch in epochs for batch in loader.set_epoch(epoch) or loader]


@pytest.mark.slow
def test_a_run_keeps_its_data_until_the_flag_adds_the_new(tmp_path, capsys):
    data, run = tmp_path / "data", tmp_path / "run"
    convert(images(0, 24), out=data)
    before = epochs_of(data, [0, 1])
    assert steps_of(data, run, stop_after=3) == before[:3]
    convert(images(0, 36), out=data, append=True)
    assert steps_of(data, run, stop_after=6) == before[3:6]
    assert re.search("has gained 12 images.*add_new_data=True", capsys.readouterr().err)
    after = epochs_of(data, [2, 3])
    assert steps_of(data, run, stop_after=9, add_new_data=True) == after[:3]
    assert "used from step 7 on" in capsys.readouterr().err
    assert steps_of(data, run) == after[3:10]
    assert "gained" not in capsys.readouterr().err


def test_a_mixture_trains_in_the_loaders_order(tmp_path):
    first, second = (convert(images(0, n), out=tmp_path / str(n))["train"] for n in (40, 9))
    mixture, run = Mixture({first: 7, second: 3}), tmp_path / "run"
    stopped = steps_of([first, second], run, weights=[7, 3], stop_after=5)
    for other in (Mixture({first: 1, second: 1}), Mixture({second: 7, first: 3})):
        with pytest.raises(FastloadError, match=r"data\.weights|in another order"):
            steps_of(other, run)
    assert stopped + steps_of(mixture, run) == epochs_of(mixture, [0, 1])


@pytest.mark.slow
def test_a_mixture_says_what_it_sees_and_resumes_on_other_ranks(tmp_path):
    convert(images(0, 60), out=tmp_path / "a", val_fraction=0.1)
    convert(images(60, 66), out=tmp_path / "b")
    exact = settings(steps=6, loss__koleo_weight=0, model__drop_path=0, loss__centering="centering")
    command = ["train", tmp_path / "a", tmp_path / "b", "--weights", "7,3", *SMALL, *exact]
    _, log = commands.fastload(*command, "--procs-per-node", 1, "--out", tmp_path / "whole")
    assert "b/train.beton: 6 images, 30.0% of each batch, each seen 2.95× an epoch and 3.60× in the run" in log
    assert "knn_top1" in metric_lines(tmp_path / "whole")[-1]
    commands.fastload(*command, "--procs-per-node", 2, "--out", tmp_path / "parts", "--stop-after", 3)
    fastload.train([tmp_path / "a", tmp_path / "b"], out=tmp_path / "parts", procs_per_node=1)
    torch.testing.assert_close(final_state(tmp_path / "parts"), final_state(tmp_path / "whole"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("weights", "message"), [([7], "2 data set"), ([7, 0], "above 0|than 0")])
def test_wrong_weights_are_refused(photos, tmp_path, weights, message):
    with pytest.raises(FastloadError, match=message):
        steps_of([photos, photos], tmp_path, weights=weights)


def test_weights_that_are_no_numbers_are_wrong_usage(photos):
    assert "--weights takes a number" in commands.fastload("train", photos, photos, "--weights", "7,x", status=2)[1]
