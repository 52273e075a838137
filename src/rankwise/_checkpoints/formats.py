"""List the tensors of one file. Their values stay on disk until they are measured."""

import io
import json
import math
import re
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Literal

import numpy as np
import safetensors

from .._arrays.backend import Array, DType
from .._arrays.dtypes import bfloat16
from .._text import first_line
from .pytorch_files import read_pytorch
from .stamps import Stamp
from .tensors import DAMAGED, Tensor

_Order = Literal["C", "F"]

_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<!doctype html": "it is a web page, not the weights; download the raw file",
    b"<html": "it is a web page, not the weights; download the raw file",
}
_SAFETENSORS_KINDS = {"BF": "bfloat", "F": "float", "C": "complex", "I": "int", "U": "uint"}
_NPY_HEADER = 2**14  # bytes; NumPy reads no longer header
_USUAL_COMPRESSION = 100  # an array that claims more is unzipped once to check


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
        raise ValueError(f"{DAMAGED} ({error})") from None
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
        raise ValueError(f"{DAMAGED} ({first_line(error)})") from None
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
        raise ValueError(f"{DAMAGED} ({error})") from None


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


READERS: dict[str, Callable[[Path], Iterator[Tensor]]] = {
    ".safetensors": _safetensors,
    ".bin": read_pytorch,
    ".pt": read_pytorch,
    ".pth": read_pytorch,
    ".ckpt": read_pytorch,
    ".tar": read_pytorch,
    ".npz": _npz,
    ".npy": _npy,
}
