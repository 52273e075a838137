"""The default solver beside peers that are told the rank."""

from functools import partial

import numpy as np
import plain
import scipy.linalg
import torch
from inputs import gpt2_matrices, planted
from optht import optht
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn.datasets import load_sample_image
from sklearn.utils.extmath import randomized_svd
from timing import COMPARISON, at_best_threads, comparison, duration, race, table

import rankwise as rw

rng = np.random.default_rng(0)
RANK = 20
SOLVERS = ["rankwise", "PROPACK", "ARPACK", "randomized", "randomized, n_iter=2"]


def loss_of_span(x, u):
    """The least loss of any fit whose columns lie in the span of u."""
    basis = np.linalg.qr(u.astype(float))[0]
    x = x.astype(float)
    return ((x * x).sum() - np.sum((x.T @ basis) ** 2)) / 2


def fixed_rank(name, x, rounds=3):
    """Every solver's time, and how far its loss lies above the least."""
    solvers = {
        "rankwise": lambda: rw.factorize(x, rank=RANK).u,
        "PROPACK": lambda: svds(x, RANK, solver="propack", maxiter=2000, rng=0)[0],
        "ARPACK": lambda: svds(x, RANK, rng=0)[0],
        "randomized": lambda: randomized_svd(x, RANK, random_state=0)[0],
        "randomized, n_iter=2": lambda: randomized_svd(x, RANK, n_iter=2, random_state=0)[0],
    }
    losses = {solver: loss_of_span(x, run()) for solver, run in solvers.items()}
    excess = {solver: loss / min(losses.values()) - 1 for solver, loss in losses.items()}
    if not sparse.issparse(x):
        solvers |= {peer: at_best_threads(run) for peer, run in list(solvers.items())[1:]}
    times = race(solvers, rounds=rounds, calls=5 if x.size < 5e6 and rounds > 1 else 1)
    accurate = min(times[peer] for peer in list(solvers)[1:] if excess[peer] <= 1e-6)
    cells = [f"{duration(times[solver])} ({excess[solver]:.0e})" for solver in solvers]
    return [name, *cells, f"{accurate / times['rankwise']:.1f}x"]


@table(["rank 20 of", *SOLVERS, "speed-up at equal accuracy"])
def given_rank():
    layers, large = gpt2_matrices(), planted(rng, (8000, 4000), RANK, np.float32)
    yield fixed_rank("8000 x 4000, rank 20 plus noise", large)
    yield fixed_rank("GPT-2 MLP, 768 x 3072", layers["h.5.mlp.c_fc.weight"])
    yield fixed_rank("GPT-2 attention, 768 x 2304", layers["h.9.attn.c_attn.weight"])
    yield fixed_rank("GPT-2 projection, 768 x 768", layers["h.2.attn.c_proj.weight"])
    photo = load_sample_image("china.jpg").mean(axis=2, dtype=np.float32)
    yield fixed_rank("photograph, 427 x 640", photo)
    noise = sparse.random_array((100_000, 20_000), density=1e-3, format="csr", dtype="f", rng=rng)
    yield fixed_rank("sparse 100000 x 20000, 2 million uniform entries", noise, rounds=1)
    popularity = sparse.diags_array(np.arange(1, 20_001, dtype="f") ** -0.25)
    yield fixed_rank("the same, columns scaled by a power law", noise @ popularity, rounds=1)


def automatic_rank(x):
    def svd_and_threshold():
        u, s, vt = scipy.linalg.svd(x, full_matrices=False, check_finite=False)
        rank = optht(x, sv=s)
        assert rank == RANK
        return u[:, :rank] * s[:rank], vt[:rank]

    assert rw.factorize(x).rank == RANK
    times = race({"ours": partial(rw.factorize, x), "peer": svd_and_threshold}, rounds=1)
    work, peer = "`factorize(x)`, 8000 x 4000 float32", "`scipy.linalg.svd` and optht"
    return comparison(work, peer, *times.values(), "5x")


def default_path(x):
    init = tuple(0.1 * rng.normal(size=(rows, 64)) for rows in x.shape)
    lambdas = [0, *np.geomspace(1e2, 1e6, 7)]
    ours = race({"ours": partial(rw.rank_path, x, init=init)})["ours"]
    stepped = partial(plain.rank_path, x, lambdas, init, 2e-4, 300, 0.0)
    work, peer = "a default path, 2000 x 1500, from 64 pairs", "8 x 300 plain NumPy steps"
    return comparison(work, peer, ours, race({"peer": stepped}, rounds=1)["peer"], "100x")


def stable_rank():
    w = rng.standard_normal((4096, 4096), dtype=np.float32)
    norm = partial(torch.linalg.matrix_norm, torch.from_numpy(w), 2)
    times = race({"ours": partial(rw.stable_rank, w), "peer": norm}, rounds=3)
    work, peer = "`stable_rank`, 4096 x 4096 float32 noise", "`torch.linalg.matrix_norm(w, 2)`"
    return comparison(work, peer, *times.values(), "15x")


@table(["method", "time", "rank", "loss"])
def path_or_separate_fits():
    """The path holds both fixed-rank fits, and every rank between."""
    x = planted(rng, (2000, 1500), RANK)
    runners = {
        "path from 64 pairs": partial(rw.rank_path, x, max_rank=64),
        "one fit at rank 64": partial(rw.factorize, x, rank=64),
        f"one fit at the true rank, {RANK}": partial(rw.factorize, x, rank=RANK),
    }
    path, large, small = (run() for run in runners.values())
    fits = path.select(max_loss=1.05 * large.loss), large, small
    for (name, seconds), fit in zip(race(runners).items(), fits, strict=True):
        yield [name, duration(seconds), fit.rank, f"{fit.loss:.7g}"]


@table(COMPARISON)
def targets():
    yield automatic_rank(planted(rng, (8000, 4000), RANK, np.float32))
    yield default_path(planted(rng, (2000, 1500), RANK))
    yield stable_rank()
