"""Threshold and balance."""

import sys
import threading

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rankwise as rw
from rankwise._factor import rescale

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.fixture
def factors(backend, rng):
    sizes = np.geomspace(0.01, 3, 6)
    return tuple(backend.rounded(rng.normal(size=(rows, 6)) * sizes) for rows in (30, 20))


def assert_result(backend, actual, expected):
    assert_array_equal(backend.host(actual[2], "bool"), expected[2])
    for side in (0, 1):
        assert_allclose(backend.host(actual[side], backend.dtype), expected[side], 8 * backend.eps)


@pytest.mark.parametrize("eta", [0.5, [1e-9, 1e-9, 1e3, 1, 1, 1e3]], ids=["shared", "each"])
def test_fused_matches_the_formulas(backend, factors, eta):
    expected = reference.threshold_and_balance(*factors, np.asarray(eta), 1.0)
    assert 0 < expected[2].sum() < 6
    u, v = map(backend.array, factors)
    for step in (eta, backend.array(eta)):
        assert_result(backend, rw.threshold_and_balance(u, v, step, 1.0), expected)
    *pruned, keep = rw.joint_prune(u, v, eta, 1.0)
    assert_array_equal(backend.host(pruned[0]), factors[0] * expected[2])
    assert_result(backend, (*rw.balance(*pruned), keep), expected)


@given(seeds, st.integers(-40, 40))
def test_the_threshold_is_strict_and_exact(backend, rng, exponent):
    """Small integers times a power of two: every sum is exact in any order."""
    u, v = (rng.integers(1, 10, (rows, 1)) * 4.0**exponent for rows in (30, 20))
    at = (np.sum(u**2) + np.sum(v**2)) / 2
    step = 4 * np.finfo(backend.wide).eps.item()
    for prune in (rw.joint_prune, rw.threshold_and_balance):
        for lam, kept in [(at * (1 - step), True), (at, False), (at * (1 + step), False)]:
            left, right, keep = prune(backend.array(u), backend.array(v), 0.5, lam)
            assert backend.host(keep).tolist() == [kept]
            assert backend.host(left).any() == backend.host(right).any() == kept


def assert_balances(backend, u, v, u_scales, v_scales):
    left, right = rw.balance(backend.array(u * u_scales), backend.array(v * v_scales))
    shared = np.sqrt(u_scales) * np.sqrt(v_scales)
    left, right = backend.host(left) / shared, backend.host(right) / shared
    assert_allclose(left[:, None] * right, u[:, None] * v, 16 * backend.eps)
    assert_allclose(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0), 16 * backend.eps)


@given(seeds)
def test_balance_keeps_each_product_and_equalises_norms(backend, rng):
    u, v = rng.normal(size=(30, 6)), rng.normal(size=(20, 6))
    assert_balances(backend, u, v, *10 ** rng.uniform(-6, 6, (2, 6)))


def test_balance_where_squares_leave_the_range(backend, rng):
    big = np.finfo(backend.dtype).max.item() ** 0.8
    u, v = rng.normal(size=(30, 6)), rng.normal(size=(20, 6))
    exponents = np.array([[1, 1, -1, -1, 0, 0], [1, -1, 1, -1, 1, -1]])
    assert_balances(backend, u, v, *big**exponents)


def test_zero_lam_keeps_all_but_zero_pairs(backend):
    small = np.finfo(backend.dtype).smallest_normal * 4
    u, v = backend.array([[0, 0, small, 2]]), backend.array([[0, 3, small, 0]])
    left, right, keep = rw.threshold_and_balance(u, v, 1.0, 0.0)
    assert backend.host(keep).tolist() == [False, True, True, True]
    assert backend.host(left).tolist() == [[0, 0, small, 2]]
    assert backend.host(right).tolist() == [[0, 3, small, 0]]


def test_no_pairs(backend):
    u, v = backend.array(np.zeros((4, 0))), backend.array(np.zeros((3, 0)))
    shapes = [backend.host(a).shape for a in rw.threshold_and_balance(u, v, 1.0, 1.0)]
    assert shapes == [(4, 0), (3, 0), (0,)]


def test_in_place(backend, factors):
    u, v = map(backend.array, factors)
    if backend.name.startswith("jax"):
        with pytest.raises(ValueError, match="u to be writable"):
            rw.threshold_and_balance(u, v, 0.5, 1.0, inplace=True)
        return
    left, right, keep = rw.threshold_and_balance(u, v, 0.5, 1.0, inplace=True)
    assert left is u
    assert right is v
    assert_result(backend, (u, v, keep), reference.threshold_and_balance(*factors, 0.5, 1.0))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_in_place_through_views_and_mixed_dtypes(rng, dtype):
    store, v = rng.normal(size=(6, 60)).astype(dtype), rng.normal(size=(20, 6))
    before = store.copy()
    expected = reference.threshold_and_balance(store.T[::2].astype(float), v, 1.0, 12.0)
    rw.threshold_and_balance(store.T[::2], v, 1.0, 12.0, inplace=True)
    assert_allclose(store.T[::2], expected[0], 8 * np.finfo(dtype).eps)
    assert_allclose(v, expected[1], 1e-14)
    assert_array_equal(store.T[1::2], before.T[1::2])


@given(seeds, st.integers(1, 700), st.integers(1, 140), st.sampled_from(["float32", "float64"]))
def test_the_kernel_equals_its_twin(rng, rows, pairs, dtype):
    u, v = (rng.normal(size=(m, pairs)).astype(dtype) for m in (rows, rows // 3 + 1))
    u[:, ::5] = 0
    compiled = rescale.rescale(u, v, 0.25, float(rows), overwrite=False)
    with np.errstate(all="ignore"):
        written = rescale._rescale(u, v, 0.25, float(rows), True)
    for a, b in zip(compiled, written, strict=True):
        assert_allclose(a, b, 16 * np.finfo(dtype).eps)


def test_numpy_goes_through_the_kernel_in_every_solver(monkeypatch, rng):
    kernel, calls = rescale._rescale_kernel.rescale, []
    monkeypatch.setattr(
        rescale._rescale_kernel, "rescale", lambda *args: calls.append(1) or kernel(*args)
    )
    x, u, v = rng.normal(size=(6, 5)), rng.normal(size=(6, 2)), rng.normal(size=(5, 2))
    for call in (
        lambda: rw.threshold_and_balance(u.astype("float16"), np.asfortranarray(v), 1, 1),
        lambda: rw.factor_step(u, v, x, 0.01, 0, 0),
        lambda: rw.rank_path(x, [0], eta=0.01, steps=1),
        lambda: rw.factorize(x, lam=1),
    ):
        calls.clear()
        call()
        assert calls


def test_the_kernel_releases_the_gil():
    """With thread switching off, another thread runs only if the kernel lets go."""
    u, v, go, ran = np.ones((100_000, 8)), np.ones((4, 8)), threading.Event(), []
    keep = np.empty(8, bool)
    thread = threading.Thread(target=lambda: go.wait() and ran.append(1))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        go.set()
        assert any(
            rescale._rescale_kernel.rescale(u, v, 0.0, True, keep) and ran for _ in range(5000)
        )
    finally:
        sys.setswitchinterval(interval)
        thread.join()
