import json
import sys
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fastload
from fastload import FastloadError, RankAwareSampler
from fastload.training.advanced_method import RunContext, bind
from fastload.training.data.opening import open_own_data
from fastload.training.planning import execution
from fastload.training.planning.costs import Costs
from tests import commands
from tests.commands import final_state, finished, free_address, metric_lines, on_nodes, settings, started
from tests.conftest import require
from tests.methods.own import Clamped, Network, Own, Points, loss_of
from tests.training.learners import ALONE

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
OWN = f"{Path(__file__).with_name('own.py')}:Own"


def plain_loop():
    """The same run in plain PyTorch."""
    torch.manual_seed(5)
    model, data, losses = Network(), Points(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    loader = DataLoader(data, 12, sampler=RankAwareSampler(data, batch_size=12))
    for batch in islice(chain(loader, loader), 7):
        optimizer.zero_grad()
        losses.append(loss_of(model, *batch)[0])
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict(), [loss.item() for loss in losses]


def assert_is_the_plain_loop(run):
    weights, losses = plain_loop()
    torch.testing.assert_close(fastload.load_model(run, method=Own()).state_dict(), weights, rtol=1e-3, atol=1e-5)
    assert [line["loss"] for line in metric_lines(run)] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("changes", [{}, {"compute.micro_batch": 5, "compute.activation_checkpointing": True}])
def test_it_is_a_plain_loop_over_the_rank_aware_sampler(tmp_path, changes):
    assert_is_the_plain_loop(fastload.train(method=Own(), set=changes, out=tmp_path))
    assert "&lt;b&gt;right" in (tmp_path / "report.html").read_text()
    state = final_state(tmp_path)
    assert (state["student.is_used"].dtype, state["student.offset"].dtype) == (torch.bool, torch.float64)


def test_it_resumes_on_sharded_nodes_and_stays_the_plain_loop(tmp_path):
    fastload.train(method=Own(), stop_after=2, out=tmp_path / "0")
    command = ["train", "--method", OWN, "--procs-per-node", 2, *settings(compute__micro_batch=2, data__num_workers=1)]
    on_nodes(command, [tmp_path / "0", tmp_path / "1"])
    assert_is_the_plain_loop(tmp_path / "1")


@pytest.mark.slow
def test_dropout_resumes_exactly(tmp_path):
    for name, stops in {"unbroken": [None], "resumed": [3, None]}.items():
        for stop in stops:
            fastload.train(method=Own(), set={"dropout": 0.3}, stop_after=stop, out=tmp_path / name)
    torch.testing.assert_close(final_state(tmp_path / "resumed"), final_state(tmp_path / "unbroken"), rtol=0, atol=0)
    assert metric_lines(tmp_path / "resumed")[0]["loss"] != pytest.approx(plain_loop()[1][0], rel=1e-3)


@pytest.mark.slow
def test_weights_that_after_step_changes_stay_changed_when_sharded(tmp_path):
    commands.fastload(
        "train", "--method", OWN.replace(":Own", ":Clamped"), "--procs-per-node", 2, "--out", tmp_path / "2"
    )
    fastload.train(method=Clamped(), out=tmp_path / "1")
    sharded, alone = final_state(tmp_path / "2"), final_state(tmp_path / "1")
    assert sharded["student.first.weight"].abs().max() == sharded["student.blocks.1.0.weight"].abs().max() == 0.125
    torch.testing.assert_close(sharded, alone, rtol=1e-3, atol=1e-5)


def test_calling_a_child_is_refused_only_where_weights_are_sharded():
    method = variant(loss=lambda self, batch: self.model.first(batch[0]).sum())
    method = bind(method, RunContext(Own.Settings(), 1))
    costs = Costs(method, open_own_data(method, ()), ALONE.device)
    execution.choose(costs, ALONE, print)
    with pytest.raises(FastloadError, match="calls the layer first directly"):
        execution.choose(costs, replace(ALONE, shards=2), print)


def test_a_layer_in_eval_mode_stays_so_and_a_schedule_may_be_partial(tmp_path):
    def build(_):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(8).eval(), torch.nn.BatchNorm1d(8))

    state = final_state(fastload.train(method=variant(build=build, schedule=lambda *_: {"lr": 0.5}), out=tmp_path))
    assert [bool(state[f"student.{layer}.running_mean"].any()) for layer in "01"] == [False, True]
    assert {line["lr"] for line in metric_lines(tmp_path)} == {0.5}


def test_a_plain_method_may_override_and_extend_the_advanced_members(tmp_path):
    class Doubled(Own):
        def choose_settings(self, options):
            return super().choose_settings(options).changed({"steps": 2})

        def weighted_loss(self, batch, micro_step):
            loss, statistics = super().weighted_loss(batch, micro_step)
            return loss, 2 * statistics

    lines = metric_lines(fastload.train(method=Doubled(), out=tmp_path))
    assert [line["loss"] / 2 for line in lines] == pytest.approx(plain_loop()[1][:2], rel=1e-4)


def test_the_object_stays_as_its_constructor_left_it(tmp_path):
    class Given(Own):
        def __init__(self, model):
            self.model = model

        def build(self):
            return self.model

    torch.manual_seed(5)
    method = Given(model := Network())
    assert_is_the_plain_loop(fastload.train(method=method, out=tmp_path))
    assert (type(method), vars(method)) == (Given, {"model": model})


def variant(**members):
    return type("Own", (Own,), members)()


