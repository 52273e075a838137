"""The largest size, and how time and memory grow with the input."""

import tracemalloc
from functools import partial

import numpy as np
import torch
from scipy.sparse.linalg import svds
from timing import COMPARISON, comparison, duration, race, table, typical_seconds

import rankwise as rw

rng = np.random.default_rng(1)
RANK = 32


def spiked(m, n):
    normal = partial(rng.standard_normal, dtype=np.float32)
    return normal((m, RANK)) @ normal((RANK, n)) + normal((m, n))


@table(COMPARISON)
def largest(side=8192):
    """The peer's singular values, which take minutes, stand in for all that needs an SVD."""
    x = spiked(side, side)
    tensor, svdvals = torch.from_numpy(x), "`torch.linalg.svdvals` alone"
    (theirs,) = race({"peer": partial(torch.linalg.svdvals, tensor)}, rounds=1).values()
    for function in (rw.measure, rw.signal_rank, rw.factorize):
        (ours,) = race({"ours": partial(function, x)}, rounds=1).values()
        yield comparison(f"`{function.__name__}`, {side} x {side}", svdvals, ours, theirs)
    runners = {
        "ours": partial(rw.stable_rank, x),
        "peer": lambda: np.sum(x * x) / svds(x, 1, return_singular_vectors=False, rng=0) ** 2,
    }
    yield comparison("`stable_rank`", "`svds(x, 1)`", *race(runners, rounds=3).values())

    def loss(niter):
        u = torch.svd_lowrank(tensor, RANK + 8, niter)[0][:, :RANK].numpy()
        return np.sum((x - u @ (u.T @ x)) ** 2, dtype=float) / 2

    enough = rw.factorize(x, rank=RANK).loss * (1 + 1e-6)
    niter = next(niter for niter in range(20) if loss(niter) <= enough)
    runners = {
        "ours": partial(rw.factorize, x, rank=RANK),
        "peer": partial(torch.svd_lowrank, tensor, RANK + 8, niter),
    }
    work, peer = f"`factorize(x, rank={RANK})`", f"`torch.svd_lowrank`, {niter=}"
    yield comparison(work, peer, *race(runners, rounds=3).values())


def cost(run):
    seconds = typical_seconds(run, 0.5)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{duration(seconds)}, {peak / 2**20:.0f} MiB"


@table(["time, and memory beyond the input", "10000 x 500", "100000 x 500"])
def tenfold():
    functions = {
        "`measure`": rw.measure,
        "`stable_rank`": rw.stable_rank,
        "`signal_rank`": rw.signal_rank,
        "`factorize(x)`": rw.factorize,
        "`factorize(x, shrink=True)`": partial(rw.factorize, shrink=True),
        f"`factorize(x, rank={RANK})`": partial(rw.factorize, rank=RANK),
        "`rank_path(x, max_rank=64)`": partial(rw.rank_path, max_rank=64),
    }
    matrices = [spiked(rows, 500) for rows in (10_000, 100_000)]
    yield "the input", *(f"{x.nbytes / 2**20:.0f} MiB" for x in matrices)
    for name, function in functions.items():
        yield name, *(cost(partial(function, x)) for x in matrices)
