"""A tensor that is described now and read later, and the tensors of objects in memory."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import array_api_compat as compat
import numpy as np

from .._arrays.backend import Array
from .._arrays.intake import as_array
from .._arrays.sparse import is_sparse
from .names import first_line
from .stamps import Stamp

BUFFER = "a buffer, not a weight"
OPTIMIZER = "optimizer state, not a weight"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    read: Callable[[], Array] = list  # an unfit tensor has nothing to read
    on_host: bool = True
    unfit: str | None = None  # why its source already knows that it cannot be measured
    lora_scale: Callable[[int], float] | None = None  # of a LoRA factor, given the rank
    file: Stamp | None = None  # None for an array in memory

    def holding(self, x: Array) -> "Tensor":
        return replace(self, read=partial(_itself, x), file=None)


def _itself(x: Array) -> Array:
    return x


class Unloaded:
    """Stands in for a pickled class or function, and does nothing."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def tensors_in(value: Any, name: str = "", tables: bool = True) -> Iterator[Tensor]:
    """The arrays in nested mappings, lists and modules, named by their dotted paths.

    With `tables`, a list of lists of numbers is an array too.
    """
    if is_module(value):
        yield from _of_module(value, name)
    elif isinstance(value, Mapping):
        is_optimizer = "param_groups" in value and "state" in value
        for key, item in value.items():
            for tensor in tensors_in(item, _join(name, key), tables):
                yield replace(tensor, unfit=OPTIMIZER) if is_optimizer else tensor
    elif isinstance(value, (list, tuple)) and not (tables and _is_table(value)):
        for index, item in enumerate(value):
            yield from tensors_in(item, _join(name, index), tables)
    elif isinstance(value, Unloaded):
        yield Tensor(name, unfit="a pickled object, which is never loaded")
    elif not (value is None or isinstance(value, (str, bytes, Number))):
        yield _of_array(value, name)


def _join(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def _is_table(rows: list[Any] | tuple[Any, ...]) -> bool:
    first = rows[0] if rows else None
    return isinstance(first, (list, tuple)) and bool(first) and isinstance(first[0], Number)


def _of_module(module: Any, prefix: str) -> Iterator[Tensor]:
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name:
            yield Tensor(name, unfit=f"tied to {first}")
            continue
        scale = _live_lora_scale(module, name.removeprefix(prefix).lstrip("."))
        yield replace(_of_array(parameter, name), lora_scale=scale)
    for name, _ in module.named_buffers(prefix):
        yield Tensor(name, unfit=BUFFER)


def _live_lora_scale(module: Any, name: str) -> Callable[[int], float] | None:
    """The `scaling` of the layer that owns a LoRA factor: a number, or one for each adapter."""
    owner, found, rest = f".{name}".rpartition(".lora_")
    if not found:
        return None
    scaling = getattr(module.get_submodule(owner[1:]), "scaling", None)
    if isinstance(scaling, Mapping):
        scaling = scaling.get(rest.removesuffix(".weight").partition(".")[2])
    return (lambda rank: float(scaling)) if isinstance(scaling, (int, float)) else None


def _of_array(value: Any, name: str) -> Tensor:
    try:
        if not (compat.is_array_api_obj(value) or is_sparse(value)):
            value = as_array(value, "it")
        shape, dtype = tuple(map(int, value.shape)), str(value.dtype).rpartition(".")[2]
        dtype = value.dtype.name if isinstance(value.dtype, np.dtype) else dtype
        device = str(getattr(value, "device", "cpu")).lower()
    except Exception as error:  # a lazy module's parameter, a ragged list, any other object
        return Tensor(name, unfit=f"not a readable array: {first_line(error)}")
    if device == "meta":
        return Tensor(name, unfit="on the meta device, where it has no values")
    on_host = "cpu" in device
    return Tensor(name, shape, dtype, partial(_view, value, on_host), on_host)


def _view(value: Any, on_host: bool) -> Array:
    """The array; as NumPy if it is in host memory, where one BLAS then does all the work."""
    if is_sparse(value):
        return value
    x = as_array(value, "it")
    if on_host and compat.is_torch_array(x):
        torch = sys.modules["torch"]
        if x.dtype is torch.bfloat16:
            return x.view(torch.int16).numpy().view(bfloat16())
        return x.numpy(force=True)
    return np.asarray(x) if on_host and compat.is_jax_array(x) else x


def bfloat16() -> Any:
    import ml_dtypes  # slow to import, and most files do without

    return ml_dtypes.bfloat16
