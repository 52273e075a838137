"""Every public function on drawn shapes, contents, dtypes, scales and memory layouts."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
import reference
import scipy.sparse
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rankwise as rw


def unaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "c": np.copy,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(np.repeat(x, 2, -1), 3, -2)[..., ::3, ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": unaligned,
    "swapped": lambda x: x if x.dtype.kind == "V" else x.astype(x.dtype.newbyteorder()),
}
SPARSE = {"csr": scipy.sparse.csr_array, "csc": scipy.sparse.csc_array}
CONTENTS = {
    "spiked": lambda rng, m, n: low_rank(rng, m, n) + 0.1 * rng.normal(size=(m, n)),
    "low rank": lambda rng, m, n: low_rank(rng, m, n),
    "decaying": lambda rng, m, n: low_rank(rng, m, n, 0.3 ** np.arange(20)),
    "uneven rows": lambda rng, m, n: rng.normal(size=(m, n)) * 10 ** rng.uniform(-8, 0, (m, 1)),
    "mostly zero": lambda rng, m, n: rng.normal(size=(m, n)) * (rng.random((m, n)) < 0.05),
    "identity": lambda rng, m, n: np.eye(m, n),
    "constant": lambda rng, m, n: np.ones((m, n)),
    "zero": lambda rng, m, n: np.zeros((m, n)),
}
FLOATS = ["float64", "float32", "float16", "bfloat16"]
DTYPES = [*FLOATS, "int8", "uint64", "bool"]
SIDES = [1, 2, 3, 9, 10, 17, 33, 64, 130]


def low_rank(rng, m, n, weights=(1, 1)):
    return (rng.normal(size=(m, len(weights))) * weights) @ rng.normal(size=(len(weights), n))


@dataclass
class Case:
    shape: tuple
    contents: str
    dtype: str
    reach: float  # the largest entry is the dtype's largest number to this power
    layout: str
    seed: int
    values: np.ndarray = field(init=False, repr=False)

    def __post_init__(self):
        x = CONTENTS[self.contents](np.random.default_rng(self.seed), *self.shape)
        x /= np.abs(x).max() or 1
        if self.dtype in FLOATS:
            x *= float(ml_dtypes.finfo(self.dtype).max) ** self.reach
        else:
            x = 100 * x if self.dtype == "int8" else 2.0**63 * x.clip(0)
        self.values = x.astype(self.dtype)
        self.unit = np.abs(self.values.astype(float)).max() or 1.0
        self.exact = self.values.astype(float) / self.unit
        self.s = reference.singular_values(self.exact)
        self.working = np.dtype("float32" if self.dtype in FLOATS[1:] else "float64")
        self.accuracy = 1e-5 if self.working == "float32" else 1e-9
        self.eps = float(ml_dtypes.finfo(self.dtype if self.dtype in FLOATS else float).eps)

    def given(self, values=None):
        return (LAYOUTS | SPARSE)[self.layout]((self.values if values is None else values).copy())

    def product(self, u, v):
        """u v^T in the unit of `exact`."""
        assert u.dtype == v.dtype == self.working
        return (u.astype(float) / self.unit**0.5) @ (v.astype(float) / self.unit**0.5).T

    def assert_best(self, fit, rank):
        assert fit.rank <= rank
        error, least = np.sum((self.exact - self.product(fit.u, fit.v)) ** 2), self.s[rank:] ** 2
        rounding = self.eps**2 + (1000 * np.finfo(self.working).eps) ** 2
        assert error <= (1 + 1e-5) * least.sum() + rounding * np.sum(self.s**2)


@st.composite
def cases(draw, dtypes=DTYPES, sparse=True, reach=0.9, sides=SIDES):
    dtype = draw(st.sampled_from(dtypes))
    layouts = [*LAYOUTS, *(SPARSE if sparse and "float16" not in dtype else ())]
    return Case(
        (draw(st.sampled_from(sides)), draw(st.sampled_from(sides))),
        draw(st.sampled_from(list(CONTENTS))),
        dtype,
        reach * draw(st.sampled_from([0, 0.6, -0.6, 1, -1])),
        draw(st.sampled_from(layouts)),
        draw(st.integers(0, 999)),
    )


many = settings(max_examples=150)


@many
@given(cases())
def test_metrics(case):
    x, s = case.given(), case.s
    metrics, values = rw.measure(x), rw.spectrum(x)
    assert_allclose(values.singular_values / case.unit, s, 0, case.accuracy * s[0])
    expected = reference.ranks_and_norms(case.exact) if s[0] else dict.fromkeys(metrics, 0)
    for metric in (rw.stable_rank, rw.effective_rank, rw.hard_rank):
        name = metric.__name__
        assert_allclose([metric(x), metrics[name]], expected[name], case.accuracy)
    fit, tail = rw.mp_fit(x), rw.power_law_fit(x)
    alone = [rw.mp_soft_rank(x), rw.mp_ks(x), fit.sigma, fit.spikes, tail.alpha]
    keys = ["mp_soft_rank", "mp_ks", "mp_sigma", "mp_spikes", "pl_alpha"]
    assert_allclose(alone, [metrics[key] for key in keys], case.accuracy)
    assert all(0 <= share <= 1 for share in alone[:2])
    assert fit.spikes <= np.count_nonzero(s)
    again = rw.Spectrum.from_singular_values(values.singular_values, case.shape)
    assert_allclose(rw.effective_rank(again), expected["effective_rank"], case.accuracy)


@many
@given(cases(FLOATS[:2]))
def test_the_noise_sets_one_rank_in_any_scale_and_layout(case):
    plain = np.ldexp(case.values, -np.frexp(case.unit)[1])
    rank = rw.signal_rank(case.given())
    assert rank == rw.signal_rank(plain)
    assert rw.mp_fit(case.given()).spikes == rw.mp_fit(plain).spikes
    if min(case.shape) >= 10:
        case.assert_best(rw.factorize(case.given()), rank)
        shrunk = rw.factorize(case.given(), shrink=True)
        assert np.linalg.norm(case.product(shrunk.u, shrunk.v)) <= 2 * np.linalg.norm(case.s)


@settings(max_examples=60)
@given(cases(sparse=False), st.sampled_from([(1,), (3,), (2, 1), (2, 3)]))
def test_a_batch_is_its_matrices(case, batch):
    members = [case.values, np.zeros_like(case.values), np.eye(*case.shape).astype(case.dtype)]
    which = np.arange(np.prod(batch)).reshape(batch) % 3
    x = case.given(np.stack(members)[which])
    for metric in (rw.stable_rank, rw.effective_rank, rw.hard_rank, rw.mp_soft_rank):
        expected = np.array([metric(member) for member in members])[which]
        assert_allclose(metric(x), expected, 2 * case.accuracy, 1e-20, strict=True)
    assert_array_equal(rw.signal_rank(x), np.array([*map(rw.signal_rank, members)])[which])
    assert {value.shape for value in rw.measure(x).values()} == {batch}


@many
@given(cases(), st.integers(0, 9))
def test_factorize_and_its_result(tmp_path, case, rank):
    x, rank = case.given(), min(rank, *case.shape)
    fit = rw.factorize(x, rank=rank)
    case.assert_best(fit, rank)
    fit.save(tmp_path / "fit")
    entries = rw.Factorization.load(tmp_path / "fit").predict(*np.indices(case.shape))
    for dense in (entries, fit.to_dense()):
        assert_allclose(dense / case.unit, case.product(fit.u, fit.v), 0, case.accuracy)
    if case.s[0]:
        assert rw.factorize(x, energy=0.9).energy >= 0.9 - case.accuracy
    assert_array_equal(x.toarray() if case.layout in SPARSE else x, case.values)


@many
@given(cases())
def test_every_stage_of_a_path_is_the_best_at_its_rank(case):
    path = rw.rank_path(case.given(), max_rank=6)
    assert path.ranks == sorted(set(path.ranks), reverse=True)
    assert path.ranks[-1] == 0
    for stage in path:
        case.assert_best(stage, stage.rank)


@many
@given(cases(reach=0.4), st.integers(0, 9))
def test_the_fixed_step(case, pairs):
    rng, size = np.random.default_rng(case.seed), case.unit**0.5 / 10
    u, v = (rng.normal(0, size, (m, pairs)).astype(case.working) for m in case.shape)
    wide, eta = (a.astype(float) for a in (u, v, case.values)), 0.01 / case.unit
    expected = reference.factor_step(*wide, eta, 0.0, case.unit)
    arrange = LAYOUTS.get(case.layout, np.copy)
    stepped = rw.factor_step(arrange(u), arrange(v), case.given(), eta, 0.0, case.unit)
    for result, value in zip(stepped[:2], expected, strict=False):
        assert_allclose(result, value, 0, 10 * case.accuracy * size)


@many
@given(cases(sparse=False), st.integers(1, 3))
def test_pairs(case, step):
    """The columns of one matrix, paired with a quarter of some of its rows."""
    other = (case.values[::step].astype(float) / 4).astype(case.dtype)
    u, v, exact = case.given(), case.given(other), (case.exact, other.astype(float) / case.unit)
    s = reference.singular_values(exact[0] @ exact[1].T)
    stable = rw.stable_rank(rw.Spectrum.from_factors(u, v))
    assert_allclose(stable, s[0] and np.sum((s / s[0]) ** 2), case.accuracy)

    sizes = np.sum(exact[0] ** 2, axis=0) + np.sum(exact[1] ** 2, axis=0)
    assume(not np.isclose(sizes, 1.01, 1e-4).any())
    eta, lam = case.unit * 1.01 / 4, case.unit
    assume(1e-150 < case.unit < 1e150)  # the threshold is a square
    assert_array_equal(rw.joint_prune(u, v, eta, lam)[2], sizes > 1.01)
    for result, limit in (rw.balance(u, v), 0), (rw.threshold_and_balance(u, v, eta, lam), 1.01):
        expected = reference.threshold_and_balance(*exact, limit / 4, 1.0)
        for side, value in zip(result[:2], expected, strict=False):
            assert_allclose(side.astype(float) / case.unit, value, 0, case.accuracy)


@settings(max_examples=60)
@given(cases(FLOATS, sides=SIDES[:-2]), st.sampled_from([None, 0, 1, 8]))
@pytest.mark.filterwarnings("ignore:.*(observed entries|did not converge):RuntimeWarning")
def test_complete_gives_one_fit_in_any_scale_and_layout(case, rank):
    seen = np.random.default_rng(case.seed).random(case.shape) < 0.7
    if case.layout in SPARSE:
        seen &= case.values != 0
    assume(seen.any())
    x = np.where(seen, case.values, 0 if case.layout in SPARSE else np.nan).astype(case.dtype)
    rank, shift = rank and min(rank, *case.shape), np.frexp(case.unit)[1] // 2 * 2
    fit = rw.complete(case.given(x), rank=rank)
    dense = fit.to_dense()
    assert (dense.shape, dense.dtype) == (case.shape, case.working)
    assert np.isfinite(dense).all()
    plain = np.where(seen, np.ldexp(x.astype(case.working), -shift), np.nan)
    assert_allclose(np.ldexp(dense, -shift), rw.complete(plain, rank=rank).to_dense(), 0, 1e-3)
    if case.layout not in SPARSE:
        holes = ~seen & seen.any(axis=0)
        assert_array_equal(fit.fill(case.given(x)), np.where(holes, dense, x.astype(case.working)))


@settings(max_examples=40)
@given(cases(FLOATS, sparse=False, sides=SIDES[1:]), st.sampled_from([".npy", ".npz", None]))
def test_scan_and_its_report(tmp_path, case, suffix):
    source = tmp_path / f"w{suffix}" if suffix else {"w": case.given()}
    if suffix:
        (np.save if suffix == ".npy" else np.savez)(source, case.given())
    report = rw.scan(source)
    [row], s = report.rows, case.s
    assert (row["shape"], row["dtype"]) == (case.shape, case.dtype)
    assert_allclose(row["nuclear_norm"] / case.unit, s.sum(), case.accuracy)
    report.save(tmp_path / "report.json")
    assert str(rw.Report.load(tmp_path / "report.json")) == str(report)


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (0, 4, 4), (2, 4, 0)])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int8"])
def test_an_empty_matrix_is_named(shape, dtype):
    x = np.zeros(shape, dtype)
    metrics = rw.mp_ks, rw.mp_soft_rank, rw.power_law_fit, rw.signal_rank, rw.measure
    for function in (*metrics, rw.factorize, rw.rank_path, rw.complete):
        with pytest.raises(ValueError, match=r"^[wx] is empty"):
            function(x)
    assert rw.scan({"w": x}).skipped == [{"name": "w", "reason": "empty"}]
