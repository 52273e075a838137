"""`signal_rank`: planted signal is counted, noise is not, and clean data is never discarded."""

import numpy as np
import pytest
import reference
from scipy import sparse

import rankwise as rw
from rankwise._spectral import signal


def share(rank, make, draws):
    return np.mean([rw.signal_rank(make()) == rank for _ in range(draws)])


def low_rank(rng, shape, rank):
    return rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))


def uneven_noise(rng, shape, draw):
    return rng.normal(size=shape) * np.outer(draw(rng, shape[0]), draw(rng, shape[1]))


DEVIATIONS = {
    "uniform": lambda rng, count: rng.uniform(1, 10, count),
    "log-uniform": lambda rng, count: 10 ** rng.uniform(0, 1, count),
    "two-level": lambda rng, count: rng.choice([1, 10], count),
    "one-loud": lambda rng, count: np.where(np.arange(count) == 0, 10, 1),
}


@pytest.mark.parametrize(
    ("shape", "count", "weakest"),
    [
        ((300, 150), 3, 1.5),
        ((300, 150), 30, 1.5),
        ((200, 200), 40, 1.5),
        ((2000, 100), 20, 1.5),
        ((60, 30), 3, 2.5),
    ],
)
def test_planted_spikes_and_the_noise_level(rng, shape, count, weakest):
    strengths = np.geomspace(weakest, 100, count)
    draws = np.array([reference.spiked(rng, shape, strengths, sigma=3) for _ in range(30)])
    fit = rw.mp_fit(draws)
    assert np.mean(rw.signal_rank(draws) == count) >= 0.9
    assert np.mean(fit.spikes == count) >= 0.9
    assert np.mean(fit.sigma) == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("shape", [(10, 10), (60, 30), (80, 80), (500, 12)])
def test_pure_noise_rarely_shows_signal(rng, shape):
    draws = rng.normal(size=(500, *shape))
    assert np.mean(rw.signal_rank(draws) > 0) <= 0.03
    assert np.mean(rw.mp_fit(draws).spikes > 0) <= 0.03


@pytest.mark.parametrize("shape", [(300, 150), (60, 30), (2000, 12)])
@pytest.mark.parametrize("draw", DEVIATIONS.values(), ids=DEVIATIONS)
@pytest.mark.parametrize("rank", [0, 3])
def test_uneven_noise(rng, shape, draw, rank):
    def make():
        return 40 * low_rank(rng, shape, rank) + uneven_noise(rng, shape, draw)

    assert share(rank, make, 20) >= 0.9


@pytest.mark.parametrize("level", [1, 20])
@pytest.mark.parametrize("centred", [False, True])
def test_poisson_counts(rng, level, centred):
    def make():
        rates = rng.lognormal(0, 0.7, (300, 3)) @ rng.lognormal(0, 0.7, (3, 150))
        rates *= level / rates.mean()
        return rng.poisson(rates) - centred * rates

    assert share(0 if centred else 3, make, 20) >= 0.9


def with_empty_lines(x):
    x[::3], x[:, ::4] = 0, 0
    return x


PREPARED = {
    "empty-lines": with_empty_lines,
    "centred-columns": lambda x: x - x.mean(0),
    "centred-rows": lambda x: x - x.mean(1, keepdims=True),
    "standardised": lambda x: (x - x.mean(0)) / x.std(0),
    "columns-in-any-unit": lambda x: (x * np.geomspace(1, 1e5, x.shape[1])).astype("float32"),
}


@pytest.mark.parametrize("prepare", PREPARED.values(), ids=PREPARED)
@pytest.mark.parametrize("shape", [(50, 200), (200, 50)])
@pytest.mark.parametrize("strengths", [[], [9, 5]])
def test_prepared_tables(rng, prepare, shape, strengths):
    def make():
        return prepare(reference.spiked(rng, shape, strengths))

    assert share(len(strengths), make, 20) >= 0.9


def test_spikes_that_sit_on_single_entries(rng):
    x = rng.normal(size=(300, 150))
    x[range(3), range(3)] += [1000, 200, 60]
    assert rw.signal_rank(x) == 3


