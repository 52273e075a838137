"""`complete`: what it finds, what it reports, and what it refuses."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer

import rankwise as rw
from rankwise._arrays.missing import as_entries
from rankwise._factor.completion.joins import is_loosely_joined
from rankwise._factor.completion.loss import Loss


def low_rank(rng, m, n, rank):
    return rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))


def hide(rng, truth, share=0.5, noise=0.1):
    """truth plus noise, where each entry is observed with probability `share`."""
    x = truth + noise * rng.normal(size=truth.shape)
    return np.where(rng.random(truth.shape) < share, x, np.nan)


def error(fit, truth):
    return np.linalg.norm(fit.to_dense() - truth) / np.linalg.norm(truth)


def rms(a):
    return np.sqrt(np.mean(a**2))


def stored(x, kind=scipy.sparse.coo_array):
    seen = ~np.isnan(x)
    return kind(scipy.sparse.coo_array((x[seen], np.nonzero(seen)), shape=x.shape))


def oracle(x, left, right, mu):
    """Plain alternating ridge regressions, started from the true factors."""
    seen, zeroed = 1.0 * ~np.isnan(x), np.nan_to_num(x)
    for _ in range(20):
        outer = (right[:, :, None] * right[:, None, :]).reshape(len(right), -1)
        grams = (seen @ outer).reshape(-1, *2 * right.shape[1:]) + mu * np.eye(right.shape[1])
        left, right = right, np.linalg.solve(grams, (zeroed @ right)[..., None])[..., 0]
        seen, zeroed = seen.T, zeroed.T
    return left @ right.T


@pytest.fixture
def truth(rng):
    return low_rank(rng, 60, 40, 3)


@pytest.fixture
def x(rng, truth):
    return hide(rng, truth)


@pytest.mark.usefixtures("jax_viewed")
def test_every_backend_finds_the_same_fit(backend, x, truth):
    given = backend.array(x)
    fit, expected = rw.complete(given), rw.complete(x)
    dense = backend.host(fit.to_dense(), backend.dtype)
    assert (fit.rank, fit.converged, fit.col_offsets, fit.col_scales) == (3, True, None, None)
    assert rms(dense - truth) < 0.07
    assert_allclose(dense, expected.to_dense(), 0, 5e-3)
    assert_allclose(fit.held_out_error, expected.held_out_error, 1e-2)
    assert_array_equal(backend.host(given), x.astype(backend.dtype))


@pytest.mark.usefixtures("jax_viewed")
def test_offsets_scales_and_empty_lines_on_every_backend(backend, rng, truth):
    units = np.geomspace(1e-3, 1e3, 40)
    x = hide(rng, truth + 5, 0.7) * units
    x[7], x[:, 2] = np.nan, np.nan
    fit = rw.complete(backend.array(x))
    dense = backend.host(fit.to_dense(), backend.dtype)
    assert fit.rank == 3
    assert [backend.host(a).tolist() for a in (fit.empty_rows, fit.empty_cols)] == [[7], [2]]
    assert rms(np.delete(np.delete(dense / units - truth - 5, 7, 0), 2, 1)) < 0.1
    assert_allclose(dense[7], np.delete(dense, 7, 0).mean(axis=0), 1e-3)
    assert_allclose(backend.host(fit.predict([3, 7], [39, 2])), dense[[3, 7], [39, 2]], 1e-4)
    assert "column offsets, column scales, 1 empty row, 1 empty column" in repr(fit)


@pytest.mark.usefixtures("jax_viewed")
def test_exact_data_is_recovered_to_its_precision(backend, rng, truth):
    fit = rw.complete(backend.array(hide(rng, truth, noise=0)))
    assert fit.rank == 3
    assert rms(backend.host(fit.to_dense()) - truth) < (1e-4 if backend.eps > 1e-10 else 1e-9)


def test_the_twin_runs_on_pytorch(torch, x, monkeypatch):
    """On the CPU a tensor reaches the kernels. On a GPU it runs this."""
    expected = rw.complete(x, offsets="both", scale=True)
    monkeypatch.setattr("rankwise._arrays.host.ENABLED", False)
    fit = rw.complete(torch.tensor(x, requires_grad=True), offsets="both", scale=True)
    assert_allclose(fit.to_dense().numpy(), expected.to_dense(), 0, 5e-3)


@pytest.mark.parametrize(
    ("rank", "share", "published"), [(8, 0.1, 0.0637), (20, 0.1, 0.1292), (10, 0.25, 0.0359)]
)
def test_the_published_experiment(rng, rank, share, published):
    truth = low_rank(rng, 1000, 1000, rank)
    weights = np.repeat([2, 4, 1], [100, 100, 800])
    scores = rng.random(truth.shape) * weights * weights[:, None]
    seen = scores > np.quantile(scores, 1 - share)
    fit = rw.complete(np.where(seen, hide(rng, truth, 1, 0.1 * rms(truth[seen])), np.nan))
    assert fit.rank == rank
    assert error(fit, truth) < 1.02 * published


def test_condition_number_1000_from_five_times_the_freedom(rng):
    left, right = np.linalg.qr(rng.normal(size=(2, 1000, 5)))[0]
    truth = left * np.geomspace(1, 1e-3, 5) @ right.T
    x, seen = np.full(truth.shape, np.nan), rng.choice(10**6, 5 * 5 * 1995, replace=False)
    x.flat[seen] = truth.flat[seen]
    fit = rw.complete(x)
    assert fit.rank == 5
    assert error(fit, truth) < 1e-6


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("samples", "skew"), [(2, 0), (3, 0.7), (4, 1), (6, 1.3)])
def test_sparse_and_skewed_sampling_adds_no_pair(samples, skew, seed):
    """Samples are per degree of freedom, and a line's weight falls as a power of its number."""
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(600, 6)), rng.normal(size=(400, 6))
    weights = np.outer(np.arange(600) + 10.0, np.arange(400) + 10.0) ** -skew
    scores = rng.exponential(size=weights.shape) / weights
    truth, seen = left @ right.T, scores < np.quantile(scores, samples * 6000 / scores.size)
    x = np.where(seen, hide(rng, truth, 1, 0.25), np.nan)
    fit = rw.complete(x)
    assert fit.rank == 6
    assert rms(fit.to_dense() - truth) < 1.05 * rms(oracle(x, left, right, 0.25**2) - truth)


