"""Scans on a device. PyTorch and array-api-strict go through the same pipeline as CuPy."""

import sys
import threading
import weakref
from importlib.util import find_spec

import numpy as np
import pytest
import scipy.sparse
from conftest import load
from models import assert_same, model, saved

import rankwise as rw
from rankwise._arrays.transfer import Transfer, transfer_to
from rankwise._checkpoints import scan
from rankwise.cli import main


@pytest.fixture
def use(monkeypatch):
    """Make "cuda" mean another backend."""

    def use(send, stage=np.array):
        transfer = Transfer(stage, send)
        monkeypatch.setattr(scan, "transfer_to", {"cpu": None, "cuda": transfer}.get)

    return use


@pytest.fixture
def cpu_only(monkeypatch):
    """A scan that asks for a GPU through CuPy fails."""
    monkeypatch.setattr(scan, "transfer_to", {"cpu": None}.__getitem__)


@pytest.fixture
def to_strict(strict):
    return lambda x: strict.asarray(x, device=strict.Device("device1"))


def to_torch(x):
    torch = sys.modules["torch"]
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


@pytest.mark.parametrize("is_update", [False, True], ids=["weights", "update"])
@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        ("strict", "float32"),
        ("strict", "float64"),
        ("torch", "float16"),
        ("torch", "bfloat16"),
        *(("cupy", dtype) for dtype in ("float16", "bfloat16", "float32", "float64")),
    ],
)
def test_a_device_gives_the_rows_of_the_cpu(request, use, rng, tmp_path, library, dtype, is_update):
    load(request.config, library)
    if library == "cupy":
        stage, send = transfer_to("cuda").stage, transfer_to("cuda").send
    else:
        stage = np.array
        send = to_torch if library == "torch" else request.getfixturevalue("to_strict")
    sent = []
    use(lambda x: sent.append((x.dtype.name, x.size)) or send(x), stage)
    tensors = model(rng, dtype)
    folder, base = saved(tensors, tmp_path), model(rng, dtype) if is_update else None
    report = rw.scan(folder, minus=base, device="cuda")  # a retreat to the CPU would warn
    assert_same(report, rw.scan(folder, minus=base), 1e-6)
    assert len(report.rows) == 9
    assert {name for name, _ in sent} == {dtype}
    entries = sum(w.size for w in tensors.values() if w.ndim > 1)
    assert sum(size for _, size in sent) == entries * (1 + is_update)


def test_the_next_matrix_is_read_meanwhile_and_no_more(use, to_strict, rng):
    staged, held, changed = [], [], threading.Condition()

    def stage(x):
        assert threading.current_thread() is not threading.main_thread()
        with changed:
            staged.append(weakref.ref(copy := np.array(x)))
            changed.notify()
        return copy

    def send(x):
        assert threading.current_thread() is threading.main_thread()
        with changed:
            assert changed.wait_for(lambda: len(staged) >= min(len(held) + 2, 6), timeout=20)
        held.append(sum(copy() is not None for copy in staged))
        return to_strict(x.copy())

    use(send, stage)
    tensors = {f"w{i}": rng.normal(size=(3000, 30)) for i in range(6)}
    assert len(rw.scan(tensors, device="cuda").rows) == 6
    assert held == [2, 2, 2, 2, 2, 1]


@pytest.mark.filterwarnings("always:b was measured")
def test_what_the_device_cannot_take_is_measured_on_the_cpu(use, to_strict, rng, tmp_path, capsys):
    use(to_strict)  # which has no half precision
    tensors = {"a": rng.normal(size=(9, 8)), "b": rng.normal(size=(9, 8)).astype("float16")}
    with pytest.warns(RuntimeWarning, match="^b was measured on the CPU"):
        assert_same(rw.scan(tensors, device="cuda"), rw.scan(tensors))
    assert main(["scan", str(saved(tensors, tmp_path)), "--device", "cuda"]) == 0
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("rankwise: b was measured on the CPU")


def test_sparse_and_vast_matrices_do_not_travel(use):
    use(pytest.fail, pytest.fail)
    tensors = {"sparse": scipy.sparse.eye_array(5), "vast": np.broadcast_to(1.0, (10**7, 10**7))}
    assert_same(rw.scan(tensors, device="cuda"), rw.scan(tensors))


def test_arrays_on_a_device_stay_there_and_need_no_cupy(to_strict, rng, cpu_only):
    tensors = model(rng)
    there = {name: to_strict(w) for name, w in tensors.items()}
    assert_same(rw.scan(there, device="cuda"), rw.scan(tensors), 1e-6)


def test_pytorch_tensors_on_the_cpu(torch, rng):
    tensors = model(rng, "float16")
    halves = {name: torch.from_numpy(w) for name, w in tensors.items()}
    assert rw.scan(halves, device=torch.device("cpu")) == rw.scan(tensors, device="cpu")


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", 0, None])
def test_an_unknown_device(device):
    with pytest.raises(ValueError, match="'cpu', 'cuda' or 'cuda:N'"):
        rw.scan({"w": np.eye(2)}, device=device)


@pytest.mark.parametrize("source", [{"w": np.eye(2)}, "not-opened.npz"])
def test_without_cupy_one_line_names_it(source):
    if find_spec("cupy"):
        pytest.skip("CuPy is installed")
    with pytest.raises(ImportError, match=r"^device cuda:1 needs CuPy, the 'cuda12' [^\n]*$"):
        rw.scan(source, device="cuda:1")


def test_cupy_without_that_gpu_says_so():
    pytest.importorskip("cupy")
    with pytest.raises((RuntimeError, ValueError), match=r"CuPy finds none|no device cuda:999"):
        rw.scan({"w": np.eye(2)}, device="cuda:999")


def test_cupy_on_the_last_gpu_and_a_stream_of_ours(request, rng):
    cupy = load(request.config, "cupy")
    last = cupy.cuda.runtime.getDeviceCount() - 1
    tensors = model(rng) | {"swapped": rng.normal(size=(50, 40)).astype(">f4", order="F")}
    transfer = transfer_to(f"cuda:{last}")
    assert transfer.send(transfer.stage(tensors["embed"])).device.id == last
    with cupy.cuda.Stream(non_blocking=True):
        for device in ("cuda", f"cuda:{last}"):
            assert_same(rw.scan(tensors, device=device), rw.scan(tensors), 1e-6)


def test_cupy_sparse_matrices_are_measured_where_they_are(request, rng, cpu_only):
    load(request.config, "cupy")
    import cupyx.scipy.sparse

    w = scipy.sparse.csr_matrix(rng.normal(size=(90, 40)) * (rng.random((90, 40)) < 0.3))
    there = {"w": cupyx.scipy.sparse.csr_matrix(w)}
    assert_same(rw.scan(there, device="cuda"), rw.scan({"w": w}), 1e-6)


def test_pytorch_cuda_tensors_are_measured_where_they_are(torch, rng, cpu_only):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    tensors = model(rng, "bfloat16")
    there = {name: to_torch(w).cuda() for name, w in tensors.items()}
    assert_same(rw.scan(there, device="cuda"), rw.scan(tensors), 1e-6)
