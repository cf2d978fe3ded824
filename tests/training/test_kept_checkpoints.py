"""A run keeps its best checkpoint beside the last two: in its folder, on every node, and in its mirror."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fastload
from fastload import FastloadError
from fastload.runs import checkpoints
from fastload.runs.scores import best_scores
from tests.commands import metric_lines, on_nodes


class Collapsing(fastload.Method):
    """Its features are at their best at step 2. From then on, ever more of them are zero."""

    defaults = {"steps": 6, "batch_size": 12, "log_every": 1, "eval.every": 1, "crops.size": 8}  # noqa: RUF012

    def build(self):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 16, bias=False))

    def loss(self, batch):
        return 0 * self.model(batch.images).sum()

    def prepare(self, batch, micro_step):
        self.done = micro_step.step + 1
        return batch

    def after_step(self, statistics):
        weights = torch.randn(16, 192, generator=torch.Generator().manual_seed(0))
        weights[{1: 2, 2: 16, 3: 4, 4: 3}.get(self.done, 1) :] = 0
        self.model[1].weight.copy_(weights)

    def backbone(self):
        return self.model


def train(photos, out, **options):
    return fastload.train(photos, method=Collapsing(), out=out, **options)


def features_in(checkpoint_path):
    return int(load_file(checkpoint_path)["student.1.weight"].any(1).sum())


def test_a_run_that_collapses_keeps_its_best_and_names_it(photos, tmp_path, capfd):
    train(photos, tmp_path, stop_after=2)
    assert "@best" not in capfd.readouterr().err
    train(photos, tmp_path)
    closing = capfd.readouterr().err.splitlines()[-1]
    assert closing.startswith("The best checkpoint is that of step 2, with effective rank")
    assert checkpoints.saved_steps(tmp_path) == [6, 5, 2]
    for which, features in {"@best": 16, "@2": 16, "@last": 1, "": 1}.items():
        model = fastload.load_model(f"{tmp_path}{which}", method=Collapsing())
        assert int(model[1].weight.any(1).sum()) == features
    with pytest.raises(FastloadError, match=r"no step '3'.* 2, 5, 6"):
        checkpoints.kept(tmp_path, "3")


def test_with_labels_accuracy_decides_and_scores_of_other_evaluations_are_not_compared():
    def line(step, accuracy, rank=1.0, on="val"):
        return {"step": step, "knn_top1": accuracy, "effective_rank": rank, "measured_on": on}

    lines = [line(0, 0.9), line(1, 0.5, 9), line(2, 0.7), line(3, 0.7), line(4, 0.8, None), line(5, 0.1)]
    lines += [line(6, 0.95, on="easier"), line(7, 0.92, on="easier")]
    assert [score.step for score in best_scores(lines, range(1, 8))] == [6, 3]


@pytest.mark.slow
def test_a_start_that_was_more_accurate_is_named(photos, tmp_path, capfd):
    train(photos, tmp_path, eval_data=photos, stop_after=5)
    lines = [line | {"knn_top1": 1.0 if line["step"] == 0 else 0.0} for line in metric_lines(tmp_path)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    train(photos, tmp_path, eval_data=photos)
    assert "the weights that the run started from, with k-NN accuracy 100.0%" in capfd.readouterr().err


def test_a_change_to_a_finished_run_is_named(photos, tmp_path, capfd):
    train(photos, tmp_path)
    train(photos, tmp_path, set={"log_every": 3})
    assert "these changes are kept:\n  log_every" in capfd.readouterr().err


def test_a_mirror_that_cannot_be_a_folder_is_refused(photos, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FastloadError, match=r"Cannot write to .*file/mirror.*mirror"):
        train(photos, tmp_path / "run", mirror=tmp_path / "file/mirror")


def test_a_refusal_to_resume_says_that_a_new_run_needs_a_new_mirror(photos, tmp_path):
    train(photos, tmp_path / "run", mirror=tmp_path / "mirror", stop_after=1)
    with pytest.raises(FastloadError, match=r"(?s)seed: was 0, is now 1.*a new run needs a new `mirror` too"):
        train(photos, tmp_path / "other", mirror=tmp_path / "mirror", set={"seed": 1})


@pytest.mark.slow
def test_another_evaluation_is_named_and_costs_no_best(photos, tmp_path, capfd):
    train(photos, tmp_path, stop_after=3)
    train(photos, tmp_path, eval_data=photos)
    assert "last evaluated on other images" in capfd.readouterr().err
    assert {2, 4} < set(checkpoints.saved_steps(tmp_path))
    assert checkpoints.kept(tmp_path, "best").step == 4


@pytest.mark.slow
def test_lost_metrics_do_not_cost_the_best(photos, tmp_path):
    train(photos, tmp_path, stop_after=4)
    (tmp_path / "metrics.jsonl").unlink()
    assert 2 in checkpoints.saved_steps(train(photos, tmp_path))


@pytest.mark.slow
def test_a_node_that_joins_later_gets_the_best_too(photos, tmp_path):
    train(photos, tmp_path / "old", stop_after=5)
    on_nodes(["train", photos, "--method", f"{__file__}:Collapsing"], [tmp_path / "old", tmp_path / "new"])
    assert features_in(checkpoints.kept(tmp_path / "new", "best").path) == 16


@pytest.mark.slow
def test_the_best_outlives_throwaway_machines(photos, tmp_path):
    mirror = tmp_path / "mirror"
    for machine, stop in enumerate((4, 5, None)):
        run = train(photos, tmp_path / str(machine), mirror=mirror, stop_after=stop)
    assert json.loads((mirror / "mirror.json").read_text())["steps"] == checkpoints.saved_steps(mirror) == [6, 5, 2]
    assert features_in(checkpoints.kept(run, "best").path) == 16
    assert [line["step"] for line in metric_lines(run)] == list(range(7))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_its_disk", [False, True])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()])
def test_a_damaged_checkpoint_in_the_mirror_is_sent_again(photos, tmp_path, keeps_its_disk, damage):
    mirror = tmp_path / "mirror"
    run = train(photos, tmp_path / "run", mirror=mirror)
    for step in (6, 2) if keeps_its_disk else (6,):
        damage(checkpoints.path_of(mirror, step))
    if not keeps_its_disk:
        shutil.rmtree(run)
    train(photos, run, mirror=mirror)
    assert [checkpoints.kept(mirror, which).step for which in ("best", "last")] == [2, 6]


@pytest.mark.slow
def test_a_damaged_local_checkpoint_does_not_replace_the_mirrors(photos, tmp_path):
    run = train(photos, tmp_path / "run", mirror=tmp_path / "mirror", stop_after=5)
    flip_a_bit(checkpoints.path_of(run, 2))
    train(photos, run, mirror=tmp_path / "mirror")
    assert features_in(checkpoints.kept(tmp_path / "mirror", "best").path) == 16
