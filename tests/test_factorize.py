"""The default solver against the known optimum."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse

import rankwise as rw

VALUES = np.array([9, 5, 2, 1, 0.5, 0.1])


def assert_optimal(backend, fit, x, lam=0.0, mu=0.0, max_rank=None):
    rank, _, least = reference.optimum(x, lam, mu, max_rank)
    u, v = (backend.host(side, backend.dtype).astype(float) for side in (fit.u, fit.v))
    assert (fit.rank, fit.lam, fit.mu, fit.converged) == (rank, lam, mu, True)
    assert_allclose(np.linalg.norm(u, axis=0), np.linalg.norm(v, axis=0), 100 * backend.eps)
    actual, rounding = reference.objective(x, u, v, lam, mu), np.sum(x**2) * 1e4 * backend.eps**2
    assert actual <= least * (1 + 1e-6) + rounding
    reported = {"rel": max(backend.accuracy, 300 * backend.eps), "abs": rounding}
    assert fit.objective == pytest.approx(actual, **reported)
    assert fit.loss == pytest.approx(reference.objective(x, u, v, 0, 0), **reported)


@pytest.mark.parametrize("shape", [(16, 13), (13, 16)])
@pytest.mark.parametrize(("lam", "mu"), [(0.5, 0.0), (0.5, 0.7), (0.0, 0.3), (100.0, 0.0)])
def test_lam(backend, rng, shape, lam, mu):
    x = backend.rounded(reference.with_spectrum(rng, shape, VALUES))
    fit = rw.factorize(backend.array(x), lam=lam, mu=mu)
    assert_optimal(backend, fit, x, lam, mu)
    product = reference.optimum(x, lam, mu)[1]
    assert_allclose(backend.host(fit.to_dense()), product, 0, 300 * backend.eps)


@pytest.mark.parametrize("rank", [0, 3, 6])
def test_rank(backend, rng, rank):
    x = backend.rounded(reference.with_spectrum(rng, (16, 13), VALUES))
    assert_optimal(backend, rw.factorize(backend.array(x), rank=rank), x, max_rank=rank)


@pytest.mark.parametrize(("energy", "rank"), [(0.85, 1), (0.9, 1), (0.95, 2), (1, 2)])
def test_energy(backend, energy, rank):
    assert rw.factorize(backend.array(np.diag([3, 1])), energy=energy).rank == rank


@pytest.mark.parametrize("value", [2.0, 3.0, 7.0])
def test_a_pair_worth_exactly_its_penalty_goes(backend, value):
    x = backend.array(np.diag([8, value]))
    assert rw.factorize(x, lam=value**2 / 4).rank == 1
    assert rw.factorize(x, lam=value**2 / 4 * (1 - 100 * backend.eps)).rank == 2


@pytest.mark.parametrize("rule", [{"lam": 0}, {"rank": 10}, {"energy": 1}], ids=str)
def test_rounding_earns_no_pair(backend, rng, rule):
    x = backend.array(reference.with_spectrum(rng, (16, 13), VALUES))
    fit = rw.factorize(x, **rule)
    assert fit.rank == 6
    assert ("under rounding" in fit.set_by) == ("rank" in rule)
    capped = rw.factorize(x, max_rank=3, **rule)
    assert (capped.rank, capped.set_by) == (3, "max_rank=3")


@pytest.mark.parametrize("rule", [{"lam": 0}, {"rank": 2}, {"energy": 0.9}], ids=str)
@pytest.mark.parametrize("shape", [(4, 3), (500, 400)])
def test_a_zero_matrix_has_no_pairs(backend, rule, shape):
    fit = rw.factorize(backend.array(np.zeros(shape)), **rule)
    assert [backend.host(side).shape for side in (fit.u, fit.v)] == [(side, 0) for side in shape]
    assert (fit.loss, fit.objective) == (0, 0)
    assert not backend.host(fit.to_dense()).any()


def test_tiny_pairs_are_resolved(rng):
    values = np.geomspace(1, 1e-11, 6)
    fit = rw.factorize(reference.with_spectrum(rng, (90, 13), values), rank=6)
    assert_allclose(np.sum(fit.u**2, axis=0), values, rtol=1e-4)


@pytest.mark.parametrize(("stored", "working"), [("float16", "float32"), ("int16", "float64")])
def test_narrow_input_is_widened(rng, stored, working):
    x = (30 * reference.spiked(rng, (500, 400), [9, 5, 3])).astype(stored)
    fit = rw.factorize(x, rank=3)
    assert fit.u.dtype == fit.v.dtype == working
    assert fit.loss == pytest.approx(reference.optimum(x.astype(float), max_rank=3)[2], rel=1e-5)


LARGE = {
    "spiked": lambda rng: reference.spiked(rng, (500, 400), np.geomspace(50, 2, 12)),
    "noise": lambda rng: rng.normal(size=(400, 500)),
    "power-law": lambda rng: reference.with_spectrum(rng, (500, 400), np.arange(1, 401) ** -1.0),
    "offset": lambda rng: 30 + rng.normal(size=(500, 400)),
}


@pytest.mark.parametrize("kind", LARGE)
@pytest.mark.parametrize("rule", ["rank", "lam", "energy"])
def test_large_matrices(backend, rng, kind, rule):
    x = backend.rounded(LARGE[kind](rng))
    squares = reference.singular_values(x) ** 2
    if rule == "lam":
        lam = float(squares[9] + squares[10]) / 8
        assert_optimal(backend, rw.factorize(backend.array(x), lam=lam), x, lam)
        return
    value = 10 if rule == "rank" else (squares[:9].sum() + squares[9] / 2) / squares.sum()
    assert_optimal(backend, rw.factorize(backend.array(x), **{rule: value}), x, max_rank=10)


HARD = {
    "repeated": np.repeat([2.0, 1.0], [15, 585]),
    "wide-cluster": np.concatenate([np.linspace(1.001, 1, 200), np.linspace(0.9, 0, 400)]),
    "barely-above": np.concatenate([[1.003], np.ones(599)]),
    "steep": np.geomspace(1, 1e-200, 600),
    "graded": np.concatenate([[1e5, 1e3], np.linspace(2, 0, 598)]),
    "low-rank": np.linspace(2, 1, 4),
}


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hard_spectra(rng, kind, dtype):
    x = reference.with_spectrum(rng, (700, 600), HARD[kind]).astype(dtype).astype(float)
    fit = rw.factorize(x.astype(dtype), rank=12)
    actual = reference.objective(x, fit.u.astype(float), fit.v.astype(float), 0, 0)
    rounding = np.sum(x**2) * max(100 * np.finfo(dtype).eps ** 2, 1e-16)
    assert actual <= reference.optimum(x, max_rank=12)[2] * (1 + 1e-6) + rounding


@pytest.mark.parametrize("count", [0, 1, 40, 300])
def test_a_threshold_finds_any_number_of_pairs(rng, count):
    x = rng.normal(size=(900, 800))
    squares = np.append(1e4, reference.singular_values(x) ** 2)
    lam = (0.1 * squares[count] + 0.9 * squares[count + 1]) / 4
    assert rw.factorize(x, lam=lam).rank == count


@pytest.mark.parametrize("shape", [(16, 13), (500, 400)])
@pytest.mark.parametrize("reach", [-0.9, -0.4, 0.4, 0.99])
def test_any_scale(backend, rng, shape, reach):
    x = reference.spiked(rng, shape, [30, 9, 5])
    x /= np.abs(x).max()
    scale = np.finfo(backend.dtype).max.item() ** reach
    fit = rw.factorize(backend.array(scale * x), rank=3)
    u, v = (backend.host(side).astype(float) / scale**0.5 for side in (fit.u, fit.v))
    least = reference.optimum(x, max_rank=3)[2]
    assert reference.objective(x, u, v, 0, 0) == pytest.approx(least, rel=1e-6)
    assert fit.energy == pytest.approx(1 - 2 * least / np.sum(x**2), rel=1e-5)


def test_every_stage_of_a_path_is_optimal(backend, rng):
    x = backend.rounded(reference.with_spectrum(rng, (16, 13), VALUES))
    path = rw.rank_path(backend.array(x), mu=0.3)
    assert path.ranks == [5, 4, 3, 2, 1, 0]
    for stage in path:
        assert_optimal(backend, stage, x, stage.lam, 0.3)


@pytest.mark.parametrize("start", ["random", "wrong", "zero", "too-few"])
def test_any_start_reaches_the_optimum(backend, rng, start):
    x = backend.rounded(LARGE["spiked"](rng))
    left, s, right = np.linalg.svd(x)
    init = {
        "random": (rng.normal(size=(500, 16)), rng.normal(size=(400, 16))),
        "wrong": (left[:, 20:36], right[20:36].T),
        "zero": (np.zeros((500, 16)), np.zeros((400, 16))),
        "too-few": (left[:, :2], right[:2].T),
    }[start]
    lambdas = [float(s[k] * s[k + 1]) / 4 for k in (9, 2)]
    for stage in rw.rank_path(backend.array(x), lambdas, init=tuple(map(backend.array, init))):
        assert_optimal(backend, stage, x, stage.lam)


def test_a_default_path_starts_at_the_rank_of_init(rng):
    x = LARGE["spiked"](rng)
    assert rw.rank_path(x, init=rw.factorize(x, rank=4)).ranks == [4, 3, 2, 1, 0]


def test_the_same_seed_gives_the_same_factors_everywhere(backend, rng):
    x = LARGE["noise"](rng).astype(backend.dtype)
    expected = rw.factorize(x, rank=10, seed=7).to_dense()
    actual = backend.host(rw.factorize(backend.array(x), rank=10, seed=7).to_dense())
    assert_allclose(actual, expected, 0, 1e4 * backend.eps)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("noise", [1, 1e-3])
def test_a_small_rank_takes_little_memory(rng, peak_memory, dtype, noise):
    x = rng.normal(size=(4000, 5)) @ rng.normal(size=(5, 3000))
    x = (x + noise * rng.normal(size=x.shape)).astype(dtype)
    assert peak_memory(lambda: rw.factorize(x, rank=5)) < 8e6


def test_not_converging_is_never_silent(rng, monkeypatch):
    monkeypatch.setattr("rankwise._linalg.leading.MAX_DEGREE", 3)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        fit = rw.factorize(LARGE["noise"](rng), rank=10)
    assert not fit.converged
    assert "not converged" in repr(fit)


def test_progress_is_shown_only_when_asked(rng, capsys):
    x = LARGE["noise"](rng)
    rw.factorize(x, rank=10)
    assert capsys.readouterr() == ("", "")
    rw.factorize(x, rank=10, progress=True)
    assert "products" in capsys.readouterr().err
    rw.rank_path(x, [0, 1], eta=0.001, steps=40, max_rank=2, progress=True)
    assert "80/80" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("side", "rule"), [(2000, {"lam": 3.99}), (1000, {"lam": 3.998}), (600, {"rank": 3})], ids=str
)
def test_values_that_crowd_at_the_top(side, rule):
    """The second difference, whose singular values are known."""
    x = sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    squares = (2 + 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1))) ** 2
    lam = rule.get("lam", 0)
    rank = rule.get("rank", np.sum(squares > 4 * lam))
    least = squares[rank:].sum() / 2 + 2 * lam * rank
    assert rw.factorize(x, **rule).objective == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("gap", [1, 6, 30, 1e4])
def test_a_small_matrix_is_exact_to_rounding_whatever_its_gap(backend, rng, gap):
    values = np.r_[gap * np.geomspace(4, 1.1, 12), np.linspace(1, 0.1, 188)]
    x = backend.rounded(reference.with_spectrum(rng, (300, 200), values / values[0]))
    fit, best = rw.factorize(backend.array(x), rank=12), reference.optimum(x, max_rank=12)[1]
    assert np.linalg.norm(backend.host(fit.to_dense()) - best) < 300 * backend.eps
