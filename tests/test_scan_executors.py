"""Scans on threads, on processes, and on a Dask cluster of processes."""

import multiprocessing
import os
import pickle
import socket
import sys
import time
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl
from models import assert_same, model, saved

import rankwise as rw
from rankwise._checkpoints import executors
from rankwise.cli import main

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
        return
    is_threads = request.param == "threads"
    with ThreadPoolExecutor(2) if is_threads else ProcessPoolExecutor(2, SPAWN) as pool:
        yield pool


class Through(Executor):
    """A real executor, with a look at each task on its way."""

    def __init__(self, executor, look):
        self.executor, self.look = executor, look

    def submit(self, task):
        return self.executor.submit(self.look(task) or task)


def written(tensors, path, request):
    if path.suffix == ".pt":
        torch = request.getfixturevalue("torch")
        torch.save({"net": {name: torch.from_numpy(w) for name, w in tensors.items()}}, path)
    elif path.suffix == ".npz":
        np.savez(path, **tensors)
    elif path.suffix == ".npy":
        np.save(path, tensors["embed"])
    else:
        saved(tensors, path.parent)
    return path


@pytest.mark.parametrize("name", ["model.safetensors", "m.npz", "m.npy", "m.pt"])
def test_workers_read_their_own_tensors(executor, rng, tmp_path, request, name):
    sizes = []
    measured = Through(executor, lambda task: sizes.append(len(pickle.dumps(task))))
    for _ in range(2):  # the second file takes the place of one that the workers have read
        (tmp_path / name).unlink(missing_ok=True)
        path = written(model(rng), tmp_path / name, request)
        assert_same(rw.scan(path, executor=measured), rw.scan(path))
    assert 0 < max(sizes) < 4000  # the smallest matrix has 5400 bytes


def test_arrays_in_memory_updates_and_several_sources(executor, rng, tmp_path):
    tensors = model(rng, "bfloat16")
    sources = [saved(model(rng), tmp_path), tensors]
    for base in (None, *sources):
        assert_same(rw.scan(sources, minus=base, executor=executor), rw.scan(sources, minus=base))
    odd = {"sparse": scipy.sparse.eye_array(5), "tiny": np.eye(2)}
    odd["masked"] = np.ma.masked_equal(np.eye(2), 0)
    assert rw.scan(odd, executor=executor) == rw.scan(odd)  # even where they hold NaN


def test_of_a_stack_in_memory_each_expert_travels_once(rng):
    sizes, experts = [], rng.normal(size=(4, 400, 200))
    with ThreadPoolExecutor(1) as pool:
        measured = Through(pool, lambda task: sizes.append(len(pickle.dumps(task))))
        rw.scan({"experts": experts}, executor=measured)
    assert experts.nbytes < sum(sizes) < 1.1 * experts.nbytes


def test_a_live_adapter_and_an_array_on_a_device(executor, torch, strict):
    layer = torch.nn.Module()
    layer.lora_A, layer.lora_B, layer.scaling = torch.nn.Linear(9, 2), torch.nn.Linear(2, 7), 8.0
    source = {"q": layer, "there": strict.eye(4, device=strict.Device("device1"))}
    assert_same(rw.scan(source, executor=executor), rw.scan(source))
    assert not layer.lora_A.weight.is_shared()


@pytest.mark.parametrize("name", ["model.safetensors", "m.npz", "m.pt"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(Path.unlink, "cannot read"), (partial(os.utime, times=(0, 0)), "sees another file at")],
    ids=["missing", "different"],
)
def test_a_file_that_workers_lack_is_an_error(
    executor, rng, tmp_path, request, name, change, cause
):
    path = written(model(rng), tmp_path / name, request)
    changing = Through(executor, lambda task: path.exists() and change(path))
    with pytest.raises(OSError, match=f"^the worker at .* {cause} .*{name}"):
        rw.scan(path, executor=changing)