CASES = {
    "even": (3, lambda rng: reference.spiked(rng, (60, 40), [30, 9, 4])),
    "uneven": (3, lambda rng: reference.spiked(rng, (60, 40), [30, 9, 4]) * np.arange(1, 41)),
    "clean": (3, lambda rng: low_rank(rng, (60, 40), 3)),
    "clean-above-half": (33, lambda rng: low_rank(rng, (60, 40), 33)),
    "cliff": (33, lambda rng: low_rank(rng, (60, 40), 33) + 0.01 * rng.normal(size=(60, 40))),
    "orthonormal": (40, lambda rng: reference.orthonormal(rng, 60, 40)),
    "diagonal": (40, lambda rng: np.eye(60, 40) * np.arange(1, 41)),
    "three-entries": (3, lambda rng: np.eye(60, 40) * np.pad([5, 3, 1], (0, 37))),
    "zero": (0, lambda rng: np.zeros((60, 40))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_every_backend_at_any_scale(backend, rng, case, scale):
    rank, make = CASES[case]
    x = backend.array(scale * make(rng))
    assert backend.host(rw.signal_rank(x)) == rank
    assert rw.factorize(x).rank == rank


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("shape", "rank"), [((100, 10), 8), ((100, 10), 9), ((6, 5), 2)])
def test_a_gap_to_the_floor_is_the_exact_rank(rng, dtype, shape, rank):
    assert share(rank, lambda: low_rank(rng, shape, rank).astype(dtype), 10) == 1


def test_a_heavy_tail_counts_for_at_most_half(rng):
    x = reference.with_spectrum(rng, (300, 100), np.arange(1, 101) ** -1.5)
    assert 10 < rw.signal_rank(x) <= 50
    assert 10 < rw.mp_fit(x).spikes <= 50


def test_stacks_and_complex_input(backend, rng):
    shape = (2, 1, 60, 40)
    x = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    x[1] = x[1] * np.arange(1, 41) + 30j * low_rank(rng, shape[2:], 2)
    stack = backend.array(x, np.result_type(backend.dtype, np.complex64))
    assert backend.host(rw.signal_rank(stack)).tolist() == [[0], [2]]


LARGE = {
    "noise": (0, lambda rng, shape: rng.normal(size=shape)),
    "spikes": (30, lambda rng, shape: reference.spiked(rng, shape, np.geomspace(1.5, 100, 30))),
    "faint-noise": (4, lambda rng, shape: low_rank(rng, shape, 4) + 1e-4 * rng.normal(size=shape)),
    "clean": (4, lambda rng, shape: low_rank(rng, shape, 4)),
    "uneven": (
        4,
        lambda rng, shape: (
            9 * low_rank(rng, shape, 4) + uneven_noise(rng, shape, DEVIATIONS["uniform"])
        ),
    ),
}


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_matrix_needs_only_its_leading_values(rng, monkeypatch, case, dtype):
    monkeypatch.delattr(signal, "from_spectrum")
    rank, make = LARGE[case]
    assert rw.signal_rank(make(rng, (1100, 1400)).astype(dtype)) == rank


@pytest.mark.parametrize(("rank", "noise"), [(1030, 0), (400, 1e-3), (200, 1e-2)])
def test_a_large_matrix_with_much_flat_signal(rng, rank, noise):
    shape = (1100, 1030)
    x = reference.with_spectrum(rng, shape, np.ones(rank)) + noise / 30 * rng.normal(size=shape)
    assert rw.signal_rank(x) == rank


def test_sparse_counts(rng):
    rates = rng.lognormal(0, 0.7, (1500, 3)) @ rng.lognormal(0, 0.7, (3, 1100))
    counts = rng.poisson(0.3 * rates / rates.mean())
    assert rw.signal_rank(sparse.csr_array(counts)) == rw.signal_rank(counts) == 3


def test_a_spectrum_is_refused():
    with pytest.raises(TypeError, match="w must be the matrix"):
        rw.signal_rank(rw.spectrum(np.eye(3)))


def table(rng, shape, deviations=1.0, size=1.0):
    return size * low_rank(rng, shape, 3) + rng.normal(size=shape) * deviations


AWKWARD = {
    "very-tall": lambda rng: table(rng, (20_000, 20), np.linspace(1, 3, 20), 5),
    "a-column-in-other-units": lambda rng: table(rng, (300, 100)) * np.r_[1e4, np.ones(99)],
    "quiet-columns": lambda rng: table(rng, (300, 100), np.repeat([0.01, 1], [20, 80])),
    "noise-free-columns": lambda rng: table(rng, (300, 100), np.repeat([0, 1], [5, 95])),
}


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_awkward_columns(rng, make):
    assert share(3, lambda: make(rng), 10) >= 0.9


def test_dependent_lines_do_not_make_noise_clean(rng):
    """Each adds at most the one direction that it really is."""
    x = table(rng, (300, 100))
    for extra in (x[:, :1], np.ones((300, 2)), x[:, :3].sum(axis=1, keepdims=True)):
        assert rw.signal_rank(np.hstack([x, extra])) in (3, 4)
    assert rw.signal_rank(rng.poisson(0.005, (600, 300))) in (0, 1)


@pytest.mark.parametrize("shape", [(45, 45), (60, 44), (300, 60)])
def test_clean_data_whose_spectrum_resembles_noise(rng, shape):
    rank = min(shape) - 1
    assert rw.signal_rank(reference.with_spectrum(rng, shape, np.linspace(1, 0.02, rank))) == rank


def test_a_flat_quarter_of_the_spectrum_is_no_bulk():
    assert rw.signal_rank(np.kron(np.eye(256), np.ones((4, 4)))) == 256
    with pytest.raises(ValueError, match=r"do not end in a bulk.*rank="):
        rw.signal_rank(sparse.eye_array(17_000))
