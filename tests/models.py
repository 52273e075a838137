"""A small model with every kind of layer, and how two reports of it are compared."""

import ml_dtypes
import pytest
from safetensors.numpy import save_file

SHAPES = {
    "embed": (400, 200),
    "h.0.fc": (40, 90),
    "h.1.fc": (40, 90),
    "h.1.bias": (40,),
    "conv": (30, 5, 3, 3),
    "flax.kernel": (3, 3, 5, 30),
    "experts": (3, 40, 64),
    "q.lora_A": (4, 50),
    "q.lora_B": (60, 4),
    "q.alpha": (),
    "broken": (40, 90),
}


def model(rng, dtype="float32"):
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    tensors = {name: rng.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}
    tensors["broken"][3, 3] = float("nan")
    return tensors


def saved(tensors, folder):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_same(report, expected, rel=1e-9):
    assert report.skipped == expected.skipped
    assert [row["name"] for row in report.rows] == [row["name"] for row in expected.rows]
    for row, other in zip(report.rows, expected.rows, strict=True):
        near = {k: pytest.approx(v, rel, nan_ok=True) for k, v in other.items() if type(v) is float}
        assert row == other | near