def test_a_worker_without_pytorch_is_an_error(rng, tmp_path, request, monkeypatch):
    def elsewhere(task):
        monkeypatch.setitem(sys.modules, "torch", None)
        return pickle.loads(pickle.dumps(task))

    path = written(model(rng), tmp_path / "m.pt", request)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ImportError, match=r"worker.*needs PyTorch"):
        rw.scan(path, executor=Through(pool, elsewhere))


def test_the_device_is_the_workers(executor, rng, tmp_path):
    with pytest.raises((ImportError, RuntimeError), match=r"worker.*device cuda:999"):
        rw.scan(saved(model(rng), tmp_path), device="cuda:999", executor=executor)


def test_a_lost_worker_costs_no_row_and_repeats_none(client, rng, tmp_path):
    log = tmp_path / "log"
    log.mkdir()

    def fatal_once(task):
        """The first worker to start its third task dies in it."""
        (log / f"{os.getpid()}-{time.monotonic_ns()}").touch()
        if len(list(log.glob(f"{os.getpid()}-*"))) == 3:
            try:
                (log / "died").touch(exist_ok=False)
            except FileExistsError:
                return task()
            os._exit(1)
        return task()

    folder = saved({f"h.{i}": rng.normal(size=(400, 200)) for i in range(12)}, tmp_path / "m")
    fatal = Through(client.get_executor(pure=False), lambda task: partial(fatal_once, task))
    assert_same(rw.scan(folder, executor=fatal), rw.scan(folder))
    assert (log / "died").exists()
    assert len(list(log.glob("*-*"))) > 12
    client.wait_for_workers(2, timeout=60)


def test_a_broken_pool_is_an_error_and_no_short_report():
    with ProcessPoolExecutor(1, SPAWN) as pool, pytest.raises(BrokenExecutor):
        rw.scan({"w": np.eye(2)}, executor=Through(pool, lambda task: partial(os._exit, 1)))


def test_a_failed_task_gets_one_more_try():
    tensors, failures = {"w": np.eye(2)}, [partial(int, "lost")]
    with ThreadPoolExecutor(1) as pool:
        flaky = Through(pool, lambda task: failures and failures.pop())
        assert rw.scan(tensors, executor=flaky) == rw.scan(tensors)
        failures += [partial(int, "lost")] * 2
        with pytest.raises(RuntimeError, match=r"the workers failed on w: .*lost"):
            rw.scan(tensors, executor=flaky)


def test_a_task_takes_one_core_and_gives_the_others_back(monkeypatch):
    def blas_threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    def with_two_threads(task):
        with threadpoolctl.threadpool_limits(2, "blas"):
            results = task()
            seen.append(blas_threads())
        return results

    seen, run_batch = [], executors.run_batch
    monkeypatch.setattr(
        executors, "run_batch", lambda j: seen.append(blas_threads()) or run_batch(j)
    )
    with ThreadPoolExecutor(1) as pool:
        rw.scan({"w": np.eye(9)}, executor=Through(pool, partial(partial, with_two_threads)))
    assert seen == [{1}, {2}]


def test_a_client_is_not_an_executor(client):
    with pytest.raises(TypeError, match=r"pass client.get_executor\(\)"):
        rw.scan({"w": np.eye(2)}, executor=client)


def test_the_command_uses_the_cluster(client, rng, tmp_path, monkeypatch):
    def tasks_done():
        counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
        return sum(counts.values())

    monkeypatch.chdir(saved(model(rng), tmp_path))  # which is not the workers' folder
    before = tasks_done()
    assert main(["scan", ".", "--scheduler", client.scheduler.address, "-o", "r.json"]) == 0
    assert_same(rw.Report.load("r.json"), rw.scan("."))
    assert tasks_done() > before


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "nonsense://"])
def test_no_scheduler_is_one_line(rng, tmp_path, capsys, address):
    dask = pytest.importorskip("dask")
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind(("127.0.0.1", 0))  # and never listens
        address = address.format(ours.getsockname()[1])
        assert main(["scan", str(saved(model(rng), tmp_path)), "--scheduler", address]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"no Dask scheduler answers at {address}" in line
