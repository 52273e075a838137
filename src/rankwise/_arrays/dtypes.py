"""Which dtypes are accepted, and the precision that each is worked in."""

from functools import cache
from typing import NamedTuple

import numpy as np

from .backend import Array, DType, Namespace, computing_on, has_float64, is_strided, namespace
from .sparse import Sparse, stored_entries


class _Format(NamedTuple):
    working: str
    eps: float


_DOUBLE = _Format("float64", 2.0**-52)
_FLOATS = {
    "bfloat16": _Format("float32", 2.0**-7),
    "float16": _Format("float32", 2.0**-10),
    "float32": _Format("float32", 2.0**-23),
    "float64": _DOUBLE,
    "float128": _DOUBLE,
    "complex32": _Format("complex64", 2.0**-10),
    "complex64": _Format("complex64", 2.0**-23),
    "complex128": _Format("complex128", 2.0**-52),
    "complex256": _Format("complex128", 2.0**-52),
}


def spelt(dtype: DType) -> str:
    """A dtype's name, without its library or byte order."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]


@cache
def _name(xp: Namespace, dtype: DType) -> str:
    # Keyed by namespace too: comparing the dtypes of two libraries can warn.
    return spelt(dtype)


def dtype_name(x: Array) -> str:
    """The dtype of x, spelt the same on every backend."""
    return _name(None if type(x) is np.ndarray else namespace(x), x.dtype)


def is_floating(x: Array) -> bool:
    return dtype_name(x) in _FLOATS


def is_integral(x: Array) -> bool:
    return dtype_name(x).startswith(("int", "uint"))


def is_complex(x: Array) -> bool:
    return dtype_name(x).startswith("complex")


def is_numeric(x: Array) -> bool:
    return is_floating(x) or is_integral(x) or dtype_name(x) == "bool"


def _format(x: Array) -> _Format:
    return _FLOATS.get(dtype_name(x)) or (_DOUBLE if has_float64(x) else _FLOATS["float32"])


def storage_eps(x: Array) -> float:
    """The relative spacing of the numbers that x can hold. Integers count as the widest float."""
    return _format(x).eps


def eps_of(x: Array) -> float:
    """The relative spacing of the numbers that x is worked in."""
    return _FLOATS[_format(x).working].eps


def working_dtype(x: Array) -> DType:
    """The dtype of the factors of x: half precision widens to float32, integers to float64."""
    return getattr(namespace(x), _format(x).working)


def wide_dtype(x: Array) -> DType:
    """The widest dtype on the device of x, complex if x is."""
    if type(x) is np.ndarray:
        return np.complex128 if x.dtype.kind == "c" else np.float64
    xp = namespace(x)
    if is_complex(x):
        return xp.complex128 if has_float64(x) else xp.complex64
    return xp.float64 if has_float64(x) else xp.float32


def cast(x: Array, dtype: DType) -> Array:
    """x in this dtype, copied only if it has another."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Sparse):
        return x.with_values(cast(stored_entries(x), dtype))
    return namespace(x).astype(x, dtype)


def packed(x: Array, dtype: DType) -> Array:
    """x in this dtype, and laid out for matrix products; copied only if it is not already."""
    return x.astype(dtype) if is_strided(x) else cast(x, dtype)


def widen(x: Array) -> Array:
    return cast(x, wide_dtype(x))


def promote(*arrays: Array) -> tuple[Array, ...]:
    """The arrays in their common working dtype."""
    dtype = namespace(arrays[0]).result_type(*map(working_dtype, arrays))
    if all(x.dtype == dtype for x in arrays):
        return arrays
    with computing_on(arrays[0]):
        return tuple(cast(x, dtype) for x in arrays)


def bfloat16() -> DType:
    import ml_dtypes  # slow to import, and most inputs do without

    return ml_dtypes.bfloat16
