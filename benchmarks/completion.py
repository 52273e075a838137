"""`complete` and the imputer beside their peers."""

import itertools
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
from completion_inputs import (
    PUBLISHED,
    SHARES,
    patterned,
    patterns,
    published,
    ratings,
    real_tables,
    relative_error,
    sampled,
)
from timing import COMPARISON, Table, comparison, duration, race

import rankwise as rw

DRAWS = 5
HEADLINE = (5000, 20, 0.25)


def cells(sizes):
    for (n, rank), errors in PUBLISHED.items():
        if n in sizes:
            yield from ((n, rank, *cell) for cell in zip(SHARES, errors, strict=True))


def draws(problem):
    """How many draws gave the true rank, and the mean error."""
    exact, errors = 0, []
    for seed in range(DRAWS):
        x, left, right = problem(seed=seed)
        fit = rw.complete(x)
        exact += fit.rank == left.shape[1]
        errors.append(relative_error(fit.to_dense(), left, right))
    return f"{exact} of {DRAWS}", errors


def accuracy(sizes=(1000, 3000, 5000)):
    def rows():
        for n, rank, share, target in cells(sizes):
            exact, errors = draws(partial(published, n, rank, share))
            error = np.mean(errors)
            yield n, rank, share, exact, f"{error:.4f}", f"{target:.4f}", f"{error / target:.3f}"

    return Table(["n", "r", "SR", "exact rank", "error", "published", "ratio"], rows())


def oracle_error(problem):
    """Ridge regressions from the true factors, told the noise and the rank."""
    errors = []
    for seed in range(DRAWS):
        x, u, v = truth = problem(seed=seed)
        x, mu = x.tocsr(), np.var(x.data - np.vecdot(u[x.row], v[x.col]))
        for _ in range(60):
            seen, rank = (x != 0).astype(float), v.shape[1]
            grams = seen @ (v[:, :, None] * v[:, None, :]).reshape(len(v), -1)
            grams = grams.reshape(-1, rank, rank) + mu * np.eye(rank)
            x, u, v = x.T, v, np.linalg.solve(grams, (x @ v)[..., None])[..., 0]
        errors.append(relative_error(u @ v.T, *truth[1:]))
    return np.mean(errors)


def hard():
    square = partial(sampled, (1000, 1000), 10)
    problems = {
        "the published scheme at SR 0.06": partial(published, 1000, 10, 0.06),
        "the published scheme at SR 0.04": partial(published, 1000, 10, 0.04),
        "uniform, 2.5 entries an unknown": partial(square, 49750),
        "uniform, 1.7 entries an unknown": partial(square, 33830),
        "uniform, 1.4 entries an unknown": partial(square, 27860),
        "skew 0.7, 2 entries an unknown": partial(square, 39800, skew=0.7),
        "skew 1, 3 entries an unknown": partial(square, 59700, skew=1),
        "skew 1.3, 3 entries an unknown": partial(square, 59700, skew=1.3),
        "uniform, 5 entries an unknown, noise 1": partial(square, 99500, noise=1),
    }

    def rows():
        for name, problem in problems.items():
            exact, errors = draws(problem)
            error, best = np.mean(errors), oracle_error(problem)
            yield name, exact, f"{error:.4f}", f"{best:.4f}", f"{error / best:.3f}"
        exact, errors = draws(partial(sampled, (1000, 1000), 5, 25 * 1995, noise=0, condition=1000))
        yield "noiseless, rank 5, condition number 1000", exact, f"{max(errors):.0e}", "", ""

    return Table(["sampling", "exact rank", "error", "oracle", "ratio"], rows())


def blocks():
    def outcome(pattern, noise, seed):
        x, left, right = patterned(pattern, noise, seed)
        with warnings.catch_warnings(record=True, action="always") as raised:
            fit = rw.complete(x)
        found = fit.rank == 4 and relative_error(fit.to_dense(), left, right) < 2 * noise + 1e-6
        return "right" if found else "wrong with a warning" if raised else "wrong without one"

    def cell(pattern, noise):
        outcomes = Counter(outcome(pattern, noise, seed) for seed in range(20))
        return ", ".join(f"{count} {name}" for name, count in sorted(outcomes.items()))

    rows = ([name, cell(pattern, 0.025), cell(pattern, 0)] for name, pattern in patterns().items())
    return Table(["observed", "noise 0.025", "no noise"], rows)


def peer(x, **options):
    from cmfrec import CMF

    return CMF(verbose=False, precompute_for_predictions=False, **options).fit(x)


