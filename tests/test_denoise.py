"""`factorize` when the noise sets the rank, with and without shrinkage."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rankwise as rw

SHAPE = (300, 150)


@pytest.fixture
def truth(rng):
    return reference.with_spectrum(rng, SHAPE, 14.6 * np.array([6, 3, 2, 1.7, 1.6]))


def error(fit, truth):
    return np.linalg.norm(fit.to_dense() - truth)


def test_the_default_is_the_best_fit_at_the_signal_rank(rng, truth):
    x = 1e3 * (truth + rng.normal(size=SHAPE)) * np.linspace(1, 4, 150)
    fit = rw.factorize(x)
    assert fit.rank == 5
    assert fit.loss == pytest.approx(reference.optimum(x, max_rank=5)[2])
    assert f"rank 5 set by the noise level, {1 - 2 * fit.loss / np.sum(x**2):.2%}" in repr(fit)
    assert "rank 2 set by max_rank=2" in repr(rw.factorize(x, max_rank=2))


def test_the_printed_form_explains_rank_zero_and_clean_data(rng, truth):
    assert (
        "rank 0 set by the noise level (nothing stands out from it), 0.00% of the energy"
        in repr(rw.factorize(rng.normal(size=SHAPE)))
    )
    assert "rank 5 set by the exact rank of clean data, 100.00%" in repr(rw.factorize(truth))


@pytest.mark.parametrize("shape", [(2, 2), (9, 9), (1000, 5), (1, 30)])
def test_a_matrix_too_small_to_tell(rng, shape):
    with pytest.raises(ValueError, match=r"too small.*rank= or energy="):
        rw.factorize(rng.normal(size=shape))


def test_a_small_matrix_with_a_gap():
    assert rw.factorize(np.zeros((4, 3))).rank == 0
    assert rw.factorize(np.outer([1, 2, 3, 4], [1, 0, 2])).rank == 1


def test_shrinkage_is_the_published_rule(backend, rng, truth):
    x = backend.rounded(truth + rng.normal(size=SHAPE))
    left, s, right = np.linalg.svd(x, full_matrices=False)
    scale, beta = reference.bulk_fit(x)["mp_sigma"] * 300**0.5, 0.5
    y = s[:5] / scale
    shrunk = scale * np.sqrt((y**2 - beta - 1) ** 2 - 4 * beta) / y
    expected = (left[:, :5] * shrunk) @ right[:5]

    fit = rw.factorize(backend.array(x), shrink=True)

    assert_allclose(backend.host(fit.to_dense(), backend.dtype), expected, 0, 1e3 * backend.eps)
    assert fit.loss == pytest.approx(np.sum((x - expected) ** 2) / 2, rel=backend.accuracy)


def test_shrinkage_beats_every_truncation(rng, truth):
    x = truth + rng.normal(size=SHAPE)
    best = min(error(stage, truth) for stage in rw.rank_path(x, max_rank=10))
    assert error(rw.factorize(x, shrink=True), truth) < 0.95 * best


def test_shrinkage_under_uneven_noise(backend, rng, truth):
    noise = rng.normal(size=SHAPE) * np.geomspace(0.2, 4, 150)
    x = truth + noise
    x[7], truth[7] = 0, 0
    fit = rw.factorize(backend.array(x), shrink=True)
    u, v = backend.host(fit.u), backend.host(fit.v)
    best = min(error(stage, truth) for stage in rw.rank_path(x, max_rank=10))
    assert np.linalg.norm(u @ v.T - truth) < 0.8 * best
    assert_allclose(u.T @ u, np.diag(np.sum(v**2, axis=0)), atol=1e-3)
    assert fit.loss == pytest.approx(np.sum((x - u @ v.T) ** 2) / 2, rel=1e-5)


def test_shrinkage_with_a_given_rank_drops_the_noise(rng, truth):
    x = truth + rng.normal(size=SHAPE)
    assert rw.factorize(x, rank=2, shrink=True).rank == 2
    assert rw.factorize(x, rank=30, shrink=True).rank in (5, 6)
    assert rw.factorize(x * np.linspace(1, 4, 150), energy=0.01, shrink=True).rank == 1


def test_shrinkage_leaves_clean_data_alone(truth):
    assert error(rw.factorize(truth, shrink=True), truth) < 1e-10


def test_shrinkage_and_ridge_do_not_mix(truth):
    with pytest.raises(ValueError, match="mu and shrink"):
        rw.factorize(truth, mu=1, shrink=True)
