"""Bad input gets the same error on every backend, which names the argument."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rankwise as rw

METRICS = [rw.spectrum, rw.stable_rank, rw.effective_rank, rw.hard_rank, rw.mp_fit, rw.measure]


def solvers(backend, side):
    u = backend.array(np.ones((side, 2)))
    return [
        lambda x: rw.factorize(x, rank=1),
        lambda x: rw.rank_path(x, [0]),
        lambda x: rw.rank_path(x, [0], init=(u, u), eta=0.001, steps=1),
        lambda x: rw.factor_step(u, u, x, 0.001, 0, 0),
        lambda x: rw.factor_step(u * 0, u * 0, x, 0.001, 0, 0),
    ]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("side", [3, 60])
def test_a_matrix_that_is_not_finite(backend, bad, side):
    x = backend.array(np.diag([2, bad] + [1] * (side - 2)))
    for metric in METRICS:
        with pytest.raises(ValueError, match=r"^w holds NaN or infinity$"):
            metric(x)
    for solve in solvers(backend, side):
        with pytest.raises(ValueError, match=r"^x holds NaN or infinity.*complete"):
            solve(x)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_factors_that_are_not_finite_are_left_untouched(backend, bad):
    values = np.ones((3, 2)), np.array([[4, 4], [bad, 4], [4, 4]])
    u, v = map(backend.array, values)
    inplace = not backend.name.startswith("jax")
    for call in (
        lambda: rw.joint_prune(u, v, 1, 1),
        lambda: rw.balance(u, v),
        lambda: rw.threshold_and_balance(u, v, 1, 1, inplace=inplace),
        lambda: rw.factor_step(u, v, backend.array(np.eye(3)), 0.1, 1, 0),
        lambda: rw.Spectrum.from_factors(u, v),
    ):
        with pytest.raises(ValueError, match=r"^v holds NaN or infinity"):
            call()
    assert_array_equal(backend.host(u), values[0])
    assert_array_equal(backend.host(v), values[1])


@pytest.mark.parametrize(
    ("shape", "message"),
    [((), "must have at least 2"), ((3,), "must have at least 2"), ((0, 3), "is empty")],
)
def test_a_shape_that_is_no_matrix(backend, shape, message):
    x = backend.array(np.ones(shape))
    for metric in METRICS:
        with pytest.raises(ValueError, match=f"^w {message}"):
            metric(x)
    for solve in solvers(backend, 3):
        with pytest.raises(ValueError, match=f"^x {message}"):
            solve(x)
    with pytest.raises(ValueError, match=f"^u {message}"):
        rw.threshold_and_balance(x, backend.array(np.ones((3, 3))), 1.0, 1.0, inplace=True)


CALLS = {
    "u and v must have shapes": lambda u, v, x: rw.balance(u, v[:, :1]),
    "u and v must have 4 and 3 rows": lambda u, v, x: rw.factor_step(v, u, x, 1, 1, 0),
    "init must have 4 and 3 rows": lambda u, v, x: rw.rank_path(x, init=(v, u)),
    "init must be a pair": lambda u, v, x: rw.rank_path(x, init=u),
    "init has 2 pairs": lambda u, v, x: rw.rank_path(x, init=(u, v), max_rank=1),
    "x must have 2 dimensions": lambda u, v, x: rw.factorize(x[None, ...], rank=1),
    "lam must be finite and at least 0": lambda u, v, x: rw.joint_prune(u, v, 1, -1),
    "lam must be finite": lambda u, v, x: rw.factorize(x, lam=np.nan),
    "lam must be a real number": lambda u, v, x: rw.factorize(x, lam="1"),
    "eta must be finite and above 0": lambda u, v, x: rw.joint_prune(u, v, 0, 1),
    "eta must be finite": lambda u, v, x: rw.joint_prune(u, v, -u[0, :], 1),
    "eta must be one number or": lambda u, v, x: rw.joint_prune(u, v, [1, 1, 1], 1),
    "eta and steps come together": lambda u, v, x: rw.rank_path(x, eta=0.1),
    "steps must be at least 1": lambda u, v, x: rw.rank_path(x, eta=0.1, steps=0),
    "mu must be finite": lambda u, v, x: rw.factor_step(u, v, x, 0.1, 1, -1),
    "lambdas must be sorted": lambda u, v, x: rw.rank_path(x, [1, 0.5]),
    "lambdas must be finite": lambda u, v, x: rw.rank_path(x, [-1, 0.5]),
    "lambdas must be a list": lambda u, v, x: rw.rank_path(x, []),
    "one of lam, rank and energy": lambda u, v, x: rw.factorize(x, lam=1, rank=1),
    "rank must be at most 3": lambda u, v, x: rw.factorize(x, rank=4),
    "rank must be an integer": lambda u, v, x: rw.factorize(x, rank=1.5),
    "max_rank must be at least 0": lambda u, v, x: rw.factorize(x, lam=1, max_rank=-1),
    "energy is a share": lambda u, v, x: rw.factorize(x, energy=90),
    "rtol must be finite": lambda u, v, x: rw.hard_rank(x, rtol=-1),
    "alpha must lie between": lambda u, v, x: rw.mp_fit(x, alpha=1),
    "sigma must be finite": lambda u, v, x: rw.mp_fit(x, sigma=-1),
}


@pytest.mark.parametrize("message", CALLS)
def test_bad_arguments(backend, message):
    u, v, x = (backend.array(np.ones(shape)) for shape in [(4, 2), (3, 2), (4, 3)])
    with pytest.raises((ValueError, TypeError), match=message):
        CALLS[message](u, v, x)


def test_the_solver_refuses_complex_input(backend):
    with pytest.raises(TypeError, match="x is complex"):
        rw.factorize(backend.array(np.eye(3), "complex64"), rank=1)


def test_mixed_libraries(backend, strict):
    u = backend.array(np.ones((3, 2)))
    other = np if backend.name.startswith("strict") else strict
    for call in (
        lambda: rw.balance(u, other.ones((3, 2))),
        lambda: rw.joint_prune(u, u, other.ones(2), 1),
        lambda: rw.factor_step(u, u, other.ones((3, 3)), 1, 1, 0),
        lambda: rw.Spectrum.from_factors(u, other.ones((3, 2))),
    ):
        with pytest.raises(TypeError, match="one array library and one device"):
            call()


def test_mixed_devices(strict):
    u, v = strict.ones((3, 2)), strict.ones((3, 2), device=strict.Device("device1"))
    with pytest.raises(ValueError, match=r"u \(.*CPU_DEVICE.*and v \(.*device1"):
        rw.balance(u, v)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "w must be an array"),
        ("weights.npy", "w must be an array"),
        ([["a", "b"]], "w must hold"),
        ([[1, 2], [3]], "w cannot be read"),
        ([[1, {}]], "w must hold numbers"),
        (np.ma.masked_equal([[1, 2]], 2), "w has masked entries"),
    ],
)
def test_things_that_are_not_arrays_of_numbers(value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rw.measure(value)


@pytest.mark.parametrize(
    ("v", "message"),
    [
        ([[4.0]], "v to be an array of floats, not list"),
        (np.array([[4]]), "v to be an array of floats, not int"),
        (np.broadcast_to(4.0, (1, 1)), "v to be writable"),
    ],
)
def test_in_place_needs_writable_floats(v, message):
    u = np.ones((1, 1))
    with pytest.raises((ValueError, TypeError), match=message):
        rw.threshold_and_balance(u, v, 1, 0, inplace=True)
    assert u == 1


def test_in_place_refuses_an_expanded_tensor(torch):
    u, v = torch.ones(2, 1), torch.full((1, 1), 4.0).expand(3, 1)
    with pytest.raises(ValueError, match="v to be writable"):
        rw.threshold_and_balance(u, v, 1, 0, inplace=True)
    assert u.tolist() == [[1], [1]]


def test_a_missing_value_in_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame([[1, None], [2, 3]], dtype="Int64")
    with pytest.raises(ValueError, match=r"x holds NaN.*complete"):
        rw.factorize(frame, rank=1)
