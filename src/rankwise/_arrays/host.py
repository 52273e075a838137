"""PyTorch and JAX arrays in host memory are worked on through NumPy views, without a copy.

That gives them the kernels and float64, and spares JAX a compilation for every new shape.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import array_api_compat as compat
import numpy as np

from .backend import Array
from .dtypes import bfloat16

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Export = Callable[[Array], Array]

ENABLED = True  # the tests turn it off, to run these libraries as they run on a GPU


@dataclass(frozen=True, eq=False)
class Exported:
    """A result that keeps NumPy arrays, and hands each to the caller's library when asked."""

    _export: Export | None = field(default=None, kw_only=True)


def through_numpy(
    function: Callable[Arguments, Result], *, writes: bool = False
) -> Callable[Arguments, Result]:
    """Run a public function on views if its arrays allow it, and export what it returns.

    A function that `writes` needs writable views, which older libraries do not give.
    """

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if not args or (export := _export_for(args[0])) is None:
            return function(*args, **options)
        try:
            views = [_viewed(value, export) for value in args]
            viewed_options = {key: _viewed(value, export) for key, value in options.items()}
        except _NoViewError:  # the function works without, or names what does not belong together
            views = []
        if not views or (writes and not views[0].flags.writeable):
            return function(*args, **options)
        return exported(function(*views, **viewed_options), export)

    return run


def numpy_view(x: Array) -> Array:
    """x as NumPy if it is a PyTorch or JAX array in host memory; otherwise x."""
    if (export := _export_for(x)) is not None:
        with suppress(_NoViewError):
            return _viewed(x, export)
    return x


def exported(result: Any, export: Export | None) -> Any:
    """The result with its NumPy arrays in the caller's library."""
    if export is None:
        return result
    if isinstance(result, (np.ndarray, np.generic)):
        return export(np.asarray(result))
    if isinstance(result, Exported):
        return replace(result, _export=export)
    if isinstance(result, tuple):
        return tuple(exported(part, export) for part in result)
    if isinstance(result, dict):
        return {key: exported(part, export) for key, part in result.items()}
    return replace(result, **exported(vars(result), export)) if _is_record(result) else result


def mark_changed(x: Array) -> None:
    """Tell autograd of a write through a view, as an in-place operation would."""
    if compat.is_torch_array(x):
        sys.modules["torch"].autograd.graph.increment_version(x)


class _NoViewError(Exception):
    """An array cannot be viewed, or is not in the library and on the device of the first."""


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and type(value).__module__.startswith("rankwise.")


def _export_for(x: Any) -> Export | None:
    """The way back from NumPy to the library of x, if x can be viewed."""
    if type(x) is np.ndarray or not ENABLED:
        return None
    if isinstance(x, Exported):
        return x._export
    if _is_record(x):  # the method of a result goes by its first array
        return _export_for(next(iter(vars(x).values())))
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and type(x) in (torch.Tensor, torch.nn.Parameter):
        is_dense = x.is_cpu and x.layout is torch.strided and not (x.is_nested or x.is_quantized)
        return _to_torch if is_dense and not x.is_neg() else None
    if jax and isinstance(x, jax.Array):
        device: Any = getattr(x, "device", None)  # a tracer has none
        return _ToJax(device.id, x.committed) if getattr(device, "platform", "") == "cpu" else None
    return None


def _viewed(value: Any, export: Export) -> Any:
    if isinstance(value, (float, int)):
        return value
    if isinstance(value, Exported):
        return replace(value, _export=None)
    if isinstance(value, (tuple, list)):
        return tuple(_viewed(part, export) for part in value)
    if _is_record(value):
        return replace(value, **{key: _viewed(part, export) for key, part in vars(value).items()})
    if _export_for(value) == export:
        return _of_tensor(value) if export is _to_torch else np.asarray(value)
    # A list of numbers, such as `lambdas`, may come as NumPy or pandas whatever the matrix is.
    is_list = isinstance(value, np.ndarray) or not compat.is_array_api_obj(value)
    if getattr(value, "ndim", 0) > (1 if is_list else 0):
        raise _NoViewError
    return value


def _of_tensor(x: Array) -> Array:
    """Through DLPack: `Tensor.numpy` would stop its storage from ever being resized."""
    torch, x = sys.modules["torch"], x.detach().resolve_conj()
    try:
        if x.dtype is torch.bfloat16:
            return np.from_dlpack(x.view(torch.int16)).view(bfloat16())
        return np.from_dlpack(x)
    except (RuntimeError, BufferError):  # a dtype that NumPy lacks, or inside `torch.func`
        raise _NoViewError from None


def _to_torch(x: Array) -> Array:
    import torch

    # PyTorch has no negative strides, and no read-only tensors.
    is_shareable = x.flags.writeable and min(x.strides, default=0) >= 0
    return torch.from_numpy(x if is_shareable else x.copy())


@dataclass(frozen=True)
class _ToJax:
    device_id: int
    committed: bool = field(compare=False)  # if not, it may follow other arrays to their device

    def __call__(self, x: Array) -> Array:
        import jax

        with np.errstate(over="ignore"):  # without 64-bit mode, JAX narrows what it is given
            if self.committed:
                return jax.device_put(x, jax.devices("cpu")[self.device_id])
            return jax.numpy.asarray(x)