LINE = np.arange(400)
PATTERNS = {
    "cross": np.minimum(LINE, LINE[:, None]) < 30,
    "shared rows": np.where(LINE < 200, LINE[:, None] < 220, LINE[:, None] >= 200),
    "shared columns": np.where(LINE[:, None] < 200, LINE < 220, LINE >= 200),
}


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_whole_blocks_missing(rng, pattern, noise):
    truth = low_rank(rng, 400, 400, 4)
    fit = rw.complete(np.where(PATTERNS[pattern], hide(rng, truth, 1, noise), np.nan))
    assert fit.rank == 4
    assert rms(fit.to_dense() - truth) < noise + 1e-6


def test_a_band_is_recovered_or_doubted():
    """A long chain of small overlaps has poor local minima, which held-out entries cannot see."""
    outcomes = []
    for rng in map(np.random.default_rng, range(12)):
        truth = low_rank(rng, 400, 400, 4)
        x = np.where(np.abs(LINE - LINE[:, None]) < 50, hide(rng, truth, 1, 0.05), np.nan)
        with warnings.catch_warnings(record=True, action="always") as raised:
            recovered = rms(rw.complete(x).to_dense() - truth) < 0.05
        assert recovered != any("overlap little" in str(w.message) for w in raised)
        outcomes.append(recovered)
    assert sum(outcomes) >= 6


@pytest.mark.parametrize("shape", [(500, 1), (400,), (500, 400)])
def test_unequal_noise_adds_no_pair(rng, shape):
    noise = 0.1 * np.exp(rng.normal(size=shape))
    assert rw.complete(hide(rng, low_rank(rng, 500, 400, 5), 0.2, noise)).rank == 5


def test_a_rank_above_the_first_block(rng):
    assert rw.complete(hide(rng, low_rank(rng, 300, 200, 35), 0.7)).rank == 35


@pytest.mark.parametrize("seed", range(3))
def test_noise_has_rank_0(seed):
    fit = rw.complete(hide(np.random.default_rng(seed), np.full((100, 80), 3.0), noise=1))
    assert (fit.rank, fit.u.shape) == (0, (100, 0))
    assert rms(fit.to_dense() - 3) < 0.1


def test_ratings_get_offsets_that_do_not_count_as_pairs(rng):
    truth = low_rank(rng, 300, 200, 2) / 2 + 3.5 + rng.normal(size=(300, 1)) + rng.normal(size=200)
    fit = rw.complete(stored(hide(rng, truth, 0.25, 0.5)))
    assert (fit.rank, fit.col_scales) == (2, None)
    assert_allclose(fit.to_dense(), fit.u @ fit.v.T + fit.row_offsets[:, None] + fit.col_offsets)
    assert rms(fit.to_dense() - truth) < 0.22


