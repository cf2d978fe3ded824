"""What surrounds the compiler. These use Dynamo without Inductor; tests/test_traces.py compiles for real."""

import copy
import weakref
from contextlib import closing

import pytest
import torch
from torch import nn

from fastload import FastloadError, train
from fastload.training.advanced_method import RunContext, bind
from fastload.training.checks import compiled
from fastload.training.config.settings import Execution
from fastload.training.data.feed import Feed, Phase
from fastload.training.data.opening import open_own_data
from fastload.training.planning import execution
from fastload.training.planning.costs import Costs
from fastload.training.train_step import TrainStep
from tests.commands import final_state
from tests.methods.own import Own
from tests.methods.test_distill import saved_by_timm
from tests.training.learners import ALONE, RANDOM_IMAGES, beton_data, dinov2, from_set, started_learner

pytestmark = pytest.mark.slow


@pytest.fixture
def compile_with(monkeypatch):
    real = torch.compile

    def use(backend):
        monkeypatch.setattr(torch, "compile", lambda function, options, **how: real(function, backend=backend, **how))

    torch.compiler.reset()
    yield use
    torch.compiler.reset()


@pytest.mark.parametrize(
    "assignments",
    [
        ["loss.centering=centering", "batch_size=11"],
        ["separate_ibot_head=true", "batch_size=3", "model.positions=rotary"],
    ],
)
def test_uneven_micro_batches_are_padded_without_recompiling_or_changing_the_step(photos, compile_with, assignments):
    compile_with("eager")
    settings = from_set("model.drop_path=0.3", "data.order=random", *assignments)
    slots = ALONE.micro_batches(settings.batch_size, 4 if settings.batch_size > 4 else 2)
    assert len(set(map(len, slots))) == 2

    def steps(how):
        train_step = started_learner(settings, how, total_steps=3)
        feed = Feed(beton_data(photos, settings), train_step.method, [Phase(range(3), settings.crops, slots, None)])
        with closing(feed.micro_batches(range(3))) as batches:
            for step in range(3):
                with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                    # The first step is one micro-batch, so that the other size comes after compiling has ended.
                    sums = train_step.accumulate_gradients(batches, len(slots) if step else 1)
                    yield sums[0].clone(), train_step.update(*sums, step)

    for (gradient, measures), (expected, expected_measures) in zip(
        list(steps(Execution(compiled=True))), list(steps(Execution())), strict=True
    ):
        assert (gradient - expected).norm() <= 1e-3 * expected.norm()
        torch.testing.assert_close(measures, expected_measures, rtol=1e-3, atol=1e-5)


def costs(*assignments):
    return Costs(dinov2(from_set(*assignments)), RANDOM_IMAGES, ALONE.device)


def noting(method, references):
    def wrapper(train_step):
        references.append(weakref.ref(train_step.trained.moving.master))
        method(train_step)

    return wrapper


def failing(graph, inputs):
    raise RuntimeError("no kernel for this")


def miscompiling(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is torch.nn.functional.gelu:
            node.target, node.kwargs = torch.nn.functional.relu, {}
    graph.recompile()
    return graph.forward


@pytest.mark.parametrize(
    ("backend", "warning"), [("eager", None), (failing, "no kernel for this"), (miscompiling, "differs from the eager")]
)
def test_auto_falls_back_where_the_compiled_step_fails_its_check(compile_with, monkeypatch, backend, warning):
    compile_with(backend)
    monkeypatch.setattr(execution, "_compiles_by_default", lambda *_: True)  # as on a GPU
    said, learners = [], []
    monkeypatch.setattr(TrainStep, "initialise", noting(TrainStep.initialise, learners))
    chosen, _ = execution.choose(costs("batch_size=4", "model.layerscale=1e-5"), ALONE, said.append)
    assert chosen.compiled == (warning is None)
    assert [warning in text for text in said if text.startswith("Warning")] == [True] * bool(warning)
    assert [weights() for weights in learners] == [None, None]  # the check leaves its memory to the run


class Varying(Own):
    """Its batches differ in length, as those of text do."""

    def prepare(self, batch, micro_step):
        return [part[: 12 - micro_step.step] for part in batch]


def test_a_users_method_is_compiled_once_and_learns_as_it_does_eagerly(compile_with, tmp_path):
    graphs = []
    compile_with(lambda graph, inputs: graphs.append(inputs) or graph.forward)
    runs = [
        train(method=Varying(), set={"compute.compile": choice, "dropout": 0.2}, out=tmp_path / str(choice))
        for choice in (True, False)
    ]
    torch.testing.assert_close(*map(final_state, runs))
    rows = {len(tensor) for inputs in graphs for tensor in inputs if tensor.shape[1:] == (8,) and len(tensor) != 8}
    assert rows == {12}  # The later, shorter batches ran eagerly, since compiling would look like a hang.


def test_the_blocks_of_timms_students_and_teachers_are_compiled(compile_with, photos, tmp_path):
    learning = set()

    def noting_convolutions(graph, inputs):
        learning.update(
            tensor.requires_grad for tensor in inputs if isinstance(tensor, nn.Parameter) and tensor.ndim == 4
        )
        return graph.forward

    compile_with(noting_convolutions)
    saved_by_timm("test_convnext", tmp_path / "teacher")
    values = {"steps": 1, "batch_size": 4, "crops.size": 32, "compute.compile": True}
    train(photos, teacher=tmp_path / "teacher", student="test_convnext", set=values, out=tmp_path / "run")
    assert learning == {True, False}


def test_a_copy_of_a_compiled_module_computes_with_its_own_weights(compile_with):
    compile_with("eager")
    method = bind(Own(), RunContext(Own.Settings(), 1))
    train_step = TrainStep(method, ALONE, Execution(compiled=True))
    train_step.initialise()
    block = copy.deepcopy(train_step.method.model.blocks[0]).requires_grad_(False)
    for parameter in block.parameters():
        parameter.zero_()
    assert not block(torch.ones(2, 8)).any()


def in_fp32(graph, inputs):
    """It rounds less than the eager step, as fused kernels do."""

    def run(*arguments):
        with torch.autocast("cpu", enabled=False):
            return graph.forward(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in arguments))

    return run


def negating(graph, inputs):
    return lambda *arguments: [-tensor for tensor in graph.forward(*arguments)]


class DeepWithBatchNorm(Own):
    def build(self):
        blocks = (nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(12))
        return nn.Sequential(nn.Linear(8, 64), nn.Sequential(*blocks), nn.Linear(64, 8))


@pytest.mark.parametrize(
    ("backend", "allowance", "passes"), [(in_fp32, 1.5, True), (in_fp32, 0, False), (negating, 1.5, False)]
)
def test_the_check_allows_for_the_rounding_that_a_network_magnifies(
    compile_with, monkeypatch, backend, allowance, passes
):
    compile_with(backend)
    monkeypatch.setattr(compiled, "_TIMES_THE_ROUNDING", allowance)
    method = bind(DeepWithBatchNorm(), RunContext(Own.Settings(batch_size=48), 1))
    costs = Costs(method, open_own_data(method, ()), ALONE.device)
    phase = Phase(range(1), method.recipe(), [range(48)], None)
    problem = compiled.find_problem(costs, ALONE, Execution("bf16", compiled=True), phase)
    assert problem is None if passes else "differs from the eager" in problem


def test_an_explicit_choice_fails_instead(compile_with):
    compile_with(failing)
    with pytest.raises(FastloadError, match=r'no kernel for this.*"compute\.compile": False'):
        execution.choose(costs("batch_size=4", "compute.compile=true"), ALONE, print)
