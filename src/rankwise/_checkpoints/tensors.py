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
from .._arrays.dtypes import spelt
from .._arrays.host import numpy_view
from .._arrays.intake import as_array
from .._arrays.sparse import is_sparse
from .._arrays.transfer import is_on_host
from .._text import first_line
from .stamps import Stamp

BUFFER = "a buffer, not a weight"
DAMAGED = "it is truncated or damaged"
OPTIMIZER = "optimizer state, not a weight"
TIED = "tied to "


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    read: Callable[[], Array] = list  # an unfit tensor has nothing to read
    on_host: bool = True
    unfit: str | None = None  # why its source already knows that it cannot be measured
    lora_scale: Callable[[int], float] | None = None  # of a LoRA factor, given the rank
    lora_rank: int | None = None  # that the adapter was set up with
    first_axis: str | None = None  # "outputs" or "inputs", of what is known to be a convolution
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

    def __setitem__(self, key: object, value: object) -> None:
        """For an unpickler that does not check what it sets items on."""


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def tensors_in(value: Any, name: str = "", tables: bool = True) -> Iterator[Tensor]:
    """The arrays in nested mappings, lists and modules, named by their dotted paths.

    With `tables`, a list of lists of numbers is an array too.
    """
    return _walk(value, name, tables, {})


def _walk(value: Any, name: str, tables: bool, barren: dict[int, Any]) -> Iterator[Tensor]:
    """`barren` holds the containers that have given no tensor yet: one may hold itself."""
    is_mapping = isinstance(value, Mapping)
    if is_module(value):
        yield from _of_module(value, name)
    elif is_mapping or (isinstance(value, (list, tuple)) and not (tables and _is_table(value))):
        if id(value) in barren:
            return
        barren[id(value)], tensor = value, None
        is_optimizer = is_mapping and "param_groups" in value and "state" in value
        for key, item in value.items() if is_mapping else enumerate(value):
            for tensor in _walk(item, _join(name, key), tables, barren):
                yield replace(tensor, unfit=OPTIMIZER) if is_optimizer else tensor
        if tensor is not None:
            del barren[id(value)]
    elif isinstance(value, Unloaded):
        yield Tensor(name, unfit="a pickled object, which is never loaded")
    elif not _is_setting(value):
        yield _of_array(value, name)


def _is_setting(value: object) -> bool:
    torch = sys.modules.get("torch")
    of_torch = (torch.device, torch.dtype, torch.qscheme) if torch else ()
    plain = (str, bytes, Number, set, frozenset, range, type, np.dtype)
    return value is None or isinstance(value, plain + of_torch)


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
            yield Tensor(name, unfit=TIED + first)
            continue
        path = name.removeprefix(prefix).lstrip(".")
        yield replace(
            _of_array(parameter, name),
            lora_scale=_live_lora_scale(module, path),
            lora_rank=_lora_setting(module, path, "r"),
            first_axis=_first_axis(module, path),
        )
    for name, _ in module.named_buffers(prefix):
        yield Tensor(name, unfit=BUFFER)
    for name, layer in module.named_modules(prefix=prefix):
        if _packs_its_weights(layer):
            yield Tensor(_join(name, "weight"), unfit="quantised and packed, so it is not measured")


def _packs_its_weights(layer: Any) -> bool:
    """PyTorch's quantised layers hold no parameters: a method unpacks their weights."""
    has_method = any(callable(getattr(type(layer), key, None)) for key in ("weight", "get_weight"))
    return has_method and ".quantized." in type(layer).__module__


def _first_axis(module: Any, path: str) -> str | None:
    nn, (owner, _, leaf) = sys.modules["torch"].nn, path.rpartition(".")
    layer = module.get_submodule(owner) if leaf == "weight" else None
    if isinstance(layer, (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)):
        return "inputs"
    return "outputs" if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else None


def _live_lora_scale(module: Any, path: str) -> Callable[[int], float] | None:
    scaling = _lora_setting(module, path, "scaling")
    return None if scaling is None else lambda rank: float(scaling)


def _lora_setting(module: Any, path: str, key: str) -> Any:
    """A number of the layer that owns a LoRA factor, which may keep one for each adapter."""
    owner, found, rest = f".{path}".rpartition(".lora_")
    value = getattr(module.get_submodule(owner[1:]), key, None) if found else None
    if isinstance(value, Mapping):
        value = value.get(rest.removesuffix(".weight").partition(".")[2])
    return value if isinstance(value, (int, float)) else None


def _of_array(value: Any, name: str) -> Tensor:
    try:
        if not (compat.is_array_api_obj(value) or is_sparse(value)):
            value = as_array(value, "it")
        shape, dtype = tuple(map(int, value.shape)), spelt(value.dtype)
        on_host = is_on_host(value)
    except Exception as error:  # a lazy module's parameter, a ragged list, any other object
        return Tensor(name, unfit=f"not a readable array: {first_line(error)}")
    if compat.is_torch_array(value) and value.is_meta:
        return Tensor(name, unfit="on the meta device, where it has no values")
    return Tensor(name, shape, dtype, partial(_read, value), on_host)


def _read(value: Any) -> Array:
    return value if is_sparse(value) else numpy_view(as_array(value, "it"))
