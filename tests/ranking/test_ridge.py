import numpy as np
import pytest
from scipy.sparse import csr_array

from pico_ray.training import memory_fitting

RECORDS = 120


@pytest.mark.parametrize(("blocks", "least"), [(1, 0.025), (4, 0.0125)])
def test_the_weights_are_the_large_ones_of_ridge_regression_in_single_precision(blocks, least, monkeypatch):
    monkeypatch.setattr(memory_fitting, "_RIDGE_RECORDS", RECORDS // blocks)
    random = np.random.default_rng(0)
    words = (random.random((RECORDS, 200)) < 0.1).astype(np.float32)
    labels = words[:, :5].copy()
    words /= np.linalg.norm(words, axis=1, keepdims=True)
    pairs = zip(np.split(words, blocks), np.split(labels, blocks), strict=True)
    expected = np.mean([np.linalg.solve(x.T @ x + 0.7 * np.eye(200), x.T @ y) for x, y in pairs], 0)

    weights = memory_fitting._ridge(csr_array(words), csr_array(labels))

    assert weights.dtype == np.float32
    assert least <= np.abs(weights.data).min() < 1.1 * least
    assert weights.toarray() == pytest.approx(expected, abs=0.04)
