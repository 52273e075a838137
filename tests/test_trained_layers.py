"""The accuracy bound on GPT-2's trained weights, which are fetched from the hub."""

import ml_dtypes
import numpy as np
import pytest
import reference
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from safetensors import safe_open
from test_power_law import every_tail

import rankwise as rw

# The most ill-conditioned, the one of lowest rank, and one of each other shape.
LAYERS = [
    "h.0.attn.c_proj.weight",
    "wpe.weight",
    "h.11.attn.c_attn.weight",
    "h.3.mlp.c_proj.weight",
]


@pytest.fixture(scope="module")
def gpt2():
    try:
        return hf_hub_download("openai-community/gpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be fetched: {error}")


def weights(path, name):
    with safe_open(path, framework="numpy") as file:
        return file.get_tensor(name)


@pytest.mark.parametrize("name", LAYERS)
def test_a_scan_meets_the_bound(gpt2, name):
    [row], w = rw.scan(gpt2, include=name).rows, weights(gpt2, name).astype(float)
    tail = every_tail(reference.singular_values(w) ** 2 / max(w.shape))
    expected = reference.ranks_and_norms(w) | reference.bulk_fit(w)
    expected |= {f"pl_{key}": tail[key] for key in ("alpha", "xmin", "ks")}
    assert set(expected) == set(rw.measure(w[:2, :2]))
    for key, value in expected.items():
        assert_allclose(row[key], value, 1e-5, 1e-5 if key.endswith("ks") else 0, err_msg=key)


def test_the_masks_are_skipped(gpt2):
    report = rw.scan(gpt2, include="attn.bias")
    assert [entry["reason"] for entry in report.skipped] == ["a buffer, not a weight"] * 12


def test_an_update_of_rank_8_merged_in_bfloat16(gpt2, rng):
    base = {name: weights(gpt2, name).astype(ml_dtypes.bfloat16) for name in LAYERS}
    tuned = {}
    for name, w in base.items():
        size = 0.02 * np.linalg.norm(w.astype(float)) / 8**0.5
        update = reference.with_spectrum(rng, w.shape, np.full(8, size))
        tuned[name] = (w.astype(float) + update).astype(w.dtype)
    rows = rw.scan(tuned, minus=base).rows
    assert [(row["mp_spikes"], row["near_rounding"]) for row in rows] == [(8, True)] * 4
