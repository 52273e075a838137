"""Check arguments once, at the public function, with the same errors on every backend."""

import math
import operator
import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from .backend import Array, index_like, like, namespace, placement
from .blocks import fold_rows
from .chunked import Chunked
from .data_frames import is_data_frame, text_columns
from .dtypes import (
    cast,
    dtype_name,
    is_complex,
    is_integral,
    is_numeric,
    wide_dtype,
    widen,
    working_dtype,
)
from .sparse import Sparse, is_sparse, stored_entries


def as_array(value: Any, name: str) -> Array:
    """A numeric array that shares memory with `value`. Lists and data frames become NumPy."""
    x = value if type(value) is np.ndarray else _unwrap(value, name)
    if is_numeric(x):
        return x
    if dtype_name(x) == "object":  # such as a data frame that mixes floats and booleans
        try:
            if hasattr(value, "isna"):  # pandas has its own mark for a missing value
                x = np.where(value.isna(), np.nan, x)
            return x.astype(np.float64)
        except (TypeError, ValueError) as error:
            cause = text_columns(value, name) if is_data_frame(value) else error
            raise TypeError(f"{name} must hold numbers only: {cause}") from None
    raise TypeError(
        f"{name} must hold booleans, integers, or floats of 16 bits or more, not {dtype_name(x)}"
    )


def _unwrap(value: Any, name: str) -> Array:
    if compat.is_torch_array(value):
        if value.layout is not sys.modules["torch"].strided:
            raise TypeError(f"{name} must be a dense tensor, not {value.layout}")
        return value.detach()
    if isinstance(value, np.ma.MaskedArray) and np.ma.getmaskarray(value).any():
        raise ValueError(f"{name} has masked entries; every entry must be present")
    if (is_dask := compat.is_dask_array(value)) or is_sparse(value):
        kind = "a Dask array" if is_dask else type(value).__name__
        raise TypeError(f"{name} must be a dense array in memory, not {kind}")
    if value is None or isinstance(value, (str, bytes, dict)):
        raise TypeError(f"{name} must be an array, not {type(value).__name__}")
    if compat.is_array_api_obj(value) and not compat.is_numpy_array(value):
        return value
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None


def check_sparse_shape(value: Any, name: str) -> None:
    if value.ndim != 2:
        raise ValueError(f"sparse {name} must have 2 dimensions, got shape {value.shape}")


def _as_sparse(value: Any, name: str) -> Sparse:
    check_sparse_shape(value, name)
    x = Sparse.of(value)
    return cast(x, working_dtype(x))


def _as_chunked(value: Any, name: str) -> Chunked:
    chunk = value._meta
    if not (type(chunk) is np.ndarray or compat.is_cupy_array(chunk)) or not is_numeric(chunk):
        kind = f"{type(chunk).__name__} of {value.dtype}"
        raise TypeError(f"the chunks of {name} must be NumPy or CuPy arrays of numbers, not {kind}")
    return Chunked(value)


def as_matrices(
    value: Any, name: str, *, min_columns: int = 1, sparse: bool = False, dask: bool = False
) -> Array:
    """An array of shape (..., m, n); where allowed, a `Sparse` matrix or a `Chunked` Dask array."""
    if sparse and is_sparse(value):
        x: Array = _as_sparse(value, name)
    elif dask and compat.is_dask_array(value):
        x = _as_chunked(value, name)
    else:
        x = as_array(value, name)
    if x.ndim < 2:
        raise ValueError(f"{name} must have at least 2 dimensions, got shape {tuple(x.shape)}")
    if 0 in x.shape[:-1] or x.shape[-1] < min_columns:
        raise ValueError(f"{name} is empty: its shape is {tuple(x.shape)}")
    return x


def as_real_matrix(
    value: Any, name: str, *, min_columns: int = 1, sparse: bool = False, dask: bool = False
) -> Array:
    """A real matrix of shape (m, n)."""
    x = as_matrices(value, name, min_columns=min_columns, sparse=sparse, dask=dask)
    if x.ndim > 2:
        raise ValueError(f"{name} must have 2 dimensions, got shape {tuple(x.shape)}")
    if is_complex(x):
        raise complex_error(name)
    return x


