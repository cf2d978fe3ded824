"""The seam: views, subclasses, and a user's own operations."""

import pickle
from dataclasses import dataclass

import pytest
import torch
from torchvision.transforms import v2

from fastload import FastloadError, Loader, MultiCrop, Recipe, Supervised, View, Views, ops
from tests.loader.views import crops_of, empty_batch, pixels


def noisy(images, random):
    gains = torch.stack([torch.rand((), generator=generator) for generator in random]).view(-1, 1, 1, 1)
    return images * gains + random.randn(*images.shape[1:]) + random.randint(0, 9, 1, 1, 1) * random.rand(3, 1, 1)


NOISY = Views(View(size=8, count=2, ops=[ops.RandomResizedCrop(), noisy, noisy]), View(size=(4, 6), ops=[noisy]))


def test_multicrop_is_a_short_way_to_write_views(photos):
    def view(size, count, scale, blur, solarize):
        changes = (
            ops.ColorJitter(),
            ops.Grayscale(),
            ops.GaussianBlur(probability=blur),
            ops.Solarize(probability=solarize),
        )
        return View(size=size, count=count, ops=[ops.RandomResizedCrop(scale=scale), ops.HorizontalFlip(), *changes])

    written = Views(view(224, 2, (0.32, 1), (1, 0.1), (0, 0.2)), view(96, 8, (0.05, 0.32), 0.5, 0))
    ours, short = (next(iter(pixels(photos, recipe))).images for recipe in (written, MultiCrop()))
    assert all(torch.equal(*pair) for pair in zip(ours, short, strict=True))


def test_an_own_operation_follows_the_built_in_ones(photos):
    def view(*own):
        return Views(View(size=8, count=3, ops=[ops.RandomResizedCrop(), ops.ColorJitter(), *own]))

    plain, changed = (next(iter(pixels(photos, r))).images[0] for r in (view(), view(lambda images, _: 255 - images)))
    assert torch.equal(changed, 255 - plain)


def test_an_own_operation_resumes_exactly_on_other_ranks(photos):
    whole = Loader(photos, recipe=NOISY, batch_size=12)
    expected, first = list(whole), Loader(photos, recipe=NOISY, batch_size=6, rank=1, world_size=2)
    next(iter(first))
    ranks = [
        pickle.loads(pickle.dumps(Loader(photos, recipe=NOISY, batch_size=4, rank=r, world_size=3))) for r in range(3)
    ]
    for rank in ranks:
        rank.load_state_dict(first.state_dict())
    torch.manual_seed(123)
    for batch, *parts in zip(expected[1:], *ranks, strict=True):
        for crop, *pieces in zip(crops_of(batch), *map(crops_of, parts), strict=True):
            assert torch.equal(crop, torch.cat(pieces))


def test_each_crop_epoch_seed_and_operation_has_its_own_numbers(photos):
    drawn = []

    def note(images, random):
        drawn.extend(random.rand(2).tolist())
        return images

    for seed in range(2):
        loader = pixels(photos, Views(View(size=2, count=2, ops=[note, note]), View(size=2, ops=[note])), seed=seed)
        list(loader), list(loader)
    assert len(set(map(tuple, drawn))) == len(drawn) == 2 * 2 * 53 * 5


def test_an_empty_batch_and_an_unhashable_operation(photos):
    @dataclass
    class Scale:
        factor: float

        def __call__(self, images, random):
            return images * self.factor + random.rand(1, 1, 1)

    recipe = Views(View(size=4, ops=[Scale(2)]), mixup=1)
    *_, last = Loader(photos, recipe=recipe, batch_size=50, rank=1, world_size=2, drop_last=False, order="sequential")
    empty = empty_batch(Loader(photos, recipe=recipe, batch_size=4))
    assert (len(last.labels), empty.images[0].shape, empty.labels.shape) == (26, (1, 0, 3, 4, 4), (0, 7))
    assert {recipe: 1}[recipe]


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda x: None, "returned None"), (lambda x: x[:, :1], r"\(16, 1, 4, 4\)"), (lambda x: x / 2, "float32")],
)
def test_a_wrong_result_is_named(photos, result, message):
    def mine(images, random):
        return result(images)

    with pytest.raises(FastloadError, match=f"The operation mine got .*{message}"):
        next(iter(pixels(photos, Views(View(size=4, ops=[mine])))))


