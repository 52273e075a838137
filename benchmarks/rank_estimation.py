"""Rank estimates and denoising beside other tools."""

import time

import numpy as np
from optht import optht
from screenot.ScreeNOT import adaptiveHardThresholding
from sklearn.decomposition import PCA
from timing import duration, table

import rankwise as rw

rng = np.random.default_rng(0)
DRAWS = 20


def signal_of(shape, count, weakest=1.5, strongest=100):
    """Spikes spaced geometrically, in units of the detection threshold (m n)^(1/4)."""
    u, v = (np.linalg.qr(rng.normal(size=(side, count)))[0] for side in shape)
    return (u * np.geomspace(weakest, strongest, count)) @ v.T * np.prod(shape) ** 0.25


def even(shape):
    return rng.normal(size=shape)


def uneven(shape):
    """Row and column deviations from 1 to 10, scaled to a mean variance of 1."""
    deviations = np.outer(*(rng.uniform(1, 10, side) for side in shape))
    return even(shape) * deviations / np.sqrt(np.mean(deviations**2))


def screenot(x):
    """ScreeNOT needs an upper bound on the rank, under half of the shorter side."""
    return adaptiveHardThresholding(x, min(x.shape) // 4)


def optht_estimate(x):
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    rank = optht(x, sv=s)
    return (u[:, :rank] * s[:rank]) @ vt[:rank]


def optht_rank(x):
    try:
        return optht(x, sv=np.linalg.svd(x, compute_uv=False))
    except ValueError:  # how it says that no value is over its threshold
        return 0


ESTIMATORS = {
    "`signal_rank`": rw.signal_rank,
    "optht": optht_rank,
    "ScreeNOT": lambda x: screenot(x)[2],
    '`PCA("mle")`': lambda x: PCA(n_components="mle").fit(x).n_components_,
}


def counts(shape, count, noise, weakest=1.5):
    draws = [signal_of(shape, count, weakest) + noise(shape) for _ in range(DRAWS)]
    cells = []
    for name, estimate in ESTIMATORS.items():
        tried = draws[:2] if "mle" in name else draws  # it takes seconds a draw
        start = time.perf_counter()
        found = np.array([estimate(x) for x in tried])
        seconds = (time.perf_counter() - start) / len(tried)
        cells.append(f"{found.mean():.1f}, {np.mean(found == count):.0%}, {duration(seconds)}")
    return [f"{shape[0]} x {shape[1]}, {noise.__name__}", count, *cells]


def denoising(shape, count, strongest, noise):
    denoisers = (
        lambda x: rw.factorize(x, shrink=True).to_dense(),
        lambda x: rw.factorize(x).to_dense(),
        optht_estimate,
        lambda x: screenot(x)[0],
    )
    errors = []
    for _ in range(DRAWS // 4):
        truth = signal_of(shape, count, 1.5, strongest)
        x = truth + noise(shape)
        errors.append([np.linalg.norm(f(x) - truth) / np.linalg.norm(truth) for f in denoisers])
    label = f"{shape[0]} x {shape[1]}, {noise.__name__}, {count} spikes up to {strongest}"
    return [label, *(f"{error:.4f}" for error in np.mean(errors, axis=0))]


COUNTS = [
    ((300, 150), 30, even),
    ((200, 200), 40, even),
    ((2000, 100), 20, even),
    ((600, 300), 60, even),
    ((60, 30), 3, even, 2.5),
    ((300, 150), 0, even),
    ((300, 150), 0, uneven),
    ((300, 150), 10, uneven, 4),
]
DENOISING = [
    ((600, 300), 60, 100, even),
    ((600, 300), 10, 5, even),
    ((2000, 100), 10, 5, even),
    ((600, 300), 10, 5, uneven),
]


@table(["noise", "true rank", *ESTIMATORS])
def spike_counts():
    return (counts(*case) for case in COUNTS)


@table(["relative error", "`shrink=True`", "`factorize(x)`", "optht", "ScreeNOT"])
def errors():
    return (denoising(*case) for case in DENOISING)
