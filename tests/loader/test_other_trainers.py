"""The Loader and its batches under the real Lightning, Fabric and accelerate, on one rank and on two."""

import copy
import gc
import json
import sys
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from fastload import Batch, FastloadError, Loader, MultiCrop
from tests.commands import finished, free_address, started
from tests.conftest import require
from tests.loader.trainers import indices, lightning_results, small

pytestmark = pytest.mark.filterwarnings("ignore")
ALL = list(range(53))


@pytest.fixture(scope="module")
def epochs(photos):
    loader = small(photos, batch_size=12)
    return [indices(loader) for _ in range(4)]


@pytest.fixture
def accelerate():
    module = require("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
    module.state.GradientState._reset_state()


def test_lightning_fits_validates_tests_and_predicts(photos, epochs):
    require("lightning")
    results = lightning_results(photos, batch_size=12)
    assert results["train"] == epochs[0] + epochs[1]
    assert [sum(results[stage], []) for stage in ("validate", "test")] == [ALL, ALL]  # noqa: RUF017
    assert results["mean"] == pytest.approx(26)
    # Prediction keeps the last batch, even of a loader that drops it in training.
    assert results["predict"][:4] == epochs[0]
    assert sorted(sum(results["predict"], [])) == ALL  # noqa: RUF017
    assert results["written"] == results["predict"]
    assert results["overfit"] == [ALL[:12]] * 2


def test_fabric_moves_batches_and_continues_from_a_state(photos, epochs):
    fabric = require("lightning").Fabric(accelerator="cpu")
    wrapped = fabric.setup_dataloaders(small(photos, batch_size=12))
    assert (len(wrapped), len(wrapped.dataset), wrapped.batch_size) == (4, 53, 12)
    assert [indices(wrapped), indices(wrapped)] == epochs[:2]
    for epoch, taken in ((0, 1), (1, 3), (1, 4)):
        wrapped = fabric.setup_dataloaders(loader := small(photos, batch_size=12))
        loader.load_state_dict(loader.state_dict() | {"epoch": epoch, "position": 12 * taken})
        expected = [batches for batches in (epochs[epoch][taken:], *epochs[epoch + 1 :]) if batches]
        assert [indices(wrapped), indices(wrapped)] == expected[:2]


@pytest.mark.parametrize("skipped", [0, 3, 4])
def test_skipped_batches_are_not_loaded_and_the_next_epoch_follows(photos, accelerate, skipped):
    loader, unbroken = small(photos, batch_size=12), small(photos, batch_size=12)
    for each in (loader, unbroken):
        each.set_epoch(2)
    rest = accelerate.skip_first_batches(loader, skipped)
    assert len(rest) == 4 - skipped
    for ours, theirs in zip(rest, list(unbroken)[skipped:], strict=True):
        assert torch.equal(ours.images, theirs.images)
    assert loader.stats()["batches"] == 4 - skipped
    assert loader.state_dict() == unbroken.state_dict()


def test_a_prepared_loader_keeps_its_state_and_ends_an_accumulation(photos, epochs, accelerate, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    accelerator, loader = accelerate.Accelerator(gradient_accumulation_steps=3), small(photos, batch_size=12)
    assert accelerator.prepare(loader) is loader
    accelerator.register_for_checkpointing(loader)
    stepped = []
    for step, (images, labels) in enumerate(loader):
        assert images.is_meta and labels.is_meta
        with accelerator.accumulate():
            stepped.append(accelerator.sync_gradients)
        if step == 0:
            accelerator.save_state(tmp_path)
    assert stepped == [False, False, True, True]
    accelerator.load_state(tmp_path)
    assert len(list(loader)) == 3
    accelerator.load_state(tmp_path)
    assert len(list(accelerator.skip_first_batches(loader, 1))) == 3, "the state and the skip name the same place"


def test_every_library_reaches_all_tensors_of_a_batch(photos, accelerate):
    batch = next(iter(Loader(photos, recipe=MultiCrop(global_size=8, local_size=4), batch_size=2)))
    batch.fields |= {"weight": torch.ones(2), "text": ["a", "b"]}
    moves = [
        accelerate.utils.send_to_device,
        require("lightning.fabric.utilities").move_data_to_device,
        lambda batch, device: pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch),
    ]
    for move in moves:
        moved = move(batch, "meta")
        assert isinstance(moved, Batch)
        assert all(tensor.is_meta for tensor in (*moved.images, moved.labels, moved.indices, moved.fields["weight"]))
        assert moved.fields["text"] == ["a", "b"]
    assert batch.labels.is_cpu
    with pytest.raises(TypeError):
        batch.to(torch.half)


def test_torch_pins_a_batch(photos, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # Real pinning needs a GPU.
    pinned = torch.utils.data._utils.pin_memory.pin_memory(next(iter(small(photos))))
    assert pinned.images.is_meta and pinned.labels.is_meta


def test_parts_that_cannot_work_apart_are_refused(photos, accelerate):
    loader = small(photos)
    steps = accelerate.data_loader.BatchSamplerShard(loader.batch_sampler, num_processes=2, process_index=1)
    for rebuilt in (DataLoader(loader.dataset, 2), DataLoader(loader.dataset, batch_sampler=steps, collate_fn=list)):
        with pytest.raises(FastloadError, match="Use the Loader itself"):
            list(rebuilt)
    with pytest.raises(TypeError, match="unexpected keyword argument 'shuffle'"):
        small(photos, shuffle=True)


def test_a_loader_is_copied_and_freed_like_any_object(photos, epochs):
    loader = small(photos, batch_size=12)
    assert list(loader.sampler) == sum(epochs[0], [])  # noqa: RUF017
    assert indices(copy.copy(loader)) == indices(loader) == epochs[0]
    assert list(loader.batch_sampler) == epochs[1]
    gc.disable()
    try:
        inside = weakref.ref(loader._runner)
        del loader
        assert inside() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_two_ranks_get_each_sample_once_under_every_trainer(photos, tmp_path):
    """With 13 samples a rank, the last global batch would have a single sample."""
    require("lightning"), require("accelerate")
    host, port = free_address().split(":")
    group = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    program = [sys.executable, "-m", "tests.loader.trainers", photos]
    commands = [["env", f"RANK={n}", f"LOCAL_RANK={n}", *program, tmp_path / f"{n}.json"] for n in range(2)]
    with started(*commands, env=group) as processes:
        finished(processes)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    def joined(name):
        return [first + second for first, second in zip(*(rank[name] for rank in ranks), strict=True)]

    in_order = [ALL[:26], ALL[26:40], ALL[40:]]
    alone = small(photos, batch_size=26)
    trained = indices(alone) + indices(alone)
    assert joined("train") == joined("sampler") == joined("fabric") == trained
    assert joined("validate") == joined("test") == joined("uneven") == in_order
    assert sorted(sum(joined("predict"), [])) == ALL  # noqa: RUF017
    assert joined("written") == joined("predict")
    assert joined("overfit") == [ALL[:26]] * 2
    assert joined("skipped") == trained[1:2]
    for rank in ranks:
        assert rank["mean"] == pytest.approx(26)
        assert rank["gathered"] == ALL
