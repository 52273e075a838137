"""PyTorch and JAX arrays in host memory are worked on through NumPy views, without a copy.

That gives them the kernels and float64, and spares JAX a compilation for every new shape.
"""

import sys
from collections.abc import Callable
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


def through_numpy(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public function on views if its matrices allow it, and export what it returns."""

    @wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if not args or (export := _export_for(args[0])) is None:
            return function(*args, **options)
        try:
            views = [_viewed(value, export) for value in args]
            viewed_options = {key: _viewed(value, export) for key, value in options.items()}
        except _ElsewhereError:  # the function names the arguments that do not belong together
            return function(*args, **options)
        return exported(function(*views, **viewed_options), export)

    return run


def numpy_view(x: Array) -> Array:
    """x as NumPy if it is a PyTorch or JAX array in host memory; otherwise x."""
    export = _export_for(x)
    return x if export is None else _viewed(x, export)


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


class _ElsewhereError(Exception):
    """A matrix is not in the library and on the device of the first argument."""


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and type(value).__module__.startswith("rankwise.")


def _export_for(x: Any) -> Export | None:
    """The way back from NumPy to the library of x, if x can be viewed."""
    if type(x) is np.ndarray or not ENABLED:
        return None
    if isinstance(x, Exported):
        return x._export
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and type(x) in (torch.Tensor, torch.nn.Parameter):
        is_dense = x.is_cpu and x.layout is torch.strided and not (x.is_nested or x.is_quantized)
        # NumPy lacks the floats of 8 bits, and the complex numbers of 32.
        is_narrow = x.dtype is torch.complex32 or (x.itemsize == 1 and x.is_floating_point())
        return _to_torch if is_dense and not is_narrow else None
    if jax and isinstance(x, jax.Array):
        device: Any = getattr(x, "device", None)  # a tracer has none
        return _ToJax(device.id) if getattr(device, "platform", "") == "cpu" else None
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
    if _export_for(value) != export:
        if getattr(value, "ndim", 0) > 1:
            raise _ElsewhereError
        return value
    if export is not _to_torch:
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(bfloat16())
    return value.numpy(force=True)


def _to_torch(x: Array) -> Array:
    import torch

    # PyTorch has no negative strides, and no read-only tensors.
    is_shareable = x.flags.writeable and min(x.strides, default=0) >= 0
    return torch.from_numpy(x if is_shareable else x.copy())


@dataclass(frozen=True)
class _ToJax:
    device_id: int

    def __call__(self, x: Array) -> Array:
        import jax

        with np.errstate(over="ignore"):  # without 64-bit mode, JAX narrows what it is given
            return jax.device_put(x, jax.devices("cpu")[self.device_id])