@pytest.mark.slow
def test_changed_code_and_data_are_named_on_resuming(tmp_path):
    first, second = Own(), Own()
    first.margin, second.margin = 1.0, 50.0
    fastload.train(method=first, stop_after=1, out=tmp_path)
    wider, other = Network(), Points()
    wider.unused, other.x = torch.nn.Linear(8, 9), other.x.flip(0)
    for method, message in [
        (variant(build=lambda _: wider), r"student.unused.weight: was \(8, 8\), is now \(9, 8\)"),
        (variant(dataset=lambda *_: other), "on other data"),
        (second, "margin: was 1.0, is now 50.0"),
        (None, 'pass method="tests.methods.own:Own"'),
    ]:
        with pytest.raises(FastloadError, match=message):
            fastload.train(method=method, out=tmp_path)
    with pytest.raises(FastloadError, match="only its method"):
        fastload.load_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "message"),
    [
        (variant(build=lambda _: None), "must return a torch.nn.Module"),
        (variant(build=lambda _: Network().double()), "float64 parameter"),
        (variant(build=lambda _: Network().requires_grad_(False)), "nothing can learn"),
        (variant(loss=lambda self, batch: self.model(batch[0])), "must return one number"),
        (variant(loss=lambda self, batch: (self.model(batch[0]).sum(), {"step": 1})), "logs 'step' itself"),
        (variant(dataset=lambda *_: iter(Points())), "integer indexing"),
        (variant(backbone=lambda _: Network()), "self.model, self.averaged or a submodule"),
        (variant(setup=lambda self: torch.nn.init.zeros_(self.model.first.bias)), "freeze them in `build`"),
        (variant(setup=lambda self: self.model.first.requires_grad_(False)), "freeze them in `build`"),
        (variant(after_step=lambda self, _: self.model.requires_grad_(True)), "`build` settles that"),
        (variant(loss=lambda _, batch: Network()(batch[0]).sum()), "would never learn"),
        (variant(state=lambda _: {"count": torch.tensor(1)}), "a tensor that the method keeps"),
        (variant(state=lambda _: {"count": 1}), "a tensor that the method keeps"),
        (variant(group=lambda *_: fastload.Method.Group(rate="slow")), "gives no such value"),
        (variant(recipe=lambda _: print), "one of fastload's recipes"),
        (variant(Settings=dict), "fastload.Method.Settings"),
        (variant(defaults={"size_schedule": [[0, 8]]}), "data set of its own"),
        (variant(dataset=lambda *_: Path("missing").read_text()), "Cannot read missing"),
        ("distil", "Did you mean 'distill'"),
        ("no_such_module:Class", "there is no no_such_module"),
        ("tests.methods.own:Owm", "Did you mean 'Own'"),
        ("tests.methods.own:Points", "subclass of fastload.Method"),
    ],
)
def test_mistakes_are_named(tmp_path, method, message):
    with pytest.raises(FastloadError, match=message):
        fastload.train(method=method, out=tmp_path)


def test_the_base_class_itself_asks_for_build(photos, tmp_path):
    with pytest.raises(FastloadError, match=r"^Method needs a `build`"):
        fastload.train(photos, method=fastload.Method(), batch_size=4, out=tmp_path)


@pytest.mark.slow
def test_the_classifier_example_exports_its_logits(labelled, tmp_path):
    with started([sys.executable, EXAMPLES / "classifier.py", labelled], cwd=tmp_path) as process:
        [(output, log)] = finished(process)
    folder, images = tmp_path / output.strip(), torch.randn(2, 3, 64, 64)
    assert "k-NN accuracy" in log
    theirs = require("timm").create_model(f"local-dir:{folder}", pretrained=True).eval()
    ours = fastload.load_model(folder.parent, method=f"{EXAMPLES / 'classifier.py'}:Classifier")
    torch.testing.assert_close(ours(images), theirs(images))
    assert (ours(images).shape, fastload.load_model(folder.parent)(images).shape) == ((2, 7), (2, 512))


@pytest.mark.slow
def test_a_timm_model_that_cannot_be_rebuilt_is_not_exported_as_another(photos, tmp_path):
    class Odd(fastload.Method):
        def build(self):
            return require("timm").create_model("test_resnet", act_layer="gelu")

        def loss(self, batch):
            return self.model(batch.images).mean()

        def backbone(self):
            return self.model

    run = fastload.train(photos, method=Odd(), batch_size=4, set={"steps": 1, "eval.queries": 4}, out=tmp_path)
    with pytest.raises(FastloadError, match="only its method"):
        fastload.export(run, format="timm", out=tmp_path / "exported")


@pytest.mark.slow
def test_the_bert_example_takes_local_steps_and_sees_the_doctor(tmp_path):
    require("transformers")
    (tmp_path / "lines.txt").write_text("".join(f"line {n} of a text that repeats itself\n" for n in range(200)))
    arguments = [tmp_path / "lines.txt", "--method", f"{EXAMPLES / 'bert.py'}:MaskedBytes", "--sync-every", 4]
    folders = [tmp_path / "0", tmp_path / "1"]
    (_, log), _ = on_nodes(["train", *arguments, *settings(optim__peak_lr=3e-3)], folders)
    assert all(text in log for text in ("merging every 4 steps", "200 samples", "samples/s"))
    first, *_, last = metric_lines(folders[0])
    assert last["loss"] < 0.7 * first["loss"]
    ours, theirs = map(final_state, folders)
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items() if name.startswith("student."))

    doctor = [*commands.FASTLOAD, "doctor", *arguments, "--json", "--nodes", 2, "--addr", free_address()]
    with started(doctor, doctor) as nodes:
        report = json.loads(finished(nodes)[0][0])
    assert report["parameters"] == sum(tensor.numel() for name, tensor in ours.items() if name.startswith("student."))
    assert {row["choice"] for row in report["predictions"]} >= {"hybrid", "sync-every 8"}
    assert report["links"]["across"]["gbit_per_s"] > 0 < report["loader"]["images_per_s"]
