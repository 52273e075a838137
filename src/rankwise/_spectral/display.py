"""Print a result that holds arrays in a few short lines, the same on every backend."""

from collections.abc import Mapping

import numpy as np

from .._arrays.backend import Array, to_host

_WIDTH = 80


def describe(result: object, fields: Mapping[str, Array]) -> str:
    """`Name(field=value, ...)`, with a line for each field if one line is too long."""
    name, parts = type(result).__name__, [_field(key, value) for key, value in fields.items()]
    line = f"{name}({', '.join(parts)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), ")"])


def _field(key: str, value: Array) -> str:
    if isinstance(value, tuple):
        return f"{key}={value}"
    text = np.array2string(
        to_host(value),
        _WIDTH - 1,
        separator=", ",
        prefix=f"    {key}=",
        formatter={"float_kind": "{:.4g}".format},
        threshold=6,
        edgeitems=3,
    )
    return f"{key}={text}"
