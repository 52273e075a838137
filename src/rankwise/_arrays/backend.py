"""What the array API standard leaves to each backend."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

import array_api_compat as compat
import numpy as np

from . import quick_numpy

Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any

KERNEL_ARRAY = np.ndarray
NUMPY: Namespace = quick_numpy


def uses_kernel(x: Array) -> bool:
    """Whether work on x goes to the Cython kernels, not to their array API twins."""
    return type(x) is KERNEL_ARRAY


def namespace(x: Array) -> Namespace:
    """The array API namespace of x."""
    return NUMPY if isinstance(x, (np.ndarray, np.generic)) else compat.array_namespace(x)


def _library(x: Array) -> Any:
    """The module that the namespace of x wraps."""
    xp = namespace(x)
    return np if xp is quick_numpy else sys.modules[xp.__name__.removeprefix("array_api_compat.")]


def placement(x: Array) -> str:
    """The library and device of x, in words."""
    return f"{_library(x).__name__.removesuffix('.numpy')} on {x.device}"


def is_on_cpu(x: Array) -> bool:
    return type(x) is np.ndarray or "cpu" in str(x.device).lower()


def has_float64(x: Array) -> bool:
    """Whether the device of x has float64. Apple's GPUs do not, nor does JAX by default."""
    xp = namespace(x)
    if xp is quick_numpy:
        return True
    return "float64" in xp.__array_namespace_info__().dtypes(device=x.device, kind="real floating")


def index_dtype(x: Array) -> DType:
    """The integer dtype for positions and counts on the device of x."""
    if type(x) is np.ndarray:
        return np.intp
    return namespace(x).__array_namespace_info__().default_dtypes(device=x.device)["indexing"]


def like(values: Any, x: Array, dtype: DType = None) -> Array:
    """Host values as an array beside x, in the dtype of x unless another is given."""
    return namespace(x).asarray(values, dtype=x.dtype if dtype is None else dtype, device=x.device)


def index_like(positions: Any, x: Array) -> Array:
    """Positions, in the dtype that indexes arrays on the device of x."""
    return like(positions, x, index_dtype(x))


def to_host(x: Array) -> Any:
    """A few numbers as a NumPy array, for decisions. On a GPU this waits for the device."""
    if type(x) is np.ndarray:
        return x
    if compat.is_cupy_array(x):
        return x.get()
    if compat.is_torch_array(x):
        return x.cpu().numpy()
    return (
        np.from_dlpack(x) if compat.is_array_api_strict_namespace(namespace(x)) else np.asarray(x)
    )


def as_result(x: Array) -> Array:
    """x as its library returns a reduction: NumPy gives a scalar in place of a 0-d array."""
    return x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x


def is_writable(x: Array) -> bool:
    """Whether item assignment works on x."""
    steps = zip(_strides(x), x.shape, strict=True)
    if 0 not in x.shape and any(side > 1 and not step for step, side in steps):
        return False  # an expanded tensor has many entries in one place
    return x.flags.writeable if isinstance(x, np.ndarray) else compat.is_writeable_array(x)


def computing_on(x: Array) -> AbstractContextManager[object]:
    """Work on the device of x, at full precision, with failed factorisations raising.

    Overflow and underflow stay quiet, as they do everywhere but in NumPy: callers test for them.
    """
    return np.errstate(all="ignore") if type(x) is np.ndarray else _computing_elsewhere(x)


@contextmanager
def _computing_elsewhere(x: Array) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        xp = namespace(x)
        if compat.is_cupy_namespace(xp):
            import cupyx

            stack.enter_context(x.device)
            stack.enter_context(cupyx.errstate(linalg="raise"))
        elif compat.is_torch_namespace(xp):
            import torch

            if torch.amp.is_autocast_available(x.device.type):
                stack.enter_context(torch.autocast(x.device.type, enabled=False))
        elif compat.is_jax_namespace(xp):
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def all_true(flags: Array) -> bool:
    """On a GPU this waits for the device."""
    return bool(namespace(flags).all(flags) if flags.ndim else flags)


def clip(x: Array, low: float | None = None, high: float | None = None) -> Array:
    """The library's own clip. The wrapper's uses boolean masks, which make a GPU wait."""
    return (quick_numpy if namespace(x) is quick_numpy else _library(x)).clip(x, low, high)


def sum_squares(x: Array) -> Array:
    """Along the last axis of a real x. Outside NumPy, `vecdot` is a stack of tiny products."""
    return np.vecdot(x, x) if isinstance(x, np.ndarray) else namespace(x).sum(x * x, axis=-1)


def solve_regular(a: Array, b: Array) -> Array:
    """a^-1 b for an a that cannot be singular, without waiting for a GPU to confirm it."""
    if compat.is_torch_array(a):
        return _library(a).linalg.solve_ex(a, b)[0]
    if compat.is_cupy_array(a):
        import cupyx

        with cupyx.errstate(linalg="ignore"):
            return _library(a).linalg.solve(a, b)
    return namespace(a).linalg.solve(a, b)


def triangular_factor(x: Array) -> Array:
    """R of x = QR. The standard always forms Q as well, which doubles the work."""
    xp = namespace(x)
    if compat.is_array_api_strict_namespace(xp):
        return xp.linalg.qr(x).R
    factors = _library(x).linalg.qr(x, mode="r")
    return factors[1] if compat.is_torch_array(x) else factors


def matmul_for(x: Array) -> Callable[[Array, Array], Array]:
    """The quickest product of two matrices like x: on tiny ones, `dot` halves NumPy's overhead."""
    return np.ndarray.dot if isinstance(x, np.ndarray) and x.size <= 4096 else operator.matmul


def is_strided(x: Array) -> bool:
    """Whether x is a NumPy array whose steps BLAS cannot follow, so that products copy or crawl."""
    if type(x) is not np.ndarray or x.flags.forc:
        return False
    return min(x.strides[-2:]) != x.itemsize or not x.flags.aligned


def is_row_major(x: Array) -> bool:
    """Whether the rows of a matrix lie together in memory, more than its columns do."""
    rows, columns = _strides(x)[-2:]
    return abs(rows) >= abs(columns)


def _strides(x: Array) -> tuple[int, ...]:
    if hasattr(x, "strides"):
        return x.strides
    return x.stride() if compat.is_torch_array(x) else (1,) * x.ndim
