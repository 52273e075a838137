"""Side-by-side timing, and the tables that report it."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import threadpoolctl


def race(runners: dict[str, Callable], *, rounds=5, calls=1, reset=None) -> dict[str, float]:
    """The median seconds a call of each runner. They take turns, so noise hits all alike.

    `reset` runs before each call, off the clock.
    """
    times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(0.2)  # the last runner's BLAS threads stop spinning
            for _ in range(calls):
                if reset:
                    reset()
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def at_best_threads(run: Callable) -> Callable:
    """`run` with one BLAS thread or all, whichever is quicker here."""
    pools = threadpoolctl.ThreadpoolController()

    def on_one_thread():
        with pools.limit(limits=1):
            return run()

    choices = {"all": run, "one": on_one_thread}
    times = race(choices, rounds=2)
    return choices[min(times, key=times.get)]


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def comparison(work: str, peer: str, ours: float, theirs: float, target: str = "") -> list[str]:
    """A row under COMPARISON."""
    return [work, peer, duration(ours), duration(theirs), f"{theirs / ours:.1f}x", target]


COMPARISON = ["work", "against", "rankwise", "peer", "speed-up", "target"]


class Table(NamedTuple):
    heading: list[str]
    rows: Iterable[Sequence]

    def printed(self) -> str:
        """The table in Markdown. Each row is printed as soon as it is measured."""
        lines = []
        for row in chain([self.heading, None], self.rows):
            cells = "---|" * len(self.heading) if row is None else "".join(f" {c} |" for c in row)
            lines.append(f"|{cells}\n")
            print(lines[-1], end="", flush=True)
        return "".join(lines)


def table(heading: list[str]) -> Callable:
    """Turn a generator of rows into a function that returns their `Table`."""
    return lambda rows: lambda: Table(heading, rows())


@table(["processor and libraries", "PyTorch", "SciPy"])
def setup():
    yield machine(), version("torch"), version("scipy")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    blas = next(pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, NumPy {np.__version__} "
        f"({blas['internal_api']}, {blas.get('architecture', 'default')} kernels)"
    )


def typical_seconds(run: Callable, budget=0.02) -> float:
    """The median of as many calls as fit in the budget, after a first that may warm caches."""
    times, deadline = [], time.perf_counter() + budget
    while not times or time.perf_counter() < deadline or (len(times) < 2 and times[0] < 0.2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)