def complex_error(name: str) -> TypeError:
    return TypeError(f"{name} is complex; the solver takes real matrices only")


def check_factors(u: Array, v: Array, names: tuple[str, str] = ("u", "v")) -> None:
    """Raise unless u v^T is defined."""
    check_together(u, v, names)
    if u.shape[-1] != v.shape[-1] or u.shape[:-2] != v.shape[:-2]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have shapes (m, r) and (n, r), "
            f"got {tuple(u.shape)} and {tuple(v.shape)}"
        )


def check_together(a: Array, b: Array, names: tuple[str, str]) -> None:
    """Raise unless a and b belong to one library and one device."""
    if namespace(a) is not namespace(b):
        error: type[Exception] = TypeError
    elif a.device != b.device:
        error = ValueError
    else:
        return
    raise error(
        f"{names[0]} ({placement(a)}) and {names[1]} ({placement(b)}) "
        "must share one array library and one device"
    )


def check_finite(x: Array, name: str, advice: str = "") -> None:
    x = stored_entries(x)
    if not (fold_rows(x, _all_finite, operator.and_) if x.ndim >= 2 else _all_finite(x)):
        raise ValueError(f"{name} holds NaN or infinity{advice}")


def _all_finite(x: Array) -> Array:
    xp = namespace(x)
    return xp.all(xp.isfinite(cast(x, working_dtype(x))))


def as_indices(value: Any, name: str, length: int, beside: Array) -> Array:
    """Integer positions in range(length), on the device of `beside`."""
    index = as_array(value, name)
    is_empty = 0 in index.shape
    if not (is_integral(index) or is_empty):
        raise TypeError(f"{name} must hold integers, not {dtype_name(index)}")
    if not isinstance(index, np.ndarray):
        check_together(index, beside, (name, "the factors"))
    # CuPy and JAX would wrap or clamp a position that is out of range.
    ends = () if is_empty else (namespace(index).min(index), namespace(index).max(index))
    for position in map(int, ends):
        if not 0 <= position < length:
            raise IndexError(f"{name} holds {position}, which is outside 0 to {length - 1}")
    return index_like(np.array(index) if isinstance(index, np.ndarray) else index, beside)


def as_number(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite float that is not negative."""
    if type(value) is not float:
        try:
            if isinstance(value, (str, bytes, np.complexfloating)) or getattr(value, "ndim", 0) > 0:
                raise TypeError
            value = float(value.detach() if compat.is_torch_array(value) else value)
        except TypeError:
            raise TypeError(f"{name} must be a real number, not {type(value).__name__}") from None
    if not 0 <= value < math.inf or (positive and value == 0):
        bound = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be finite and {bound}, got {value}")
    return value


def as_numbers(
    value: Any, name: str, shape: tuple[int, ...], beside: Array, *, positive: bool = False
) -> Array:
    """A float for a single number; otherwise an array of this shape that lies beside `beside`."""
    if isinstance(value, (list, tuple)):
        host = np.asarray([as_number(entry, name, positive=positive) for entry in value])
        value = like(host, beside, wide_dtype(beside))
    if not getattr(value, "ndim", 0):
        return as_number(value, name, positive=positive)
    x = as_array(value, name)
    check_together(x, beside, (name, "the matrix"))
    if tuple(x.shape) != shape or is_complex(x):
        raise ValueError(
            f"{name} must be one number or a real array of shape {shape}, "
            f"got {dtype_name(x)} of shape {tuple(x.shape)}"
        )
    x, xp = widen(x), namespace(x)
    if not bool(xp.all((x > 0 if positive else x >= 0) & xp.isfinite(x))):
        raise ValueError(f"{name} must be finite and {'above' if positive else 'at least'} 0")
    return x


def as_count(value: Any, name: str, *, least: int = 0) -> int:
    """A whole number, `least` or more."""
    try:
        if isinstance(value, bool):
            raise TypeError
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count
