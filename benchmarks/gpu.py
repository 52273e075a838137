"""One GPU beside CuPy's and PyTorch's own routines: python benchmarks/gpu.py

Needs CuPy and a CUDA build of PyTorch. With --cpu, the same code runs on NumPy at small sizes.
"""

import argparse
import importlib
from functools import partial

import numpy as np
import torch
from timing import COMPARISON, Table, comparison, machine, race

import rankwise as rw

# The matrices of one transformer block of a model with 7 billion parameters.
BLOCK = {
    "q_proj": (4096, 4096),
    "k_proj": (1024, 4096),
    "v_proj": (1024, 4096),
    "o_proj": (4096, 4096),
    "gate_proj": (14336, 4096),
    "up_proj": (14336, 4096),
    "down_proj": (4096, 14336),
}


class Bench:
    def __init__(self, on_gpu):
        self.on_gpu, self.divisor = on_gpu, 1 if on_gpu else 16
        self.xp = importlib.import_module("cupy") if on_gpu else np
        self.rng = self.xp.random.default_rng(0)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, dtype=np.float32)

    def sized(self, shape):
        return tuple(side // self.divisor for side in shape)

    def race(self, **runners):
        """Each runner once to warm up, then timed until the device is idle."""

        def finished(run):
            run()
            if self.on_gpu:
                torch.cuda.synchronize()

        runners = {name: partial(finished, run) for name, run in runners.items()}
        race(runners, rounds=1)
        return race(runners, rounds=2)

    def measure(self, shape):
        w = self.normal(*self.sized(shape))
        tall = w if w.shape[0] >= w.shape[1] else w.T
        times = self.race(
            ours=partial(rw.measure, w),
            own=partial(self.xp.linalg.svd, tall, compute_uv=False),
            torch=partial(torch.linalg.svdvals, torch.from_dlpack(tall)),
        )
        work, best = f"`measure`, {w.shape[0]} x {w.shape[1]}", min(times["own"], times["torch"])
        return comparison(work, "the faster SVD", times["ours"], best, "5x")

    def factorize(self, rank=64):
        m, n = self.sized((50_000, 10_000))
        x = self.normal(m, rank) @ self.normal(rank, n)
        x += self.normal(m, n)
        tensor, loss = torch.from_dlpack(x), rw.factorize(x, rank=rank).loss

        def peer_loss(niter):
            u, s, v = torch.svd_lowrank(tensor, rank + 8, niter)
            residual = torch.addmm(tensor, u[:, :rank] * s[:rank], v[:, :rank].T, alpha=-1)
            return float(residual.square_().sum(dim=1).double().sum()) / 2

        niter = next((n for n in range(8) if peer_loss(n) <= loss * (1 + 1e-5)), 8)
        times = self.race(
            ours=partial(rw.factorize, x, rank=rank),
            peer=partial(torch.svd_lowrank, tensor, rank + 8, niter),
        )
        work, peer = f"`factorize(x, rank={rank})`, {m} x {n}", f"`torch.svd_lowrank`, {niter=}"
        return comparison(work, peer, *times.values(), "2x")

    def scan(self):
        """From the host's memory, in half precision, as a checkpoint arrives."""
        device = "cuda" if self.on_gpu else "cpu"
        layers = {name: torch.randn(self.sized(shape)).half() for name, shape in BLOCK.items()}

        def loop():
            for w in layers.values():
                w = w.to(device).float()
                torch.linalg.svdvals(w if w.shape[0] >= w.shape[1] else w.T)

        times = self.race(ours=partial(rw.scan, layers, device=device), peer=loop)
        work = "`scan` of one block of a 7-billion-parameter model" + (
            "" if self.on_gpu else " / 16"
        )
        return comparison(work, "a loop of `torch.linalg.svdvals`", *times.values(), "5x")

    def rows(self):
        yield self.measure((4096, 4096))
        yield self.measure((4096, 14336))
        yield self.factorize()
        yield self.scan()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="check the code without a GPU")
    on_gpu = not parser.parse_args().cpu
    if on_gpu and not torch.cuda.is_available():
        parser.exit(1, "no GPU is visible to PyTorch; --cpu runs the same code at small sizes\n")
    print(torch.cuda.get_device_name() if on_gpu else f"Not a GPU: {machine()}")
    Table(COMPARISON, Bench(on_gpu).rows()).printed()
