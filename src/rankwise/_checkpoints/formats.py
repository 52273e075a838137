"""List the tensors of one file. Their values stay on disk until they are measured."""

import io
import json
import math
import pickle
import re
import threading
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import safetensors

from .._arrays.backend import Array, DType
from .._arrays.host import bfloat16
from .._text import first_line
from .extras import optional
from .stamps import Stamp
from .tensors import Tensor, Unloaded, tensors_in

_Order = Literal["C", "F"]

_DAMAGED = "it is truncated or damaged"
_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<!doctype html": "it is a web page, not the weights; download the raw file",
    b"<html": "it is a web page, not the weights; download the raw file",
}
_SAFETENSORS_KINDS = {"BF": "bfloat", "F": "float", "C": "complex", "I": "int", "U": "uint"}
_NPY_HEADER = 2**14  # bytes; NumPy reads no longer header
_USUAL_COMPRESSION = 100  # an array that claims more is unzipped once to check
_SMALL_VIEW = 2**20  # entries that a tensor may have, however small its file


def read_file(path: Path) -> list[Tensor]:
    """The tensors of a file, or an error of one line that names the file and the cause."""
    stamp = Stamp.of(path)
    with open(path, "rb") as file:
        start = file.read(32).lower()
    try:
        if not start:
            raise ValueError("it is empty")
        for signature, cause in _IMPOSTORS.items():
            if start.startswith(signature):
                raise ValueError(cause)
        if path.suffix.lower() not in READERS:
            raise ValueError(f"its name must end in one of {', '.join(READERS)}")
        return [replace(tensor, file=stamp) for tensor in READERS[path.suffix.lower()](path)]
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {first_line(error)}") from None
    except RecursionError:
        raise ValueError(f"cannot read {path}: it is nested too deeply") from None


def _safetensors(path: Path) -> Iterator[Tensor]:
    # The library checks every size and offset. Its reader would copy a tensor whole, so the
    # values are mapped instead.
    try:
        with safetensors.safe_open(path, framework="numpy"), open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{_DAMAGED} ({error})") from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype = re.sub(r"^(BF|[FCIU])(?=\d)", lambda m: _SAFETENSORS_KINDS[m[0]], entry["dtype"])
        dtype, shape = dtype.lower(), tuple(entry["shape"])
        offset = start + entry["data_offsets"][0]
        read = partial(_little_endian, path.absolute(), dtype, offset, shape)
        yield Tensor(name, shape, dtype, read)


def _little_endian(path: Path, dtype: str, offset: int, shape: tuple[int, ...]) -> Array:
    stored = bfloat16() if dtype == "bfloat16" else np.dtype(dtype).newbyteorder("<")
    return _mapped(path, stored, offset, shape, "C")


def _mapped(path: Path, dtype: DType, offset: int, shape: tuple[int, ...], order: _Order) -> Array:
    return np.asarray(np.memmap(path, dtype, "r", offset, shape, order))


def _npy(path: Path) -> Iterator[Tensor]:
    try:
        with open(path, "rb") as file:
            dtype, offset, shape, order = _npy_header(file, path.stat().st_size)
    except OSError:
        raise
    except Exception as error:  # the header is parsed as Python, which has many kinds of error
        raise ValueError(f"{_DAMAGED} ({first_line(error)})") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    read = partial(_mapped, path.absolute(), dtype, offset, shape, order)
    yield Tensor(path.stem, shape, dtype.name, read)


def _npy_header(file: IO[bytes], size: int) -> tuple[DType, int, tuple[int, ...], _Order]:
    """The dtype, offset, shape and order of an array that must fit in `size` bytes."""
    start, npy = io.BytesIO(file.read(_NPY_HEADER)), np.lib.format
    is_first_version = npy.read_magic(start) == (1, 0)
    header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = header(start)
    if min(shape, default=0) < 0:
        raise ValueError(f"a negative side in the shape {shape}")
    if not dtype.hasobject and start.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"too few bytes for the shape {shape}")
    return _named(dtype), start.tell(), shape, "F" if is_fortran else "C"


def _named(dtype: DType) -> DType:
    """NumPy saves bfloat16 as two raw bytes, and `jax.numpy.load` reads those as bfloat16 too."""
    return np.dtype(bfloat16()) if dtype == np.dtype("V2") else dtype


def _npz(path: Path) -> Iterator[Tensor]:
    opening = uuid.uuid4()
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    yield _npz_member(_Unzip(path.absolute(), member.filename, opening), archive)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{_DAMAGED} ({error})") from None


def _npz_member(read: "_Unzip", archive: zipfile.ZipFile) -> Tensor:
    member = archive.getinfo(read.member)
    name, size = member.filename.removesuffix(".npy"), member.file_size
    try:
        if size > _USUAL_COMPRESSION * read.path.stat().st_size:
            with archive.open(member) as file:
                size = sum(map(len, iter(partial(file.read, 2**20), b"")))
        with archive.open(member) as file:
            dtype, _, shape, _ = _npy_header(file, size)
    except Exception as error:  # each kind of compression has its own
        return Tensor(name, unfit=f"damaged: {first_line(error)}")
    return Tensor(name, shape, dtype.name, read)


_last_unzipped = threading.local()


@dataclass(frozen=True)
class _Unzip:
    """Reads one array of an archive. A worker keeps its last, for the next expert of a stack."""

    path: Path
    member: str
    opening: uuid.UUID  # what a worker kept from an earlier scan may be stale

    def __call__(self) -> Array:
        last = vars(_last_unzipped)
        if self not in last.get("arrays", ()):
            last.clear()
            with np.load(self.path, allow_pickle=False) as archive:
                x = archive[self.member]
            last["arrays"] = {self: x.view(_named(x.dtype))}
        return last["arrays"][self]


def _pytorch(path: Path) -> Iterator[Tensor]:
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
        raise ValueError(f"{_DAMAGED}, or is no PyTorch state dict ({detail})") from None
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


_HAS_ITEMS = re.compile(r"Can only (SETITEM|append|extend).* got <class 'unloaded\.(.+?)'>")


class _PlainDict:
    def __new__(cls, *args: object) -> Any:
        return OrderedDict()  # which, unlike a dict, also takes an object's attributes


class _PlainList:
    def __new__(cls, *args: object) -> Any:
        return []


_replacing_classes = threading.Lock()  # PyTorch has one list of them for the whole process

READERS: dict[str, Callable[[Path], Iterator[Tensor]]] = {
    ".safetensors": _safetensors,
    ".bin": _pytorch,
    ".pt": _pytorch,
    ".pth": _pytorch,
    ".ckpt": _pytorch,
    ".tar": _pytorch,
    ".npz": _npz,
    ".npy": _npy,
}
