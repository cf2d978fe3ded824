import ctypes
import itertools
import json
import os
import platform
import select
import struct
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastload import Beton, CenterCrop, FastloadError, Loader, MultiCrop, Supervised
from fastload.loader.augment.planner import Planner
from fastload.loader.io.image_set import ImageSet
from fastload.loader.native.jpeg import library
from fastload.loader.order.steps import Steps
from fastload.loader.outputs.choice import outputs_of
from fastload.loader.pipeline.engine import NativeEngine, Work
from fastload.loader.pipeline.prefetch import Pipeline
from tests.loader.reference import plan_of
from tests.loader.views import crops_of
from tests.pictures import encoded, picture, write_beton
from tests.skipping import OTHER_HARDWARE

SMALL = MultiCrop(global_size=24, local_size=12, local_crops=3)


def small(path, **options):
    return Loader(path, **{"recipe": SMALL, "batch_size": 12, **options})


def joined(loaders):
    """Per step, the ranks' tensors joined in rank order."""
    tensors = [[[batch.indices, batch.labels, *crops_of(batch)] for batch in loader] for loader in loaders]
    return [[torch.cat(parts) for parts in zip(*step, strict=True)] for step in zip(*tensors, strict=True)]


def ranks(path, count, **options):
    return [small(path, batch_size=12 // count, rank=rank, world_size=count, **options) for rank in range(count)]


def same(ours, theirs):
    return len(ours) == len(theirs) and all(all(map(torch.equal, a, b)) for a, b in zip(ours, theirs, strict=True))


def test_shapes_and_labels(photos):
    batch = next(iter(Loader(photos, batch_size=4)))
    (global_crops, local_crops), labels = batch
    assert (global_crops.shape, local_crops.shape) == ((2, 4, 3, 224, 224), (8, 4, 3, 96, 96))
    assert torch.equal(labels, batch.indices % 7)
    assert next(iter(Loader(photos, recipe=Supervised(size=32), batch_size=4))).images.shape == (4, 3, 32, 32)


@pytest.mark.parametrize("order", ["random", "paged", "sequential"])
@pytest.mark.parametrize("drop_last", [True, False])
def test_batches_depend_on_neither_workers_nor_ranks(photos, order, drop_last):
    options = {"order": order, "drop_last": drop_last}
    alone = joined([small(photos, num_workers=1, **options)])
    indices = torch.cat([step[0] for step in alone]).tolist()
    assert len(indices) == len(set(indices)) == (48 if drop_last else 53)
    assert len(alone) == len(small(photos, **options))
    for count, workers in ((1, 5), (2, "auto"), (3, 0), (12 if drop_last else 4, 2)):
        assert same(joined(ranks(photos, count, num_workers=workers, **options)), alone)


@pytest.mark.parametrize(
    ("count", "last_sizes"), [(4, [[3] * 4, [2, 1, 1, 1]]), (6, [[2, 2, 2, 1, 1, 1], [2, 2, 1, 1, 1, 1]])]
)
def test_evaluation_gives_each_sample_once_and_no_empty_batch(photos, count, last_sizes):
    loaders = ranks(photos, count, recipe=CenterCrop(size=8))
    ours, alone = (
        [torch.cat(parts) for parts in zip(*joined(each), strict=True)]
        for each in (loaders, ranks(photos, 1, recipe=CenterCrop(size=8)))
    )
    assert ours[0].tolist() == list(range(53))
    assert same([ours], [alone])
    assert [[len(batch.labels) for batch in step] for step in zip(*loaders, strict=True)][-2:] == last_sizes


def test_any_epoch_is_split_into_batches_that_are_not_empty():
    for count, batch_size, world_size in itertools.product(range(1, 40), range(1, 5), range(1, 8)):
        if count < world_size:
            continue
        steps = Steps(0, count, batch_size, world_size, drop_last=False)
        batches = [steps.positions_of_rank(step, rank) for step in range(len(steps)) for rank in range(world_size)]
        assert [position for batch in batches for position in batch] == list(range(count))
        assert all(1 <= len(batch) <= max(batch_size, 2) for batch in batches)
        for step in range(len(steps)):  # A resumed epoch has the same steps.
            resumed = replace(steps, start=steps.start_of(step))
            assert list(map(resumed.positions, range(len(resumed)))) == list(
                map(steps.positions, range(step, len(steps)))
            )


def test_resuming_on_more_ranks_than_there_are_samples_left_loses_none(photos):
    first = small(photos, batch_size=52, recipe=CenterCrop(size=8))
    next(iter(first))
    resumed = ranks(photos, 3, recipe=CenterCrop(size=8))
    for loader in resumed:
        loader.load_state_dict(first.state_dict())
    assert [step[0].tolist() for step in joined(resumed)] == [[50, 51, 52]]


def test_each_loop_is_the_next_epoch_even_after_break(photos):
    loader, other = small(photos), small(photos)
    epochs = [joined([loader]) for _ in range(3)]
    assert not same(epochs[0], epochs[1])
    assert not same(epochs[0], joined([small(photos, seed=1)]))
    next(iter(other))
    assert same(joined([other]), epochs[1])
    other.set_epoch(0)
    assert same(joined([other]), epochs[0])


@pytest.mark.parametrize("order", ["random", "paged"])
@pytest.mark.parametrize("taken", [0, 1, 4])
def test_state_resumes_on_another_rank_count_without_replaying(photos, order, taken):
    unbroken, broken = small(photos, order=order), ranks(photos, 2, order=order)[1]
    for loader in (unbroken, broken):
        loader.set_epoch(2)
    loop = iter(broken)
    for _ in range(taken):
        next(loop)
    resumed = ranks(photos, 3, order=order)
    for loader in resumed:
        loader.load_state_dict(json.loads(json.dumps(broken.state_dict())))
        loader.set_epoch(2)
    assert same(joined(resumed), joined([unbroken])[taken:])
    assert resumed[0].stats()["images"] == 4 * (4 - taken)
    assert same(joined(resumed), joined([unbroken]))


@pytest.mark.parametrize("order", ["random", "paged"])
def test_state_resumes_with_another_global_batch(photos, order):
    first, second = (small(photos, order=order, batch_size=size, drop_last=False) for size in (12, 5))
    seen = next(iter(first)).indices.tolist()
    second.load_state_dict(first.state_dict())
    assert sorted(seen + [index for batch in second for index in batch.indices.tolist()]) == list(range(53))


def test_a_foreign_state_is_refused(photos):
    loader = small(photos)
    for change, message in (({"seed": 1}, "seed 1"), ({"data": "x"}, "data 'x'"), ({"version": 9}, "Upgrade")):
        with pytest.raises(FastloadError, match=message):
            loader.load_state_dict(loader.state_dict() | change)
    with pytest.raises(FastloadError, match="not a loader state"):
        loader.load_state_dict({})


def test_any_view_of_a_batch_stays_valid(photos):
    loader = small(photos, batch_size=4)
    kept = [(batch.images[0][1, 2], batch.images[1].numpy(), batch.images[0][1, 2].clone(), batch.images[1].clone())
            for number, batch in enumerate(loader) if number % 3 == 0]  # fmt: skip
    for _ in loader:
        pass
    assert all(torch.equal(view, a) and (array == b.numpy()).all() for view, array, a, b in kept)


@pytest.mark.parametrize("order", ["random", "paged"])
def test_leaving_a_loop_leaks_no_thread_or_file(photos, order):
    loader = small(photos, num_workers=3, order=order)
    threads, files = threading.active_count(), len(os.listdir("/dev/fd"))  # noqa: PTH208
    for _ in loader:
        assert threading.active_count() >= threads + 3
        break
    assert threading.active_count() == threads
    loop = iter(loader)
    next(loop)
    loader.close()
    assert threading.active_count() == threads
    assert len(os.listdir("/dev/fd")) <= files  # noqa: PTH208


def test_a_damaged_sample_is_named(tmp_path):
    images = [encoded(picture(seed)) for seed in range(20)]
    images[13] = images[13][:-300]
    loader, threads = small(write_beton(tmp_path / "a.beton", images), drop_last=False), threading.active_count()
    with pytest.raises(FastloadError, match=r"Sample 13 \(folder/13.jpg\) of .*a.beton is damaged"):
        list(loader)
    assert threading.active_count() == threads


def test_a_dead_worker_is_noticed(photos, monkeypatch):
    monkeypatch.setattr(library, "decoder_record", lambda: 1 / 0)
    with pytest.raises(FastloadError, match="worker died: ZeroDivisionError"):
        list(small(photos))


def test_a_converted_folder_gives_its_splits(tmp_path):
    for split, count in (("train", 5), ("val", 3)):
        write_beton(tmp_path / f"{split}.beton", [picture(0)] * count)
    assert [len(Loader(tmp_path, batch_size=1, split=split)) for split in (None, "val")] == [5, 3]
    for path, message in ((tmp_path, "split cannot be 'test'"), (tmp_path / "val.beton", "Name the folder")):
        with pytest.raises(FastloadError, match=message):
            Loader(path, split="test")


def test_transform_gets_each_batch(photos):
    loader = small(photos, transform=lambda batch: (batch.images[0].shape, batch.labels + 1))
    shape, labels = next(iter(loader))
    assert (shape, labels.tolist()) == ((2, 12, 3, 24, 24), (next(iter(small(photos))).labels + 1).tolist())


def test_ffcv_files_with_other_fields(ffcv_files):
    path = ffcv_files / "other_fields.beton"
    for field, name in ((None, "sixteen_chars_xx"), ("score", "score"), ("tensor", "tensor")):
        batch = next(iter(Loader(path, recipe=CenterCrop(size=2, resize=2), dtype=torch.uint8, label_field=field)))
        assert batch.labels.tolist() == [
            torch.as_tensor(s[name], dtype=batch.labels.dtype).tolist() for s in Beton(path)
        ]
    assert batch.images[3].permute(1, 2, 0).tolist() == Beton(path)[3]["thumb"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 54}, "53 samples, fewer than one global batch"),
        ({"rank": 0, "world_size": 54, "drop_last": False}, "53 samples for 54 ranks"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"order": "randon"}, "Did you mean 'random'"),
        ({"num_workers": "many"}, "num_workers must be"),
        ({"dtype": torch.int64}, "dtype cannot be"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"world_size": 2}, "Pass rank"),
        ({"recipe": MultiCrop}, "recipe must be"),
        ({"image_field": "imag"}, "Did you mean 'image'"),
    ],
)
def test_wrong_arguments_are_named(photos, options, message):
    with pytest.raises(FastloadError, match=message):
        small(photos, **options)


