"""`factor_step`, and `rank_path` with a fixed step."""

import re

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rankwise as rw


@pytest.fixture
def problem(backend, rng):
    x = reference.with_spectrum(rng, (16, 13), [9, 5, 2]) + 0.05 * rng.normal(size=(16, 13))
    u, v = (rng.normal(size=(rows, 8)) * np.geomspace(0.5, 0.02, 8) for rows in x.shape)
    return tuple(map(backend.rounded, (u, v, x)))


def test_the_reference_run(backend):
    rng = np.random.default_rng(1352)
    x = rng.normal(size=(16, 3)) @ rng.normal(size=(13, 3)).T
    x /= np.sqrt(np.mean(x**2))
    left, s, right = np.linalg.svd(x)
    assert_allclose(s[:3], [11.0721826, 6.64481775, 6.42286310])
    root = np.sqrt(np.maximum(s[:8], 1e-12)) * np.where(np.arange(8) < 3, 1, 0.12)
    init = backend.array(left[:, :8] * root), backend.array(right[:8].T * root)
    lambdas = [0, 0.02, 0.08, 0.2, 0.5, 1, 2, 4]

    path = rw.rank_path(backend.array(x), lambdas, init=init, eta=0.01, steps=300, mu=1e-3)

    assert path.ranks == [8, 3, 3, 3, 3, 3, 3, 3]
    assert path.lambdas == lambdas
    single = backend.dtype == "float32"
    assert_allclose(path.losses, 1.5e-6, rtol=0.03 if single else 1e-6)
    for stage in path:
        smooth = stage.objective - 2 * stage.lam * stage.rank
        assert smooth == pytest.approx(0.0241383634091, rel=1e-6 if single else 1e-11)
        assert backend.host(stage.u, backend.dtype).shape == (16, stage.rank)
        assert stage.converged
    assert path.select(max_loss=1e-5).rank == 3


def test_one_step_matches_the_formulas(backend, problem):
    expected = reference.factor_step(*problem, 0.02, 3.0, 0.3)
    u, v, keep = rw.factor_step(*map(backend.array, problem), 0.02, 3.0, 0.3)
    assert 0 < expected[2].sum() < 8
    assert_array_equal(backend.host(keep), expected[2])
    assert_allclose(backend.host(u, backend.dtype), expected[0], 0, 10 * backend.eps)
    assert_allclose(backend.host(v, backend.dtype), expected[1], 0, 10 * backend.eps)


def test_a_stage_is_that_many_steps(backend, problem):
    u, v, x = problem
    init = backend.array(u), backend.array(v)
    path = rw.rank_path(backend.array(x), [0.5, 120], init=init, eta=0.02, steps=40, mu=0.1)
    for stage in path:
        for _ in range(40):
            u, v, keep = reference.factor_step(u, v, x, 0.02, stage.lam, 0.1)
        assert stage.rank == keep.sum()
        assert_allclose(backend.host(stage.u), u[:, keep], 0, 1e3 * backend.eps)
        assert_allclose(backend.host(stage.v), v[:, keep], 0, 1e3 * backend.eps)
        expected = reference.objective(x, u[:, keep], v[:, keep], stage.lam, 0.1)
        assert stage.objective == pytest.approx(expected, rel=backend.accuracy)
    assert 8 > path[0].rank > path[1].rank > 0
    assert not path[0].converged


@given(st.lists(st.floats(0, 300), min_size=2, max_size=5).map(sorted), st.booleans())
def test_rank_never_rises(backend, problem, lambdas, fixed):
    u, v, x = map(backend.array, problem)
    options = {"init": (u, v), "eta": 0.02, "steps": 4} if fixed else {}
    ranks = rw.rank_path(x, lambdas, **options).ranks
    assert ranks == sorted(ranks, reverse=True)


def test_the_default_start_and_lambdas_show_each_rank(rng):
    x = reference.with_spectrum(rng, (16, 13), [9, 5, 2, 1])
    assert rw.rank_path(x, eta=0.02, steps=5, max_rank=3).ranks == [3, 2, 1, 0]


def test_a_fresh_adapter_with_one_side_zero_learns(backend, problem):
    u, v, x = problem
    init = backend.array(0 * u), backend.array(v)
    (stage,) = rw.rank_path(backend.array(x), [0], init=init, eta=0.05, steps=100)
    assert stage.energy > 0.99


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scale_changes_nothing(backend, problem, scale):
    def run(c):
        u, v, x = problem
        init = backend.array(u * c**0.5), backend.array(v * c**0.5)
        options = {"init": init, "eta": 0.02 / c, "steps": 40, "mu": 0.1 * c}
        return rw.rank_path(backend.array(x * c), [0.5 * c**2, 120 * c**2], **options)

    plain, scaled = run(1.0), run(scale)
    assert scaled.ranks == plain.ranks
    assert_allclose(np.array(scaled.losses) / scale**2, plain.losses, 1e-4)


@pytest.mark.parametrize(
    ("eta", "steps", "lam", "size"),
    [(1.0, 40, 0.1, 1), (0.5, 2, 0.1, 1), (100.0, 1, 1e30, 1), (0.05, 40, 0.1, 30)],
    ids=["overflow", "growing", "collapse", "large-start"],
)
def test_divergence_names_the_step_and_a_better_one(backend, problem, eta, steps, lam, size):
    u, v, x = map(backend.array, problem)
    init = u * size, v * size
    with pytest.raises(ValueError, match=f"diverged.*eta={eta:g} ") as error:
        rw.rank_path(x, [lam], init=init, eta=eta, steps=steps)
    better = float(re.search(r"Try eta=(\S+)", str(error.value))[1])
    (stage,) = rw.rank_path(x, [0.1], init=init, eta=better, steps=40)
    assert stage.rank > 0
    assert stage.loss < reference.objective(problem[2], problem[0] * size, problem[1] * size, 0, 0)


def test_repeated_steps_raise_before_they_return_nan(backend, problem):
    def diverge(u, v, x):
        for _ in range(40):
            u, v, keep = rw.factor_step(u, v, x, 1.0, 0.1, 0.0)
            assert np.isfinite(backend.host(u)).all()
            assert backend.host(keep).any()

    with pytest.raises(ValueError, match=r"eta=1 .*Try eta=0\.06"):
        diverge(*map(backend.array, problem))


def test_a_step_that_swings_for_ever_is_divergence():
    init = (0.5 * np.eye(3),) * 2
    with pytest.raises(ValueError, match=r"eta=0\.22 .*Try eta=0\.05"):
        rw.rank_path(np.diag([10.0, 4, 1]), [0], init=init, eta=0.22, steps=300)
