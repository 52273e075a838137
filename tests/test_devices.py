"""What an accelerator needs: few waits for the device, and no silent failure."""

from functools import partial

import numpy as np
import pytest
import reference
from conftest import load

import rankwise as rw
from rankwise._arrays.missing import as_entries
from rankwise._factor.completion import annealing
from rankwise._factor.completion.holdout import Holdout, Split
from rankwise._linalg.matrix import Matrix
from rankwise._linalg.subspace import Subspace


@pytest.fixture
def host_reads(torch, monkeypatch):
    """A function that runs another on PyTorch tensors, and counts what would make a GPU wait."""
    from torch.overrides import TorchFunctionMode

    monkeypatch.setattr("rankwise._arrays.host.ENABLED", False)
    waits = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__", "nonzero"}
    waits |= {"unique", "bincount", "masked_select"}

    class Counter(TorchFunctionMode):
        reads, uploads = 0, False

        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = function.__name__
            index = args[1] if name in ("__getitem__", "__setitem__") else ()
            parts = index if isinstance(index, tuple) else (index,)
            masked = any(getattr(part, "dtype", None) == torch.bool for part in parts)
            # Factorisations wait too, to read their status.
            solver = name.startswith(("linalg_chol", "linalg_eig", "linalg_inv", "linalg_s"))
            solver = solver and name != "linalg_solve_ex"
            upload = self.uploads and name == "asarray" and not torch.is_tensor(args[0])
            self.reads += name in waits or masked or solver or upload
            return function(*args, **(kwargs or {}))

    def count(work, uploads=False):
        with Counter() as counter:
            counter.uploads = uploads
            work()
        return counter.reads

    return count


def test_the_fixed_step_waits_once_a_block(torch, host_reads, rng):
    x, u, v = (torch.tensor(rng.normal(size=shape)) for shape in [(30, 20), (30, 4), (20, 4)])

    def reads(steps):
        return host_reads(lambda: rw.rank_path(x, [0.1], init=(u, v), eta=0.001, steps=steps))

    assert 0 < reads(32 * 11) - reads(32) <= 2 * 10


def test_the_filter_never_waits(torch, host_reads, rng):
    x = torch.tensor(rng.normal(size=(500, 400)))
    block = Subspace(Matrix.of(x, "x"), 16, seed=0)
    rounds = []
    for _ in range(4):
        before = block.degree
        rounds.append((host_reads(lambda: block.refine(np.full(4, 1e-30))), block.degree - before))
    reads, products = zip(*rounds, strict=True)
    assert max(products) >= 25
    assert max(reads) <= 8


@pytest.mark.parametrize("stage", ["annealing", "settling"])
def test_completion_waits_once_a_block_of_sweeps(torch, host_reads, rng, monkeypatch, stage):
    x = torch.tensor(np.where(rng.random((40, 30)) < 0.5, rng.normal(size=(40, 30)), np.nan))
    entries, swept = as_entries(x, "x"), []
    holdout = Holdout(entries, Split.draw(len(entries), rng), 0.0, swept.append)
    run = annealing.Annealing(holdout, "both")
    run.grow(3, rng)

    def reads(sweeps):
        swept.clear()
        monkeypatch.setattr(annealing, "_SWEEPS_PER_LOOK", sweeps)
        settle = partial(holdout.loss.settle, run.model, 0.1, sweeps, lam=1e-3)
        count = host_reads(run.look if stage == "annealing" else settle, uploads=True)
        assert len(swept) == sweeps
        return count

    assert 0 < reads(2) == reads(30) <= 7


def test_metrics_wait_a_few_times_whatever_the_height(torch, host_reads, rng):
    def reads(rows):
        x = torch.tensor(rng.normal(size=(rows, 40)))
        return host_reads(lambda: rw.measure(x))

    assert 0 < reads(1000) == reads(50_000) <= 8


@pytest.mark.parametrize("solver", ["eigvalsh", "svdvals", "eigh"])
@pytest.mark.parametrize("garbage", [0.0, np.nan, 1.5])
def test_a_solver_that_fails_silently_is_caught(rng, monkeypatch, solver, garbage):
    working = getattr(np.linalg, solver)

    def broken(a):
        result = working(a)
        return (garbage * result[0], result[1]) if solver == "eigh" else garbage * result

    x = reference.with_spectrum(rng, (300, 40), [3, 2, 1])
    monkeypatch.setattr(np.linalg, solver, broken)
    with pytest.raises(np.linalg.LinAlgError, match="decomposition by numpy on cpu failed"):
        rw.factorize(x, rank=2) if solver == "eigh" else rw.measure(x)


def test_cupy_work_follows_the_current_stream_and_the_input_device(request, rng):
    cupy = load(request.config, "cupy")
    x = reference.spiked(rng, (2000, 500), [30, 9])
    last = cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1)
    with last:
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            on_gpu = cupy.asarray(x)
            with cupy.cuda.Device(0):
                stable, fit = rw.stable_rank(on_gpu), rw.factorize(on_gpu)
            assert stable.device == fit.u.device == last
            assert float(stable) == pytest.approx(rw.stable_rank(x), rel=1e-9)
            assert fit.loss == pytest.approx(rw.factorize(x).loss, rel=1e-6)
