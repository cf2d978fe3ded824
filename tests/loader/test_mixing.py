import numpy as np
import pytest
import torch
from scipy import stats
from timm.data import mixup as timm_mixup

from fastload import Loader, MultiCrop, Supervised
from fastload.loader.augment.mixup import draw, mix_all_at_once, mix_crops
from fastload.loader.augment.recipes import Mixing
from fastload.loader.augment.views import Group
from tests.loader.views import crops_of, pixels
from tests.pictures import picture, write_beton

USUAL = {"randaugment": (2, 9), "erase_probability": 0.25}
GROUP = Group(1, 20, 28)


def drawn(mixup, cutmix, probability=1.0, indices=range(20_000)):
    return draw(Mixing(mixup, cutmix, probability), 0, 0, np.asarray(indices), GROUP)


def test_images_and_labels_are_timms_on_the_same_choices(photos, monkeypatch):
    plain, mixed = (
        next(iter(Loader(photos, recipe=Supervised(size=(20, 28), **USUAL, **more), batch_size=40)))
        for more in ({}, {"mixup": 0.8, "cutmix": 1.0, "mix_probability": 0.9})
    )
    mix = drawn(0.8, 1.0, 0.9, plain.indices)
    assert 10 < np.count_nonzero(mix.taken) < 30
    for rows in np.arange(40).reshape(20, 2):  # In a batch of two, timm's partners are ours.
        theirs = timm_mixup.Mixup(0.8, 1.0, mode="elem", label_smoothing=0, num_classes=7)
        is_cut = (mix.taken[rows] == 0) & (mix.partners_share[rows] > 0)
        boxes = iter(np.rint(mix.boxes[rows[is_cut]] * (28, 20, 28, 20)).astype(int)[:, [1, 3, 0, 2]])
        monkeypatch.setattr(timm_mixup, "rand_bbox", lambda *_, boxes=boxes, **__: next(boxes))
        # For CutMix, timm works the share out from the box.
        theirs._params_per_elem = lambda _, rows=rows, is_cut=is_cut: (
            np.where(is_cut, 0.5, 1 - mix.taken[rows]),
            is_cut,
        )
        images, labels = theirs(plain.images[rows], plain.labels[rows])
        torch.testing.assert_close(mixed.images[rows], images)
        torch.testing.assert_close(mixed.labels[rows], labels)


@pytest.mark.parametrize("alpha", [0.1, 0.8, 4])
def test_shares_are_distributed_as_timms(alpha):
    np.random.seed(0)
    taken = drawn(alpha, 0).taken
    assert stats.kstest(taken[taken < 0.5], lambda x: 2 * stats.beta.cdf(x, alpha, alpha)).pvalue > 1e-3
    assert np.mean(taken < 0.5) == pytest.approx(0.5, abs=0.015)
    theirs = [1 - timm_mixup.cutmix_bbox_and_lam((20, 28), share)[1] for share in np.random.beta(alpha, alpha, 4000)]
    assert stats.ks_2samp(drawn(0, alpha).partners_share.round(6), np.round(theirs, 6)).pvalue > 1e-3


@pytest.mark.parametrize("order", ["random", "paged"])
@pytest.mark.parametrize(("world_size", "batch_size"), [(3, 5), (15, 1), (2, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_do_not_depend_on_the_number_of_ranks(photos, order, world_size, batch_size, dtype):
    recipe = MultiCrop(global_size=13, local_size=6, local_crops=1, mixup=0.8, cutmix=1.0, **USUAL)
    options = {"order": order, "dtype": dtype, "num_workers": 1}
    whole = pixels(photos, recipe, batch_size=world_size * batch_size, **options)
    ranks = [
        pixels(photos, recipe, batch_size=batch_size, rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]
    # The epoch is compared as a whole, since 15 ranks move the border between its last two steps.
    joined = [batch for step in zip(*ranks, strict=True) for batch in step]
    ours, theirs = ([[*crops_of(b), b.labels, b.indices] for b in batches] for batches in (joined, whole))
    for our_pieces, their_pieces in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
        assert torch.equal(torch.cat(our_pieces), torch.cat(their_pieces))
    torch.testing.assert_close(torch.cat([batch.labels.sum(1) for batch in joined]), torch.ones(53))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_the_way_for_gpus_gives_the_same(dtype):
    crops = (torch.rand(2, 30, 3, 20, 28, generator=torch.Generator().manual_seed(0)) * 255).to(dtype)
    mix, at_once = drawn(0.8, 1.0, 0.8, range(30)), crops.clone()
    mix_crops(crops, mix)
    mix_all_at_once(at_once, mix.taken, np.rint(mix.boxes * (28, 20, 28, 20)).astype(np.int64))
    assert torch.equal(crops, at_once)


def test_an_image_without_a_label_adds_nothing_to_the_labels(tmp_path):
    def labels(*given):
        path = write_beton(tmp_path / "a.beton", [picture(0)] * 2, given)
        return next(iter(pixels(path, Supervised(size=4, mixup=1), order="sequential"))).labels

    both = labels(0, 1)
    assert torch.equal(labels(-1, 1), both * torch.tensor([0, 1]))
    assert labels(-1, -1).tolist() == [-1, -1]
