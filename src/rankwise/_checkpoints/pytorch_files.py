"""List the tensors of a file from `torch.save`, without running any code that it holds."""

import math
import pickle
import re
import threading
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from .._arrays.backend import Array
from .._text import first_line
from .extras import optional
from .tensors import DAMAGED, Tensor, Unloaded, tensors_in

_SMALL_VIEW = 2**20  # entries that a tensor may have, however small its file
_HAS_ITEMS = re.compile(r"Can only (SETITEM|append|extend).* got <class 'unloaded\.(.+?)'>")
_replacing_classes = threading.Lock()  # PyTorch has one list of them for the whole process


def read_pytorch(path: Path) -> Iterator[Tensor]:
    opening, most = uuid.uuid4(), max(8 * path.stat().st_size, _SMALL_VIEW)
    for tensor in _unpickled(path):
        if math.prod(tensor.shape) > most and not tensor.unfit:
            unfit = f"expanded or sparse: the file has too few bytes for the shape {tensor.shape}"
            tensor = Tensor(tensor.name, unfit=unfit)
        again = partial(_read_again, path.absolute(), opening, tensor.name)
        yield replace(tensor, read=_Loaded(tensor.read, again))


class _Loaded:
    """Reads a tensor of a loaded file. Sent to another process, it loads the file there."""

    def __init__(self, here: Callable[[], Array], elsewhere: partial[Array]) -> None:
        self.here, self.elsewhere = here, elsewhere

    def __call__(self) -> Array:
        return self.here()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.elsewhere,)


def _read_again(path: Path, opening: uuid.UUID, name: str) -> Array:
    return _kept(path, opening)[name].read()


@lru_cache(maxsize=2)  # a file and its base
def _kept(path: Path, opening: uuid.UUID) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in _unpickled(path)}


def _unpickled(path: Path) -> Iterator[Tensor]:
    purpose, requirement = f"reading {path}", "PyTorch 2.6 or later: pip install torch"
    torch = optional("torch", purpose, requirement)
    if torch.__version__ < "2.6":  # before it, a crafted file could run code despite weights_only
        raise ImportError(f"{purpose} needs {requirement}")
    try:
        content = _load_weights(torch, path)
    except pickle.UnpicklingError as error:
        raise ValueError(_refusal(str(error), zipfile.is_zipfile(path))) from None
    except Exception as error:  # a damaged pickle can raise anything
        detail = first_line(error).partition(". ")[0]
        if "torchscript" in str(error).lower():
            raise ValueError("it is TorchScript, which holds code; save its state_dict()") from None
        if detail.startswith("unable to mmap"):
            raise ValueError("PyTorch cannot map a file larger than memory; shard it") from None
        raise ValueError(f"{DAMAGED}, or is no PyTorch state dict ({detail})") from None
    if isinstance(content, Unloaded):
        raise ValueError("it holds a pickled object, which is never loaded; save its state_dict()")
    yield from tensors_in(content, path.stem if torch.is_tensor(content) else "", tables=False)


def _refusal(message: str, is_zip: bool) -> str:
    """Why PyTorch's unpickler of weights gave up."""
    if f"Unsupported operand {pickle.FRAME[0]}" in message:
        return (
            "PyTorch cannot load pickle protocol 4 or later as weights only; "
            "save it without pickle_protocol"
        )
    if "Unsupported global" in message and not is_zip:
        return (
            "it holds pickled objects in the format from before PyTorch 1.6, which cannot be "
            "loaded as weights only; save it again in today's format"
        )
    cause = re.search(r"WeightsUnpickler error:\s*(.*?)(\. |\n|$)", message)
    detail = f" ({cause[1]})" if cause else ""
    return f"it cannot be loaded as weights only{detail}; if it is intact, save its weights alone"


def _load_weights(torch: Any, path: Path) -> Any:
    """Training checkpoints also hold settings of any class; each is replaced by `Unloaded`.

    PyTorch puts items only into plain dicts and lists. When it names a class that has items, the
    file is loaded again with one of those in its place.
    """
    is_zip, serialization = zipfile.is_zipfile(path), torch.serialization
    with _replacing_classes:
        classes = serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        stand_ins = {name: type(name, (Unloaded,), {"__module__": "unloaded"}) for name in classes}
        while True:
            try:
                with serialization.safe_globals([(c, name) for name, c in stand_ins.items()]):
                    return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
            except pickle.UnpicklingError as error:
                found = _HAS_ITEMS.search(str(error))
                if found is None or not issubclass(stand_ins.get(found[2], object), Unloaded):
                    raise
                stand_ins[found[2]] = _PlainDict if found[1] == "SETITEM" else _PlainList


class _PlainDict:
    def __new__(cls, *args: object) -> Any:
        return OrderedDict()  # which, unlike a dict, also takes an object's attributes


class _PlainList:
    def __new__(cls, *args: object) -> Any:
        return []
