"""The values of a step that is replayed as a graph. tests/rehearsal has its launches, on torch's real CUDA code."""

import random
import re
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fastload
from fastload import FastloadError
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.training.advanced_method import RunContext, bind
from fastload.training.checks import captured
from fastload.training.config.settings import Execution
from fastload.training.data.opening import open_own_data
from fastload.training.planning import execution
from fastload.training.planning.costs import Costs
from fastload.weights.export import export
from tests.commands import final_state, metric_lines
from tests.conftest import require
from tests.methods.own import Own
from tests.runs.backbones import random_weights
from tests.traces import TRACES, replay
from tests.training import cpu_graphs
from tests.training.learners import ALONE, RANDOM_IMAGES, dinov2, from_set

UNWATCHED = SimpleNamespace(doing=lambda *_: nullcontext())
DINOV2 = {"steps": 9, "batch_size": 11, "log_every": 1, "model.width": 32, "model.drop_path": 0.3}
DINOV2 |= {"loss.centering": "centering", "teacher.temperature": [0.04, 0.07], "compute.micro_batch": 6}


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    return cpu_graphs.install(monkeypatch)


@pytest.fixture
def replays(monkeypatch):
    """With it, a run on the CPU takes a graph unless compute.cuda_graphs is false. It gets an entry for each replay."""
    choose, real_replay, seen = execution.choose, cpu_graphs.Graph.replay, []

    def with_graph(costs, *arguments):
        chosen, phases = choose(costs, *arguments)
        return chosen._replace(captured=bool(costs.method.settings.compute.cuda_graphs)), phases

    monkeypatch.setattr(execution, "choose", with_graph)
    monkeypatch.setattr(cpu_graphs.Graph, "replay", lambda graph: seen.append(real_replay(graph)))
    return seen


def assert_graph_changes_nothing(folder, *data, set, **options):
    with_graph, without = (
        fastload.train(*data, set=set | {"compute.cuda_graphs": choice}, out=folder / str(choice), **options)
        for choice in ("auto", False)
    )
    assert_same_run(with_graph, without)


