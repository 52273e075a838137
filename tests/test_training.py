"""Threshold and balance between the steps of a PyTorch optimiser."""

import runpy
from pathlib import Path

import pytest

import rankwise as rw


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_parameters_are_changed_in_place_and_stay_trainable(torch, dtype):
    layer = torch.nn.Linear(2, 2, bias=False, dtype=getattr(torch, dtype))
    u = torch.nn.Parameter(torch.tensor([[1, 0.1]], dtype=layer.weight.dtype))
    layer.weight.data.copy_(torch.tensor([[0, 4], [0.1, 0]]))

    same, _, keep = rw.threshold_and_balance(u, layer.weight.T, 1.0, 0.1, inplace=True)

    assert same is u
    assert keep.tolist() == [True, False]
    assert (u.tolist(), layer.weight.tolist()) == ([[2, 0]], [[0, 2], [0, 0]])
    (u @ layer.weight).sum().backward()
    assert u.grad.tolist() == [[2, 0]]


def test_the_adapter_example_finds_the_planted_rank(torch):
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/adaptive_lora.py"))
    rank, loss, dense_loss = example["main"]()
    assert rank == 3
    assert loss <= 1.01 * dense_loss