class Flip(ops.VerticalFlip):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: View(ops=[ops.HorizontalFlip(), ops.RandomResizedCrop()]), "RandomResizedCrop cannot follow Horiz"),
        (lambda: View(ops=[ops.RandomCrop(), ops.RandomCrop()]), "A view has one crop"),
        (lambda: View(ops=[noisy, ops.Grayscale()]), "Grayscale cannot follow noisy"),
        (lambda: View(ops=[ops.Rotate(), ops.Grayscale(), ops.VerticalFlip()]), "VerticalFlip cannot follow Rotate"),
        (lambda: View(ops=[ops.RandomErasing(), ops.Solarize()]), "Solarize cannot follow RandomErasing"),
        (lambda: View(ops=[ops.VerticalFlip]), r"Write VerticalFlip\(\)"),
        (lambda: View(ops=ops.VerticalFlip()), "give a list"),
        (lambda: View(ops=["flip"]), "'flip' is not an operation"),
        (lambda: View(ops=[lambda images: images]), r"does not take \(images, random\)"),
        (lambda: View(ops=[v2.RandomInvert()]), r"RandomInvert does not take \(images, random\)"),
        (lambda: View(ops=[Flip()]), "Flip is a subclass"),
        (lambda: View(count=3, ops=[ops.Solarize(probability=(0, 1))]), "2 probabilities for 3 crops"),
        (lambda: View(size=32, ops=[ops.CenterCrop(resize=31)]), "must be at least size"),
        (lambda: View(size=(5000, 3)), "4096"),
        (lambda: ops.VerticalFlip(p=1), "probability"),
        (lambda: ops.Rotate(30), "takes keywords only: degrees"),
        (lambda: Views(), "1 to 1,024 crops"),
        (lambda: Views(View(count=0)), "1 to 1,024 crops"),
        (lambda: Views([View()]), "one View after another"),
        (lambda: Recipe(), "Write a `views` method"),
        (lambda: Supervised(randaugment=(2, 11)), "randaugment"),
    ],
)
def test_what_cannot_be_rendered_is_refused_when_it_is_built(build, message):
    with pytest.raises(FastloadError, match=message):
        build()


def test_a_subclass_gets_its_settings_and_all_its_views(photos):
    class WithThumbnails(Supervised):
        thumbnails: int = 2

        def views(self):
            return [*super().views(), View(size=(3, 5), count=self.thumbnails)]

    class Greyer(Supervised):
        grey_probability: float = 1.0

    batch = next(iter(pixels(photos, WithThumbnails(size=8, thumbnails=3))))
    assert [view.shape for view in batch.images] == [(1, 16, 3, 8, 8), (3, 16, 3, 3, 5)]
    grey = next(iter(pixels(photos, Greyer(size=8)))).images
    assert torch.equal(grey[:, 0], grey[:, 2])


def test_a_subclass_that_would_be_ignored_is_refused():
    class Idle(MultiCrop):
        posterize_probability: float = 0.5

    class Tabular(Recipe):
        def views(self):
            return [(2, 224)]

    for kind, message in (
        (Idle, "no `views` method"),
        (Tabular, "a list of fastload.View"),
    ):
        with pytest.raises(FastloadError, match=message):
            kind()


def test_resizing_keeps_proportions_and_settings():
    smaller = Views(View(size=(96, 128), ops=[noisy]), View(size=40, count=3), mixup=0.5).resized(64, 8)
    assert (smaller.view_groups(), smaller.mixup, smaller.views()[0].ops) == ([(1, (48, 64)), (3, 16)], 0.5, (noisy,))
