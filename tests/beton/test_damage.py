"""Flipping bytes: --verify finds every one, and nothing that reads a damaged file crashes."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from fastload import Beton, FastloadError, Loader, MultiCrop
from fastload.beton.inspection import find_damage
from tests.commands import fastload
from tests.pictures import encoded, picture, write_beton

RECIPE = MultiCrop(global_size=16, local_size=8, local_crops=2)


@pytest.fixture
def small(tmp_path):
    images = [encoded(picture(0, 20, 9)), picture(1, 3, 5), encoded(picture(2, 17, 30), progressive=True)]
    return write_beton(tmp_path / "a.beton", images, classes="abc", page_bytes=1024)


def flipped(path, offsets, seed=0):
    """Yields each offset while that byte of the file is changed."""
    random = np.random.default_rng(seed)
    with path.open("r+b", buffering=0) as file:
        for offset in map(int, offsets):
            file.seek(offset)
            [original] = file.read(1)
            for value in (original ^ int(1 << random.integers(8)), original):
                file.seek(offset)
                file.write(bytes([value]))
                if value != original:
                    yield offset


def test_verify_finds_any_flipped_byte_and_names_the_sample(small):
    beton = Beton(small)
    assert list(find_damage(beton, int)) == []
    starts, lengths = beton.structure.rows["image"]["pointer"].tolist(), beton.structure.lengths["image"].tolist()
    for offset in flipped(small, range(small.stat().st_size)):
        try:
            problems = list(find_damage(Beton(small), int))
        except FastloadError as error:
            problems = [str(error)]
        assert problems, offset
        for index in range(3):
            if 0 <= offset - starts[index] < lengths[index] or 0 <= offset - 2106 - 24 * index < 24:
                assert f"sample {index} " in problems[0].lower()


def survives(path):
    try:
        beton = Beton(path)
        list(Loader(beton, recipe=RECIPE, batch_size=len(beton) or 1, num_workers=1, dtype=torch.uint8))
        list(beton)
    except FastloadError:
        return False
    return True


@pytest.mark.slow
def test_a_flipped_bit_in_any_row_or_image_is_an_error(small):
    parsed = Beton(small).structure
    spans = zip(parsed.rows["image"]["pointer"].tolist(), parsed.lengths["image"].tolist(), strict=True)
    offsets = [*range(2106, 2178), *(at for start, length in spans for at in range(start, start + length, 5))]
    for _ in flipped(small, offsets):
        for read in (lambda: Loader(small, recipe=RECIPE, batch_size=3, num_workers=1), lambda: Beton(small)):
            with pytest.raises(FastloadError):
                list(read())


@pytest.mark.slow
def test_ffcv_files_survive_flips_in_their_structure(ffcv_files, tmp_path):
    (path := tmp_path / "a.beton").write_bytes((ffcv_files / "other_fields.beton").read_bytes())
    descriptors = [24 + 1041 * field + at for field in range(7) for at in (0, 1, 17, 18, 24, 25, 273, *range(281, 295))]
    offsets = [*range(24), *descriptors, *range(7311, 7311 + 160), *range(6_291_456, 6_291_456 + 240)]
    outcomes = [survives(path) for _ in flipped(path, offsets)]
    assert 20 < sum(outcomes) < len(outcomes) - 20


@pytest.mark.parametrize("size", [(9, 20), (2000, 900), (1, 1), (65_535, 65_535)])
def test_a_row_that_disagrees_with_its_jpeg_is_named(small, size):
    with small.open("r+b") as file:
        file.seek(2107)
        file.write(np.array(size, "<u2").tobytes())
    with pytest.raises(FastloadError, match=r"Sample 0 \(folder/0.jpg\)"):
        list(Loader(small, recipe=RECIPE, batch_size=3))


def test_inspect(small, tmp_path):
    facts = json.loads(fastload("inspect", small, "--json", "--verify", "--preview", tmp_path / "sheet.png")[0])
    assert (facts["samples"], facts["classes"], facts["problems"]) == (3, ["a", "b", "c"], [])
    assert facts["images"]["image"]["height"] == {"min": 5, "median": 9, "max": 30}
    assert np.asarray(Image.open(tmp_path / "sheet.png"))[:144, 148:292].std() > 5
    (tmp_path / "train.beton").write_bytes(small.read_bytes())
    for _ in flipped(small, [3072 + 100]):
        assert "Sample 0 (folder/0.jpg)" in fastload("inspect", tmp_path, "--verify", status=1)[1]
