"""The algorithms of `select`, on vectors in files, against brute force and scikit-learn."""

import numpy as np
import pytest
import torch

from fastload.inference import kmeans, neighbours
from fastload.inference.neighbours import Points
from fastload.inference.vectors import Rows
from fastload.selection import balancing, duplicates, hierarchy, reordering
from fastload.selection.resemblance import find_alike
from tests.conftest import require

CPU = torch.device("cpu")


def stored(path, vectors):
    vectors.astype(np.float32).tofile(path)
    return Points.all_of(Rows(path, vectors.shape[1:]))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def blobs(sizes, spread, seed=0, width=16):
    random, kinds = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    random.shuffle(kinds)
    return unit(
        random.normal(size=(len(sizes), width))[kinds] + spread * random.normal(size=(len(kinds), width))
    ), kinds


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(duplicates, "_MOST_AT_ONCE", 50)
    monkeypatch.setattr(reordering, "_REGION_BYTES", 170 * 64)
    for name, value in {"_QUERY_ROWS": {"cpu": 70}, "_BANK_ROWS": 130, "_BLOCK_BYTES": 300 * 64}.items():
        monkeypatch.setattr(neighbours, name, value)


@pytest.mark.parametrize("by_cells", [False, True])
def test_the_same_images_stay_as_in_a_walk_from_the_largest_down(tmp_path, monkeypatch, small_blocks, by_cells):
    if by_cells:
        monkeypatch.setitem(neighbours.MOST_EXACT_COMPARISONS, "cpu", 0)
        monkeypatch.setitem(neighbours._FEWEST_COMPARISONS_BY_CELLS, "cpu", 10_000)
    # The spread puts many cosines near the threshold, so there are chains, and far more than 16 copies of some.
    vectors, _ = blobs([400, 100, *[5] * 100, *[1] * 200], 0.2)
    random = np.random.default_rng(1)
    points = stored(tmp_path / "a", vectors)[random.random(len(vectors)) < 0.9]
    pixels = np.zeros(len(vectors), int)
    pixels[points.indices] = random.integers(5, size=len(points))
    cosines, expected = vectors @ vectors.T, []
    for index in sorted(points.indices, key=lambda index: -pixels[index]):
        if not (cosines[index, expected] >= 0.96 - neighbours.ROUNDING).any():
            expected.append(index)
    copies, is_exact = duplicates.find_copies(points, pixels[points.indices], 0.96, [CPU] * 2, tmp_path)
    assert is_exact != by_cells
    assert 300 < len(expected) < 700
    assert set(points.indices) - set(copies.second) == set(expected)
    assert set(copies.first) <= set(expected)
    assert (pixels[copies.first] >= pixels[copies.second]).all()
    assert copies.scores == pytest.approx(cosines[copies.first, copies.second], abs=1e-5)
    assert copies.scores.min() >= 0.96 - neighbours.ROUNDING
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_chain_is_thinned_and_does_not_collapse(tmp_path, small_blocks):
    angles = np.radians(np.arange(180))
    points = stored(tmp_path / "a", np.column_stack([np.cos(angles), np.sin(angles)]))
    copies, _ = duplicates.find_copies(points, np.ones(180, int), np.cos(np.radians(2.5)), [CPU], tmp_path)
    assert sorted(set(range(180)) - set(copies.second)) == list(range(0, 180, 3))


def test_of_equal_vectors_one_stays_at_a_threshold_of_one(tmp_path, small_blocks):
    vectors = np.tile(unit(np.random.default_rng(0).normal(size=(3, 1536))), (200, 1))
    copies, _ = duplicates.find_copies(stored(tmp_path / "a", vectors), np.arange(600), 1.0, [CPU], tmp_path)
    assert sorted(copies.second) == list(range(597))
    assert (copies.first == 597 + copies.second % 3).all()


