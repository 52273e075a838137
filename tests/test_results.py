"""`Factorization` and `RankPath`."""

import re
from dataclasses import fields

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rankwise as rw


@pytest.fixture
def path():
    return rw.rank_path(np.diag([4.0, 2.0, 1.0]), [0, 0.5, 0.6, 2, 9])


def test_predict_reads_the_product(backend, rng):
    fit = rw.factorize(backend.array(rng.normal(size=(16, 13))), rank=3)
    dense, rows, cols = backend.host(fit.to_dense()), np.array([15, 0, 0]), np.array([2, 12, 2])
    on_device = backend.array(rows, "int32"), backend.array(cols, "int32")
    for index in [(rows, cols), (rows.tolist(), 4), (rows[:, None], cols), (3, 4), ([], [])]:
        assert_allclose(backend.host(fit.predict(*index), backend.dtype), dense[index], 0, 1e-6)
    assert_allclose(backend.host(fit.predict(*on_device)), dense[rows, cols], 0, 1e-6)


@pytest.mark.parametrize(
    ("rows", "cols", "error", "message"),
    [
        ([16], [0], IndexError, "rows holds 16"),
        ([0], [-1], IndexError, "cols holds -1"),
        ([0.5], [0], TypeError, "rows must hold integers"),
        ([0, 1], [0, 1, 2], ValueError, "rows and cols must have matching shapes"),
    ],
)
def test_predict_refuses(backend, rng, rows, cols, error, message):
    fit = rw.factorize(backend.array(rng.normal(size=(16, 13))), rank=3)
    with pytest.raises(error, match=message):
        fit.predict(rows, cols)


def test_scalars_are_python_numbers(backend):
    x = backend.array(np.diag([3, 1]))
    for fit in (rw.factorize(x, lam=1), rw.rank_path(x, [1], eta=0.1, steps=1)[0]):
        assert {type(getattr(fit, name)) for name in ("lam", "mu", "loss", "objective")} == {float}
        assert (type(fit.rank), type(fit.converged)) == (int, bool)


@pytest.mark.parametrize(("max_loss", "rank"), [(0.1, 3), (0.6, 2), (3, 1), (100, 0)])
def test_select_takes_the_lowest_rank_within_the_loss(path, max_loss, rank):
    assert path.select(max_loss=max_loss).rank == rank


def test_select_says_when_nothing_is_good_enough(path):
    with pytest.raises(ValueError, match=r"max_loss=0\.1: the lowest is 0\.5"):
        path[1:].select(max_loss=0.1)


def test_a_path_prints_as_a_table(path):
    lines = [line.split() for line in repr(path).splitlines()]
    assert lines[1] == ["lam", "rank", "loss", "energy"]
    assert lines[3] == ["0.5", "2", "0.5", "95.24%"]
    assert len(repr(rw.rank_path(np.diag(np.arange(100.0)))).splitlines()) == 23


def test_select_without_a_bound_takes_the_lowest_rank(path):
    assert path.select(max_loss=np.inf).rank == 0
    with pytest.raises(ValueError, match="max_loss"):
        path.select(max_loss=np.nan)
    with pytest.raises(ValueError, match="no stages"):
        path[:0].select(max_loss=1)


def test_only_an_exact_fit_prints_as_all_the_energy():
    x = np.diag([1000.0, 1])
    assert " >99.99% of the energy" in repr(rw.factorize(x, rank=1))
    assert " 100.00% of the energy" in repr(rw.factorize(x, rank=2))
    assert repr(rw.rank_path(x, [1])).split()[2:4] == ["1", "stage"]
    assert repr(rw.rank_path(x, [1])).endswith(" >99.99%")


@pytest.mark.parametrize("result", [rw.Factorization, rw.Report])
def test_help_explains_every_field(result):
    assert {field.name for field in fields(result)} <= set(re.findall(r"\w+", result.__doc__))
