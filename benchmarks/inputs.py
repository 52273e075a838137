"""Inputs that several benchmarks share."""

from functools import cache

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


@cache
def gpt2_matrices():
    """The 50 weight matrices of GPT-2, by name."""
    tensors = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    return {name: w for name, w in sorted(tensors.items()) if w.ndim == 2}


def planted(rng, shape, rank, dtype=float):
    """A product of standard normal factors, plus standard normal noise."""
    m, n = shape
    signal = rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))
    return (signal + rng.normal(size=shape)).astype(dtype)
