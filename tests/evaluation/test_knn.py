import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from fastload.evaluation import knn
from fastload.evaluation.features import Features


def clusters(count, seed):
    torch.manual_seed(seed)
    labels = torch.randint(9, (count,))
    return Features(torch.nn.functional.normalize(torch.eye(12)[labels] + 0.6 * torch.randn(count, 12)), labels * 1000)


@pytest.mark.parametrize("k", [1, 20, 200])
def test_agrees_with_scikit_learn(k, monkeypatch):
    monkeypatch.setattr(knn, "_QUERY_ROWS", 64)
    monkeypatch.setattr(knn, "_BANK_ROWS", 150)
    bank, queries = clusters(700, 0), clusters(300, 1)
    oracle = KNeighborsClassifier(k, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    expected = oracle.fit(*(column.numpy() for column in bank)).score(*(column.numpy() for column in queries))
    unlabelled = Features(torch.cat([bank.vectors, queries.vectors]), torch.cat([bank.labels, torch.full((300,), -1)]))
    assert knn.knn_answers(unlabelled, queries, [k, 3])[k].top1.mean() == pytest.approx(expected)


def test_effective_rank():
    assert knn.effective_rank(torch.eye(8)[:5].repeat(3, 1)) == pytest.approx(5, abs=1e-4)
    assert knn.effective_rank(torch.ones(10, 8)) == pytest.approx(1, abs=1e-4)
