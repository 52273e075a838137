"""Properties that the metrics have by definition."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rankwise as rw

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
shapes = st.sampled_from([(330, 60), (60, 60), (4, 3)])
SCALE_FREE = ["stable_rank", "effective_rank", "hard_rank", "mp_soft_rank", "mp_ks", "mp_spikes"]
SCALING = ["mp_sigma", "spectral_norm", "frobenius_norm", "nuclear_norm"]


def assert_same(backend, x, y, scale=1.0):
    first, second = (rw.measure(backend.array(a)) for a in (x, y))
    bound = 2 * backend.accuracy
    for key in SCALE_FREE + SCALING:
        expected = backend.host(first[key]).item() * (scale if key in SCALING else 1)
        atol = bound if key == "mp_ks" else 0
        assert_allclose(backend.host(second[key]), expected, bound, atol, err_msg=key)


@given(seeds, shapes, st.floats(-0.85, 0.85))
def test_scale(backend, rng, shape, reach):
    scale = np.finfo(backend.dtype).max.item() ** reach
    x = reference.spiked(rng, shape, [8])
    assert_same(backend, x, scale * x, scale)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e6, 1e30])
def test_named_scales(backend, rng, scale):
    x = reference.spiked(rng, (330, 60), [8])
    assert_same(backend, x, scale * x, scale)


def test_ranks_survive_the_largest_finite_entries(backend, rng):
    x = rng.uniform(-1, 1, (60, 60))
    metrics = rw.measure(backend.array(x * np.finfo(backend.dtype).max.item()))
    for key in SCALE_FREE:
        assert_allclose(backend.host(metrics[key]), rw.measure(x)[key], 10 * backend.accuracy)


@given(seeds, shapes)
def test_transpose(backend, rng, shape):
    x = reference.spiked(rng, shape, [8])
    assert_same(backend, x, x.T)


@given(seeds, shapes)
def test_rotation(backend, rng, shape):
    x = reference.spiked(rng, shape, [8])
    left, right = (reference.orthonormal(rng, side, side) for side in shape)
    assert_same(backend, x, left @ x @ right)


@given(seeds, shapes, st.floats(0, 1), st.floats(0, 6))
def test_stable_is_at_most_effective_is_at_most_algebraic(backend, rng, shape, share, decades):
    rank = max(1, round(share * min(shape)))
    x = backend.array(reference.with_spectrum(rng, shape, 10 ** rng.uniform(-decades, 0, rank)))
    stable, effective = backend.host(rw.stable_rank(x)), backend.host(rw.effective_rank(x))
    slack = 1 + backend.accuracy
    assert stable * slack >= 1
    assert stable <= effective * slack
    assert effective <= rank * slack
