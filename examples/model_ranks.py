"""The four ranks of each weight matrix, and one layer's path of rank against loss.

python examples/model_ranks.py [hub id or safetensors file] [--layer NAME]
"""

import argparse
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from safetensors import SafetensorError, safe_open

import rankwise as rw

RANKS = ["stable_rank", "effective_rank", "hard_rank", "mp_soft_rank"]
PATH_RANK = 16


def weights_file(source):
    if Path(source).exists() or source.endswith(".safetensors"):
        return source
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, "model.safetensors")


def report(file, layer):
    rows = [row for row in rw.scan(file).rows if row["read_as"] == "matrix"]
    names = [row["name"] for row in rows]
    if not names or (layer and layer not in names):
        raise ValueError(f"{file} has no weight matrix {layer or 'at all'}")
    width = max(len(json.dumps(name)) for name in [*names, "matrix"])
    print(f"{'matrix':{width}}{'shape':>12}{'stable':>8}{'effective':>10}{'hard':>6}{'MP soft':>9}")
    for row in rows:
        name, shape = json.dumps(row["name"])[1:-1], "{} x {}".format(*row["shape"])
        ranks = "{:8.1f}{:10.1f}{:6}{:9.3f}".format(*map(row.get, RANKS))
        print(f"{name:{width}}{shape:>12}{ranks}")

    layer = layer or names[len(names) // 2]
    with safe_open(file, framework="numpy") as tensors:
        path = rw.rank_path(tensors.get_tensor(layer), max_rank=PATH_RANK)
    print(f"\n{json.dumps(layer)}: {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", default="openai-community/gpt2")
    parser.add_argument(
        "--layer", help="the matrix whose path is printed (default: the middle one)"
    )
    arguments = parser.parse_args()
    try:
        report(weights_file(arguments.source), arguments.layer)
    except (OSError, SafetensorError, ValueError) as error:
        parser.exit(1, f"{error}\n")
