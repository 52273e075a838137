"""`Factorization.fill`: the matrix or table back, with its holes filled and the rest kept."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import rankwise as rw


@pytest.fixture
def truth(rng):
    return rng.normal(size=(60, 2)) @ rng.normal(size=(2, 12))


@pytest.fixture
def holed(rng, truth):
    noisy = truth + 0.01 * rng.normal(size=truth.shape)
    return np.where(rng.random(truth.shape) < 0.2, np.nan, noisy)


@pytest.mark.usefixtures("jax_viewed")
def test_holes_are_filled_and_the_rest_is_kept(backend, truth, holed):
    x, seen = backend.array(holed), ~np.isnan(holed)
    filled = backend.host(rw.complete(x, rank=2).fill(x), backend.dtype)
    assert_array_equal(filled[seen], backend.rounded(holed)[seen])
    assert_allclose(filled, truth, 0, 0.1)
    assert_array_equal(backend.host(x), backend.rounded(holed))


def test_a_masked_array(truth, holed):
    x = np.ma.array(np.nan_to_num(holed, nan=99), mask=np.isnan(holed))
    assert_allclose(rw.complete(x).fill(x), truth, 0, 0.1)


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "numpy_nullable"}])
def test_a_table_from_csv_comes_back_whole(truth, holed, options):
    table = pd.DataFrame(100 * holed, [f"row {i}" for i in range(60)]).round().add_prefix("c")
    table.insert(3, "city", ["Oslo", None, "Lima"] * 20)
    table = table.assign(c0=(100 * truth[:, 0]).round(), day="2020-01-02", blank=np.nan)
    text = table.to_csv(float_format="%d")
    table = pd.read_csv(io.StringIO(text), index_col=0, parse_dates=["day"], **options)
    before = table.copy()

    filled = rw.complete(table.select_dtypes("number")).fill(table)

    assert_frame_equal(table, before)
    untouched = ["c0", "city", "day", "blank"]
    assert_frame_equal(filled[untouched], table[untouched])
    assert list(filled) == list(table)
    numbers, given = (t.filter(regex=r"c\d").astype(float) for t in (filled, table))
    assert_allclose(numbers, 100 * truth, 0, 10)
    assert_frame_equal(numbers.where(given.notna()), given, check_exact=True)


@pytest.mark.parametrize("dtype", ["float32", "Float32", "Float64"])
def test_repeated_labels_and_float_types_are_kept(truth, holed, dtype):
    table = pd.DataFrame(holed, ["same"] * 60, ["a", "b"] * 6).astype(dtype)
    filled = rw.complete(table).fill(table)
    assert_frame_equal(filled, pd.DataFrame(truth, table.index, table.columns, dtype), atol=0.1)


def test_integers_are_never_rounded(holed):
    table = pd.DataFrame(holed).assign(id=pd.array([2**53 + 1] * 59 + [None]))
    with pytest.raises(ValueError, match="column 'id' holds integers"):
        rw.complete(table).fill(table)


@pytest.mark.parametrize("form", [np.array, pd.DataFrame])
def test_another_shape_is_refused(holed, form):
    with pytest.raises(ValueError, match=r"shape \(59, 12\), but the fit has \(60, 12\)"):
        rw.complete(holed).fill(form(holed[1:]))