def test_positive_factors_need_no_offsets(rng):
    truth = rng.random((200, 4)) @ rng.random((4, 150))
    x = hide(rng, truth, noise=0.01)
    x[0] = np.nan
    fit = rw.complete(x)
    assert (fit.rank, fit.col_offsets) == (4, None)
    assert_allclose(fit.to_dense()[0], truth[1:].mean(axis=0), 0, 0.01)


def test_a_table_in_many_units_beats_its_column_means(rng):
    table = load_breast_cancer().data
    x = hide(rng, table, 0.8, 0)
    fit, hidden = rw.complete(x), np.isnan(x)
    assert_allclose(np.log(fit.col_scales).mean(), 0, 0, 1e-9)
    assert rms(((fit.to_dense() - table) / table.std(axis=0))[hidden]) < 0.5  # the means give 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_huge_constant_column_hides_nothing(rng, truth, dtype):
    x = np.column_stack([hide(rng, truth), hide(rng, np.full(60, 1.7e9), noise=0)])
    dense = rw.complete(x.astype(dtype)).to_dense()
    assert rms(dense[:, :-1] - truth) < 0.1
    assert_allclose(dense[:, -1], 1.7e9, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "c"), [("f4", 1e-30), ("f4", 1e30), ("f8", 1e-300), ("f8", 1e300)]
)
def test_the_scale_of_x_changes_nothing(x, dtype, c):
    fit = rw.complete((c * x).astype(dtype))
    assert fit.rank == 3
    assert_allclose(fit.to_dense() / c, rw.complete(x).to_dense(), 0, 5e-3)


@pytest.mark.usefixtures("jax_viewed")
def test_with_every_entry_it_is_factorize(backend, rng):
    x = backend.array(hide(rng, low_rank(rng, 40, 30, 4) * np.linspace(1, 2, 30), 1))
    s = np.linalg.svd(backend.host(x), compute_uv=False)
    options = {"lam": (s[1] - 2) * (s[2] - 2) / 4, "mu": 2.0}
    fit = rw.complete(x, offsets="none", scale=False, **options)
    best = rw.factorize(x, **options)
    assert (fit.rank, fit.lam, fit.mu) == (2, options["lam"], 2.0)
    assert_allclose(fit.objective, best.objective, 1e-4)


@pytest.mark.parametrize("options", [{}, {"offsets": "both", "scale": True}, {"rank": 2, "mu": 3}])
def test_the_result_reports_its_own_objective(x, options):
    fit = rw.complete(x, **options)
    for stage in (fit, *fit.path):
        scales = 1 if stage.col_scales is None else stage.col_scales
        loss = np.nansum(((x - stage.to_dense()) / scales) ** 2) / 2
        ridge = stage.mu / 2 * (np.sum(stage.u**2) + np.sum(stage.v**2))
        assert_allclose(stage.loss, loss)
        assert_allclose(stage.objective, loss + ridge + 2 * stage.lam * stage.rank)
        assert_allclose(np.linalg.norm(stage.u, axis=0), np.linalg.norm(stage.v, axis=0))


def test_the_fit_is_stationary(x):
    fit = rw.complete(x, mu=2)
    residual = np.nan_to_num(x - fit.to_dense())
    assert np.linalg.norm(residual @ fit.v - 2 * fit.u) < 0.02 * np.linalg.norm(2 * fit.u)


def test_the_path_shows_the_choice(x):
    fit = rw.complete(x)
    assert fit.path.ranks == [4, 3, 2]
    assert fit.path.lambdas == sorted(fit.path.lambdas)
    assert (fit.path[1].lam, fit.path[1].held_out_error) == (fit.lam, fit.held_out_error)
    assert 0.1 < fit.held_out_error < 0.15 < fit.path[2].held_out_error
    assert "held-out error" in repr(fit.path).splitlines()[1]
    assert rw.complete(x, lam=fit.lam, mu=fit.mu).rank == 3


@pytest.mark.parametrize(
    ("options", "rank", "set_by"),
    [
        ({"rank": 0}, 0, "rank=0"),
        ({"rank": 2}, 2, "rank=2"),
        ({"rank": 6, "mu": 0.01}, 6, "rank=6"),
        ({"rank": 3, "max_rank": 2}, 2, "max_rank=2"),
        ({"max_rank": 1}, 1, "max_rank=1"),
        ({"max_rank": 9}, 3, "held-out entries"),
        ({"rank": 2, "mu": 1e300}, 0, "rank=2"),
        ({"lam": 1e300}, 0, "lam=1e+300"),
        ({"lam": 0, "mu": 0.1, "max_rank": 7}, 7, "max_rank=7"),
    ],
)
def test_what_is_given_sets_the_rank(x, options, rank, set_by):
    fit = rw.complete(x, **options)
    assert (fit.rank, fit.set_by) == (rank, set_by)