def test_each_look_alike_gets_its_closest_image_of_all_sets(tmp_path, small_blocks):
    vectors, _ = blobs([3] * 300, 0.2)
    own, others = stored(tmp_path / "a", vectors[:500])[100:], vectors[500:]
    avoided = [stored(tmp_path / "b", others[:150]).rows, stored(tmp_path / "c", others[150:]).rows]
    cosines = vectors[:500] @ others.T
    expected = [index for index in own.indices if cosines[index].max() >= 0.95]
    alike = find_alike(own, avoided, 0.95, [CPU])
    assert 100 < len(expected) < 350
    assert (alike.second.tolist(), alike.first.tolist()) == (expected, cosines[expected].argmax(1).tolist())


def test_kmeans_is_as_good_as_scikit_learn_and_ends_at_a_fixed_point():
    vectors = blobs([50] * 30, 0.6)[0].astype(np.float32)
    centroids = kmeans.fit(torch.from_numpy(vectors), 30, np.random.default_rng(0), CPU, iterations=100)
    clusters, distances = kmeans.nearest(torch.from_numpy(vectors), centroids)
    library = require("sklearn.cluster").KMeans
    continued = library(30, init=centroids.numpy(), n_init=1).fit(vectors)
    assert clusters.tolist() == continued.labels_.tolist()
    assert float(distances.sum()) == pytest.approx(continued.inertia_, rel=1e-4)
    assert continued.inertia_ < 1.1 * library(30, n_init=1, random_state=0).fit(vectors).inertia_


def test_equal_points_share_a_centroid():
    points = torch.eye(3).repeat(20, 1)
    assert sorted(kmeans.fit(points, 10, np.random.default_rng(0), CPU).tolist()) == sorted(torch.eye(3).tolist())


@pytest.mark.parametrize("seed", range(20))
def test_every_cluster_shares_its_budget_evenly_among_its_children(seed):
    random, levels, members = np.random.default_rng(seed), [], 300
    for count in (40, 12, 4):
        _, clusters = np.unique((count * random.random(members) ** 3).astype(int), return_inverse=True)
        levels.append(clusters)
        members = clusters.max() + 1
    drawn = balancing.draw(levels, budget := int(random.integers(1, 301)), random)
    assert drawn.sum() == budget
    sizes, given = np.bincount(levels[0]), np.bincount(levels[0], drawn)
    for parents in [*levels[1:], np.zeros(members, int)]:
        for parent in set(parents):
            own_sizes, own_given = sizes[parents == parent], given[parents == parent]
            share = max(n for n in range(301) if np.minimum(n, own_sizes).sum() <= own_given.sum())
            assert set(own_given - np.minimum(share, own_sizes)) <= {0, 1}
        sizes, given = np.bincount(parents, sizes), np.bincount(parents, given)


@pytest.mark.parametrize("at_once", [2048, 100], ids=["one stage", "two stages"])
def test_balancing_lifts_rare_kinds_and_is_repeatable(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(hierarchy, "_MOST_CLUSTERS_AT_ONCE", at_once)
    vectors, kinds = blobs([1800, *[40] * 5], 0.3)
    points, draws = stored(tmp_path / "a", vectors), []
    for _ in range(2):
        random = np.random.default_rng(0)
        draws.append(balancing.draw(hierarchy.build(points, random, CPU, tmp_path), 200, random))
    assert (draws[0] == draws[1]).all()
    assert np.bincount(kinds[draws[0]])[1:].min() >= 8  # A random draw would have four of each.


@pytest.mark.parametrize("count", [2, 3, 9, 40])
def test_a_few_images_can_be_balanced(tmp_path, count):
    random = np.random.default_rng(0)
    for vectors in (blobs([count], 1)[0], unit(np.ones((count, 4)))):
        levels = hierarchy.build(stored(tmp_path / "a", vectors), random, CPU, tmp_path)
        assert balancing.draw(levels, count - 1, random).sum() == count - 1