def speed(sizes=(1000, 3000, 5000)):
    def rows():
        for n, rank, share, target in cells(sizes):
            x, left, right = published(n, rank, share, 0)
            told = partial(
                peer, x, k=rank, lambda_=1, user_bias=False, item_bias=False, center=False
            )
            for niter in [10] if (n, rank, share) == HEADLINE else [4, 6, 8, 10, 15, 20, 30]:
                fit = told(niter=niter)
                if (theirs := relative_error(fit.A_ @ fit.B_.T, left, right)) <= 1.1 * target:
                    break
            ours = relative_error(rw.complete(x).to_dense(), left, right)
            runners = {"ours": partial(rw.complete, x), "peer": partial(told, niter=niter)}
            yield comparison(
                f"n = {n}, r = {rank}, SR {share}: {ours:.4f}",
                f"{niter} iterations: {theirs:.4f}",
                *race(
                    runners, rounds=3 if n == 1000 or (n, rank, share) == HEADLINE else 1
                ).values(),
                "2x" if (n, rank, share) == HEADLINE else "1x",
            )

    return Table(COMPARISON, rows())


def movielens():
    x, (rows, cols, values) = ratings()
    fits = {}

    def rmse(predicted):
        return np.sqrt(np.mean((predicted - values) ** 2))

    def sweep():
        for k, penalty in itertools.product((1, 5, 20, 50), (3, 8, 12, 15, 20, 30)):
            fits[k, penalty] = peer(x, k=k, lambda_=penalty)

    times = race({"ours": partial(rw.complete, x), "peer": sweep}, rounds=1)
    theirs = min(rmse(fit.predict(rows, cols)) for fit in fits.values())
    ours = [rmse(rw.complete(x, seed=seed).predict(rows, cols)) for seed in range(DRAWS)]
    work = f"`complete`: RMSE {min(ours):.4f} to {max(ours):.4f} over {DRAWS} seeds"
    against = f"best of 24 fits: RMSE {theirs:.4f}"
    return Table(COMPARISON, [comparison(work, against, *times.values(), "2x")])


def tables():
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
    from sklearn.preprocessing import StandardScaler

    from rankwise.sklearn import LowRankImputer

    def standardised(imputer, x):
        scaler = StandardScaler()
        with warnings.catch_warnings(action="ignore"):
            return scaler.inverse_transform(imputer.fit_transform(scaler.fit_transform(x)))

    imputers = {
        "`LowRankImputer`": LowRankImputer().fit_transform,
        "`KNNImputer`": partial(standardised, KNNImputer()),
        "`IterativeImputer`": partial(standardised, IterativeImputer()),
        "column means": SimpleImputer().fit_transform,
    }

    def score(impute, table, spread):
        errors, start = [], time.perf_counter()
        for seed in range(DRAWS):
            hidden = np.random.default_rng(seed).random(table.shape) < 0.2
            filled = impute(np.where(hidden, np.nan, table))
            errors.append(np.sqrt(np.mean(((filled - table) / spread)[hidden] ** 2)))
        return f"{np.mean(errors):.3f} ({duration((time.perf_counter() - start) / DRAWS)})"

    rows = (
        [f"{name}, {len(table)} x {table.shape[1]}"]
        + [score(impute, table, spread) for impute in imputers.values()]
        for name, table, spread in real_tables()
    )
    return Table(["table", *imputers], rows)


def solve_file(path):
    """Run in a process of its own, so that the peak memory is that of one solve."""
    x, start = scipy.sparse.load_npz(path), time.perf_counter()
    fit, seconds = rw.complete(x), time.perf_counter() - start
    status = Path("/proc/self/status").read_text()
    print(fit.rank, seconds, status.partition("VmHWM:")[2].split()[0])


def scale():
    def row(entries):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "x.npz")
            scipy.sparse.save_npz(path, sampled((200_000, 20_000), 10, entries, 0)[0], False)
            output = subprocess.check_output([sys.executable, __file__, path])
        rank, seconds, peak = map(float, output.split())
        each = duration(seconds / entries)
        return f"{entries:,}", int(rank), duration(seconds), each, f"{peak / 2**20:.2f} GiB"

    heading = ["entries", "rank found", "time", "time an entry", "peak memory"]
    return Table(heading, map(row, (5_000_000, 10_000_000, 20_000_000)))


if __name__ == "__main__":
    solve_file(sys.argv[1])
