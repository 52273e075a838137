"""Whole models, each beside its peer. Memory is read from /proc, so this runs on Linux."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import starmap
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from inputs import gpt2_matrices
from safetensors.numpy import load_file, save_file
from timing import COMPARISON, Table, comparison, duration, race, table

import rankwise as rw

GPT2 = "openai-community/gpt2"
BERT = "distilbert/distilbert-base-uncased"
PEER_TARGETS = {"diffract": "20x", "weightwatcher": "15x"}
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


@table(COMPARISON)
def models():
    yield beside_svdvals("GPT-2, 50 matrices", gpt2_matrices(), "3x", rounds=5)
    smol = load_file(weights("HuggingFaceTB/SmolLM2-135M-Instruct"))
    yield beside_svdvals("SmolLM2-135M, 211 matrices in bfloat16", smol)
    yield beside_svdvals("ResNet-18, 21 matrices", load_file(weights("timm/resnet18.a1_in1k")))
    yield beside_svdvals("2000 matrices of 64 x 64", layers(2000, (64, 64), np.float32))
    yield beside_svdvals("2 matrices of 4096 x 14336 in bfloat16", layers(2, (4096, 14336)), "", 1)
    yield fit()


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
    return comparison("`power_law_fit`, 768 eigenvalues", "`powerlaw.Fit`", *times.values())


@table(["`rankwise scan` of", "time", "peak private memory"])
def memory():
    def row(name, seconds, peak):
        return name, duration(seconds), f"{peak:.0f} MiB"

    for model in (GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "timm/resnet18.a1_in1k"):
        yield row(model, *command(weights(model)))
    sizes = [(8, (3072, 768)), (32, (3072, 768)), (128, (3072, 768)), (2, (4096, 14336))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layers.safetensors")
        for count, shape in sizes:
            save_file(layers(count, shape), path)
            yield row(f"{count} layers of {shape[0]} x {shape[1]}", *command(path, rounds=1))


def peers():
    """None, which keeps the table as it is, unless each peer's Python is named."""
    pythons = {peer: os.environ.get(f"{peer.upper()}_PYTHON") for peer in PEER_TARGETS}
    return Table(COMPARISON, starmap(beside, pythons.items())) if all(pythons.values()) else None


def beside(peer, python):
    hf_hub_download(GPT2, "config.json")
    script, path = Path(__file__).with_name("scan_peers.py"), weights(GPT2)
    ours, _ = command(path)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "metrics.csv")
        theirs, peak = process(python, script, peer, path.parent, output)
        if peer == "diffract":
            check_ranks(output)
    work = "`rankwise scan` of GPT-2, whole process"
    return comparison(work, f"{peer} ({peak:.0f} MiB)", ours, theirs, PEER_TARGETS[peer])


@table(COMPARISON)
def start_up():
    """Each in a new process, beside one that imports NumPy."""
    python = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    for work, arguments, target in [
        ("`import rankwise`", ["-c", "import rankwise"], "0.5x"),
        ("`rankwise --help`", ["-m", "rankwise", "--help"], "0.5x"),
        ("`from rankwise import measure`", ["-c", "from rankwise import measure"], ""),
        ("`from rankwise import *`", ["-c", "from rankwise import *"], ""),
    ]:
        runners = {
            "ours": partial(python, [sys.executable, *arguments]),
            "peer": partial(python, [sys.executable, "-c", "import numpy"]),
        }
        yield comparison(work, "`import numpy`", *race(runners, rounds=3, calls=3).values(), target)


@table(COMPARISON)
def other_commands():
    """Whole processes, beside the scripts in scan_peers.py."""
    script, base = Path(__file__).with_name("scan_peers.py"), weights(BERT)
    tuned, ours = weights(f"{BERT}-finetuned-sst-2-english"), [sys.executable, "-m", "rankwise"]
    with tempfile.TemporaryDirectory() as folder:
        picture, layer = Path(folder, "plot.png"), "h.5.mlp.c_fc.weight"
        contests = {
            "`rankwise scan --minus`, DistilBERT": (
                ["scan", tuned, "--minus", base],
                ["minus", tuned, base],
            ),
            "`rankwise plot depth`, GPT-2": (
                ["plot", "depth", weights(GPT2), "-o", picture],
                ["depth", weights(GPT2), picture],
            ),
            "`rankwise plot histogram`, one layer": (
                ["plot", "histogram", weights(GPT2), layer, "-o", picture],
                ["histogram", weights(GPT2), layer, picture],
            ),
        }
        for work, (arguments, plainly) in contests.items():
            runners = {
                "ours": partial(process, *ours, *arguments),
                "peer": partial(process, sys.executable, script, *plainly),
            }
            yield comparison(work, "a plain script", *race(runners, rounds=2).values())


def check_ranks(file):
    """Stable, effective and hard rank are diffract's."""
    import pandas

    ours = rw.scan(gpt2_matrices()).to_pandas().set_index("name")
    theirs = pandas.read_csv(file, index_col="parameter_name").loc[ours.index]
    for key in ("stable_rank", "effective_rank", "hard_rank"):
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-5)
