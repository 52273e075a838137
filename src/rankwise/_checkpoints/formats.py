"""List the tensors of one file. Their values stay on disk until they are measured."""

import json
import math
import pickle
import re
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from .._arrays.backend import Array
from .extras import optional
from .names import first_line
from .stamps import Stamp
from .tensors import Tensor, Unloaded, bfloat16, tensors_in

_DAMAGED = "it is truncated or damaged"
_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<!doctype html": "it is a web page, not the weights; download the raw file",
    b"<html": "it is a web page, not the weights; download the raw file",
}
_SAFETENSORS_KINDS = {"BF": "bfloat", "F": "float", "C": "complex", "I": "int", "U": "uint"}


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
        yield Tensor(name, shape, dtype, partial(_mapped, path.absolute(), dtype, offset, shape))


def _mapped(path: Path, dtype: str, offset: int, shape: tuple[int, ...]) -> Array:
    stored = bfloat16() if dtype == "bfloat16" else np.dtype(dtype).newbyteorder("<")
    return np.asarray(np.memmap(path, stored, "r", offset, shape))


def _npy(path: Path) -> Iterator[Tensor]:
    read = partial(np.lib.format.open_memmap, path.absolute(), mode="r")
    try:
        x = read()
    except (ValueError, EOFError, OverflowError) as error:
        cause = "it holds pickled objects, which are never loaded"
        raise ValueError(cause if "object" in str(error) else f"{_DAMAGED} ({error})") from None
    yield Tensor(path.stem, x.shape, x.dtype.name, read)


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
    name, npy = member.filename.removesuffix(".npy"), np.lib.format
    try:
        with archive.open(member) as file:
            is_first_version = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = header(file)
        if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"too few bytes for the shape {shape}")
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
                last["arrays"] = {self: archive[self.member]}
        return last["arrays"][self]


def _pytorch(path: Path) -> Iterator[Tensor]:
    opening = uuid.uuid4()
    for tensor in _unpickled(path):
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
        cause = re.search(r"WeightsUnpickler error:\s*(.*?)(\. |\n|$)", str(error))
        detail = f" ({cause[1]})" if cause else ""
        raise ValueError(f"it is damaged, or cannot be loaded as weights only{detail}") from None
    except Exception as error:  # a damaged pickle can raise anything
        detail = first_line(error).partition(". ")[0]
        if detail.startswith("unable to mmap"):
            raise ValueError("PyTorch cannot map a file larger than memory; shard it") from None
        raise ValueError(f"{_DAMAGED}, or is no PyTorch state dict ({detail})") from None
    if isinstance(content, Unloaded):
        raise ValueError("it holds a pickled object, which is never loaded; save its state_dict()")
    yield from tensors_in(content, path.stem if torch.is_tensor(content) else "", tables=False)


def _load_weights(torch: Any, path: Path) -> Any:
    """Training checkpoints also hold settings of any class; each is replaced by `Unloaded`."""
    is_zip, serialization = zipfile.is_zipfile(path), torch.serialization
    with _replacing_classes:
        classes = serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with serialization.safe_globals([(Unloaded, name) for name in classes]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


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
