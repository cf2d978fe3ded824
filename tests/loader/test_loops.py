"""The Loader under users' habits: several loops, saving at any moment, pickling, and Lightning."""

import pickle
import sys
import warnings

import pytest
import torch

from fastload import Loader, Supervised
from tests.commands import finished, started
from tests.conftest import require


def small(path, **options):
    return Loader(path, recipe=Supervised(size=8), batch_size=12, num_workers=1, **options)


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


@pytest.fixture(scope="module")
def epochs(photos):
    loader = small(photos)
    return [indices(loader) for _ in range(4)]


def test_two_loops_at_once_are_two_epochs(photos, epochs):
    loader = small(photos)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [indices(first), indices(second), indices(loader)] == epochs[:3]


@pytest.mark.parametrize("peek", [next, list])
def test_a_peek_changes_neither_the_loop_nor_the_next_epoch(photos, epochs, peek):
    loader, seen = small(photos), []
    for step, batch in enumerate(loader, 1):
        peek(iter(loader))
        seen.append(batch)
        if peek is next:
            assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 12 * step)
    assert indices(seen) == epochs[0]
    assert peek is list or indices(loader) == epochs[1]


def test_a_forgotten_iterator_does_not_hold_the_loader_back(photos, epochs):
    loader = small(photos)
    forgotten = iter(loader)
    next(forgotten)
    assert [indices(loader), indices(loader)] == epochs[1:3]
    assert loader.state_dict()["epoch"] == 3
    assert indices(forgotten) == epochs[0][1:]


@pytest.mark.parametrize("taken", [1, 4])
def test_a_state_resumes_past_an_unused_iterator_and_an_epochs_end(photos, epochs, taken):
    loader, resumed = small(photos), small(photos)
    loop = iter(loader)
    for _ in range(taken):
        next(loop)
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)
    assert indices(resumed) == (epochs[0][taken:] or epochs[1])


@pytest.mark.parametrize("order", ["random", "paged"])
def test_a_pickled_loader_continues_where_it_was(photos, order):
    loader = small(photos, order=order)
    loop = iter(loader)
    next(loop)
    for ours, theirs in zip(pickle.loads(pickle.dumps(loader)), loop, strict=True):
        assert torch.equal(ours.images, theirs.images)


SENT_TO_RANKS = """
import sys, fastload
def show(loader):
    sys.stdout.write(f"{loader.rank} {next(iter(loader)).indices.tolist()}\\n")
if __name__ == "__main__":
    loader = fastload.Loader(sys.argv[1], recipe=fastload.Supervised(size=8), batch_size=6)
    fastload.launch(show, args=(loader,), procs_per_node=2)
"""


def test_a_loader_made_before_its_process_group_is_split_among_the_ranks(photos, epochs, tmp_path):
    (tmp_path / "main.py").write_text(SENT_TO_RANKS)
    with started([sys.executable, tmp_path / "main.py", photos]) as process:
        lines = sorted(finished(process)[0][0].splitlines())
    assert lines == [f"0 {epochs[0][0][:6]}", f"1 {epochs[0][0][6:]}"]


@pytest.mark.parametrize(("saved_at", "limit"), [("epoch=1", 1.0), ("epoch=1", 3), ("step=6", 1.0), ("step=8", 1.0)])
def test_lightning_resumes_with_the_unbroken_runs_batches(photos, epochs, tmp_path, saved_at, limit):
    lightning = require("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen.append(batch.indices.tolist())
            return self.weight * batch.images.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(callbacks, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=4,
            accelerator="cpu",
            callbacks=callbacks,
            limit_train_batches=limit,
            default_root_dir=tmp_path,
            **quiet,
        )
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(model := Model(), small(photos), ckpt_path=checkpoint)
        return model.seen

    unit, _, number = saved_at.partition("=")
    when = {"every_n_train_steps": 2} if unit == "step" else {}
    unbroken = fit([lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, f"{{{unit}}}", save_top_k=-1, **when)])
    per_epoch = 4 if limit == 1.0 else limit
    assert unbroken == [batch for epoch in epochs for batch in epoch[:per_epoch]]
    assert fit([], tmp_path / f"{saved_at}.ckpt") == unbroken[int(number) if unit == "step" else 2 * per_epoch :]


def test_the_state_of_one_beton_has_the_newest_version(photos):
    state = Loader(photos, batch_size=4).state_dict()
    assert state["version"] == 2
