"""Whole models, each beside its peer: python benchmarks/scan.py [PART ...]

The parts are memory, models, large and fit (the default), and peers. The last needs --diffract or
--weightwatcher: a Python that has the peer, with safetensors and pandas or with transformers.
Memory is read from /proc, so this runs on Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from inputs import gpt2_matrices
from safetensors.numpy import load_file, save_file
from timing import COMPARISON, comparison, duration, machine, print_table, race

import rankwise as rw

GPT2 = "openai-community/gpt2"
SVDVALS = "`torch.linalg.svdvals` alone"
rng = np.random.default_rng(0)


def weights(model):
    return Path(hf_hub_download(model, "model.safetensors"))


def process(*command):
    """The seconds that a command takes, and its peak private memory in MiB."""
    start, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max(peak, int((status.partition("RssAnon:")[2] or "0").split()[0]))
            time.sleep(0.005)
    assert child.returncode == 0, command
    return time.perf_counter() - start, peak / 1024


def command(*arguments, rounds=3):
    runs = [process(sys.executable, "-m", "rankwise", "scan", *arguments) for _ in range(rounds)]
    return median(seconds for seconds, _ in runs), max(peak for _, peak in runs)


def beside_svdvals(work, tensors, target="", rounds=3):
    """The peer gets float32 matrices, already tall, off the clock."""
    import torch

    matrices = [w.reshape(len(w), -1).astype(np.float32) for w in tensors.values() if w.ndim > 1]
    tall = [torch.from_numpy(w if w.shape[0] >= w.shape[1] else w.T) for w in matrices]
    runners = {
        "ours": lambda: rw.scan(tensors),
        "peer": lambda: [torch.linalg.svdvals(w) for w in tall],
    }
    return comparison(work, SVDVALS, *race(runners, rounds=rounds).values(), target)


def layers(count, shape, dtype=ml_dtypes.bfloat16):
    w = rng.standard_normal(shape, np.float32).astype(dtype)
    return {f"layers.{i}.weight": np.roll(w, i) for i in range(count)}


def models():
    yield beside_svdvals("GPT-2, 50 matrices", gpt2_matrices(), "3x", rounds=5)
    smol = load_file(weights("HuggingFaceTB/SmolLM2-135M-Instruct"))
    yield beside_svdvals("SmolLM2-135M, 211 matrices in bfloat16", smol)
    yield beside_svdvals("ResNet-18, 21 matrices", load_file(weights("timm/resnet18.a1_in1k")))
    yield beside_svdvals("2000 matrices of 64 x 64", layers(2000, (64, 64), np.float32))


def large():
    yield beside_svdvals("2 matrices of 4096 x 14336 in bfloat16", layers(2, (4096, 14336)), "", 1)


def fit():
    import powerlaw

    values = rw.spectrum(gpt2_matrices()["h.5.mlp.c_fc.weight"])
    options = {"parameter_ranges": {"alpha": [1, None]}, "verbose": 0}
    runners = {
        "ours": partial(rw.power_law_fit, values),
        "peer": partial(powerlaw.Fit, values.eigenvalues, **options),
    }
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(*(run().alpha for run in runners.values()), rtol=1e-4)
        times = race(runners, rounds=3, calls=3)
    yield comparison("`power_law_fit`, 768 eigenvalues", "`powerlaw.Fit`", *times.values())


def memory(folder):
    for model in (GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "timm/resnet18.a1_in1k"):
        yield model, *command(weights(model))
    path = folder / "layers.safetensors"
    for count, shape in [
        (8, (3072, 768)),
        (32, (3072, 768)),
        (128, (3072, 768)),
        (2, (4096, 14336)),
    ]:
        save_file(layers(count, shape), path)
        yield f"{count} layers of {shape[0]} x {shape[1]}", *command(path, rounds=1)


def peers(folder, pythons):
    hf_hub_download(GPT2, "config.json")
    script, path = Path(__file__).with_name("scan_peers.py"), weights(GPT2)
    for peer, target in {"diffract": "20x", "weightwatcher": "15x"}.items():
        if python := pythons[peer]:
            ours, _ = command(path)
            theirs, peak = process(python, script, peer, path.parent, folder / f"{peer}.csv")
            if peer == "diffract":
                check_ranks(folder / "diffract.csv")
            work = "`rankwise scan` of GPT-2, whole process"
            yield comparison(work, f"{peer} ({peak:.0f} MiB)", ours, theirs, target)


def check_ranks(table):
    """Stable, effective and hard rank are diffract's."""
    import pandas

    ours = rw.scan(gpt2_matrices()).to_pandas().set_index("name")
    theirs = pandas.read_csv(table, index_col="parameter_name").loc[ours.index]
    for key in ("stable_rank", "effective_rank", "hard_rank"):
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "models", "large", "fit"])
    parser.add_argument("--diffract", metavar="PYTHON")
    parser.add_argument("--weightwatcher", metavar="PYTHON")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if "memory" in args.parts:
            rows = ([name, duration(t), f"{mib:.0f} MiB"] for name, t, mib in memory(Path(scratch)))
            print_table(["`rankwise scan` of", "time", "peak private memory"], rows)
        races = {"models": models, "large": large, "fit": fit}
        races["peers"] = partial(peers, Path(scratch), vars(args))
        if parts := [part for part in args.parts if part != "memory"]:
            print_table(COMPARISON, (row for part in parts for row in races[part]()))
