"""The two constructors of `Spectrum`."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rankwise as rw


@pytest.mark.parametrize("pairs", [0, 3, 20])
def test_from_factors_is_the_spectrum_of_the_product(backend, rng, pairs):
    u, v = (backend.rounded(rng.normal(size=(2, rows, pairs))) for rows in (90, 12))
    values = rw.Spectrum.from_factors(backend.array(u), backend.array(v))
    s = reference.singular_values(u @ v.mT)
    assert values.shape == (2, 90, 12)
    assert_allclose(backend.host(values.singular_values), s, 0, backend.accuracy * s.max())


def test_from_factors_ignores_how_a_pair_shares_its_size(backend, rng):
    u, v = rng.normal(size=(90, 3)), rng.normal(size=(12, 3))
    big = np.finfo(backend.dtype).max.item() ** 0.9
    share = np.array([big, 1, 1 / big])
    values = rw.Spectrum.from_factors(backend.array(u * share), backend.array(v / share))
    s = reference.singular_values(u @ v.T)
    assert_allclose(backend.host(values.singular_values), s, 0, backend.accuracy * s[0])


def test_from_factors_never_forms_the_product():
    side = np.ones((1_000_000, 1))
    assert rw.measure(rw.Spectrum.from_factors(side, side))["spectral_norm"] == pytest.approx(1e6)


def test_from_factors_transposes_without_conjugating(rng):
    u, v = (rng.normal(size=(rows, 3)) + 1j * rng.normal(size=(rows, 3)) for rows in (9, 7))
    s = reference.singular_values(u @ v.T)
    assert_allclose(rw.Spectrum.from_factors(u, v).singular_values, s, atol=1e-12)


def test_from_singular_values_sorts_and_measures(backend):
    values = rw.Spectrum.from_singular_values(backend.array([1, 0, 2]), (3, 8))
    assert values.shape == (3, 8)
    assert backend.host(values.singular_values, backend.wide).tolist() == [2, 1, 0]
    assert_allclose(backend.host(values.eigenvalues), [0.5, 0.125, 0], rtol=1e-6)
    assert_allclose(backend.host(rw.stable_rank(values)), 1.25, rtol=1e-6)


def test_from_singular_values_takes_a_stack():
    values = rw.Spectrum.from_singular_values([[1, 1], [1, 0]], (5, 2))
    assert values.shape == (2, 5, 2)
    assert rw.hard_rank(values).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("s", "shape", "message"),
    [
        ([2, 1], (5, 3), "every singular value"),
        ([2, -1], (5, 2), "s must not be negative"),
        ([2, np.nan], (5, 2), "s holds NaN"),
        ([2, 1j], (5, 2), "s must be real"),
        ([2, 1], (2,), "shape must be a pair"),
        ([], (5, 0), "shape must be at least 1"),
    ],
)
def test_from_singular_values_refuses(s, shape, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rw.Spectrum.from_singular_values(s, shape)
