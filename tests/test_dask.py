"""Dask arrays and memory maps give the local results, and are never gathered."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rankwise as rw

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

WORKERS, WORKER_MEMORY = 2, 400_000_000


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(n_workers=WORKERS, memory_limit=WORKER_MEMORY, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def on_cluster(cluster):
    with pytest.importorskip("dask").config.set(scheduler=cluster.get):
        yield


MATRICES = {
    "even": lambda rng: reference.spiked(rng, (600, 50), [30, 9, 4]),
    "uneven-wide": lambda rng: (reference.spiked(rng, (600, 50), [30, 9]) * np.arange(1, 51)).T,
    "clean": lambda rng: reference.with_spectrum(rng, (90, 80), [3e200, 2e200, 1e200]),
    "integers": lambda rng: rng.poisson(5, (600, 50)),
    "float32": lambda rng: reference.spiked(rng, (600, 50), [300]).astype("float32"),
}


def assert_equals_local(x, chunked):
    bound = 1e-5 if x.dtype == "float32" else 1e-9
    expected = rw.measure(x)
    for key, value in rw.measure(chunked).items():
        assert isinstance(value, np.generic)
        assert_allclose(value, expected[key], bound, err_msg=key)
    assert rw.signal_rank(chunked) == rw.signal_rank(x)
    for options in ({"rank": 2}, {"shrink": True}):
        fit, local = rw.factorize(chunked, **options), rw.factorize(x, **options)
        assert (type(fit.u), fit.u.dtype, fit.rank) == (np.ndarray, local.u.dtype, local.rank)
        assert_allclose(fit.to_dense(), local.to_dense(), 0, bound * np.abs(x).max())
        assert fit.energy == pytest.approx(local.energy, rel=bound)


@pytest.mark.parametrize("chunks", [(-1, -1), (31, -1), (-1, 17), (40, 33)], ids=str)
@pytest.mark.parametrize("kind", MATRICES)
def test_any_chunks(rng, kind, chunks):
    x = MATRICES[kind](rng)
    assert_equals_local(x, da.from_array(x, chunks))


@pytest.mark.usefixtures("on_cluster")
@pytest.mark.parametrize("kind", ["uneven-wide", "clean"])
def test_on_a_cluster(rng, kind):
    x = MATRICES[kind](rng)
    assert_equals_local(x, da.from_array(x, (40, 200)))


def test_chunks_of_unknown_and_zero_length(rng):
    x = MATRICES["even"](rng)
    kept = np.arange(600) % 300 > 150
    filtered = da.from_array(x, (100, -1))[da.from_array(kept, 100)]
    assert_equals_local(x[kept], filtered)
    assert np.isnan(filtered.shape[0])


@pytest.mark.parametrize("chunk_entries", [2**22, 5000, 100])
def test_a_stack(rng, monkeypatch, chunk_entries):
    monkeypatch.setattr("rankwise._arrays.chunked._CHUNK_ENTRIES", chunk_entries)
    x = rng.normal(size=(2, 3, 30, 40))
    stack = da.from_array(x, (1, 2, 20, 15))
    assert_allclose(rw.effective_rank(stack), rw.effective_rank(x), 1e-9)
    assert rw.signal_rank(stack).tolist() == rw.signal_rank(x).tolist()


@pytest.mark.parametrize("shape", [(700, 600), (600, 700)])
def test_iteration_when_both_sides_are_long(rng, monkeypatch, shape):
    monkeypatch.setattr("rankwise._linalg.reduce.MAX_SHORT_SIDE", 100)
    monkeypatch.setattr("rankwise._linalg.reduce._ONE_PASS_SIDE", 100)
    x = reference.spiked(rng, shape, [30, 9, 4])
    chunked = da.from_array(x, 300)
    path = rw.rank_path(chunked, max_rank=3)
    assert path[0].loss == pytest.approx(reference.optimum(x, max_rank=3)[2], rel=1e-6)
    assert rw.stable_rank(chunked) == pytest.approx(rw.stable_rank(x), rel=1e-9)
    with pytest.raises(ValueError, match="full spectrum"):
        rw.measure(chunked)


@pytest.mark.parametrize("metric", [rw.measure, rw.stable_rank])
def test_a_well_conditioned_tall_matrix_takes_one_pass(rng, metric):
    reads = []
    x = da.from_array(rng.normal(size=(4000, 330)), (1000, -1))
    metric(x.map_blocks(lambda chunk: reads.append(1) or chunk, meta=x._meta))
    assert len(reads) == 4


def test_flat_chunks_need_no_more_memory_than_tall_ones(rng, peak_memory):
    x = rng.normal(size=(2000, 500))

    def peak(rows):
        chunked = da.from_array(x, (rows, -1))
        with pytest.importorskip("dask").config.set(scheduler="synchronous"):
            return peak_memory(lambda: rw.spectrum(chunked))

    assert peak(20) < peak(1000) + 1.5 * x.nbytes


def test_chunks_that_belie_their_declared_shape(rng):
    x = da.from_array(rng.normal(size=(600, 50)), (100, -1))
    thinned = x.map_blocks(lambda chunk: chunk[::2])
    with pytest.raises(ValueError, match=r"has shape \(50, 50\) .* declares \(100, 50\)"):
        rw.measure(thinned)
    assert_equals_local(x.compute()[::2], thinned.compute_chunk_sizes())


def test_bad_input(rng):
    x = rng.normal(size=(600, 50))
    x[500, 3] = np.nan
    chunked = da.from_array(x, (100, -1))
    for call in (rw.measure, rw.factorize, lambda w: rw.measure(w.reshape(6, 100, 50))):
        with pytest.raises(ValueError, match="holds NaN"):
            call(chunked)
    with pytest.raises(TypeError, match=r"chunks of w.*MaskedArray"):
        rw.measure(da.ma.masked_invalid(chunked))
    with pytest.raises(TypeError, match="x must be a dense array in memory"):
        rw.rank_path(chunked, [0], eta=0.1, steps=1)


@pytest.mark.usefixtures("on_cluster")
def test_a_matrix_four_times_the_memory_of_the_workers(rng):
    block = reference.spiked(rng, (50_000, 16), [30, 9])
    copies = 4 * WORKERS * WORKER_MEMORY // block.nbytes
    chunks = ((len(block),) * copies, (16,))
    weights = 1 + da.arange(copies, chunks=1)[:, None] % 2
    x = da.map_blocks(np.multiply, da.from_array(block, -1), weights, chunks=chunks, meta=block[:0])
    assert x.nbytes >= 4 * WORKERS * WORKER_MEMORY
    expected = reference.singular_values(block) * np.sqrt(2.5 * copies)
    assert_allclose(rw.spectrum(x).singular_values, expected, 1e-9)


def test_a_memory_map_is_never_loaded(rng, tmp_path, peak_memory):
    x = reference.spiked(rng, (100_000, 300), [90, 30]) * np.linspace(1, 4, 300)
    np.save(tmp_path / "x.npy", x.astype("float32"))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")

    def work():
        fit = rw.factorize(mapped)
        assert fit.rank == 2
        assert np.sum(fit.v[:, 0] ** 2) == pytest.approx(
            rw.spectrum(mapped).singular_values[0], 1e-5
        )

    assert peak_memory(work) < mapped.nbytes / 2
