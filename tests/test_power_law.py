"""The power-law fit against the powerlaw package and against a search of every tail."""

import numpy as np
import powerlaw
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rankwise as rw

FIELDS = ["alpha", "xmin", "ks", "tail_size", "stderr"]
SAMPLES = {
    "pareto": lambda rng: 1 + rng.pareto(1.5, 200),
    "steep": lambda rng: 1 + rng.pareto(11, 200),
    "shallow": lambda rng: 1 + rng.pareto(0.4, 200),
    "lognormal": lambda rng: rng.lognormal(size=200),
    "ties": lambda rng: np.round(5 + 5 * rng.pareto(1.5, 200)),
}


def every_tail(e, min_tail=10):
    fits = []
    for xmin in np.unique(e)[:-1]:
        tail = np.sort(e[e >= xmin])
        alpha = 1 + len(tail) / np.log(tail / xmin).sum()
        below = np.searchsorted(tail, tail) / len(tail)
        ks = np.abs(1 - (tail / xmin) ** (1 - alpha) - below).max()
        if len(tail) >= min_tail:
            fits.append((alpha, xmin, ks, len(tail), (alpha - 1) / len(tail) ** 0.5))
    return dict(zip(FIELDS, min(fits, key=lambda fit: fit[2]), strict=True))


def from_eigenvalues(e):
    return rw.Spectrum.from_singular_values(np.sqrt(e * len(e)), (len(e), len(e)))


@pytest.mark.filterwarnings("ignore:::powerlaw")
@pytest.mark.parametrize("kind", SAMPLES)
def test_agrees_with_the_powerlaw_package(rng, kind):
    e = SAMPLES[kind](rng)
    fit = rw.power_law_fit(from_eigenvalues(e), min_tail=3)
    theirs = powerlaw.Fit(e, parameter_ranges={"alpha": [1, None]}, verbose=0)
    assert fit.xmin == pytest.approx(theirs.xmin, rel=1e-12)
    assert fit.tail_size == theirs.n_tail
    # Outside 1.5 to 3 the package searches for alpha numerically, to 1e-4.
    assert_allclose([fit.alpha, fit.ks], [theirs.alpha, theirs.D], atol=2e-4)
    assert fit.stderr == pytest.approx(theirs.sigma, rel=1e-4)


@given(st.integers(0, 2**32 - 1), st.sampled_from(list(SAMPLES)), st.sampled_from([2, 10, 50]))
def test_the_bound_never_rules_out_the_best_tail(seed, kind, min_tail):
    e = SAMPLES[kind](np.random.default_rng(seed))
    fit, expected = (
        rw.power_law_fit(from_eigenvalues(e), min_tail=min_tail),
        every_tail(e, min_tail),
    )
    assert_allclose([getattr(fit, key) for key in FIELDS], list(expected.values()), 1e-9)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_a_stack_on_every_backend(backend, rng, scale):
    stack = [rng.standard_t(3, (330, 60)), rng.normal(size=(330, 60)), np.zeros((330, 60))]
    x = backend.rounded(np.multiply(stack, scale))
    fit, metrics = rw.power_law_fit(backend.array(x)), rw.measure(backend.array(x))
    expected = [every_tail(reference.singular_values(w) ** 2 / 330) for w in x[:2]]
    for key in FIELDS:
        wanted = [fields[key] for fields in expected] + [0 if key == "tail_size" else np.nan]
        atol = backend.accuracy if key == "ks" else 0
        assert_allclose(backend.host(getattr(fit, key)), wanted, backend.accuracy, atol)
        if key in ("alpha", "xmin", "ks"):
            assert_allclose(backend.host(metrics[f"pl_{key}"]), wanted, backend.accuracy, atol)


def test_the_exponent_is_not_clamped(rng):
    for alpha in (1.3, 25):
        fit = rw.power_law_fit(from_eigenvalues(1 + rng.pareto(alpha - 1, 2000)), min_tail=500)
        assert abs(fit.alpha - alpha) < 3 * fit.stderr


@pytest.mark.parametrize("values", [[3, 2, 1], np.linspace(2, 1, 9), np.ones(60)], ids=len)
def test_rounding_is_no_tail(backend, rng, values):
    fit = rw.power_law_fit(backend.array(reference.with_spectrum(rng, (330, 60), values)))
    assert backend.host(fit.tail_size) == 0
    assert all(np.isnan(backend.host(getattr(fit, key))) for key in FIELDS if key != "tail_size")


def test_min_tail_is_checked():
    with pytest.raises(ValueError, match="min_tail must be at least 2"):
        rw.power_law_fit(np.eye(3), min_tail=1)


@pytest.mark.parametrize("shape", [(200, 150), (8000, 40)], ids=str)
def test_small_values_that_only_rounding_parts_are_one_step(backend, shape):
    """A constant plus a multiple of the identity: one large value, and the rest all but equal."""
    if not backend.has_float64:
        pytest.skip("the small values lie under this device's rounding floor")
    x = backend.rounded(0.1 + 1e-3 * np.eye(shape[1]))
    x = np.vstack([x, np.zeros((shape[0] - shape[1], shape[1]))])
    fit = rw.power_law_fit(backend.array(x))
    assert backend.host(fit.tail_size) == shape[1]
    assert backend.host(fit.ks) == pytest.approx(1 / shape[1], abs=1e-4)
