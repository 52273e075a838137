"""A tall Dask array beside Dask's own SVD."""

import dask.array as da
import numpy as np
from timing import COMPARISON, at_best_threads, comparison, race, table

import rankwise as rw


@table(COMPARISON)
def tall(rows=2_000_000, columns=256):
    rng = da.random.default_rng(0)
    x = rng.standard_normal((rows, columns), chunks=(50_000, -1)).persist()

    def peer():
        return da.linalg.svd(x)[1].compute()

    np.testing.assert_allclose(rw.spectrum(x).singular_values, peer(), 1e-9)
    times = race({"ours": lambda: rw.measure(x), "peer": at_best_threads(peer)}, rounds=2)
    work = f"`measure`, {rows} x {columns} float64 Dask array in memory"
    yield comparison(work, "`dask.array.linalg.svd`, values only", *times.values(), "3x")