@pytest.mark.skipif(
    not library.turbojpeg(),
    reason=f"{'needs TurboJPEG' if platform.machine() == 'x86_64' else OTHER_HARDWARE}: simplejpeg takes the GIL",
)
def test_workers_need_no_gil(photos):
    recipe = SMALL.model_copy(update={"randaugment": (4, 9), "stain_probability": 0.5, "erase_probability": 0.5})
    images, planner = ImageSet(Beton(photos)), Planner(recipe.views(), recipe.mean, 0)
    engine = NativeEngine(outputs := outputs_of(images, recipe, planner, torch.uint8))
    engine.set_workers(2)
    try:
        indices, pool = np.arange(53), engine._pool
        located = images.locate(indices)
        work = outputs[0], located.samples["image"], plan_of(Beton(photos), recipe, indices)
        engine.submit(*work)()
        poll = ctypes.PyDLL(None).poll  # keeps the GIL while it waits
        pending = engine.submit(*work)
        assert poll(struct.pack("ihh", pool._reports, select.POLLIN, 0), 1, 60_000) == 1
        assert pending()[1].decode_s > 0
    finally:
        engine.stop()


@pytest.mark.parametrize(
    ("consumer_s", "wait_s", "warns"), [(2e-5, 0.05, False), (0.002, 3, False), (0.004, 0.05, True)]
)
def test_only_a_loop_that_works_is_told_of_a_slow_loader(photos, consumer_s, wait_s, warns):
    told = []
    pipeline = Pipeline(ImageSet(Beton(photos)), SMALL, batch_size=4, num_workers=1, on_advice=told.append)
    busy_s = consumer_s + wait_s
    for _ in range(100):
        pipeline._account(4, Work(0, busy_s, 0, busy_s, busy_s), consumer_s, wait_s, busy_s, collate_s=wait_s / 10)
    assert len(told) == warns


def test_a_loader_that_cannot_keep_up_says_so_once(photos, caplog, monkeypatch):
    """The clock is the test's own: a worker needs a second for a batch, and the loop a tenth."""
    clock, finish = SimpleNamespace(now=0.0), Pipeline._finish
    clock.perf_counter, clock.process_time = lambda: clock.now, lambda: clock.now

    def finish_in_a_second(*arguments):
        batch, work, collate_s = finish(*arguments)
        clock.now += 1
        return batch, Work(*(seconds / work.worker_s for seconds in work[:3]), worker_s=1, cpu_s=1), collate_s

    monkeypatch.setattr("fastload.loader.pipeline.prefetch.time", clock)
    monkeypatch.setattr(Pipeline, "_finish", finish_in_a_second)
    loader = small(photos, batch_size=2, num_workers=1)
    for _ in loader:
        clock.now += 0.1
    stats = loader.stats()
    assert caplog.messages == [stats["advice"]]
    assert "cannot keep up: 91% of the time" in stats["advice"]
    assert "cores" in stats["advice"]
    assert all(stats[f"{stage}_s"] > 0 for stage in ("read", "decode", "render", "wait"))