def assert_same_run(run, other):
    torch.testing.assert_close(final_state(run), final_state(other), rtol=0, atol=0)
    losses = [[line["loss"] for line in metric_lines(each) if "loss" in line] for each in (run, other)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("name", TRACES)
def test_a_graph_reproduces_the_official_trace(name, replays):
    replay(name, ALONE, Execution(captured=True))
    assert len(replays) == 5


@pytest.mark.slow
def test_dinov2_with_moving_schedules_new_sizes_and_evaluations(photos, tmp_path, replays):
    changes = {"size_schedule": [[0, 16], [0.33, 32]], "eval.every": 6}
    assert_graph_changes_nothing(tmp_path, photos, config="tiny", set=DINOV2 | changes)
    assert len(replays) == 6  # The first step, that of the new size and that after the evaluation only warm up.


@pytest.mark.slow
def test_rotary_positions_are_rescaled_anew_in_each_replay(photos, tmp_path, replays):
    assert_graph_changes_nothing(
        tmp_path, photos, config="tiny", set=DINOV2 | {"model.positions": "rotary", "steps": 3}
    )
    assert len(replays) == 2


@pytest.mark.slow
def test_distilling_into_a_network_with_batch_norm(photos, tmp_path, replays):
    require("timm")
    export(random_weights(), "huggingface", tmp_path / "teacher")
    short = {"steps": 5, "batch_size": 11, "crops.size": 32, "log_every": 1, "loss.queue": 44, "eval.every": 5}
    options = {"teacher": tmp_path / "teacher", "student": "test_resnet", "set": short | {"compute.micro_batch": 6}}
    assert_graph_changes_nothing(tmp_path, photos, **options)
    assert len(replays) == 4


@pytest.mark.slow
def test_a_failure_of_the_data_saves_the_last_step_and_resumes_exactly(photos, tmp_path, replays, monkeypatch):
    require("timm")
    export(random_weights(), "huggingface", tmp_path / "teacher")
    short = {"steps": 6, "batch_size": 11, "crops.size": 32, "log_every": 1, "eval.every": 6, "compute.micro_batch": 6}
    options = {"teacher": tmp_path / "teacher", "student": "test_resnet", "set": short}
    shutil.copy(photos, data := tmp_path / "train.beton")
    unbroken, batches = fastload.train(data, out=tmp_path / "unbroken", **options), Pipeline.batches

    def failing(pipeline, requests):
        for number, batch in enumerate(batches(pipeline, requests)):
            if number == 7:
                raise FastloadError("The disk is gone.")
            yield batch

    with monkeypatch.context() as patch, pytest.raises(FastloadError, match="Step 3 is saved"):
        patch.setattr(Pipeline, "batches", failing)
        fastload.train(data, out=tmp_path / "broken", **options)
    assert_same_run(fastload.train(data, out=tmp_path / "broken", **options), unbroken)


class Allowing(Own):
    allows_cuda_graph = True


@pytest.mark.slow
def test_without_room_the_steps_go_on_uncaptured(tmp_path, replays, cuda, capsys):
    cuda.mem_get_info = lambda: (1 << 20, 1 << 40)
    assert_graph_changes_nothing(tmp_path, method=Allowing(), set={})
    assert (replays, capsys.readouterr().err.count("too little memory is free")) == ([], 1)


def test_a_batch_of_another_shape_is_refused(tmp_path, replays):
    class Shrinking(Allowing):
        def prepare(self, batch, micro_step):
            return [part[: 11 if micro_step.step == 4 else 12] for part in batch]

    with pytest.raises(
        FastloadError, match=r"batch\[0\] was \(12, 8\).*is \(11, 8\).*at step 5\. Pad.*\n.*cuda_graphs"
    ):
        fastload.train(method=Shrinking(), out=tmp_path)


class WithAPythonWeight(Allowing):
    def prepare(self, batch, micro_step):
        self.weight = 1 + micro_step.step / self.total_steps
        return batch

    def loss(self, batch):
        return super().loss(batch)[0] * self.weight


class WithATensorWeight(Allowing):
    def prepare(self, batch, micro_step):
        return batch, torch.full((), 1 + micro_step.step / self.total_steps)

    def loss(self, batch):
        return super().loss(batch[0])[0] * batch[1]


class WithANumberInTheBatch(WithATensorWeight):
    def prepare(self, batch, micro_step):
        return batch, micro_step.step


class WithAnArrayInTheBatch(WithATensorWeight):
    def prepare(self, batch, micro_step):
        return batch, np.ones(())

    def loss(self, batch):
        return super().loss((batch[0], float(batch[1])))


class WithATensorElsewhere(WithATensorWeight):
    """The graph's device is the CPU here, so the meta device stands for the host."""

    def prepare(self, batch, micro_step):
        return batch, torch.ones((), device="meta")

    def loss(self, batch):
        return super().loss((batch[0], torch.ones_like(batch[1], device="cpu")))


class ReplacingATensor(Allowing):
    def setup(self):
        self.weight = torch.ones(())

    def loss(self, batch):
        return super().loss(batch)[0] * self.weight

    def after_step(self, statistics):
        self.weight = 2 * self.weight


class ReadingTheStep(Allowing):
    def weighted_loss(self, batch, micro_step):
        self.is_late = micro_step.step == 700
        return super().weighted_loss(batch, micro_step)


class SeldomSkipping(Allowing):
    def loss(self, batch):
        return super().loss(batch)[0] * (random.random() > 1e-6)


class ReadingItsLoss(Allowing):
    def loss(self, batch):
        loss, _ = super().loss(batch)
        return loss / loss.item()


def problem_of(costs):
    how, phases = execution.choose(costs, ALONE, print, None)
    return captured.find_problem(costs, ALONE, how, phases[0], UNWATCHED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (WithATensorWeight, None),
        (WithAPythonWeight, "at step 501, the .* differs"),
        (ReplacingATensor, "differs from the uncaptured one"),
        (ReadingTheStep, "reads micro_step.step"),
        (SeldomSkipping, "random numbers on the host"),
        (ReadingItsLoss, "the step waits for the GPU"),
        (WithANumberInTheBatch, r"batch\[1\] was 0, and is 1 at step 2\. Have `prepare` give it as a tensor"),
        (WithATensorElsewhere, r"in test_graphs.py:\d+, the loss uses batch\[1\], which is on the host"),
        (WithAnArrayInTheBatch, r"cannot follow changes in batch\[1\], a ndarray"),
    ],
)
def test_the_check_finds_what_a_graph_would_freeze(kind, problem):
    method = bind(kind(), RunContext(Own.Settings(batch_size=12), 1000))
    found = problem_of(Costs(method, open_own_data(method, ()), ALONE.device))
    assert found is None if problem is None else re.search(problem, found)


def test_the_check_passes_dinov2_and_would_find_a_frozen_temperature(monkeypatch):
    method = dinov2(from_set("batch_size=4", "model.drop_path=0.3", "loss.centering=centering"), 1000)
    costs = Costs(method, RANDOM_IMAGES, ALONE.device)
    assert problem_of(costs) is None

    real_prepare, real_loss = type(method).prepare, type(method).weighted_loss

    def prepare(self, batch, micro_step):
        self.temperature = self.schedule(micro_step.step)["teacher_temperature"]
        return real_prepare(self, batch, micro_step)

    def weighted_loss(self, batch, micro_step):
        return real_loss(self, batch._replace(teacher_temperature=torch.full((), self.temperature)), micro_step)

    monkeypatch.setattr(type(method), "prepare", prepare)
    monkeypatch.setattr(type(method), "weighted_loss", weighted_loss)
    assert "at step 501" in problem_of(costs)


def test_asking_for_a_graph_on_the_cpu_is_refused(tmp_path):
    with pytest.raises(FastloadError, match="cuda_graphs=true needs a GPU"):
        fastload.train(method=Allowing(), set={"compute.cuda_graphs": True}, out=tmp_path)
