"""PyTorch and JAX arrays in host memory, which are worked on through NumPy views."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import reference
from conftest import load
from numpy.testing import assert_allclose

import rankwise as rw


@pytest.fixture
def jax(request):
    library = load(request.config, "jax")
    library.config.update("jax_enable_x64", False)
    return library


def test_jax_without_float64_still_gets_the_full_accuracy(jax, rng):
    x = reference.with_spectrum(rng, (500, 400), [3, 2, 1]).astype(np.float32)
    rank = rw.effective_rank(jax.numpy.asarray(x))
    assert isinstance(rank, jax.Array)
    assert rank.dtype == np.float32
    assert_allclose(rank, reference.ranks_and_norms(x.astype(float))["effective_rank"], 1e-5)


def test_a_jax_path_copies_no_stage_until_it_is_used(jax, rng):
    x = jax.numpy.asarray(rng.normal(size=(60, 50)))
    before = len(jax.live_arrays())
    path = rw.rank_path(x)
    assert path.ranks == list(range(50, -1, -1))
    assert len(jax.live_arrays()) <= before
    assert isinstance(path[3:][0].u, jax.Array)


def test_results_keep_their_library_through_pickle(torch, jax, rng):
    x = rng.normal(size=(20, 12)).astype(np.float32)
    for given in (torch.tensor(x), jax.numpy.asarray(x)):
        path = rw.rank_path(given)
        assert path[2] is not None
        values, path = pickle.loads(pickle.dumps((rw.spectrum(given), path)))
        assert type(rw.stable_rank(values)) is type(path[2].u) is type(given)
        assert_allclose(values.singular_values, reference.singular_values(x), 1e-5)


def test_a_stage_of_a_path_is_found_in_it(torch, rng):
    path = rw.rank_path(torch.tensor(rng.normal(size=(20, 12))))
    stage = path.select(max_loss=path.losses[4])
    assert path.index(stage) == 4
    assert stage is path[4 - len(path)]


def test_a_path_lets_go_of_its_matrix(rng):
    x = rng.normal(size=(20, 12))
    path, alive = rw.rank_path(x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    assert path[0].rank == 12


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_autograd_hears_of_a_change_in_place(torch, dtype):
    u, v = (torch.full((4, 2), size, dtype=getattr(torch, dtype)) for size in (1.0, 4.0))
    u, v = torch.nn.Parameter(u), torch.nn.Parameter(v)
    loss = (u * v).sum()
    rw.threshold_and_balance(u, v, 1.0, 0.0, inplace=True)
    assert u.tolist() == v.tolist() == [[2, 2]] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_matrices_of_two_libraries_are_named_as_they_were_given(torch, jax):
    with pytest.raises(TypeError, match=r"u \(torch on cpu\) and v \(numpy on cpu\)"):
        rw.balance(torch.ones(3, 2), np.ones((3, 2)))
    with pytest.raises(TypeError, match=r"u \(jax on .*\) and v \(torch on cpu\)"):
        rw.balance(jax.numpy.ones((3, 2)), torch.ones(3, 2))


def test_a_completion_returns_tensors_and_warns_at_the_call(torch):
    x = torch.full((9, 9), torch.nan, dtype=torch.bfloat16).fill_diagonal_(2)
    with pytest.warns(RuntimeWarning, match="too few") as caught:
        fit = rw.complete(x)
    assert caught[0].filename == __file__
    assert fit.u.dtype == fit.path[0].u.dtype == torch.float32
    assert fit.empty_rows.dtype == torch.int64


def test_a_tensor_can_still_be_resized(torch):
    w = torch.ones(40, 24)
    assert rw.hard_rank(w) == 1
    assert w.resize_(80, 24).shape == (80, 24)


def test_inside_a_function_transform(torch):
    w = torch.eye(3)
    gradient = torch.func.grad(lambda w: (w * w).sum() / rw.stable_rank(w))(w)
    assert_allclose(gradient, 2 * w / 3, 1e-6)


def test_a_lazily_negated_tensor_is_written_to(torch):
    u, v = ((torch.full((3, 2), size) * (1 + 1j)).conj().imag for size in (1.0, 4.0))
    rw.threshold_and_balance(u, v, 1.0, 0.0, inplace=True)
    assert u.tolist() == v.tolist() == [[-2, -2]] * 3


def test_options_in_other_types(torch):
    class Steps(torch.Tensor):
        pass

    u, steps = torch.ones(3, 2), torch.tensor([1.0, 2.0]).as_subclass(Steps)
    assert rw.joint_prune(u, u, steps, 1.0)[2].tolist() == [True, False]
    assert rw.rank_path(torch.eye(2), np.array([0.0, 1.0])).ranks == [2, 0]


def test_jax_results_are_committed_only_if_the_input_is(jax):
    free = jax.numpy.eye(3)
    assert not rw.stable_rank(free).committed
    assert rw.stable_rank(jax.device_put(free, free.device)).committed