def test_a_low_cap_on_exact_data_still_gets_a_ridge(rng):
    truth = low_rank(rng, 200, 200, 6)
    x = hide(rng, truth, 0.1, 0)
    assert error(rw.complete(x, rank=3), truth) < 0.95 * error(rw.complete(x, rank=3, mu=0), truth)


FORMS = {
    "masked": lambda x: np.ma.array(np.nan_to_num(x, nan=np.inf), mask=np.isnan(x)),
    "list": np.ndarray.tolist,
    "Fortran": np.asfortranarray,
    "frame": pd.DataFrame,
    "nullable frame": lambda x: pd.DataFrame(x).astype("Int64"),
    "NaN stored": lambda x: scipy.sparse.coo_array((x.ravel(), np.indices(x.shape).reshape(2, -1))),
    "integers": lambda x: stored(x).astype(np.int8),
    **{
        kind: lambda x, kind=kind: stored(x, getattr(scipy.sparse, kind))
        for kind in ("coo_matrix", "csr_array", "csc_matrix", "lil_array", "dok_array")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_one_result(x, form):
    x = np.round(x)  # many observed zeros
    assert_array_equal(rw.complete(FORMS[form](x)).to_dense(), rw.complete(x).to_dense())


def test_the_order_of_stored_entries_changes_nothing(rng, x):
    a, order = stored(x), rng.permutation(np.sum(~np.isnan(x)))
    shuffled = scipy.sparse.coo_array((a.data[order], (a.row[order], a.col[order])))
    assert_array_equal(rw.complete(shuffled).u, rw.complete(x).u)
    assert_array_equal(shuffled.data, a.data[order])


def test_the_seed_draws_the_held_out_entries(x):
    assert rw.complete(x, seed=1).held_out_error != rw.complete(x).held_out_error


def test_cost_follows_the_entries_not_the_shape(x):
    a = stored(x)
    vast = scipy.sparse.coo_array((a.data, (a.row * 5000, a.col * 5000)), shape=(300_000, 300_000))
    fit = rw.complete(vast)
    assert len(fit.empty_rows) == 300_000 - 60
    assert_allclose(fit.predict(vast.row, vast.col), rw.complete(x).predict(a.row, a.col))


def test_progress_goes_to_standard_error(x, capsys):
    rw.complete(x)
    assert capsys.readouterr() == ("", "")
    rw.complete(x, progress=True)
    assert "sweeps" in capsys.readouterr().err


def test_too_few_observations_are_said(rng):
    truth = low_rank(rng, 200, 200, 10)
    with pytest.warns(RuntimeWarning, match="too few to support any rank"):
        assert rw.complete(hide(rng, truth, 0.004)).rank == 0
    with pytest.warns(RuntimeWarning, match="may be too few to show one"):
        rw.complete(hide(rng, truth, 0.02))
    with pytest.warns(RuntimeWarning, match="too few for rank 10"):
        rw.complete(hide(rng, truth, 0.05), rank=10, mu=0)


@given(
    m=st.integers(1, 9),
    n=st.integers(1, 9),
    share=st.sampled_from([0.0, 0.3, 0.7, 1.0]),
    levels=st.sampled_from([1, 2, 1000]),
)
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"rank": 1}, {"lam": 0, "mu": 0}])
def test_tiny_and_degenerate_input_gives_finite_predictions(m, n, share, levels, options):
    rng = np.random.default_rng([m, n, levels])
    x = hide(rng, rng.integers(levels, size=(m, n)), share, 0)
    x[0, 0] = levels - 1
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        fit = rw.complete(x, **options)
    assert np.isfinite([*fit.to_dense().ravel(), fit.objective, fit.held_out_error]).all()


@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.usefixtures("jax_viewed")
def test_a_constant_is_completed_by_itself(backend, rng, value):
    fit = rw.complete(backend.array(hide(rng, np.full((12, 9), value), 0.7, 0)))
    assert fit.rank == 0
    assert_allclose(backend.host(fit.to_dense()), value, 1e-6)


