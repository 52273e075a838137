"""Calls from several threads at once, and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import scipy.sparse
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import rankwise as rw
from rankwise._arrays import threads

DEADLINE = 30  # seconds; only a hang takes this long


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture
def two_blas_threads():
    """Set by a thread that then ends: threadpoolctl lets one living thread control OpenBLAS."""
    before = in_a_thread(lambda: threadpool_limits(2, "blas"))
    expected = blas_threads()
    if set(expected) != {2}:
        pytest.skip("this BLAS has no count for the whole process")
    yield expected
    in_a_thread(before.restore_original_limits)


def test_calls_at_once_give_the_results_of_calls_in_turn(rng, monkeypatch, two_blas_threads):
    monkeypatch.setattr(threads, "core_count", lambda: 3)
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 2**16)
    x = reference.spiked(rng, (400, 250), [9, 6, 4])
    seen = rng.random(x.shape) < 0.4
    holes, sparse = np.where(seen, x, np.nan), scipy.sparse.csr_array(x * seen)
    u, v = rng.normal(size=(400, 5)), rng.normal(size=(250, 5))

    def complete():  # its sweeps round as float32
        return rw.complete(holes).to_dense()

    calls = [
        lambda: list(rw.measure(x).values()),
        lambda: rw.stable_rank(np.stack([x[:40, :40]] * 200)),
        lambda: rw.signal_rank(sparse),
        lambda: rw.factorize(x).to_dense(),
        lambda: rw.factorize(sparse, rank=3).to_dense(),
        lambda: rw.rank_path(x, max_rank=5).losses,
        lambda: rw.rank_path(x, [0.0], init=(u, v), eta=1e-4, steps=20)[0].to_dense(),
        lambda: rw.threshold_and_balance(u, v, 1.0, 160.0)[0],
        complete,
        lambda: [row["effective_rank"] for row in rw.scan({"a": x, "b": x.T, "c": -x}).rows],
    ]
    expected = [call() for call in calls]
    order = rng.permutation(3 * len(calls)) % len(calls)
    with ThreadPoolExecutor(6) as pool:
        for i, result in zip(order, pool.map(lambda i: calls[i](), order), strict=True):
            assert_allclose(result, expected[i], 1e-9, 1e-4 if calls[i] is complete else 1e-9)
    assert blas_threads() == two_blas_threads


def test_a_limit_that_another_thread_ends_stays_ended(two_blas_threads):
    """As scikit-learn's estimators set one."""
    began, may_end = threading.Event(), threading.Event()

    def other_library():
        with threadpool_limits(1, "blas"):
            began.set()
            may_end.wait(DEADLINE)

    other = threading.Thread(target=other_library)
    other.start()
    assert began.wait(DEADLINE)
    with threads.single_threaded_blas():
        may_end.set()
        other.join()
    assert blas_threads() == two_blas_threads


# Left alone, each of these runs past the deadline.
LONG_SOLVES = {
    "factorize": ("noise(30_000, 10)", "rw.factorize(x, rank=400)"),
    "rank_path": ("noise(30_000, 10)", "rw.rank_path(x, max_rank=400)"),
    "fixed step": ("np.eye(50)", "rw.rank_path(x, [0.0], eta=1e-9, steps=10**9)"),
    "complete": ("noise(5000, 500)", "rw.complete(x, rank=200, mu=0)"),
}
CHILD = """
import numpy as np, scipy.sparse, rankwise as rw
from threadpoolctl import threadpool_info

def noise(side, per_row):
    rng = np.random.default_rng(0)
    cells = np.divmod(rng.choice(side**2, side * per_row, replace=False), side)
    return scipy.sparse.coo_array((rng.normal(size=side * per_row), cells), (side, side))

def state():
    return [pool["num_threads"] for pool in threadpool_info()], rw.complete(np.ones((9, 9))).loss

x, before = {}, state()
try:
    print("started", flush=True)
    {}
except KeyboardInterrupt:
    print("as before" if state() == before else "changed")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
@pytest.mark.parametrize("solve", LONG_SOLVES.values(), ids=LONG_SOLVES)
def test_ctrl_c_stops_a_long_solve_and_leaves_no_trace(solve, monkeypatch, children_hear_ctrl_c):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "2")
    command = [sys.executable, "-c", CHILD.format(*solve)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "started\n"
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=DEADLINE)[0] == "as before\n"
        finally:
            child.kill()


def test_a_thread_that_outlives_the_main_one():
    code = """if True:
        import threading, numpy as np, rankwise as rw
        def late():
            threading.main_thread().join()
            print(rw.hard_rank(np.random.default_rng(0).normal(size=(30_000, 100))))
        threading.Thread(target=late).start()
    """
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [
        b"100"
    ]


def test_ctrl_c_is_heard_during_a_long_decomposition(monkeypatch, children_hear_ctrl_c):
    main, released, working = threading.main_thread(), threading.Event(), np.linalg.eigvalsh

    def deaf(a):
        """Like LAPACK, which runs no handler: on the main thread, the signal would wait for it."""
        assert threading.current_thread() is not main
        signal.pthread_kill(main.ident, signal.SIGINT)
        released.wait(60)
        return working(a)

    monkeypatch.setattr("rankwise._arrays.threads._LONG_CALL", 1)
    monkeypatch.setattr(np.linalg, "eigvalsh", deaf)
    with pytest.raises(KeyboardInterrupt):
        rw.measure(np.eye(200))
    released.set()
