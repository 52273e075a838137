"""The noise laws and the fit."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rankwise as rw
from rankwise._spectral import laws


@pytest.mark.parametrize("aspect", [1, 0.99, 0.3, 1e-4])
def test_cdf_is_the_integral_of_the_density(aspect):
    points = np.linspace(*laws.bulk_edges(aspect), 12)
    expected = [reference.mp_cdf(e, aspect) for e in points]
    assert_allclose(laws.bulk_cdf(points, aspect), expected, atol=1e-10)


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("alpha", [laws.MIN_ALPHA, 1e-6, 0.01, 0.05, 0.5, laws.MAX_ALPHA])
def test_tracy_widom_quantiles(alpha, beta):
    expected = reference.tracy_widom_quantile(alpha, beta)
    assert laws.tracy_widom_quantile(alpha, beta == 2) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_noise_crosses_the_edge_with_probability_alpha(rng, imaginary):
    noise = rng.normal(size=(3000, 60, 30)) + imaginary * rng.normal(size=(3000, 60, 30))
    spikes = rw.mp_fit(noise, sigma=abs(1 + imaginary), alpha=0.1).spikes
    assert np.mean(spikes > 0) == pytest.approx(0.1, abs=0.02)


def test_a_given_sigma_is_used_as_it_is(backend, rng):
    x = backend.rounded(reference.spiked(rng, (330, 60), [30, 10, 3], sigma=2))
    fit, expected = rw.mp_fit(backend.array(x), sigma=1.9), reference.bulk_fit(x, 1.9)
    root = (60 / 330) ** 0.5
    assert_allclose(backend.host(fit.sigma), 1.9, rtol=1e-7)
    assert_allclose(backend.host(fit.lower), (1.9 * (1 - root)) ** 2, rtol=1e-6)
    assert_allclose(backend.host(fit.upper), (1.9 * (1 + root)) ** 2, rtol=1e-6)
    assert_allclose(backend.host(fit.ks), expected["mp_ks"], atol=backend.accuracy)
    assert backend.host(fit.spikes) == expected["mp_spikes"]


def test_sigma_can_be_one_value_a_matrix(backend, rng):
    x = backend.array([reference.spiked(rng, (60, 60), [9, 5], sigma) for sigma in (1, 100)])
    for sigma in ([1, 100], backend.array([1, 100])):
        assert backend.host(rw.mp_fit(x, sigma=sigma).spikes).tolist() == [2, 2]


def test_an_empty_bulk_has_distance_one(rng):
    assert rw.mp_fit(rng.normal(size=(200, 10)), sigma=100).ks == 1


@pytest.mark.parametrize("rank", [1, 3, 30])
def test_rounding_is_not_noise(backend, rng, rank):
    u, v = (rng.normal(size=(60, rank)).astype(backend.dtype) for _ in range(2))
    metrics = rw.measure(backend.array(u @ v.T))
    keys = ["mp_sigma", "mp_soft_rank", "mp_ks", "mp_spikes"]
    assert [backend.host(metrics[key]) for key in keys] == [0, 0, 1, rank]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_spikes_are_counted_at_any_noise_level(rng, dtype):
    """From far under the rounding of the dtype to far over it."""
    dtype = getattr(pytest.importorskip("ml_dtypes"), dtype, dtype)
    signal = 100 * reference.with_spectrum(rng, (200, 150), [3, 2, 1])
    levels = np.geomspace(1e-17, 1, 120)[:, None, None]
    stack = (signal + levels * rng.normal(size=signal.shape)).astype(dtype)
    assert set(rw.mp_fit(stack, alpha=1e-4).spikes) == {3}
