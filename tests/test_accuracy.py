"""Every metric against a float64 SVD of the same values, on every backend."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rankwise as rw
from rankwise._arrays import blocks
from rankwise._linalg.reduce import gram, gram_values
from rankwise._spectral import accuracy, route

SHAPES = {"tall": (330, 60), "wide": (60, 330), "square": (60, 60)}


def trained(rng, shape):
    """Like a trained layer: heavy-tailed entries, a few loud columns and a shared mean."""
    return rng.standard_t(3, size=shape) * rng.lognormal(0, 0.7, shape[1]) + 0.5


NOISY = {
    "noise": lambda rng, shape: rng.normal(size=shape),
    "spiked": lambda rng, shape: reference.spiked(rng, shape, [1000, 30, 3]),
    "trained": trained,
    "decay-1e-4": lambda rng, shape: decaying(rng, shape, 1e-4),
}
CLEAN = {
    "flat": lambda rng, shape: reference.with_spectrum(rng, shape, np.ones(60)),
    "rank-3": lambda rng, shape: reference.with_spectrum(rng, shape, [3, 2, 1]),
    "rank-50": lambda rng, shape: reference.with_spectrum(rng, shape, np.linspace(2, 1, 50)),
    "decay-1e-8": lambda rng, shape: decaying(rng, shape, 1e-8),
    "decay-1e-12": lambda rng, shape: decaying(rng, shape, 1e-12),
}


def decaying(rng, shape, last):
    return reference.with_spectrum(rng, shape, np.geomspace(1, last, min(shape)))


def assert_metrics(backend, metrics, expected):
    for key, value in expected.items():
        if key in ("hard_rank", "mp_spikes"):
            assert backend.host(metrics[key]).dtype.kind == "i"
            assert np.array_equal(backend.host(metrics[key]), value), key
        else:
            bound = {"atol" if key == "mp_ks" else "rtol": backend.accuracy}
            actual = backend.host(metrics[key], backend.wide)
            assert_allclose(actual, value, **{"rtol": 0, **bound}, err_msg=key)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("kind", NOISY | CLEAN)
def test_metrics_meet_the_bound(backend, rng, kind, shape):
    x = backend.rounded((NOISY | CLEAN)[kind](rng, shape))
    expected = reference.ranks_and_norms(x)
    if kind in NOISY or (kind == "decay-1e-8" and backend.has_float64):
        expected |= reference.bulk_fit(x)
    assert_metrics(backend, rw.measure(backend.array(x)), expected)
    alone = {key: getattr(rw, key)(backend.array(x)) for key in expected if key.endswith("e_rank")}
    assert_metrics(backend, alone, {key: expected[key] for key in alone})

    values, s = rw.spectrum(backend.array(x)), reference.singular_values(x)
    assert values.shape == shape
    assert_allclose(backend.host(values.singular_values), s, 0, backend.accuracy * s[0])
    e = s**2 / max(shape)
    assert_allclose(backend.host(values.eigenvalues), e, 0, backend.accuracy * e[0])


def test_each_function_matches_its_key(backend, rng):
    x = backend.rounded(trained(rng, (330, 60)))
    expected = reference.ranks_and_norms(x) | reference.bulk_fit(x)
    names = ["stable_rank", "effective_rank", "hard_rank", "mp_soft_rank", "mp_ks"]
    for w in (backend.array(x), rw.spectrum(backend.array(x))):
        metrics = {name: getattr(rw, name)(w) for name in names}
        assert_metrics(backend, metrics, {name: expected[name] for name in names})


@pytest.mark.parametrize("block", [10**6, 8000, 100])
def test_a_stack_is_measured_matrix_by_matrix(backend, rng, monkeypatch, block):
    monkeypatch.setattr(route, "block_entries", lambda x: block)
    kinds = [*NOISY.values(), CLEAN["rank-3"], lambda rng, shape: np.zeros(shape)]
    scales = [1, 1e-20, 1e20, 1, 1, 1]
    stack = [scale * make(rng, (60, 60)) for make, scale in zip(kinds, scales, strict=True)]
    singles = [rw.measure(matrix.astype(backend.dtype)) for matrix in stack]
    expected = {key: np.reshape([one[key] for one in singles], (2, 3)) for key in singles[0]}
    if not backend.has_float64:
        del expected["pl_xmin"]  # a squared quantity may leave the range of float32
    assert_metrics(backend, rw.measure(backend.array(np.reshape(stack, (2, 3, 60, 60)))), expected)


@pytest.mark.parametrize("last", [0.5, 1e-12])
def test_many_row_blocks(backend, rng, monkeypatch, last):
    monkeypatch.setattr(blocks, "block_entries", lambda x: 60_000)
    x = backend.rounded(decaying(rng, (9000, 60), last))
    assert_metrics(backend, rw.measure(backend.array(x)), reference.ranks_and_norms(x))


@pytest.mark.parametrize("levels", [None, 2, 16], ids=["smooth", "two-valued", "quantised"])
@pytest.mark.parametrize("offset", [0, 30, 3000])
def test_the_gram_bound_covers_the_gram_error(rng, levels, offset):
    x = rng.normal(size=(2000, 80)) if levels is None else 0.1 * rng.integers(0, levels, (2000, 80))
    x = x + offset
    x[:, 0] = x[:, 1] * (1 + 1e-4 * rng.integers(0, 2, 2000))
    blur = accuracy._Bound(*x.shape, 2.0**-52, "fits").blur
    s, exact = gram_values(gram(x)), reference.singular_values(x)
    assert np.max(np.abs(s**2 - exact**2)) / exact[0] ** 2 <= blur


def low_rank(rng, rank, shape=(180, 120)):
    return rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))


def centred(rng):
    x = rng.normal(size=(180, 120))
    return x - x.mean(axis=1, keepdims=True)


GAPS = {
    "rank-7": lambda rng: low_rank(rng, 7),
    "rank-50": lambda rng: low_rank(rng, 50),
    "rank-100": lambda rng: low_rank(rng, 100),
    "centred": centred,
    "empty-columns": lambda rng: rng.normal(size=(180, 120)) * (np.arange(120) > 20),
    "quiet-noise": lambda rng: low_rank(rng, 7) + 1e-3 * rng.normal(size=(180, 120)),
    "large-mean": lambda rng: 1000 + rng.normal(size=(180, 120)),
}


@pytest.mark.parametrize("kind", GAPS)
def test_values_beyond_a_gap_need_no_full_svd(backend, rng, monkeypatch, kind):
    monkeypatch.delattr(accuracy, "compact")
    x = backend.rounded(GAPS[kind](rng))
    expected = reference.ranks_and_norms(x)
    if kind in ("quiet-noise", "large-mean") and backend.has_float64:
        expected |= reference.bulk_fit(x)
    assert_metrics(backend, rw.measure(backend.array(x)), expected)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
@pytest.mark.parametrize("shape", [(130, 130), (300, 110), (4000, 30)], ids=str)
def test_hidden_values_are_as_good_as_an_svd(rng, shape, scale):
    """Wherever the gap lies, and however deep it is, no value crosses the rounding floor."""
    side = shape[1]
    for rank in (1, side // 8, side // 2, side - 9, side - 1):
        for last in (1, 1e-3, 1e-6, 1e-10):
            x = reference.with_spectrum(rng, shape, np.geomspace(1, last, rank))
            s, exact = rw.spectrum(x * scale).singular_values / scale, reference.singular_values(x)
            assert_allclose(s[:rank], exact[:rank], 0, 1e-10)
            assert np.all(s[rank:] < 2e-14)
            expected = reference.ranks_and_norms(x)["effective_rank"]
            assert rw.effective_rank(x * scale) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("shape", [(300, 110), (4000, 30)], ids=str)
def test_small_singular_vectors_are_as_good_as_an_svd(rng, shape):
    values = np.geomspace(1, 1e-12, shape[1] - 5)
    x = reference.with_spectrum(rng, shape, values)
    fit = rw.factorize(x, energy=1)
    assert_allclose(np.sum(fit.v**2, axis=0), values, 1e-9, 1e-15)
    assert_allclose(fit.to_dense(), x, 0, 1e-14)
    directions = fit.v / np.linalg.norm(fit.v, axis=0)
    assert_allclose(directions.T @ directions, np.eye(len(values)), 0, 1e-9)


def test_a_slender_matrix_with_columns_whose_squares_underflow(rng):
    features = np.exp(-((rng.normal(size=(2000, 1)) - np.linspace(-25, 25, 30)) ** 2))
    for x in (features, rng.normal(size=(2000, 20)) * np.r_[1e-300, np.ones(19)]):
        expected = reference.ranks_and_norms(x)["effective_rank"]
        assert rw.effective_rank(x) == pytest.approx(expected, rel=1e-9)


def test_a_power_law_that_ends_far_below_the_rest(rng):
    x = reference.with_spectrum(rng, (600, 300), [*np.ones(299), 1e-5])
    assert_allclose(rw.power_law_fit(x).xmin, reference.singular_values(x)[-1] ** 2 / 600, 1e-9)


def test_only_the_failed_matrices_of_a_stack_are_redone(backend, rng):
    stack = rng.normal(size=(9, 50, 40))
    stack[[0, 4, 5]] = [low_rank(rng, rank, (50, 40)) for rank in (2, 3, 4)]
    expected = [reference.ranks_and_norms(x)["effective_rank"] for x in backend.rounded(stack)]
    actual = backend.host(rw.effective_rank(backend.array(stack)))
    assert_allclose(actual, expected, backend.accuracy)


@pytest.mark.parametrize("cores", [1, 3])
def test_memory_does_not_grow_with_height(rng, peak_memory, monkeypatch, cores):
    monkeypatch.setattr(blocks, "core_count", lambda: cores)
    rw.measure(np.eye(2))  # what the first call imports is not the point

    def peak(rows):
        x = rng.standard_normal((rows, 64), dtype=np.float32)
        return peak_memory(lambda: rw.measure(x))

    one_block = 8 * 4096 * 64
    assert peak(100_000) < (cores + 0.5) * one_block
    assert peak(400_000) < (cores + 0.5) * one_block


def test_threads_share_the_blocks_and_the_stack(rng, monkeypatch):
    monkeypatch.setattr(blocks, "core_count", lambda: 3)
    for x in (rng.normal(size=(40_000, 40)), rng.normal(size=(300, 60, 50))):
        assert_allclose(rw.spectrum(x).singular_values, reference.singular_values(x), 1e-10)
        x[-1, ..., -1] = np.inf
        with pytest.raises(ValueError, match="NaN or infinity"):
            rw.spectrum(x)


TOPS = {
    "noise": lambda rng: rng.normal(size=(2, 500, 400)),
    "near-tie": lambda rng: reference.with_spectrum(rng, (400, 500), [1, 1 - 1e-5, *[0.9] * 300]),
    "cluster": lambda rng: reference.with_spectrum(rng, (400, 500), np.linspace(1, 0.9999, 400)),
    "constant": lambda rng: np.full((400, 500), 1e-30),
}


@pytest.mark.parametrize("kind", TOPS)
def test_stable_rank_from_the_top_value_alone(backend, rng, monkeypatch, kind):
    if kind != "cluster":  # that one may need the whole spectrum
        monkeypatch.delattr("rankwise._spectral.ranks.spectrum_of")
    x = backend.rounded(TOPS[kind](rng))
    s = reference.singular_values(x)
    actual = backend.host(rw.stable_rank(backend.array(x)), backend.wide)
    assert_allclose(actual, np.sum((s / s[..., :1]) ** 2, axis=-1), backend.accuracy)
