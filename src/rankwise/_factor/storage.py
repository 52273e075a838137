"""The file format of a `Factorization`: safetensors, with its other fields as JSON metadata."""

import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .._arrays.backend import to_host
from .._files import atomic_write

FORMAT = "rankwise.Factorization"
VERSION = 1

_TENSORS = ("u", "v")
# Fields that may be None are then left out. Each vector runs along the rows of one factor.
_VECTORS = {"row_offsets": "u", "col_offsets": "v", "col_scales": "v"}
_OPTIONAL_TENSORS = (*_VECTORS, "empty_rows", "empty_cols")
_OPTIONAL_SCALARS = {"held_out_error": float}
_SCALARS = {
    "lam": float,
    "mu": float,
    "loss": float,
    "objective": float,
    "energy": float,
    "converged": bool,
    "set_by": str,
}
# AttributeError is how safetensors meets a dtype that NumPy lacks.
_DAMAGE = (
    safetensors.SafetensorError,
    AttributeError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


def write_fields(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    names, kinds = _fields_among({name for name, value in fields.items() if value is not None})
    # safetensors writes an array's buffer as it lies, whatever its strides.
    tensors = {name: np.ascontiguousarray(to_host(fields[name])) for name in names}
    scalars = {name: json.dumps(kind(fields[name])) for name, kind in kinds.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), **scalars}
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def read_fields(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        # Python's `open` names the path in its errors, which safetensors does not.
        with open(path, "rb"), safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it was not written by Factorization.save")
            if metadata["version"] != str(VERSION):
                raise ValueError(f"format version {metadata['version']!r} needs a newer rankwise")
            names, kinds = _fields_among({*file.keys(), *metadata})
            fields = {name: kind(json.loads(metadata[name])) for name, kind in kinds.items()}
            fields |= {name: file.get_tensor(name) for name in names}
        u, v = fields["u"], fields["v"]
        if u.ndim != 2 or u.shape[1:] != v.shape[1:]:
            raise ValueError(f"u and v have the mismatched shapes {u.shape} and {v.shape}")
        for name, side in _VECTORS.items():
            if name in fields and fields[name].shape != fields[side].shape[:1]:
                raise ValueError(f"{name} of shape {fields[name].shape} does not match {side}")
    except KeyError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: it lacks the field {error}") from None
    except _DAMAGE as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None
    return fields


def _fields_among(present: set[str]) -> tuple[list[str], dict[str, Any]]:
    """The tensors, and the scalars with their types: all that are required, and those present."""
    optional = {name: kind for name, kind in _OPTIONAL_SCALARS.items() if name in present}
    tensors = [*_TENSORS, *(name for name in _OPTIONAL_TENSORS if name in present)]
    return tensors, _SCALARS | optional
