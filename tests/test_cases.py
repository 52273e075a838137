"""Small inputs of the kinds that break numerical tools."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import rankwise as rw

RANKS = ["stable_rank", "effective_rank", "hard_rank"]


@pytest.mark.parametrize("shape", [(4, 3), (60, 60)])
def test_every_rank_of_a_zero_matrix_is_zero(backend, shape):
    metrics = rw.measure(backend.array(np.zeros(shape)))
    for key in [*RANKS, "mp_soft_rank", "mp_sigma", "mp_spikes", "nuclear_norm"]:
        assert backend.host(metrics[key]) == 0, key
    assert backend.host(metrics["mp_ks"]) == 1


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_identity(backend, half):
    if backend.name.startswith("strict") or (backend.name, half) == ("cupy", "bfloat16"):
        pytest.skip("the backend has no such dtype")
    dtype = getattr(backend.xp, half, None) or pytest.importorskip("ml_dtypes").bfloat16
    metrics = rw.measure(backend.xp.astype(backend.array(np.eye(256)), dtype))
    for key in RANKS:
        assert_allclose(backend.host(metrics[key]), 256, rtol=1e-5)


def test_a_very_tall_matrix_of_ones(backend):
    metrics = rw.measure(backend.array(np.ones((100_000, 2))))
    assert_allclose(backend.host(metrics["spectral_norm"]), 200_000**0.5, rtol=backend.accuracy)
    for key in [*RANKS, "mp_spikes"]:
        assert_allclose(backend.host(metrics[key]), 1, rtol=backend.accuracy)


def test_the_imaginary_part_is_kept(backend, rng):
    dtype = np.result_type(backend.dtype, np.complex64)
    large = rng.normal(size=(60, 330)) + 1j * rng.normal(size=(60, 330))
    for x in (np.array([[1, 1j], [1j, -1]]), large):
        s = reference.singular_values(x.astype(dtype).astype(complex))
        actual = backend.host(rw.spectrum(backend.array(x, dtype)).singular_values, backend.wide)
        assert_allclose(actual, s, 0, backend.accuracy * s[0])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32"])
def test_integers_and_booleans(backend, rng, dtype):
    x = rng.integers(0, 2 if dtype == "bool" else 255, size=(60, 60))
    actual = backend.host(rw.effective_rank(backend.array(x, dtype)), backend.wide)
    expected = reference.ranks_and_norms(x)["effective_rank"]
    assert_allclose(actual, expected, rtol=1e-9 if backend.has_float64 else 1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (8, 1)])
def test_a_single_row_or_column(shape):
    metrics = rw.measure(np.full(shape, 2.0))
    assert [metrics[key] for key in RANKS] == [1, 1, 1]
    assert np.isfinite([metrics["mp_sigma"], metrics["mp_ks"]]).all()


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


LAYOUTS = {
    "strided": lambda x: np.repeat(np.repeat(x, 2, 0), 2, 1)[::2, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "big-endian": lambda x: x.astype(">f8"),
    "long-double": lambda x: x.astype(np.longdouble),
    "masked": np.ma.asarray,
    "list": np.ndarray.tolist,
    "frame": lambda x: pytest.importorskip("pandas").DataFrame(x),
    "nullable-frame": lambda x: pytest.importorskip("pandas").DataFrame(x, dtype="Float64"),
}


def everything(x, u, v):
    path = rw.rank_path(x, [0.0, 1.0], init=(u, v), eta=0.005, steps=3)
    return [
        rw.effective_rank(x),
        rw.mp_ks(x),
        rw.Spectrum.from_factors(u, v).singular_values,
        *rw.threshold_and_balance(u, v, 1.0, 25.0),
        *rw.factor_step(u, v, x, 0.005, 1.0, 0.1),
        path[-1].to_dense(),
        rw.factorize(x, rank=3).to_dense(),
    ]


@pytest.fixture
def operands(rng):
    return rng.normal(size=(60, 40)), rng.normal(size=(60, 5)), rng.normal(size=(40, 5))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_does_not_matter(operands, layout):
    for actual, expected in zip(
        everything(*map(layout, operands)), everything(*operands), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-12)


def test_tensors_that_require_grad_under_autocast(torch, operands):
    plain = [torch.tensor(a, dtype=torch.float32) for a in operands]
    with torch.autocast("cpu"):
        results = everything(*(torch.nn.Parameter(a.clone()) for a in plain))
    for actual, expected in zip(results, everything(*plain), strict=True):
        assert_array_equal(actual.numpy(), expected.numpy())


def test_inputs_are_never_changed(backend, operands):
    arrays = [backend.array(a) for a in operands]
    everything(*arrays)
    for array, original in zip(arrays, operands, strict=True):
        assert_array_equal(backend.host(array), backend.rounded(original))
