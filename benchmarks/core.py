"""The metrics, the kernel and the fixed step, each beside its peer."""

from functools import partial

import numpy as np
import plain
import torch
from inputs import gpt2_matrices
from timing import COMPARISON, comparison, race, table

import rankwise as rw

rng = np.random.default_rng(0)


def metrics():
    matrices = list(gpt2_matrices().values())
    tall = [torch.from_numpy(w if w.shape[0] >= w.shape[1] else w.T) for w in matrices]
    times = race(
        {
            "ours": lambda: [rw.measure(w) for w in matrices],
            "peer": lambda: [torch.linalg.svdvals(w) for w in tall],
        }
    )
    work, peer = "`measure` on GPT-2's 50 matrices in turn", "`torch.linalg.svdvals` alone"
    return comparison(work, peer, *times.values(), "2x")


def kernel(m, n, pairs, calls, target):
    fresh = rng.normal(size=(m, pairs)), 3 * rng.normal(size=(n, pairs))
    for side in fresh:
        side[:, ::8] *= 1e-3  # these pairs are pruned
    u, v = (side.copy() for side in fresh)

    def reset():
        u[...], v[...] = fresh

    expected = plain.threshold_and_balance(u.copy(), v.copy(), 0.5, 1.0)
    np.testing.assert_allclose(rw.threshold_and_balance(u, v, 0.5, 1.0)[0], expected[0])
    runners = {
        "ours": partial(rw.threshold_and_balance, u, v, 0.5, 1.0, inplace=True),
        "peer": partial(plain.threshold_and_balance, u, v, 0.5, 1.0),
    }
    work = f"`threshold_and_balance` in place, {m} x {pairs} and {n} x {pairs}"
    times = race(runners, calls=calls, reset=reset)
    return comparison(work, "plain NumPy", *times.values(), target)


def fixed_step(work, target, x, lambdas, **options):
    runners = {
        "ours": partial(rw.rank_path, x, lambdas, **options),
        "peer": partial(plain.rank_path, x, lambdas, **options),
    }
    path, expected = (run() for run in runners.values())
    np.testing.assert_allclose(list(zip(path.ranks, path.losses, strict=True)), expected, 1e-6)
    return comparison(work, "plain NumPy", *race(runners).values(), target)


def reference_run():
    rng = np.random.default_rng(1352)
    x = rng.normal(size=(16, 3)) @ rng.normal(size=(13, 3)).T
    x /= np.sqrt(np.mean(x**2))
    left, s, right = np.linalg.svd(x)
    root = np.sqrt(np.maximum(s[:8], 1e-12)) * np.where(np.arange(8) < 3, 1, 0.12)
    options = {"init": (left[:, :8] * root, right[:8].T * root), "eta": 0.01, "mu": 1e-3}
    lambdas = [0, 0.02, 0.08, 0.2, 0.5, 1, 2, 4]
    return fixed_step("the reference run", "3x", x, lambdas, steps=300, **options)


def large_path():
    x = rng.normal(size=(2000, 64)) @ rng.normal(size=(64, 1500)) / 8
    init = tuple(0.1 * rng.normal(size=(rows, 64)) for rows in x.shape)
    work = "fixed-step path, 2000 x 1500, 64 pairs, none pruned, 2 x 100 steps"
    return fixed_step(work, "2x", x, [0, 1], init=init, eta=1e-3, steps=100, mu=1e-3)


@table(COMPARISON)
def targets():
    yield metrics()
    yield kernel(500, 400, 32, 500, "15x")
    yield kernel(100_000, 2000, 64, 3, "10x")
    yield reference_run()
    yield large_path()