def test_the_smallest_puzzle():
    fit = rw.complete([[1, 2], [3, np.nan]], rank=1, mu=0, offsets="none")
    assert_allclose(fit.predict(1, 1), 6, 1e-3)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[np.nan, np.nan]], "no observed entries"),
        ([[1, np.nan], [-np.inf, 2]], "infinity; mark a missing entry with NaN"),
        ([1, np.nan], "2 dimensions"),
    ],
)
def test_bad_arrays_are_refused(backend, x, message):
    with pytest.raises(ValueError, match=message):
        rw.complete(backend.array(x))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (scipy.sparse.csr_array((3, 4)), ValueError, "no observed entries"),
        (scipy.sparse.coo_array(([1, 2, -2], ([0, 1, 1], [0, 2, 2]))), ValueError, r"at \(1, 2\)"),
        (scipy.sparse.csr_array(([1, 2], [1, 1], [0, 2])), ValueError, "duplicate coordinates"),
        (scipy.sparse.csc_array(([1, 2], [1, 1], [0, 2])), ValueError, "duplicate coordinates"),
        (scipy.sparse.csr_array([[np.inf]]), ValueError, "infinity"),
        (scipy.sparse.csr_array([[1j]]), TypeError, "complex"),
        (scipy.sparse.eye_array(3), TypeError, "dia format pads with zeros"),
        (scipy.sparse.coo_array((2**40, 2)), ValueError, "limit on a side"),
        (pd.DataFrame({"a": ["x", None], "b": [1, 2]}), TypeError, "numbers only"),
    ],
)
def test_other_bad_input_is_refused(x, error, message):
    with pytest.raises(error, match=message):
        rw.complete(x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lam": 1, "rank": 1}, ValueError, "at most one of lam and rank"),
        ({"rank": 41}, ValueError, "rank must be at most 40"),
        ({"mu": -1}, ValueError, "mu must be finite"),
        ({"offsets": True}, ValueError, "offsets must be None or one of"),
        ({"scale": "yes"}, TypeError, "scale must be None, True or False"),
    ],
)
def test_bad_options_are_refused(x, options, error, message):
    with pytest.raises(error, match=message):
        rw.complete(x, **options)


@pytest.mark.filterwarnings("ignore:no pair predicts")
@pytest.mark.parametrize("scale", [None, True])
def test_constant_data_is_its_own_offset(rng, scale):
    clicks = scipy.sparse.random_array((200, 100), density=0.1, rng=rng) > 0
    for x in (np.ones((20, 20)), clicks):
        fit = rw.complete(x, scale=scale)
        assert fit.rank == 0
        assert_allclose(fit.to_dense(), 1)


@pytest.mark.parametrize("seen", [2, 3, 5])
def test_a_nearly_empty_column_stays_near_its_values(rng, seen):
    for _ in range(8):
        truth = low_rank(rng, 200, 11, 2) + np.eye(11)[-1] * 50
        x = hide(rng, truth, 0.8)
        x[:, -1] = np.where(np.arange(200) < seen, truth[:, -1], np.nan)
        assert rms((rw.complete(x).to_dense() - truth)[:, -1]) < 5


@pytest.mark.filterwarnings("ignore:.*too few")
def test_tiny_tables():
    people = [[170, 65000], [180, np.nan], [160, 52000], [np.nan, 70000], [175, 61000]]
    assert 150 < rw.complete(people).predict(3, 0) < 200
    assert 1 <= rw.complete([[1], [np.nan], [3]]).predict(1, 0) <= 3
    table = [[1, 2, 3], [2, 4, np.nan], [3, 6, 9]]
    assert rw.complete(table, rank=1, offsets="none").predict(1, 2) == pytest.approx(6, rel=0.02)


def test_pairs_that_cancel_are_not_worth_lam(rng):
    for _ in range(5):
        assert rw.complete(hide(rng, low_rank(rng, 100, 80, 3), 0.2), lam=2, mu=0).rank == 3


def test_a_list_of_masked_rows(rng):
    x = hide(rng, low_rank(rng, 60, 40, 2))
    rows = list(np.ma.masked_equal(np.nan_to_num(x, nan=-999), -999))
    assert_array_equal(rw.complete(rows).to_dense(), rw.complete(x).to_dense())


def test_a_ring_of_blocks_is_joined_rightly(rng):
    i, j = np.indices((160, 160))
    ring = (j // 40 - i // 40) % 4 < 2
    for _ in range(4):
        truth = low_rank(rng, 160, 160, 3)
        fit = rw.complete(np.where(ring, truth, np.nan))
        assert fit.rank == 3
        assert error(fit, truth) < 1e-6


def test_only_loose_patterns_get_more_starts(rng):
    def is_loose(seen):
        return is_loosely_joined(Loss(as_entries(np.where(seen, 1.0, np.nan), "x"), print))

    i, j = np.indices((300, 300))
    assert is_loose(np.abs(i - j) < 40)
    assert not is_loose(np.minimum(i, j) < 30)
    assert not any(is_loose(rng.random(i.shape) < share) for share in (0.02, 0.1, 1))
