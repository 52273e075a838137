"""Sparse matrices give what their dense form gives, without becoming it."""

import numpy as np
import pytest
import reference
from conftest import load
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rankwise as rw
from rankwise._arrays import sparse as wrapper


@pytest.fixture(params=["scipy", "scipy-no-kernel", "cupy"])
def convert(request, monkeypatch):
    """A SciPy matrix, as one of the library under test."""
    if request.param == "cupy":
        load(request.config, "cupy")
        from cupyx.scipy import sparse as gpu

        return lambda x: getattr(gpu, f"{x.format}_matrix")(x)
    if request.param == "scipy-no-kernel":
        monkeypatch.setattr("rankwise._arrays.backend.KERNEL_ARRAY", None)
    return lambda x: x


def host(x):
    return x.get() if hasattr(x, "get") else x


def random(rng, shape, density=0.05, **options):
    return sparse.random_array(shape, density=density, rng=rng, **options)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("shape", [(700, 400), (400, 700), (900, 30), (12, 9)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sparse_equals_dense(convert, rng, layout, shape, dtype):
    x = random(rng, shape, 0.2, format=layout, dtype=dtype)
    dense, bound = x.toarray().astype(float), 1e-5 if dtype == "float32" else 1e-9
    metrics = rw.measure(convert(x))
    for key, value in reference.ranks_and_norms(dense).items():
        assert_allclose(host(metrics[key]), value, bound, err_msg=key)
    assert_allclose(host(rw.stable_rank(convert(x))), host(metrics["stable_rank"]), bound)
    for fit in rw.factorize(convert(x), rank=5), *rw.rank_path(convert(x), max_rank=5):
        u, v = host(fit.u), host(fit.v)
        assert (type(u), u.dtype) == (np.ndarray, dtype)
        least = reference.optimum(dense, max_rank=fit.rank)[2]
        assert reference.objective(dense, u, v, 0, 0) == pytest.approx(least, rel=1e-6)
        assert fit.loss == pytest.approx(least, rel=1e-5)


def test_the_fixed_step_and_shrinkage(convert, rng):
    x = random(rng, (300, 200), 0.3, format="csr").multiply(np.arange(1, 201) / 100).tocsr()
    for solve in (
        lambda a: rw.rank_path(a, [0, 1], eta=0.01, steps=5, max_rank=4, mu=0.5)[-1],
        lambda a: rw.factorize(a, shrink=True),
    ):
        fit, expected = solve(convert(x)), solve(x.toarray())
        assert fit.rank == expected.rank > 0
        assert_allclose(host(fit.to_dense()), expected.to_dense(), atol=1e-6)
        assert fit.loss == pytest.approx(expected.loss)


def test_low_rank_complex_and_extreme(convert, rng):
    block = sparse.csr_array(np.kron(np.eye(3), np.ones((200, 20))))
    for x in (block, block * 1e200, block * 1e-200, block * (1 + 2j)):
        assert_allclose(host(rw.effective_rank(convert(x))), 3, 1e-9)
    assert rw.factorize(convert(block * 1e200)).rank == 3


@pytest.mark.parametrize("make", [sparse.lil_array, sparse.dok_matrix, sparse.csr_matrix])
@pytest.mark.parametrize("dtype", ["bool", "int8"])
def test_other_formats_and_dtypes(rng, make, dtype):
    dense = (100 * (rng.random((60, 40)) < 0.2)).astype(dtype)
    assert rw.effective_rank(make(dense)) == pytest.approx(rw.effective_rank(dense))


def test_repeated_coordinates_add_up_and_the_input_stays():
    x = sparse.csr_array(([1.0, 2.0, 4.0], [0, 0, 1], [0, 2, 3]))
    assert rw.factorize(x, rank=1).loss == pytest.approx(4.5)
    assert_array_equal(x.data, [1, 2, 4])


def test_nothing_stored_and_nothing_finite():
    assert rw.factorize(sparse.csr_array((500, 400))).rank == 0
    assert rw.stable_rank(sparse.csr_array((500, 400))) == 0
    assert rw.effective_rank(sparse.csr_array((500, 400))) == 0
    for call in (rw.measure, rw.signal_rank, rw.factorize):
        with pytest.raises(ValueError, match="holds NaN"):
            call(sparse.csr_array(np.diag([1, np.nan])))


def test_a_huge_matrix_is_never_dense(rng, peak_memory):
    x = random(rng, (200_000, 100_000), 1e-5, format="coo")
    x = sparse.block_diag([x, np.full((30, 30), 5.0), np.full((30, 30), 2.0)], format="csr")

    def work():
        assert_allclose(np.sum(rw.factorize(x, rank=2).u ** 2, axis=0), [150, 60], 1e-5)
        assert rw.stable_rank(x) == pytest.approx(np.sum(x.data**2) / 150**2, rel=1e-9)
        for needs_all in (rw.measure, rw.rank_path):
            with pytest.raises(ValueError, match=r"full spectrum.*75 GiB.*factorize\(x, rank=k\)"):
                needs_all(x)

    assert peak_memory(work) < 2e8


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("width", [0, 1, 13, 32])
def test_the_threaded_kernel_equals_scipy(rng, monkeypatch, layout, index, width):
    monkeypatch.setattr(wrapper, "thread_count", lambda work: 3)
    x, dense = random(rng, (90, 70), 0.1, format=layout), rng.normal(size=(width, 70)).T
    x.indices, x.indptr = x.indices.astype(index), x.indptr.astype(index)
    assert_allclose(wrapper.Sparse(x) @ dense, x @ dense, atol=1e-14)
