"""Open anything that `scan` takes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .folders import read_path
from .hub import download, is_hub_id
from .tensors import Tensor, is_module, tensors_in


def label_of(source: Any, fallback: str) -> str:
    return os.fsdecode(source) if isinstance(source, (str, os.PathLike)) else fallback


def open_source(source: Any) -> dict[str, Tensor]:
    """The tensors of a source, by name."""
    label = label_of(source, "the source")
    if isinstance(source, (str, os.PathLike)):
        found = read_path(_locate(label, may_be_remote=isinstance(source, str)))
    elif isinstance(source, Mapping) or is_module(source):
        found = list(tensors_in(source))
    else:
        raise TypeError(
            "a source is a path, a hub id, a mapping of arrays or a torch.nn.Module, "
            f"not {type(source).__name__}; for one matrix, use measure"
        )
    tensors: dict[str, Tensor] = {}
    for tensor in found:
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ValueError(f"{label} holds two tensors named {tensor.name}")
    if not tensors:
        raise ValueError(f"{label} holds no tensors")
    return tensors


def _locate(text: str, may_be_remote: bool) -> Path:
    path = os.path.expanduser(text)
    if os.path.exists(path):
        return Path(path)
    if may_be_remote and is_hub_id(text):
        return download(text)
    advice = " (a hub id has the form owner/name)" if text.replace("-", "").isalnum() else ""
    raise FileNotFoundError(f"no such file or folder: {text or repr(text)}{advice}")
