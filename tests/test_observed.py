"""The primitives on observed entries, kernel and twin alike, against dense NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rankwise._arrays import lines, missing, observed


def entries_of(backend, x):
    rows, cols = np.nonzero(~np.isnan(x))
    index = "int64" if backend.has_float64 else "int32"
    positions = backend.array(rows, index), backend.array(cols, index)
    return observed.Entries(*positions, backend.array(x[rows, cols]), x.shape)


def uneven(rng, m, n):
    """Rows that range from empty to full."""
    x = np.where(rng.random((m, n)) < np.linspace(0, 1, m)[:, None] ** 2, 1.0, np.nan)
    return rng.permutation(x * rng.normal(size=x.shape))


def reference(x, v, shift, ridge):
    def solve(row, penalty):
        seen = ~np.isnan(row)
        design = np.vstack([v[seen], np.diag(np.sqrt(penalty))])
        return np.linalg.lstsq(design, np.append((row - shift)[seen], 0 * penalty))[0]

    return np.array([solve(*pair) for pair in zip(x, ridge, strict=True)])


@pytest.mark.parametrize("pairs", [1, 7, 8, 16, 35])
def test_rows_solve_their_least_squares(backend, rng, pairs):
    if backend.name.startswith("jax") and pairs != 7:
        pytest.skip("JAX compiles for every shape")
    x = uneven(rng, 37, 210)
    given = rng.normal(size=(210, pairs)), rng.normal(size=210), 1 + rng.random((37, pairs))
    solved = lines.lines_of(entries_of(backend, x)).solve(*map(backend.array, given))
    assert_allclose(
        backend.host(solved, backend.dtype), reference(x, *given), 0, 2000 * backend.eps
    )


def test_a_singular_row_fits_its_entries(backend, rng):
    x, v = uneven(rng, 20, 6), rng.normal(size=(6, 9))
    v[:, 3] = 0
    given = map(backend.array, (v, np.zeros(6), np.zeros((20, 9))))
    u = backend.host(lines.lines_of(entries_of(backend, x)).solve(*given))
    assert np.nanmax(np.abs(u @ v.T - x)) < 1e4 * backend.eps
    assert np.abs(u).max() < 20


def test_sums_and_products(backend, rng):
    x, u, v = uneven(rng, 300, 200), rng.normal(size=(300, 19)), rng.normal(size=(200, 19))
    entries, seen, atol = entries_of(backend, x), ~np.isnan(x), 1000 * backend.eps
    assert_array_equal(lines.row_counts(entries.T), seen.sum(axis=0))
    assert_allclose(backend.host(lines.row_sums(entries.T)), np.nansum(x, axis=0), 0, atol)
    sums = lines.lines_of(entries.T).gather_sums(backend.array(u))
    assert_allclose(backend.host(sums), seen.T @ u, 0, atol)
    residual = entries.residual(backend.array(u), backend.array(v))
    assert_allclose(backend.host(residual), (x - u @ v.T)[seen], 0, atol)


def test_threads_change_nothing(rng, monkeypatch):
    entries = missing.as_entries(uneven(rng, 53, 40), "x")
    v, ridge = rng.normal(size=(40, 5)), np.ones((53, 5))

    def work():
        rows = lines.lines_of(entries)
        u = rows.solve(v, v[:, 0], ridge)
        return u, rows.gather_sums(v), entries.residual(u, v)

    expected = work()
    monkeypatch.setattr("rankwise._arrays.threads.core_count", lambda: 7)
    monkeypatch.setattr("rankwise._arrays.threads._WORK_PER_THREAD", 1)
    for threaded, alone in zip(work(), expected, strict=True):
        assert_array_equal(threaded, alone)
